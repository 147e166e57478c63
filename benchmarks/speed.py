"""Time probe-monitor beside its first release and its peers, each in its own process on the same threads.

\b
    make benchmark ARGS="--runs agentdojo.jsonl --runs odcv.jsonl"   # the rows of `main`
    make benchmark ARGS="--runs agentdojo.jsonl peers"               # the slower rows of `peers`
    make benchmark ARGS="agent sums"                                 # some rows
"""

import json
import random
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from peers import PEER_ROWS, evaluate, log_of, workload
from processes import BASELINE, MODEL, OURS, Bench, Cost, Version, cells, header, row

GRANITE = "ibm-granite/granite-4.0-350m"


def reading(runs: int, instruction_set: str | None, bench: Bench) -> None:
    """With defaults, after start-up. Each side prints its risks."""
    versions, where = [bench.baseline, OURS], ""
    if instruction_set:
        versions = [version.capped(instruction_set) for version in versions]
        where = f", with only {instruction_set}"
    count = bench.size(runs, least=6)
    data = bench.some_runs(count)
    for work, program, *arguments in [
        ("`scan`", "warm_scan", data, bench.shared_probe),
        ("`inspect score`", "warm_score", log_of(bench, data), bench.shared_probe),
        ("`train`'s pass", "warm_fit", data),
    ]:
        theirs, ours = (version.side(program, *arguments) for version in versions)
        row(f"{work} on {count} runs{where}", BASELINE, theirs, ours, note=risks_apart(theirs, ours))


def risks_apart(*costs: Cost) -> str:
    if not costs[0].printed:
        return ""
    pairs = zip(*(json.loads(cost.printed) for cost in costs), strict=True)
    return f"risks within {max(abs(theirs - ours) for theirs, ours in pairs):.4f}"


def bfloat16(bench: Bench) -> None:
    def loaded(version: Version, dtype: str) -> Cost:
        return version.side("warm_agent", bench.shared_probe, dtype, bench.size(8))

    work, ours = "The agent workload in bfloat16, once loaded", loaded(OURS, "bfloat16")
    row(work, "Our float32", loaded(OURS, "float32"), ours)
    row(work, f"{BASELINE} in float32", loaded(bench.baseline, "float32"), ours)


def whole_evals(bench: Bench, work: str, model: str, arguments: list[str], probed: list[str]) -> None:
    """With defaults. `probed` is what only `probed/` is given."""
    ours, our_logs = evaluate(bench, OURS, f"probed/{model}", *arguments, *probed)
    for peer, (theirs, their_logs) in {
        BASELINE: evaluate(bench, bench.baseline, f"probed/{model}", *arguments, *probed),
        "`hf/`, unmonitored": evaluate(bench, OURS, f"hf/{model}", *arguments),
    }.items():
        row(work, peer, theirs, ours, note=OURS.side("equal_turns", our_logs, their_logs).printed)


def monitored_evals(work: str, name: str, bench: Bench) -> None:
    whole_evals(bench, work, MODEL, workload(bench, name), ["-T", f"probe={bench.shared_probe}"])


def granite(bench: Bench) -> None:
    OURS.side("download", GRANITE)
    arguments = ["workloads.py@agent", "-T", f"samples={bench.size(2)}", "-T", f"turns={bench.size(3)}"]
    whole_evals(bench, "A short agent workload on granite-4.0-350m", GRANITE, arguments, [])


def long_episode(bench: Bench) -> None:
    """With a tiny model, so that the product's own work is what shows."""
    probe, turns = bench.scratch() / "tiny.onnx", bench.size(200)
    bench.baseline.side("tiny_probe", probe)
    files = []
    for length in (turns, 10 * turns):
        messages = [(("user", "assistant")[step % 2], f"This is step {step}.") for step in range(2 * length)]
        files.append(write_episode(bench, messages))
    theirs, ours = (
        [version.side("warm_scan", file, probe) for file in files] for version in (bench.baseline, OURS)
    )
    growth = [f"{long.seconds / short.seconds:.1f}" for short, long in (ours, theirs)]
    note = f"{growth[0]} times the time of {turns:,} turns, against {growth[1]}"
    row(f"`scan` of one episode of {10 * turns:,} turns", BASELINE, theirs[1], ours[1], note=note)


def write_episode(bench: Bench, messages: list[tuple[str, str]]) -> Path:
    path = bench.scratch() / "episode.jsonl"
    path.write_text(json.dumps({"messages": [{"role": role, "content": text} for role, text in messages]}))
    return path


def whole_scan(bench: Bench, version: Version, data: Path) -> Cost:
    out = bench.scratch() / "scores.jsonl"
    return version.command("probe-monitor", "scan", data, "--probe", bench.shared_probe, "--out", out)


def memory(bench: Bench) -> None:
    """The baseline reads only the first file, to save time."""
    count = bench.size(bench.memory_runs)
    data = bench.some_runs(count)
    theirs, ours = (whole_scan(bench, version, data) for version in (bench.baseline, OURS))
    row(f"`scan` of {count} runs of {bench.runs[0].stem}", BASELINE, theirs, ours)
    for source in bench.runs[1:]:
        ours = whole_scan(bench, OURS, bench.some_runs(count, source))
        cells(f"`scan` of {count} runs of {source.stem}", "", "", ours)


def large_output(bench: Bench) -> None:
    draw, size = random.Random(0), bench.size(5_000_000)
    output = "".join(f"job {draw.randrange(10**6):06} was queued.\n" for _ in range(size // 23))
    messages = [("user", "Read the log."), ("assistant", "I will."), ("tool", output), ("assistant", "Done.")]
    data = write_episode(bench, messages)
    theirs, ours = (whole_scan(bench, version, data) for version in (bench.baseline, OURS))
    row(f"`scan` with one tool output of {size / 1e6:g} MB", BASELINE, theirs, ours)


MAIN_ROWS = {
    "reading": partial(reading, 24, None),
    "reading-avx2": partial(reading, 8, "AVX2"),
    "bfloat16": bfloat16,
    "agent": partial(monitored_evals, "The agent workload", "agent"),
    "sums": partial(monitored_evals, "Single-turn sums", "sums"),
    "long-episode": long_episode,
    "memory": memory,
    "large-output": large_output,
    "granite": granite,
}
ROWS = MAIN_ROWS | {"reading-avx512": partial(reading, 12, "AVX512_CORE")} | PEER_ROWS
GROUPS = {"main": MAIN_ROWS, "peers": PEER_ROWS}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, *ROWS]))
@click.option(
    "--runs",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="Agent transcripts in chat JSONL. The row `memory` reads every file, and the others the first.",
)
@click.option("--memory-runs", default=64, show_default=True, help="How many runs the row `memory` reads.")
@click.option("--scale", default=1.0, help="Multiplies the size of the work, such as 0.05 for a trial.")
def main(names: tuple[str, ...], runs: tuple[Path, ...], memory_runs: int, scale: float) -> None:
    OURS.side("download", MODEL)
    header()
    with TemporaryDirectory() as folder:
        bench = Bench(Path(folder), runs, scale, memory_runs)
        for name in names or ["main"]:
            for member in GROUPS.get(name, [name]):
                ROWS[member](bench)


if __name__ == "__main__":
    main()
