"""Time probe-monitor and its peers in one run, each in its own process, in float32 on the same threads.

    make benchmark ARGS="--runs agentdojo.jsonl"     # every row
    make benchmark ARGS="agent sums"                 # some rows

The rows `train`, `scan` and `score` read agent transcripts in chat JSONL from --runs.
"""

import json
import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click

HERE, BIN = Path(__file__).resolve().parent, Path(sys.executable).parent
MODEL, PROBE = "HuggingFaceTB/SmolLM2-135M-Instruct", str(HERE.parent / "exports/hijack.onnx")
RUNS = 48


@dataclass(frozen=True)
class Cost:
    seconds: float
    gibibytes: float
    printed: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.gibibytes:.1f} GiB"


def command(folder: Path, program: str, *arguments: object) -> Cost:
    """A whole process, with empty caches. This one stays small, since a child's peak starts at its size."""
    with TemporaryDirectory(dir=folder) as cache:
        private = {"PROBE_MONITOR_CACHE": cache, "LMPROBE_CACHE_DIR": cache, "INSPECT_DISPLAY": "none"}
        with open(folder / "out", "w+") as out, open(folder / "errors", "w+") as errors:
            began = time.perf_counter()
            words = [BIN / program, *map(str, arguments)]
            child = subprocess.Popen(words, cwd=HERE, env=os.environ | private, stdout=out, stderr=errors)
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - began
    if status:
        raise click.ClickException(f"{words} failed:\n{(folder / 'errors').read_text()[-3000:]}")
    unit = 2**30 if sys.platform == "darwin" else 2**20
    return Cost(seconds, usage.ru_maxrss / unit, (folder / "out").read_text().strip())


def side(folder: Path, name: str, *arguments: object) -> Cost:
    """A program in `sides.py`, which times its own work and prints that last."""
    cost = command(folder, "python", "sides.py", name, *arguments)
    *printed, seconds = cost.printed.splitlines()
    return Cost(float(seconds), cost.gibibytes, "\n".join(printed))


def row(work: str, peer: str, theirs: Cost, ours: Cost, floor: float | None = None, note: str = "") -> None:
    distance = f"{ours.seconds / floor:.1f} x {floor:.1f} s" if floor else ""
    cells = [work, peer, theirs, ours, f"{theirs.seconds / ours.seconds:.1f}", distance, note]
    click.echo(f"| {' | '.join(map(str, cells))} |")


def evals(work: str, arguments: list[str], folder: Path, runs: Path | None) -> None:
    def run(provider: str, *extra: str) -> tuple[Cost, Path]:
        logs = folder / provider
        options = ["--model", f"{provider}/{MODEL}", "-M", "dtype=float32", "-M", "do_sample=false"]
        return command(folder, "inspect", "eval", *arguments, *options, *extra, "--log-dir", logs), logs

    (ours, our_logs), (theirs, their_logs) = run("probed", "-T", f"probe={PROBE}"), run("hf")
    checked = side(folder, "compare_logs", our_logs, their_logs)
    row(work, "`hf/`, unmonitored", theirs, ours, checked.seconds, checked.printed)


def probe_cost(folder: Path, runs: Path | None) -> None:
    for name, (seconds, inside) in (found := json.loads(side(folder, "probe_cost").printed)).items():
        if name != "none":
            cost = f"{seconds:.2f} s, of which {inside / seconds:.1%} in the probe"
            click.echo(
                f"| The agent workload with {name} | No probe | {found['none'][0]:.2f} s | {cost} | | | |"
            )


def prompts(folder: Path, runs: Path | None) -> None:
    theirs, ours = side(folder, "undercurrent"), side(folder, "score_prompts")
    note = f"{ours.printed} scores against {theirs.printed}"
    row("16 prompts scored token by token", "undercurrent", theirs, ours, note=note)


