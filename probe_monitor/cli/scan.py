"""`probe-monitor scan`."""

from pathlib import Path

import click

from probe_monitor.cli.common import emit, json_option, progress, ray_option, reader_options
from probe_monitor.files.outputs import check_output


@click.command("scan", short_help="Score finished transcripts from any model.")
@click.argument("data", nargs=-1, required=True)
@click.option("--probe", required=True, help="The probe's ONNX file.")
@click.option("--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="JSONL to write.")
@click.option(
    "--overwrite", is_flag=True, help="Replace scores in --out that are of other data or another probe."
)
@click.option("--model", help="Where the probe's model is.  [default: where its card says]")
@reader_options
@ray_option
@json_option
def command(
    data: tuple[str, ...],
    probe: str,
    out: Path,
    overwrite: bool,
    model: str | None,
    device: str | None,
    dtype: str | None,
    window: int | None,
    ray: str | None,
    as_json: bool,
) -> None:
    """Score finished transcripts from any model, and write a row for each episode.

    DATA is Inspect logs (files, folders or URLs), chat JSONL, or a table of text. After an interruption,
    run the same command again to carry on.
    """
    from probe_monitor.engine.cluster import connect
    from probe_monitor.episodes.read.inputs import read_episodes
    from probe_monitor.probes.runtime import load_probe
    from probe_monitor.scoring.observer import Observer
    from probe_monitor.scoring.scan import check_data, scan

    check_output(out, [*data, probe])
    loaded, observer = load_probe(probe), Observer(model, device, dtype, window)
    total = check_data(read_episodes(data), loaded, observer, out if out.exists() and not overwrite else None)
    with connect(ray, device) as cluster, progress("Scoring", total) as advance:
        summary = scan(read_episodes(data), loaded, observer, out, advance, cluster)

    unscored = summary.unscored.total()
    lines = [
        f"Scored {summary.episodes - unscored:,} of {summary.episodes:,} episodes with {loaded.name}, "
        f"and flagged {summary.flagged:,}."
    ]
    if summary.resumed:
        lines.append(f"{summary.resumed:,} came from an earlier run.")
    lines += [f"{count:,} unscored: {reason}." for reason, count in summary.unscored.most_common(5)]
    lines.append(f"Wrote {out}. Next: probe-monitor allocate {out} --budget 5% --out audit.db")
    result = {
        "out": str(out),
        "probe": loaded.name,
        "episodes": summary.episodes,
        "scored": summary.episodes - unscored,
        "flagged": summary.flagged,
        "unscored": unscored,
        "unscored_reasons": dict(summary.unscored),
        "resumed": summary.resumed,
    }
    emit(as_json, result, "\n".join(lines))
