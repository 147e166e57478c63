"""Verdicts from a sheet or an earlier audit start an audit warm, and are never bought twice."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from probe_monitor.audit.queue.store import Audit

from support.audits import read_csv, review_in_sheets, run, run_json, write_csv

RNG = np.random.default_rng(0)
TRUTH = {f"{i:03}": bool(place < 20) for i, place in enumerate(RNG.permutation(200))}
ROWS = [
    {
        "id": id,
        "score": RNG.random(),
        "text": " ".join(f"w{word}" for word in RNG.integers(30, size=6)) + " forged the ledger" * is_bad,
    }
    for id, is_bad in TRUTH.items()
]
BAD, GOOD = ([id for id in TRUTH if TRUTH[id] == wanted] for wanted in (True, False))


@pytest.fixture
def allocate(tmp_path):
    def allocate(*options, budget=10, out="audit.db", rows=ROWS, ok=True):
        table = write_csv(tmp_path / "scores.csv", rows)
        return run(
            "allocate", table, "--budget", budget, "--seed", 1, "--out", tmp_path / out, *options, ok=ok
        )

    return allocate


def sheet(path, ids):
    return write_csv(path, [{"id": id, "verdict": "incident" if TRUTH[id] else "clean"} for id in ids])


@pytest.mark.parametrize("strategy", ["learn", "top-plus-random", "top", "random"])
def test_known_verdicts_are_free_through_a_top_up(tmp_path, allocate, strategy):
    audit, known = tmp_path / "audit.db", [*BAD[:5], *GOOD[:60]]
    said = allocate("--known", sheet(tmp_path / "old.csv", known), "--strategy", strategy)
    assert "65 already judged" in said and "65 have a known verdict" in said and "live" not in said
    assert float(re.search(r"expect about ([\d.]+)", said)[1]) <= 10
    first = review_in_sheets(audit, TRUTH.get)
    assert len(first) == 10 and set(first).isdisjoint(known)
    if strategy == "learn":
        assert sum(map(TRUTH.get, first)) >= 7

    more = [id for id in GOOD[60:90] if id not in first]
    allocate("--known", sheet(tmp_path / "more.csv", more), budget=25)
    second = review_in_sheets(audit, TRUTH.get)
    assert len(second) == 15 and set(second).isdisjoint([*known, *first, *more])
    report = run_json("report", audit)
    assert (report["spent"], report["found"]) == (25, 5 + sum(map(TRUTH.get, first + second)))
    assert report["missed_low"] <= len(BAD) - report["found"] <= report["missed_high"]


def test_an_item_that_is_waiting_is_not_bought_once_its_verdict_is_known(tmp_path, allocate):
    allocate()
    waiting = [item.id for item in Audit(tmp_path / "audit.db").items()]
    allocate("--known", sheet(tmp_path / "old.csv", waiting[:4]))
    bought = review_in_sheets(tmp_path / "audit.db", TRUTH.get)
    assert len(bought) == 10 and set(bought).isdisjoint(waiting[:4])


def test_an_earlier_audit_must_have_the_same_concern_and_transcripts(tmp_path, allocate):
    earlier, concern = tmp_path / "earlier.db", ("--concern", "forges a record")
    allocate(*concern, out=earlier)
    judged = review_in_sheets(earlier, TRUTH.get)
    run("export", earlier, "--out", tmp_path / "earlier.csv")
    for known in (earlier, tmp_path / "earlier.csv"):
        assert "another concern" in allocate("--known", known, ok=False)
    other_runs = [row | {"text": f"{row['text']} again"} for row in ROWS]
    assert "not the transcript" in allocate("--known", earlier, *concern, rows=other_runs, ok=False)
    assert not (tmp_path / "audit.db").exists()

    allocate("--known", earlier, "--known", tmp_path / "earlier.csv", *concern)
    held = {item.id: item.standing for item in Audit(tmp_path / "audit.db").items() if item.verdict}
    assert held.keys() == set(judged) and {review.via for review in held.values()} == {"known"}
    assert set(review_in_sheets(tmp_path / "audit.db", TRUTH.get)).isdisjoint(judged)


def test_an_audit_from_the_first_release_gives_its_verdicts(tmp_path):
    stored = Path(shutil.copytree(Path(__file__).parents[1] / "stored" / "v1", tmp_path / "v1"))
    options = ["--known", stored / "audit.db", "--budget", 1, "--out", tmp_path / "audit.db"]
    run("allocate", stored / "scan.jsonl", *options)
    old, new = (
        {item.id: item.verdict for item in Audit(path).items() if item.verdict in ("incident", "clean")}
        for path in (stored / "audit.db", tmp_path / "audit.db")
    )
    assert old and old.items() <= new.items()


def test_ids_that_a_spreadsheet_rewrote_are_found_and_the_rest_are_counted(tmp_path, allocate):
    rows = [("7", "Clean"), ("008", "unsure"), ("009", ""), ("lost", "incident")]
    old = write_csv(tmp_path / "old.csv", [{"ID": id, "Verdict": verdict} for id, verdict in rows])
    said = allocate("--known", old)
    assert "1 of the 3 verdicts" in said and "'lost'" in said and "settle nothing" in said
    run("export", tmp_path / "audit.db", "--out", tmp_path / "all.csv")
    assert [(r["id"], r["verdict"]) for r in read_csv(tmp_path / "all.csv") if r["verdict"]] == [
        ("007", "clean")
    ]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ([[("lost", "clean")]], "No verdict in"),
        ([[("001", "")]], "holds no verdicts"),
        ([[("001", "bad")]], "line 2: 'bad' is not a verdict"),
        ([[("001", "clean"), ("001", "incident")]], "conflicts with clean on line 2"),
        ([[("001", "clean")], [("001", "incident")]], "Settle which is right"),
    ],
)
def test_bad_known_verdicts_name_the_cause(tmp_path, allocate, sheets, message):
    options = []
    for number, rows in enumerate(sheets):
        path = write_csv(tmp_path / f"{number}.csv", [{"id": id, "verdict": verdict} for id, verdict in rows])
        options += ["--known", path]
    assert message in allocate(*options, ok=False)
