"""`probe-monitor scan`."""

from pathlib import Path

import click

from probe_monitor.cli.common import (
    emit,
    json_option,
    progress,
    ray_option,
    reader_options,
    refuse_overwriting,
)


@click.command("scan", short_help="Score finished transcripts from any model.")
@click.argument("data", nargs=-1, required=True)
@click.option("--probe", required=True, help="The probe's ONNX file.")
@click.option("--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="JSONL to write.")
@click.option("--model", help="Where the probe's model is.  [default: where its card says]")
@reader_options
@ray_option
@json_option
def command(
    data: tuple[str, ...],
    probe: str,
    out: Path,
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
    from probe_monitor.harness.data import read_data
    from probe_monitor.harness.observer import Observer
    from probe_monitor.harness.scanning import count_episodes, scan
    from probe_monitor.probes.runtime import load_probe

    refuse_overwriting(out, [*data, probe])
    loaded, observer = load_probe(probe), Observer(model, device, dtype, window)
    total = count_episodes(read_data(data))
    with connect(ray, device) as cluster, progress("Scoring", total) as advance:
        summary = scan(read_data(data), loaded, observer, out, advance, cluster)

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
