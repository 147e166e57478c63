"""`probe-monitor allocate`"""

from dataclasses import asdict
from pathlib import Path

import click

from probe_monitor.cli.common import emit, json_option
from probe_monitor.cli.learning import ObserverOptions, Recording, learning_options
from probe_monitor.files.outputs import check_output


@click.command("allocate", short_help="Choose which episodes to review, within a budget.")
@click.argument("data", nargs=-1, required=True)
@click.option("--budget", required=True, help="200, 5%, '2M tokens' or '$50'. For a top-up, the new total.")
@click.option("--concern", metavar="TEXT|FILE", help="What counts as an incident, for every reviewer.")
@click.option("--show", metavar="FIELD", multiple=True, help="Let reviewers see a field, such as target.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="audit.db", show_default=True)
@click.option(
    "--known",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="A sheet or an earlier audit, whose verdicts are used for free. Repeatable.",
)
@click.option("--seed", type=click.IntRange(0), help="Fixes the random lane.  [default: drawn, and recorded]")
@click.option(
    "--strategy",
    help="learn, top-plus-random, top, top-per-cost, disagreement or random.  "
    "[default: learn, or with no transcripts top-plus-random]",
)
@click.option("--price", type=click.FloatRange(0, min_open=True), help="Dollars for a million tokens.")
@click.option(
    "--bound", type=click.IntRange(0), help="Say what budget could limit the missed incidents to this."
)
@learning_options
@click.option("--dry-run", is_flag=True, help="Say what the budget would buy. Run no model, write nothing.")
@json_option
def command(
    data: tuple[str, ...],
    budget: str,
    concern: str | None,
    show: tuple[str, ...],
    out: Path,
    known: tuple[Path, ...],
    seed: int | None,
    strategy: str | None,
    price: float | None,
    bound: int | None,
    probes: tuple[str, ...],
    scorers: tuple[str, ...],
    model: str | None,
    device: str | None,
    dtype: str | None,
    window: int | None,
    ray: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Choose which episodes to review, and write the queue.

    DATA is Inspect logs, chat JSONL, a table of text, the output of `scan`, or a monitor's table with the
    columns id, score and optionally cost. Inputs are joined by id. If nothing is scored, a small model reads
    the transcripts first: after an interruption, run the same command again to carry on.

    With a cost column, name the budget's unit. Run it again with a larger budget to top an audit up, or with
    the same one to add transcripts that were missing.
    """
    from probe_monitor.audit.forecast import outlook
    from probe_monitor.audit.queue.allocation import AllocationRequest, prepare, save
    from probe_monitor.audit.sampling.budget import Budget
    from probe_monitor.episodes.read.inputs import read_scores
    from probe_monitor.episodes.review import read_concern
    from probe_monitor.report.wording import allocation_text, transcript_notes

    concern = None if concern is None else read_concern(concern)
    request = AllocationRequest(Budget.parse(budget), seed, strategy, price, known, concern, show)
    check_output(out, [*data, *known], may_be_audit=True)
    allocation = prepare(read_scores(data, probes, scorers), request, out)
    result, settings = outlook(allocation, bound), allocation.settings

    observer, recording = ObserverOptions(model, device, dtype, window, ray), Recording(None, [])
    if settings.learns:
        recording = observer.record(allocation.population, settings.observer, dry_run)
    else:
        observer.refuse(f"the strategy {settings.strategy} uses none. Leave it out.")
    saved = None if dry_run else save(allocation.read_by(recording.observer), out, recording.recorder)

    notes = [*allocation.population.notes, *recording.notes, *(transcript_notes(saved) if saved else [])]
    written = None if dry_run else str(out)
    emit(as_json, asdict(result) | {"notes": notes, "out": written}, allocation_text(result, notes, written))
