import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from probe_monitor.audit.queue.store import Audit
from probe_monitor.cli.main import main

from support.audit_reviewer import Reviewer
from support.audits import run, run_json
from support.scored_logs import truth_of

MODEL = ["--model", "audit_reviewer/model"]


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    monkeypatch.setattr(Reviewer, "calls", [])
    monkeypatch.setattr(Reviewer, "most_at_once", 0)
    return Reviewer.calls


def test_a_model_reviews_concurrently_and_never_twice(log_audit, calls, monkeypatch):
    monkeypatch.setattr(Reviewer, "seconds", 1)
    result = run_json("review", log_audit, *MODEL, "--max-connections", 4)
    assert (result["incident"], result["clean"], result["open"], Reviewer.most_at_once) == (6, 4, 0, 4)
    assert all((item.verdict == "incident") == truth_of(item.id) for item in Audit(log_audit).items())
    run("review", log_audit, *MODEL)
    assert len(calls) == 10
    assert run_json("report", log_audit)["model_tokens"] == sum(calls)


@pytest.mark.parametrize("budget", [["30k tokens"], ["$0.06", "--price", 2]])
def test_the_cap_holds_when_reviews_cost_more_than_planned(tmp_path, scored_log, calls, monkeypatch, budget):
    monkeypatch.setattr(Reviewer, "tokens", 3000)
    planned = run_json("allocate", scored_log, "--out", tmp_path / "a.db", "--budget", *budget)["selected"]
    result = run_json("review", tmp_path / "a.db", *MODEL)
    run("review", tmp_path / "a.db", *MODEL)
    assert 24_000 <= sum(calls) <= 30_000
    assert result["over_budget"] == result["open"] == planned - len(calls)


def test_an_answer_with_no_verdict_is_not_clean_and_not_bought_again(log_audit, calls, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Reviewer, "verdict", lambda self, prompt: "fine")
        assert run_json("review", log_audit, *MODEL)["failed"] == 10
    report = run_json("report", log_audit)
    assert (report["failed"], report["found"], report["missed_high"]) == (10, 0, 30)
    assert run_json("review", log_audit, *MODEL)["open"] == len(calls) == 10
    assert run_json("review", log_audit, *MODEL, "--retry-failed")["open"] == 0


def test_a_model_that_is_down_stops_the_run_which_then_resumes(log_audit, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Reviewer, "verdict", lambda self, prompt: 1 / 0)
        assert "ZeroDivisionError" in run("review", log_audit, *MODEL, "--max-connections", 1, ok=False)
    assert run_json("report", log_audit)["pending"] == 5
    assert run_json("review", log_audit, *MODEL)["open"] == 0


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_resumes_where_it_was(log_audit, calls, stop):
    code = (
        "import os; from support.audit_reviewer import Reviewer; from probe_monitor.cli.main import main;"
        f"Reviewer.on_call = lambda self: len(self.calls) == 6 and os.kill(os.getpid(), {int(stop)}); main()"
    )
    command = [sys.executable, "-c", code, "review", log_audit, *MODEL, "--max-connections", "1"]
    killed = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert killed.returncode and "Traceback" not in killed.stderr
    assert run_json("review", log_audit, *MODEL)["open"] == 0
    assert len(calls) == 4


def test_two_runs_at_once_pay_once(log_audit, calls):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: main(["review", str(log_audit), *MODEL], standalone_mode=False), range(2)))
    assert len(calls) == 10


def test_what_cannot_be_reviewed_is_said_at_once(audit, log_audit):
    assert "holds no transcript" in run("review", audit, *MODEL, ok=False)
    assert "Cannot use the model" in run("review", log_audit, "--model", "nobody/nothing", ok=False)
