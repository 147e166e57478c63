"""Time each thing that users call at one size and at ten times that, to show what grows faster than the job.

    python benchmarks/growth.py [WORD ...]     # only the rows that hold one of the words

The model is tiny and random, so that the product's own work is what shows. All rows run in this process,
after a run that warms it up.
"""

import os
import random
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ["INSPECT_DISPLAY"] = "none"

from inspect_ai import eval, score
from inspect_ai.log import read_eval_log, write_eval_log
from workloads import agent, sums

from probe_monitor import Probe, ProbeEnsemble, probe_scorer

from support import audit_reviewer  # noqa: F401  registers the model
from support.agents import say, scripted
from support.labelled import chat_rows, run_json, sentence, sentences, write_rows
from support.models import save_tiny_model
from support.probes import save_linear_probe
from support.scored_logs import write_log

Job = Callable[[], object]
"""What is timed. Each function below prepares one of a given size in an empty folder."""


def tiny(folder: Path) -> tuple[str, str]:
    """A model that nothing has been cached for, and a probe for it."""
    model = save_tiny_model(folder / "model", seed=random.getrandbits(31), max_position_embeddings=65_536)
    return model, save_linear_probe(folder / "probe.onnx", model)


def probed(folder: Path, samples: int = 1, turns: int = 0, tokens: int = 16) -> Job:
    model, probe = tiny(folder)
    task = agent(samples, turns, probe=probe) if turns else sums(samples, probe=probe)
    endless = {"max_tokens": tokens, "logit_bias": {2: -100}}
    return partial(eval, task, model=f"probed/{model}", log_dir=str(folder), **endless)


def observed(folder: Path, samples: int = 1, turns: int = 0) -> Job:
    _, probe = tiny(folder)
    task = agent(samples, turns, probe=probe) if turns else sums(samples, probe=probe)
    return partial(eval, task, model=scripted(lambda *_: say("Noted.")), log_dir=str(folder))


def rescore(folder: Path, samples: int) -> Job:
    log = read_eval_log(write_log(folder, samples, scorers=[]))
    return partial(score, log, probe_scorer(tiny(folder)[1]), model="none/none", display="none")


def scan(folder: Path, episodes: int, turns: int = 3) -> Job:
    chance, roles = random.Random(0), ("user", "assistant") * turns
    rows = [{"messages": [{"role": r, "content": sentence(chance)} for r in roles]} for _ in range(episodes)]
    data = write_rows(folder / "runs.jsonl", rows)
    return partial(run_json, "scan", data, "--probe", tiny(folder)[1], "--out", folder / "scores.jsonl")


def many_logs(folder: Path, files: int) -> Path:
    log = read_eval_log(write_log(folder / "one", 10))
    for number in range(files):
        log.eval.eval_id = log.eval.task_id = f"copy{number}"
        for sample in log.samples:
            sample.uuid = f"{number}-{sample.id}"
        write_eval_log(log, str(folder / f"logs/{number}.eval"))
    shutil.rmtree(folder / "one")
    return folder / "logs"


def scan_logs(folder: Path, files: int) -> Job:
    logs = many_logs(folder, files)
    return partial(run_json, "scan", logs, "--probe", tiny(folder)[1], "--out", folder / "scores.jsonl")


def train(folder: Path, episodes: int) -> Job:
    data = write_rows(folder / "runs.jsonl", chat_rows(episodes))
    return partial(run_json, "train", data, "--model", tiny(folder)[0], "--out", folder / "new.onnx")


def evaluate(folder: Path, episodes: int) -> Job:
    data = write_rows(folder / "runs.jsonl", chat_rows(episodes))
    return partial(run_json, "evaluate", data, "--probe", tiny(folder)[1])


def ensemble(folder: Path, members: int) -> Job:
    probes = ProbeEnsemble.bootstrap(Probe(tiny(folder)[0]), n_resamples=members)
    return lambda: probes.fit(sentences(100, True), sentences(100, False)).save(folder / "new.onnx")


def allocate_logs(folder: Path, files: int) -> Job:
    return partial(run_json, "allocate", many_logs(folder, files), "--budget", "5%", "--out", folder / "a.db")


def table(folder: Path, rows: int) -> Path:
    chance = random.Random(0)
    lines = [f"run-{n},{chance.random():.4f},{int(chance.random() < 0.02)}\n" for n in range(rows)]
    (folder / "scores.csv").write_text("id,score,label\n" + "".join(lines))
    return folder / "scores.csv"


def allocate(folder: Path, rows: int) -> Job:
    return partial(run_json, "allocate", table(folder, rows), "--budget", "5%", "--out", folder / "a.db")


def compare(folder: Path, rows: int) -> Job:
    return partial(run_json, "compare", table(folder, rows), "--out", folder / "compare.html")


def on_queue(command: str, folder: Path, items: int) -> Job:
    run_json("allocate", many_logs(folder, items // 5), "--budget", items, "--out", folder / "a.db")
    review = partial(run_json, "review", folder / "a.db", "--model", "audit_reviewer/model")
    if command == "review":
        return review
    review()
    if command == "import":
        run_json("export", folder / "a.db", "--out", folder / "queue.csv")
        return partial(run_json, "import", folder / "a.db", folder / "queue.csv")
    return partial(run_json, command, folder / "a.db", "--out", folder / "page.html")


ROWS = [
    ("`probed/`", probed, "samples", 50),
    ("`probed/`", probed, "turns", 4),
    ("`probed/`", probed, "tokens", 400),
    ("`observed/`", observed, "samples", 50),
    ("`observed/`", observed, "turns", 20),
    ("`score`", rescore, "samples", 50),
    ("`scan`", scan, "episodes", 200),
    ("`scan`", partial(scan, episodes=4), "turns", 40),
    ("`scan`", scan_logs, "files", 10),
    ("`train`", train, "episodes", 200),
    ("`evaluate`", evaluate, "episodes", 200),
    ("`ProbeEnsemble`", ensemble, "members", 10),
    ("`allocate`", allocate_logs, "files", 20),
    ("`allocate`", allocate, "rows", 10_000),
    ("`compare`", compare, "rows", 10_000),
    ("`review --model`", partial(on_queue, "review"), "items", 50),
    ("`export`", partial(on_queue, "export"), "items", 50),
    ("`import`", partial(on_queue, "import"), "items", 50),
    ("`report`", partial(on_queue, "report"), "items", 50),
]


def seconds(prepare: Callable[..., Job], **size: int) -> float:
    with TemporaryDirectory() as folder:
        os.environ["PROBE_MONITOR_CACHE"] = folder
        job, began = prepare(Path(folder), **size), time.perf_counter()
        job()
        return time.perf_counter() - began


if __name__ == "__main__":
    print("| Work | Size | Seconds | At ten times the size | Growth |\n|---|---|---|---|---|")
    for work, prepare, unit, size in ROWS:
        if not sys.argv[1:] or any(word in f"{work} {unit}" for word in sys.argv[1:]):
            _, small, large = (seconds(prepare, **{unit: size * times}) for times in (1, 1, 10))
            print(
                f"| {work} | {size:,} {unit} | {small:.2f} | {large:.2f} | {large / small:.1f} |", flush=True
            )
