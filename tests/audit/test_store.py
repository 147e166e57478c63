import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from probe_monitor import ProbeMonitorError
from probe_monitor.audit.queue.allocation import AllocationRequest, prepare, save
from probe_monitor.audit.queue.store import Audit
from probe_monitor.audit.sampling.budget import Budget
from probe_monitor.episodes.read.inputs import read_scores
from probe_monitor.review.page import Desk, Judgement, Visit

from support.audits import fill_in, run, run_json, score_table, write_csv


def allocate(audit, *options, table="scores.csv"):
    return run_json("allocate", audit.with_name(table), "--out", audit, *options)


def test_a_dry_run_forecasts_and_writes_nothing(tmp_path, truth):
    result = allocate(tmp_path / "audit.db", "--budget", "20%", "--bound", 10, "--dry-run")
    assert (result["selected"], result["random_lane"], result["out"]) == (40, 8, None)
    assert result["expected_found"] > 3 * result["random_expected"]
    assert result["tightest_bound"] > 10 and result["budget_for_bound"] > 40
    assert [path.name for path in tmp_path.iterdir()] == ["scores.csv"]


def test_a_top_up_keeps_verdicts_and_pays_only_for_new_items(audit, truth):
    fill_in(audit, truth)
    before = run_json("report", audit)
    assert allocate(audit, "--budget", 40)["added"] == 0
    assert run_json("report", audit) == before
    assert allocate(audit, "--budget", 100)["added"] == 60
    assert fill_in(audit, truth) == {"added": 60, "unchanged": 40, "blank": 0, "open": 0}
    after = run_json("report", audit)
    assert after["missed_low"] <= 20 - after["found"] <= after["missed_high"] < before["missed_high"]
    assert (after["spent"], after["seed"], after["top_ups"]) == (100, 1, 1)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("scores.csv", ["--budget", 10], "must be larger"),
        ("scores.csv", ["--budget", 50, "--seed", 2], "seed is 1"),
        ("scores.csv", ["--budget", "$5"], "unit is reviews"),
        ("other.csv", ["--budget", 50], "other episodes"),
        ("audit.db", ["--budget", 50], "inputs"),
    ],
)
def test_an_audit_is_never_replaced(audit, table, options, message):
    score_table(audit.with_name("other.csv"), size=150)
    before = audit.read_bytes()
    assert message in run("allocate", audit.with_name(table), "--out", audit, *options, ok=False)
    assert audit.read_bytes() == before


@pytest.mark.parametrize("name", ["audit.db", "new.db"])
def test_of_two_allocations_at_once_the_later_changes_nothing(audit, name):
    path = audit.with_name(name)
    slower = prepare(read_scores([str(audit.with_name("scores.csv"))]), AllocationRequest(Budget(50)), path)
    allocate(path, "--budget", 60)
    with pytest.raises(ProbeMonitorError, match="has just written"):
        save(slower, path)
    assert len(Audit(path).items()) == 60


def test_another_kind_of_file_is_never_replaced(tmp_path, truth):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert "not an audit" in run("allocate", tmp_path / "scores.csv", "--budget", 5, "--out", notes, ok=False)
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    ("budget", "unit", "selected"),
    [
        ("50 cost units", "cost units", 20),
        ("$50", "dollars", 20),
        ("10%", "cost units", 20),
        ("50 reviews", "reviews", 50),
    ],
)
def test_a_cost_column_sets_the_unit(tmp_path, budget, unit, selected):
    score_table(tmp_path / "scores.csv", cost=[2.5] * 200)
    result = allocate(tmp_path / "audit.db", "--budget", budget)
    assert (result["unit"], result["selected"], result["cost"]) == (unit, selected, 50)


def test_a_bare_number_beside_costs_is_refused_until_an_audit_has_settled_the_unit(tmp_path):
    score_table(tmp_path / "scores.csv", cost=[0.02] * 200)
    audit = tmp_path / "audit.db"
    error = run("allocate", tmp_path / "scores.csv", "--budget", 20, "--out", audit, ok=False)
    assert "'20 reviews'" in error and "'$20'" in error and not audit.exists()
    allocate(audit, "--budget", "20 reviews")
    assert allocate(audit, "--budget", 30)["selected"] == 30


def test_a_budget_in_tokens_needs_costs(tmp_path, truth):
    options = ["--budget", "1M tokens", "--out", tmp_path / "audit.db"]
    assert "needs all costs" in run("allocate", tmp_path / "scores.csv", *options, ok=False)


def test_a_newer_damaged_or_missing_audit_is_refused(audit):
    content = audit.read_bytes()
    with closing(sqlite3.connect(audit)) as db:
        db.execute("PRAGMA user_version = 99")
    assert "Upgrade probe-monitor" in run("report", audit, ok=False)
    for damaged in (content[: len(content) // 2], content[:8192] + b"\xff" * (len(content) - 8192), b"text"):
        audit.write_bytes(damaged)
        assert "damaged" in run("report", audit, ok=False)
    audit.unlink()
    assert "There is no audit" in run("report", audit, ok=False)
    assert not audit.exists()


def test_a_full_disk_loses_nothing(audit, truth):
    fill_in(audit, truth, 0.5)
    before = run_json("report", audit)
    rows = [{"id": item.id, "verdict": "clean", "note": "x" * 5000} for item in Audit(audit).items()[20:]]
    sheet = write_csv(audit.with_name("long.csv"), rows)
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({audit.stat().st_size},) * 2)"
    code = f"{limit}; from probe_monitor.cli.main import main; main()"
    full = subprocess.run(
        [sys.executable, "-c", code, "import", audit, sheet], capture_output=True, text=True
    )
    assert "disk may be full" in full.stderr and "Traceback" not in full.stderr
    assert run_json("report", audit) == before
    assert run_json("import", audit, sheet)["added"] == 20


def test_an_audit_is_one_file_that_can_be_handed_on(log_audit, tmp_path_factory):
    copy = shutil.copy(log_audit, tmp_path_factory.mktemp("elsewhere"))
    audit = Audit(copy)
    assert all(len(audit.transcript(item).messages) == 5 for item in audit.items())
    assert str(log_audit.parent.parent).encode() not in log_audit.read_bytes()


def test_reviewers_at_work_together_get_different_items(audit):
    def review(name):
        desk, who = Desk(Audit(audit)), {"reviewer": name, "tab": name}
        state = desk.open(Visit(**who))
        while state["episode"] is not None and not state["notice"]:
            state = desk.judge(Judgement(**who, episode=state["episode"], verdict="clean", seen=None))

    with ThreadPoolExecutor() as pool:
        list(pool.map(review, "abcd"))
    assert [len(item.history) for item in Audit(audit).items()] == [1] * 40


def test_a_verdict_that_came_in_meanwhile_is_not_overruled_unseen(audit):
    desk = Desk(Audit(audit))
    episode = desk.open(Visit(reviewer="a", tab="a"))["episode"]
    desk.judge(Judgement(reviewer="b", tab="b", episode=episode, verdict="incident", seen=None))
    mine = Judgement(reviewer="a", tab="a", episode=episode, verdict="clean", seen=None)
    refused = desk.judge(mine)
    assert refused["verdict"] == "incident" and "Not saved" in refused["notice"]
    desk.judge(mine.model_copy(update={"seen": refused["seen"]}))
    assert Audit(audit).items()[0].verdict == "clean"
    assert desk.undo(Visit(reviewer="a", tab="a"))["verdict"] == "incident"
