"""Time `allocate` on scores in memory, and the command on a scored log, at two sizes each.

    python benchmarks/audit_speed.py [--episodes 10000]

The log repeats the samples of a small run with a mock model. Each has two turns with traces and a tool call.
"""

import argparse
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from probe_monitor import allocate

TESTS = Path(__file__).parents[1] / "tests"


def write_large_log(path: str, episodes: int) -> None:
    from inspect_ai.log import read_eval_log, write_eval_log

    sys.path.insert(0, str(TESTS))
    from support.scored_logs import write_log

    log = read_eval_log(write_log(Path(path).with_name("small"), samples=20, display="none"))
    small, log.reductions = log.samples, None
    log.samples = [
        small[n % 20].model_copy(update={"id": n, "uuid": uuid.uuid4().hex}) for n in range(episodes)
    ]
    write_eval_log(log, path)


def time_command(*arguments: str) -> str:
    start = time.perf_counter()
    command = [sys.executable, "-c", "from probe_monitor.cli.main import main; main()", *arguments]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return f"{time.perf_counter() - start:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {megabytes:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--write-log", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write_log:
        return write_large_log(arguments.write_log, arguments.episodes)

    print("| Work | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|")
    with TemporaryDirectory() as folder:
        for size in (arguments.episodes // 10, arguments.episodes):
            log, audit = f"{folder}/{size}.eval", f"{folder}/{size}.db"
            # In a process of its own, since a child's peak memory starts at its parent's.
            subprocess.run(
                [sys.executable, __file__, "--episodes", str(size), "--write-log", log], check=True
            )
            figures = time_command("allocate", log, "--budget", "5%", "--out", audit)
            print(f"| {size:,} episodes from a log to a 5% queue | {figures} |", flush=True)
    for size in (100_000, 1_000_000):
        scores, costs = np.random.default_rng(0).random((2, size))
        for name, given in (("scores", None), ("scores with costs", costs)):
            start, cpu = time.perf_counter(), time.process_time()
            len(allocate(scores, "5%", given).selected)
            took = f"{time.perf_counter() - start:.2f} | {time.process_time() - cpu:.2f}"
            print(f"| `allocate` on {size:,} {name} | {took} | |", flush=True)
    return None


if __name__ == "__main__":
    main()
