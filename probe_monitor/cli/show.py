"""`probe-monitor show`"""

import click

from probe_monitor.cli.common import emit, json_option
from probe_monitor.cli.labelled import card_json
from probe_monitor.files.outputs import check_output


@click.command("show")
@click.argument("probe", metavar="P.onnx")
@click.option("--out", metavar="PAGE.html", help="Also write the card as a page with plots.")
@json_option
def command(probe: str, out: str | None, as_json: bool) -> None:
    """Print a probe's card: what it reads, and how well it did."""
    from probe_monitor.probes.runtime import load_probe
    from probe_monitor.report.evaluation import evaluation_page
    from probe_monitor.report.evaluation_text import card_text
    from probe_monitor.report.page import write_page

    check_output(out, [probe], suffix=".html")
    file = load_probe(probe)
    if out:
        write_page(out, evaluation_page(file.name, file.card))
    emit(as_json, card_json(file.card) | {"hash": file.hash}, card_text(file.name, file.card))
