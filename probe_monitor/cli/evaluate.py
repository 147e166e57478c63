"""`probe-monitor evaluate`"""

import click

from probe_monitor.cli.common import emit, json_option, progress, reader_options
from probe_monitor.cli.labelled import label_options, load_dataset
from probe_monitor.files.outputs import check_output


@click.command("evaluate")
@click.argument("data", nargs=-1, required=True)
@click.option("--probe", required=True, metavar="P.onnx", help="The probe to measure.")
@label_options
@click.option("--out", metavar="PAGE.html", help="Also write the figures as a page with plots.")
@click.option("--model", metavar="ID", help="Where the probe's model is, if not where its card says.")
@reader_options
@json_option
def command(
    data: tuple[str, ...],
    probe: str,
    label: str | None,
    incident: tuple[str, ...],
    group: str | None,
    leave_one_out: str | None,
    out: str | None,
    model: str | None,
    device: str | None,
    dtype: str | None,
    window: int | None,
    as_json: bool,
) -> None:
    """Measure a probe on labelled episodes, beside the controls.

    DATA is as for train.
    """
    from probe_monitor.probes.runtime import load_probe

    check_output(out, [*data, probe, label], suffix=".html")
    file = load_probe(probe)
    dataset = load_dataset(data, label, incident, group)

    from probe_monitor.engine.reader import Reader
    from probe_monitor.report.evaluation import evaluation_page
    from probe_monitor.report.evaluation_text import evaluation_text
    from probe_monitor.report.page import write_page
    from probe_monitor.training.pipeline import evaluate

    found = evaluate(
        dataset, Reader.for_probe(file, model, device, dtype, window), file, leave_one_out, progress
    )
    if out:
        write_page(out, evaluation_page(file.name, file.card, found))
    emit(as_json, found.model_dump(mode="json"), evaluation_text(found))
