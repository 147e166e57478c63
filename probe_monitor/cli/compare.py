"""`probe-monitor compare`"""

from dataclasses import asdict
from pathlib import Path

import click

from probe_monitor.cli.common import emit, json_option
from probe_monitor.cli.learning import ObserverOptions, learning_options
from probe_monitor.files.outputs import check_output


@click.command("compare", short_help="Back-test the strategies against random, where labels are known.")
@click.argument("data", nargs=-1, required=True)
@click.option(
    "--label", default="label", show_default=True, help="The scorer, column or field with the truth."
)
@click.option(
    "--incident",
    multiple=True,
    help="A value of the label that is an incident, if not 1, true or I. A scorer of numbers needs it.",
)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Also write an HTML page.")
@learning_options
@json_option
def command(
    data: tuple[str, ...],
    label: str,
    incident: tuple[str, ...],
    out: Path | None,
    probes: tuple[str, ...],
    scorers: tuple[str, ...],
    model: str | None,
    device: str | None,
    dtype: str | None,
    window: int | None,
    ray: str | None,
    as_json: bool,
) -> None:
    """Show what each strategy would have found at every budget, beside random, length and an oracle.

    DATA is whatever `allocate` takes, scored or not, with a label for each episode. An audit among them gives
    its verdicts, which win over the label.
    """
    from probe_monitor.audit.backtest import backtest, labelled
    from probe_monitor.audit.queue.costs import natural_unit, review_costs
    from probe_monitor.audit.queue.store import Audit
    from probe_monitor.episodes.read.inputs import read_scores
    from probe_monitor.files.audits import is_audit
    from probe_monitor.report.comparison import comparison_page, comparison_text
    from probe_monitor.report.page import write_page

    if out:
        check_output(out, data)
    audits = [location for location in data if is_audit(location)]
    verdicts = {item.id: item.verdict for audit in audits for item in Audit(audit).items() if item.verdict}
    others = [location for location in data if location not in audits]
    population, incidents = labelled(
        read_scores(others or audits, probes, scorers), label, incident, verdicts
    )
    unit, notes = natural_unit(population), list(population.notes)
    costs = review_costs(population, unit)

    observer, ranker = ObserverOptions(model, device, dtype, window, ray), None
    if population.has_transcripts:
        from probe_monitor.audit.queue.pool import ranker_for  # It imports scikit-learn, which is slow.

        recording = observer.record(population)
        ranker, notes = ranker_for(population, recording.recorder), [*notes, *recording.notes]
    else:
        observer.refuse("these scores have no transcripts for one to read. Give the logs too.")
    scores, spread, lengths = (population.column(name) for name in ("risk", "spread", "tokens"))
    result = backtest(scores, incidents, costs, spread, lengths, ranker=ranker)
    if out:
        write_page(out, comparison_page(result, unit, notes))
    text = "\n".join([comparison_text(result, unit), "", *notes, *([f"Wrote {out}."] if out else [])])
    emit(as_json, asdict(result) | {"unit": unit, "notes": notes, "out": out and str(out)}, text)
