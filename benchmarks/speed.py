"""Time monitored `probed/` against unmonitored `hf/`, each as a whole `inspect eval` command, in float32.

python benchmarks/speed.py agent agent-12-turns sums one-at-a-time
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
from inspect_ai.log import list_eval_logs, read_eval_log

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = {
    "agent": ["workloads.py@agent"],
    "agent-12-turns": ["workloads.py@agent", "-T", "turns=12"],
    "sums": ["workloads.py@sums"],
    "one-at-a-time": ["workloads.py@agent", "--max-samples", "1"],
}


def run(arguments: list[str]) -> tuple[float, float, list[str], int]:
    """Seconds, peak memory in GiB, every turn's text and the number of tokens generated."""
    with tempfile.TemporaryDirectory() as logs:
        command = [str(Path(sys.executable).with_name("inspect")), "eval", *arguments, "--log-dir", logs]
        command += ["-M", "dtype=float32", "-M", "do_sample=false", "--display", "none"]
        began = time.perf_counter()
        process = subprocess.Popen(command, cwd=ROOT / "benchmarks")
        usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - began
        log = read_eval_log(list_eval_logs(logs)[0])
    if log.status != "success" or not log.samples:
        raise click.ClickException(f"{' '.join(command)} failed: {log.error}")
    turns = [
        message.text for sample in log.samples for message in sample.messages if message.role == "assistant"
    ]
    tokens = sum(usage.output_tokens for usage in log.stats.model_usage.values())
    return seconds, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20), turns, tokens


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option(
    "--probe", default=ROOT / "exports/hijack.onnx", type=click.Path(exists=True, resolve_path=True)
)
def main(workloads: tuple[str, ...], model: str, probe: str) -> None:
    click.echo("| Workload | `hf/`, unmonitored | `probed/`, monitored | Speed-up | Tokens | Equal turns |")
    click.echo("|---|---|---|---|---|---|")
    for name in workloads or ["agent"]:
        ours = run([*WORKLOADS[name], "--model", f"probed/{model}", "-T", f"probe={probe}"])
        peer = run([*WORKLOADS[name], "--model", f"hf/{model}"])
        costs = " | ".join(f"{seconds:.1f} s, {memory:.1f} GiB" for seconds, memory, *_ in (peer, ours))
        equal = sum(first == second for first, second in zip(peer[2], ours[2], strict=True))
        click.echo(f"| {name} | {costs} | {peer[0] / ours[0]:.1f} | {ours[3]} | {equal} of {len(ours[2])} |")


if __name__ == "__main__":
    main()
