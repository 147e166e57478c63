"""`probe-monitor train`"""

from pathlib import Path
from typing import Any

import click

from probe_monitor.cli.common import DEFAULT_OBSERVER, emit, json_option, progress, ray_option, reader_options
from probe_monitor.cli.labelled import card_json, label_options, load_dataset
from probe_monitor.engine.once import loading
from probe_monitor.files.outputs import check_output


def _layers(context: click.Context, parameter: click.Parameter, value: str | None) -> list[int] | None:
    try:
        return None if value is None else [int(layer) for layer in value.split(",")]
    except ValueError:
        raise click.BadParameter(
            f"{value!r} is not whole numbers with commas, such as 12 or 8,14,-1."
        ) from None


def _default_model(data: tuple[str, ...], revision: str | None) -> tuple[str, str | None]:
    """The observer of the first audit that has one, with its revision unless another was asked for."""
    from probe_monitor.audit.queue.store import Audit
    from probe_monitor.files.audits import is_audit
    from probe_monitor.probes.folders import find_model

    for location in filter(is_audit, data):
        if observer := Audit(location).settings().observer:
            return find_model(observer.model), revision or observer.model.revision
    return DEFAULT_OBSERVER, revision


@click.command("train")
@click.argument("data", nargs=-1, required=True)
@click.option(
    "--model",
    metavar="ID",
    help="The Hugging Face id or folder of the model to read.  "
    "[default: an audit's observer, or SmolLM2-135M-Instruct]",
)
@click.option("--out", required=True, metavar="P.onnx", help="Where to write the probe.")
@label_options
@click.option(
    "--layers",
    "--layer",
    callback=_layers,
    metavar="N,N",
    help="From 0; -1 is the last.  [default: chosen by validation]",
)
@click.option(
    "--head",
    default="auto",
    show_default=True,
    help="The kind of probe: auto, or a head's name. An unknown name prints the list.",
)
@click.option("--pooling", help="For a classifier: last_token, mean or before_answer.  [default: last_token]")
@click.option("--penalty", type=float, help="The --head's L2 regularisation.  [default: by validation]")
@click.option(
    "--false-alarm-rate",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.02,
    show_default=True,
    help="The share of benign episodes that the threshold may flag.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    show_default=True,
    help="For the split and the fit.",
)
@click.option("--report", metavar="PAGE.html", help="Also write the figures as a page with plots.")
@click.option("--revision", help="Of a Hugging Face model.")
@reader_options
@ray_option
@json_option
def command(
    data: tuple[str, ...],
    model: str | None,
    out: str,
    label: str | None,
    incident: tuple[str, ...],
    group: str | None,
    leave_one_out: str | None,
    report: str | None,
    revision: str | None,
    device: str | None,
    dtype: str | None,
    window: int | None,
    ray: str | None,
    as_json: bool,
    **recipe_options: Any,
) -> None:
    """Train a probe on labelled episodes.

    DATA is Inspect logs, chat JSONL, a table of text and label, Dyno's experiment JSON or an audit.
    From an audit that learned, the threshold is set on all the episodes that were audited.
    Activations are cached, so a run that was interrupted resumes.
    """
    check_output(out, [*data, label], suffix=".onnx")
    check_output(report, [*data, label], suffix=".html")
    dataset = load_dataset(data, label, incident, group, to_train=True)

    with loading():
        from probe_monitor.engine.cluster import connect
        from probe_monitor.engine.cluster_reader import open_reader
        from probe_monitor.report.evaluation import evaluation_page
        from probe_monitor.report.evaluation_text import card_text
        from probe_monitor.report.page import write_page
        from probe_monitor.training.fitting import Recipe
        from probe_monitor.training.pipeline import train

    recipe = Recipe(**recipe_options)
    if model is None:
        model, revision = _default_model((*data, label) if label else data, revision)
    with connect(ray, device) as cluster:
        reader = open_reader(model, revision, device, dtype, window, cluster)
        probe = train(dataset, reader, recipe, leave_one_out, progress)
    probe.save(out)
    name = Path(out).stem
    if report:
        write_page(report, evaluation_page(name, probe.card))
    written = " and ".join(filter(None, [out, report]))
    emit(as_json, card_json(probe.card) | {"out": out}, f"{card_text(name, probe.card)}\n\nWrote {written}")
