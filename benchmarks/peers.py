"""The slower rows of `speed.py`: against other tools, and against doing the same work plainly."""

import json
from functools import cache, partial
from pathlib import Path
from statistics import median

from processes import MODEL, OURS, PROBE, Bench, Cost, Version, cells, row

RUNS = 48


def evaluate(bench: Bench, version: Version, model: str, *arguments: str) -> tuple[Cost, Path]:
    """A whole greedy `inspect eval`, and the folder of its log."""
    logs = bench.scratch()
    options = ["--model", model, "-M", "do_sample=false", "--log-dir", logs]
    return version.command("inspect", "eval", *arguments, *options), logs


def workload(bench: Bench, name: str) -> list[str]:
    samples = bench.size({"agent": 8, "sums": 256}[name])
    return [f"workloads.py@{name}", "-T", f"samples={samples}"]


def in_float32(work: str, name: str, extra: list[str], bench: Bench) -> None:
    arguments = [*workload(bench, name), *extra, "-M", "dtype=float32"]
    ours, our_logs = evaluate(bench, OURS, f"probed/{MODEL}", *arguments, "-T", f"probe={PROBE}")
    theirs, their_logs = evaluate(bench, OURS, f"hf/{MODEL}", *arguments)
    floor, note = OURS.side("generation_floor", our_logs), OURS.side("equal_turns", our_logs, their_logs)
    row(f"{work}, in float32", "`hf/`, unmonitored", theirs, ours, floor.seconds, note.printed)


def probe_cost(bench: Bench) -> None:
    found = json.loads(OURS.side("probe_cost").printed)
    unprobed, _ = found.pop("none")
    for name, (seconds, inside) in found.items():
        cost = f"{seconds:.2f} s, of which {inside / seconds:.1%} in the probe"
        cells(f"The agent workload with {name}", "No probe", f"{unprobed:.2f} s", cost)


def prompts(bench: Bench) -> None:
    theirs, ours = OURS.side("undercurrent"), OURS.side("score_prompts")
    note = f"{ours.printed} scores against {theirs.printed}"
    row("16 prompts scored token by token", "undercurrent", theirs, ours, note=note)


@cache
def runs_and_floor(bench: Bench) -> tuple[Path, int, float]:
    count = bench.size(RUNS, least=6)
    runs = bench.some_runs(count)
    return runs, count, OURS.side("reading_floor", runs).seconds


@cache
def full_pass(runs: Path) -> Cost:
    return OURS.command("python", "sides.py", "full_pass", runs)


def train(bench: Bench) -> None:
    runs, count, floor = runs_and_floor(bench)
    row(f"Training on {count} runs", "lmprobe", OURS.side("lmprobe", runs), OURS.side("fit", runs), floor)


@cache
def middle_probe(bench: Bench) -> Path:
    OURS.side("middle_probe", path := bench.scratch() / "middle.onnx")
    return path


def scan(bench: Bench) -> None:
    runs, count, floor = runs_and_floor(bench)
    out = bench.scratch() / "scores.jsonl"
    ours = OURS.command("probe-monitor", "scan", runs, "--probe", middle_probe(bench), "--out", out)
    row(f"`scan` of {count} runs", "A full forward pass", full_pass(runs), ours, floor)


def log_of(bench: Bench, runs: Path) -> Path:
    """The runs as an Inspect log that has no scores."""
    folder = bench.scratch()
    replay = ["../tasks/replay.py", "-T", f"data={runs}", "-T", "probe=none"]
    OURS.command("inspect", "eval", *replay, "--log-dir", folder)
    return next(folder.glob("*.eval"))


def score(bench: Bench) -> None:
    runs, count, floor = runs_and_floor(bench)
    scorer = ["--scorer", "probe_monitor/probe_scorer", "-S", f"probe={middle_probe(bench)}"]
    options = ["--model", "none", "--action", "append", "--overwrite"]
    ours = OURS.command("inspect", "score", log_of(bench, runs), *scorer, *options)
    row(f"`inspect score` of {count} runs", "A full forward pass", full_pass(runs), ours, floor)


def observed(bench: Bench) -> None:
    theirs, ours = OURS.side("turn_30", "afresh"), OURS.side("turn_30", "in-turn")
    row("`observed/`, on turn 30", "Reading it afresh", theirs, ours)


def start_up(bench: Bench) -> None:
    help = median(OURS.command("probe-monitor", "--help").seconds for _ in range(5))
    added = median(OURS.side("entry_point").seconds for _ in range(5))
    cells("`probe-monitor --help`", "", "", f"{help:.2f} s")
    cells("What the entry point adds to `inspect eval`", "", "", f"{added:.3f} s")


PEER_ROWS = {
    "agent-float32": partial(in_float32, "The agent workload", "agent", []),
    "12-turns": partial(in_float32, "The same at 12 turns", "agent", ["-T", "turns=12"]),
    "one-at-a-time": partial(in_float32, "The same, a sample at a time", "agent", ["--max-samples=1"]),
    "sums-float32": partial(in_float32, "Single-turn sums", "sums", []),
    "probe-cost": probe_cost,
    "prompts": prompts,
    "train": train,
    "scan": scan,
    "score": score,
    "observed": observed,
    "start-up": start_up,
}
