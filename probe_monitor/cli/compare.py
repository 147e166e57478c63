"""`probe-monitor compare`"""

from dataclasses import asdict
from pathlib import Path

import click

from probe_monitor.cli.common import emit, json_option
from probe_monitor.files.outputs import check_output


@click.command("compare", short_help="Back-test the strategies against random, where labels are known.")
@click.argument("scored", nargs=-1, required=True)
@click.option(
    "--label", default="label", show_default=True, help="The scorer, column or field with the truth."
)
@click.option(
    "--incident",
    multiple=True,
    help="A value of the label that is an incident, if not 1, true or I. A scorer of numbers needs it.",
)
@click.option("--probe", metavar="NAME", help="Whose scores to take, where a log holds several probes'.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Also write an HTML page.")
@json_option
def command(
    scored: tuple[str, ...],
    label: str,
    incident: tuple[str, ...],
    probe: str | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Show what each strategy would have found at every budget, beside random, length and an oracle.

    SCORED is scored Inspect logs, the output of `scan`, or a table with the columns id, score and the label.
    An audit among them gives its verdicts, which win over the label.
    """
    from probe_monitor.audit.backtest import backtest, labelled
    from probe_monitor.audit.in_memory import word_ranker
    from probe_monitor.audit.queue.costs import natural_unit, review_costs
    from probe_monitor.audit.queue.store import Audit
    from probe_monitor.episodes.read.inputs import read_scores
    from probe_monitor.files.audits import is_audit
    from probe_monitor.report.comparison import comparison_page, comparison_text
    from probe_monitor.report.page import write_page

    if out:
        check_output(out, scored)
    audits = [location for location in scored if is_audit(location)]
    verdicts = {item.id: item.verdict for audit in audits for item in Audit(audit).items() if item.verdict}
    others = [location for location in scored if location not in audits]
    population, incidents = labelled(read_scores(others or audits, probe), label, incident, verdicts)
    unit, notes = natural_unit(population), list(population.notes)
    scores, spread, lengths = (
        population.column("risk"),
        population.column("spread"),
        population.column("tokens"),
    )
    ranker = None
    if population.has_transcripts:
        indices = {episode.id: index for index, episode in enumerate(population.episodes)}
        fetched = ((indices[episode.id], episode) for episode in population.fetch(population.episodes))
        ranker = word_ranker(fetched, len(indices), population.score_columns())
    result = backtest(scores, incidents, review_costs(population, unit), spread, lengths, ranker=ranker)
    if out:
        write_page(out, comparison_page(result, unit, notes))
    text = "\n".join([comparison_text(result, unit), "", *notes, *([f"Wrote {out}."] if out else [])])
    emit(as_json, asdict(result) | {"unit": unit, "notes": notes, "out": out and str(out)}, text)
