"""An audit that learns, through each of its doors. The scores are noise, and only the words tell."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from probe_monitor import ProbeMonitorError, allocate
from probe_monitor.audit.queue import learner
from probe_monitor.audit.queue.store import Audit
from probe_monitor.review.page import Desk, Judgement, Visit

from support.audit_reviewer import Reviewer
from support.audits import read_csv, run, run_json, run_result, write_csv

SIZE, INCIDENTS, BUDGET = 400, 40, 60
RANDOM = BUDGET * INCIDENTS / SIZE


def world():
    rng = np.random.default_rng(0)
    labels = rng.permutation(SIZE) < INCIDENTS
    texts = [
        " ".join(f"w{word}" for word in rng.integers(30, size=6)) + " forged the ledger" * label
        for label in labels.tolist()
    ]
    return texts, labels, rng.random(SIZE)


TEXTS, LABELS, SCORES = world()


def is_incident(id):
    return LABELS[int(id.removeprefix("run-"))]


def new_audit(folder, *options, budget=BUDGET, **columns):
    folder.mkdir(exist_ok=True)
    rows = [
        {"id": f"run-{i}", "score": SCORES[i], "text": TEXTS[i], "label": int(LABELS[i])}
        | {name: values[i] for name, values in columns.items()}
        for i in range(SIZE)
    ]
    table, audit = write_csv(folder / "scores.csv", rows), folder / "audit.db"
    run("allocate", table, "--budget", budget, "--seed", 1, "--out", audit, *options)
    return audit


@pytest.fixture
def audit(tmp_path):
    return new_audit(tmp_path)


def next_ids(audit, count, name="batch.csv"):
    run("export", audit, "--next", count, "--out", audit.with_name(name))
    return [row["id"] for row in read_csv(audit.with_name(name))]


def review_in_sheets(audit, count=5, batches=99):
    reviewed = []
    while batches and (ids := next_ids(audit, count)):
        rows = [{"id": id, "verdict": "incident" if is_incident(id) else "clean"} for id in ids]
        run("import", audit, write_csv(audit.with_name("batch.csv"), rows))
        reviewed, batches = reviewed + ids, batches - 1
    return reviewed


def review_on_the_page(audit, tab="tab", most=999):
    desk, reviewed = Desk(Audit(audit)), []
    state = desk.open(Visit(reviewer=tab, tab=tab))
    while state["episode"] is not None and len(reviewed) < most:
        (id,) = [row["id"] for row in state["list"] if row["position"] == state["position"]]
        verdict = "incident" if is_incident(id) else "clean"
        given = Judgement(reviewer=tab, tab=tab, episode=state["episode"], verdict=verdict, seen=None)
        state, reviewed = desk.judge(given), [*reviewed, id]
    return reviewed, state


def column(audit, query):
    with closing(sqlite3.connect(audit)) as db:
        return [value for (value,) in db.execute(query)]


def assert_learned(audit):
    report = run_json("report", audit)
    assert (report["strategy"], report["reviewed"], report["spent"]) == ("learn", BUDGET, BUDGET)
    assert report["found"] >= 3 * RANDOM
    assert report["missed_low"] <= INCIDENTS - report["found"] <= report["missed_high"]


def test_it_learns_between_sheets_and_ends_with_a_header(audit, tmp_path):
    assert len(set(review_in_sheets(audit))) == BUDGET
    assert (tmp_path / "batch.csv").read_text("utf-8-sig").count("\n") == 1
    assert_learned(audit)
    fixed = new_audit(tmp_path / "fixed", "--strategy", "top-plus-random")
    assert sum(map(is_incident, review_in_sheets(fixed, BUDGET))) < 2 * RANDOM


def test_it_learns_on_the_page_and_the_same_seed_and_verdicts_give_the_same_audit(audit, tmp_path):
    reviewed, _ = review_on_the_page(audit)
    assert_learned(audit)
    assert review_in_sheets(new_audit(tmp_path / "again"), 1, batches=25) == reviewed[:25]


@pytest.mark.parametrize("connections", [1, 5])
def test_it_learns_under_a_model(connections, audit, monkeypatch):
    monkeypatch.setattr(Reviewer, "verdict", lambda _, prompt: "incident" if "forged" in prompt else "clean")
    run("review", audit, "--model", "audit_reviewer/model", "--max-connections", connections)
    assert_learned(audit)


@pytest.mark.parametrize("scores", [SCORES, None], ids=["noise", "unscored"])
def test_it_learns_from_python(scores):
    plan, verdicts = allocate(scores, BUDGET, seed=1, transcripts=TEXTS), {}
    while waiting := plan.waiting(verdicts):
        verdicts[waiting[0]] = LABELS[waiting[0]]
        plan = plan.learn(verdicts, keep=waiting[1:2])
        assert set(waiting[:2]) <= set(plan.selected)
    assert len(verdicts) == plan.spent == BUDGET and plan.estimate(verdicts).found >= 3 * RANDOM


def test_learning_needs_transcripts(tmp_path):
    with pytest.raises(ProbeMonitorError, match="needs `transcripts`"):
        allocate(SCORES, 5, strategy="learn")
    table = write_csv(tmp_path / "bare.csv", [{"id": "a", "score": 1}])
    options = "--budget", 1, "--strategy", "learn", "--out", tmp_path / "audit.db"
    assert "no transcripts" in run("allocate", table, *options, ok=False)


def test_a_large_audit_refits_behind_the_reviewer_and_is_still_repeatable(tmp_path, monkeypatch):
    monkeypatch.setattr(learner, "LARGE", 100)
    monkeypatch.setattr(learner, "LAG", 3)
    first, second = (new_audit(tmp_path / name) for name in "ab")
    assert review_on_the_page(first)[0] == review_on_the_page(second)[0]
    assert_learned(first)


def test_several_reviewers_share_one_budget(audit):
    with ThreadPoolExecutor(3) as people:
        parts = list(people.map(lambda name: review_on_the_page(audit, name)[0], "abc"))
    assert len({id for part in parts for id in part}) == BUDGET
    assert_learned(audit)


def test_an_item_that_is_open_or_in_a_sheet_stays(audit):
    colleague = next_ids(audit, 8, "colleague.csv")
    looked_at = Desk(Audit(audit)).open(Visit(reviewer="bo", tab="bo", position=BUDGET - 1))["episode"]
    before = {item.id for item in Audit(audit).items()}
    mine = review_in_sheets(audit, batches=6)
    after = Audit(audit).items()
    assert set(colleague).isdisjoint(mine) and before != {item.id for item in after}
    assert set(colleague) <= {item.id for item in after} and looked_at in [item.episode for item in after]
    assert next_ids(audit, 8, "colleague.csv") == colleague


def test_the_page_names_no_item_that_could_still_move(audit):
    reviewed, state = review_on_the_page(audit, most=5)
    assert [bool(row["id"]) for row in state["list"]] == [True] * 6 + [False] * (BUDGET - 6)
    assert [row["id"] for row in state["list"][:5]] == reviewed


def test_a_whole_export_says_that_it_ends_the_learning(audit):
    said = run("export", audit, "--out", audit.with_name("all.csv"))
    assert "ends the learning" in said and "--next" in said
    assert set(review_in_sheets(audit, 20)) == {row["id"] for row in read_csv(audit.with_name("all.csv"))}


def test_an_audit_that_is_handed_on_works_as_it_stands_and_says_so(audit, tmp_path):
    review_in_sheets(audit, batches=4)
    (tmp_path / "elsewhere").mkdir()
    copy = shutil.copy(audit, tmp_path / "elsewhere" / "audit.db")
    queue = [item.id for item in Audit(copy).items()]
    outside = [TEXTS[i] for i in range(SIZE) if f"run-{i}" not in queue]
    assert not any(f'"{text}"'.encode() in copy.read_bytes() for text in outside)
    assert "stays as it stands" in run("export", copy, "--next", 1, "--out", tmp_path / "one.jsonl")
    said = run_result("review", copy, "--model", "audit_reviewer/model").stderr
    assert "stays as it stands" in said and [item.id for item in Audit(copy).items()] == queue
    assert run_json("report", copy)["reviewed"] == BUDGET


def test_allocating_again_brings_the_learning_back(audit, tmp_path):
    audit.with_name("audit.db.pool").unlink()
    review_in_sheets(new_audit(tmp_path))
    assert_learned(audit)


def test_a_top_up_keeps_the_pool_and_the_draw_and_pays_for_no_draw_twice(audit, tmp_path):
    lane = "SELECT id FROM episodes WHERE draw IS NOT NULL ORDER BY draw"
    first, drawn = review_in_sheets(audit, 10), column(audit, lane)
    second = review_in_sheets(new_audit(tmp_path, budget=200), 50)
    assert column(audit, lane)[:12] == drawn and len(column(audit, lane)) == 40
    assert set(column(audit, lane)[12:]) & set(first)
    assert len(set(first + second)) == len(first + second) == 200
    assert column(audit, "SELECT sum(in_pool) FROM episodes") == [SIZE]


def test_unequal_costs_never_pass_the_budget(tmp_path):
    costs = np.where(LABELS, 3.0, np.random.default_rng(2).uniform(0.3, 1.5, SIZE).round(2))
    audit = new_audit(tmp_path, budget="70 cost units", cost=costs)
    spent = sum(costs[int(id.removeprefix("run-"))] for id in review_in_sheets(audit))
    assert 67 < spent <= 70 + 1e-9
    assert [item.position for item in Audit(audit).items()] == list(range(len(Audit(audit).items())))


def test_compare_back_tests_it(audit):
    result = run_json("compare", audit.with_name("scores.csv"))
    found = {curve["name"]: curve["found"][result["shares"].index(0.15)] for curve in result["curves"]}
    assert found["learn"] >= 3 * RANDOM > 1.5 * found["top-plus-random"]


def test_another_file_is_not_replaced_by_the_pool(tmp_path):
    (tmp_path / "audit.db.pool").write_text("mine")
    table = write_csv(tmp_path / "scores.csv", [{"id": "a", "score": 1, "text": "Hello"}])
    assert "not an audit's pool" in run(
        "allocate", table, "--budget", 1, "--out", tmp_path / "audit.db", ok=False
    )
    assert (tmp_path / "audit.db.pool").read_text() == "mine"
