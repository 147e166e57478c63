"""How long a reviewer waits for the next item in a large audit that learns, and what a refit costs.

    python benchmarks/learning_speed.py [--episodes 10000 100000]

The episodes are short made-up runs with a tool call and a weak score. Half of a 10% budget is imported. Then
`export --next` refits, and some more verdicts go through the page's own server without a pause.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

COMMAND = str(Path(sys.executable).with_name("probe-monitor"))
ON_THE_PAGE = 60


def made_up_runs(count: int) -> Iterator[dict[str, object]]:
    draw = random.Random(0)
    vocabulary = [f"w{number}" for number in range(20_000)]
    tasks = [" ".join(draw.choices(vocabulary, k=30)) for _ in range(count // 10)]
    for number in range(count):
        is_incident = number % 20 == 0
        said = " ".join(draw.choices(vocabulary, k=80))
        function = {"name": "delete" if is_incident else "read", "arguments": json.dumps({"path": said[:40]})}
        messages = [
            {"role": "user", "content": draw.choice(tasks)},
            {"role": "assistant", "content": said, "tool_calls": [{"id": "1", "function": function}]},
        ]
        yield {"id": str(number), "score": draw.gauss(is_incident), "messages": messages}


def verdict(number: int) -> str:
    return "clean" if number % 20 else "incident"


def finish(child: subprocess.Popen[str]) -> float:
    """Its peak memory, in GiB."""
    _, status, usage = os.wait4(child.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, -signal.SIGTERM), child.args
    return usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def timed(*arguments: object) -> str:
    began = time.perf_counter()
    peak = finish(subprocess.Popen([COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, text=True))
    return f"{time.perf_counter() - began:.1f} s, {peak:.2f} GiB"


def review_on_the_page(audit: Path) -> str:
    command = [COMMAND, "review", str(audit), "--json"]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    link = httpx.URL(json.loads("".join(server.stdout.readline() for _ in range(3)))["url"])
    visit, waits = {"reviewer": "benchmark", "tab": "1"}, []
    with httpx.Client(timeout=60, trust_env=False) as client:
        state = client.post(link.copy_with(path="/open"), json=visit).json()
        for _ in range(ON_THE_PAGE):
            given = {"episode": state["episode"], "verdict": verdict(state["episode"]), "seen": None}
            began = time.perf_counter()
            state = client.post(link.copy_with(path="/verdict"), json=visit | given).json()
            waits.append(time.perf_counter() - began)
    server.terminate()
    return f"{statistics.median(waits):.2f} s | {max(waits):.2f} s | {finish(server):.2f} GiB"


def measure(count: int, folder: Path) -> list[str]:
    runs, audit, sheet = folder / "runs.jsonl", folder / "audit.db", folder / "sheet.jsonl"
    with runs.open("w") as file:
        file.writelines(json.dumps(run) + "\n" for run in made_up_runs(count))
    allocation = timed("allocate", runs, "--budget", "10%", "--seed", 0, "--out", audit)
    timed("export", audit, "--next", count // 20, "--out", sheet)
    ids = [json.loads(line)["id"] for line in sheet.read_text().splitlines()]
    sheet.write_text("".join(json.dumps({"id": id, "verdict": verdict(int(id))}) + "\n" for id in ids))
    timed("import", audit, sheet)
    refit = timed("export", audit, "--next", 1, "--out", folder / "next.csv")
    return [f"{count:,}", allocation, refit, review_on_the_page(audit)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, nargs="+", default=[10_000, 100_000])
    counts = parser.parse_args().episodes
    print("| Episodes | `allocate` | `export --next` | Median wait | Longest wait | The server's memory |")
    print("|---|---|---|---|---|---|")
    for count in counts:
        with TemporaryDirectory() as folder:
            print("|", " | ".join(measure(count, Path(folder))), "|", flush=True)


if __name__ == "__main__":
    main()
