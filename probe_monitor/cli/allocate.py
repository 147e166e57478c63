"""`probe-monitor allocate`"""

from dataclasses import asdict
from pathlib import Path

import click

from probe_monitor.cli.common import emit, json_option
from probe_monitor.files.outputs import check_output


@click.command("allocate", short_help="Choose which episodes to review, within a budget.")
@click.argument("scored", nargs=-1, required=True)
@click.option("--budget", required=True, help="200, 5%, '2M tokens' or '$50'. For a top-up, the new total.")
@click.option("--concern", metavar="TEXT|FILE", help="What counts as an incident, for every reviewer.")
@click.option("--show", metavar="FIELD", multiple=True, help="Let reviewers see a field, such as target.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="audit.db", show_default=True)
@click.option("--seed", type=click.IntRange(0), help="Fixes the random lane.  [default: drawn, and recorded]")
@click.option("--strategy", help="top-plus-random (the default), top, top-per-cost, disagreement or random.")
@click.option("--probe", metavar="NAME", help="Whose scores to take, where a log holds several probes'.")
@click.option("--price", type=click.FloatRange(0, min_open=True), help="Dollars for a million tokens.")
@click.option(
    "--bound", type=click.IntRange(0), help="Say what budget could limit the missed incidents to this."
)
@click.option("--dry-run", is_flag=True, help="Say what the budget would buy, and write nothing.")
@json_option
def command(
    scored: tuple[str, ...],
    budget: str,
    concern: str | None,
    show: tuple[str, ...],
    out: Path,
    seed: int | None,
    strategy: str | None,
    probe: str | None,
    price: float | None,
    bound: int | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Choose which episodes to review, and write the queue.

    SCORED is scored Inspect logs, the output of `scan`, or a table with the columns id, score and optionally
    cost. With a cost column, name the budget's unit. Run it again with a larger budget to top an audit up, or
    with the same one to add transcripts that were missing.
    """
    from probe_monitor.audit.forecast import outlook
    from probe_monitor.audit.queue.allocation import AllocationRequest, prepare, save
    from probe_monitor.audit.sampling.budget import Budget
    from probe_monitor.episodes.read.inputs import read_scores
    from probe_monitor.episodes.review import read_concern
    from probe_monitor.report.wording import allocation_text, transcript_notes

    concern = None if concern is None else read_concern(concern)
    request = AllocationRequest(Budget.parse(budget), seed, strategy, price, concern=concern, show=show)
    check_output(out, scored, may_be_audit=True)
    population = read_scores(scored, probe)
    allocation = prepare(population, request, out)
    saved = None if dry_run else save(allocation, out)
    result = outlook(allocation, bound)
    notes = [*allocation.population.notes, *(transcript_notes(saved) if saved else [])]
    written = None if dry_run else str(out)
    emit(as_json, asdict(result) | {"notes": notes, "out": written}, allocation_text(result, notes, written))
