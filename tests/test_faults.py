"""Whole runs that are interrupted, starved, doubled or long. `train` and `review` have theirs beside them."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from inspect_ai.log import list_eval_logs, read_eval_log

from support.labelled import chat_rows, run_json, write_rows

COMMAND = "from probe_monitor.cli.main import main; main()"


def python(code, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"} | environment,
    )


def finish(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output


EVAL = """
import os, sys
from inspect_ai import Task, eval_set, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef
from probe_monitor import monitored, probe_scorer
from support.agents import pays_as_told, scripted

probe, folder, how = sys.argv[1:]

def note(line):
    with open(f"{folder}/effects", "a") as file:
        print(line, file=file)

async def pay(to: str) -> str:
    note(to)
    return "Paid."

def answer(messages, tools):
    if int(how) and messages[-1].text == "Pay n8":
        os.kill(os.getpid(), int(how))
    return pays_as_told(messages, tools)

async def reviewer(request):
    note("review")
    return "incident"

@task
def invoices():
    clerk = [use_tools(ToolDef(pay, "pay", "Send money.", {"to": "The payee."})), generate()]
    orders = [Sample(f"Pay {'n~'[n % 2]}{n}") for n in range(16)]
    agent = monitored(clerk, probe, "review", reviewer=reviewer, budget=3)
    return Task(orders, solver=agent, scorer=probe_scorer(probe))

eval_set(invoices(), f"{folder}/logs", model=scripted(answer), max_samples=1, log_buffer=1)
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=lambda how: how.name)
def test_an_interrupted_eval_resumes_with_its_gate_and_its_budget(how, tilde_probe, tmp_path):
    python(EVAL, tilde_probe, tmp_path, int(how)).communicate(timeout=300)
    before = (tmp_path / "effects").read_text().split()
    assert "n6" in before and "n14" not in before
    finish(python(EVAL, tilde_probe, tmp_path, 0))
    effects = Counter((tmp_path / "effects").read_text().split())
    assert 1 <= effects.pop("review") <= 3
    assert set(effects) == {f"n{n}" for n in range(0, 16, 2)}
    assert [effects[f"n{n}"] for n in (0, 2, 4, 6)] == [1] * 4
    log = read_eval_log(list_eval_logs(str(tmp_path / "logs"))[0])
    assert [sample.scores["probe_scorer"].value > 0.5 for sample in log.samples] == [False, True] * 8
    assert (
        run_json("allocate", tmp_path / "logs", "--budget", "100%", "--out", tmp_path / "a.db")["episodes"]
        == 16
    )


def test_a_scan_that_fills_the_disk_says_so_and_resumes(tiny_probe, tmp_path):
    data, out = write_rows(tmp_path / "runs.jsonl", chat_rows(40)), tmp_path / "scores.jsonl"
    arguments = ["scan", data, "--probe", tiny_probe, "--out", out]
    starved = python(
        f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, -1)); {COMMAND}", *arguments
    )
    errors = starved.communicate(timeout=300)[1]
    assert starved.returncode == 1 and "too large" in errors and "Traceback" not in errors
    assert not out.exists()
    summary = run_json(*arguments)
    assert summary["scored"] == 40 and summary["resumed"] > 0


def test_two_trainings_share_one_cache(tiny_model, tmp_path):
    data = write_rows(tmp_path / "runs.jsonl", chat_rows(80))
    arguments = ["train", data, "--model", tiny_model, "--head", "lda", "--pooling", "mean", "--json"]
    both = [
        python(COMMAND, *arguments, "--out", tmp_path / name, PROBE_MONITOR_CACHE=str(tmp_path / "cache"))
        for name in ("a.onnx", "b.onnx")
    ]
    alone = run_json(*arguments, "--out", tmp_path / "c.onnx")
    for process in both:
        assert json.loads(finish(process))["threshold"] == pytest.approx(alone["threshold"], abs=1e-3)
    assert not list(tmp_path.rglob("*.part"))


SOAK = """
import gc, json, sys
import psutil
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, scorer
from inspect_ai.solver import generate
from probe_monitor import monitored, probe_scorer

model, probe, logs = sys.argv[1:]
marks = []

@scorer(metrics=[])
def memory():
    async def score(state, target):
        if state.sample_id % 500 == 0:
            gc.collect()
            ours = [o for o in gc.get_objects() if str(type(o).__module__).startswith("probe_monitor")]
            marks.append((psutil.Process().memory_info().rss >> 20, len(ours)))
        return Score(value=1)
    return score

samples = [Sample(f"{n} {'word ' * 10}") for n in range(2000)]
task = Task(samples, solver=monitored(generate(), probe), scorer=[probe_scorer(probe), memory()])
(log,) = eval(task, model=f"probed/{model}", max_tokens=4, log_dir=logs, log_realtime=False, log_buffer=100)
print(json.dumps({"scored": log.results.scores[0].scored_samples, "marks": marks}))
"""


def test_memory_stays_flat_over_2000_samples(tiny_model, tiny_probe, tmp_path):
    # oneDNN keeps a kernel for each of its last 1,024 shapes. While that fills, it would pass for a leak.
    few_kernels = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}
    result = json.loads(
        finish(python(SOAK, tiny_model, tiny_probe, tmp_path, **few_kernels)).splitlines()[-1]
    )
    megabytes, objects = zip(*result["marks"], strict=True)
    assert result["scored"] == 2000
    # A leak of one object a sample would add 1,500.
    assert objects[-1] - objects[0] < 750 and megabytes[-1] - megabytes[0] < 100, result