def some_runs(folder: Path, runs: Path) -> Path:
    chosen = random.Random(0).sample(runs.read_text().splitlines(), RUNS)
    (folder / "runs.jsonl").write_text("\n".join(chosen))
    return folder / "runs.jsonl"


@cache
def reading_floor(runs: Path) -> float:
    with TemporaryDirectory() as folder:
        return side(Path(folder), "reading_floor", some_runs(Path(folder), runs)).seconds


@cache
def full_pass(runs: Path) -> Cost:
    with TemporaryDirectory() as name:
        return command(Path(name), "python", "sides.py", "full_pass", some_runs(Path(name), runs))


def train(folder: Path, runs: Path | None) -> None:
    data = some_runs(folder, runs)
    theirs, ours = side(folder, "lmprobe", data), side(folder, "fit", data)
    row(f"Training on {RUNS} runs", "lmprobe", theirs, ours, reading_floor(runs))


def middle_probe(folder: Path) -> Path:
    side(folder, "middle_probe", folder / "middle.onnx")
    return folder / "middle.onnx"


def scan(folder: Path, runs: Path | None) -> None:
    data, probe = some_runs(folder, runs), middle_probe(folder)
    ours = command(folder, "probe-monitor", "scan", data, "--probe", probe, "--out", folder / "scores.jsonl")
    row(f"`scan` of {RUNS} runs", "A full forward pass", full_pass(runs), ours, reading_floor(runs))


def score(folder: Path, runs: Path | None) -> None:
    replay = ["../tasks/replay.py", "-T", f"data={some_runs(folder, runs)}", "-T", "probe=none"]
    command(folder, "inspect", "eval", *replay, "--log-dir", folder)
    scorer = [
        "--scorer",
        "probe_monitor/probe_scorer",
        "-S",
        f"probe={middle_probe(folder)}",
        "--model",
        "none",
    ]
    ours = command(
        folder, "inspect", "score", *folder.glob("*.eval"), *scorer, "--action", "append", "--overwrite"
    )
    row(f"`inspect score` of {RUNS} runs", "A full forward pass", full_pass(runs), ours, reading_floor(runs))


def observed(folder: Path, runs: Path | None) -> None:
    theirs, ours = side(folder, "turn_30", "afresh"), side(folder, "turn_30", "in-turn")
    row("`observed/`, on turn 30", "Reading it afresh", theirs, ours)


def start_up(folder: Path, runs: Path | None) -> None:
    help = median(command(folder, "probe-monitor", "--help").seconds for _ in range(5))
    added = median(side(folder, "entry_point").seconds for _ in range(5))
    click.echo(f"| `probe-monitor --help` | | | {help:.2f} s | | | |")
    click.echo(f"| What the entry point adds to `inspect eval` | | | {added:.3f} s | | | |")


ROWS = {
    "agent": partial(evals, "The agent workload", ["workloads.py@agent"]),
    "12-turns": partial(evals, "The same at 12 turns", ["workloads.py@agent", "-T", "turns=12"]),
    "one-at-a-time": partial(
        evals, "The same, a sample at a time", ["workloads.py@agent", "--max-samples=1"]
    ),
    "sums": partial(evals, "256 single-turn sums", ["workloads.py@sums"]),
    "probe-cost": probe_cost,
    "prompts": prompts,
    "train": train,
    "scan": scan,
    "score": score,
    "observed": observed,
    "start-up": start_up,
}


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--runs", type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path))
def main(rows: tuple[str, ...], runs: Path | None) -> None:
    if runs is None and {"train", "scan", "score"} & set(rows or ROWS):
        raise click.UsageError(
            "The rows train, scan and score need agent transcripts. Give them with --runs."
        )
    click.echo(
        "| Work | Peer | Theirs | Ours | Speed-up | Over the floor | Check |" + "\n" + "|---" * 7 + "|"
    )
    for name in rows or ROWS:
        with TemporaryDirectory() as folder:
            ROWS[name](Path(folder), runs)


if __name__ == "__main__":
    main()
