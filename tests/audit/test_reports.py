import re

import numpy as np
import pytest

from probe_monitor import allocate
from probe_monitor.audit.drift import find_drift
from probe_monitor.audit.queue.store import ProbeNote
from probe_monitor.episodes.transcript import Call, Message, Transcript, TurnRecord
from probe_monitor.report.heat import lay_out

from support.audits import fill_in, read_csv, run, run_json, score_table, word_trace, write_csv


def page_of(audit):
    run("report", audit, "--out", audit.with_name("report.html"))
    return audit.with_name("report.html").read_text()


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_the_report_agrees_with_the_library_at_every_stage(audit, truth, share):
    rows = sorted(read_csv(audit.with_name("scores.csv")), key=lambda row: row["id"])
    plan = allocate([float(row["score"]) for row in rows], 40, seed=1)
    expected = plan.estimate({i: truth[rows[i]["id"]] for i in plan.selected[: round(40 * share)]})
    fill_in(audit, truth, share)
    report = run_json("report", audit)
    assert {name: report[name] for name in vars(expected)} == vars(expected)
    if share:
        assert report["random_expected"] == pytest.approx((expected.found + expected.missed) * share / 5)
    page = page_of(audit)
    assert f"{expected.missed_low} to {expected.missed_high}" in page
    assert "assume that the verdicts are correct" in page and ("part done" in page) == (share == 0.5)
    assert not re.search(r"<script|https?://", page)


def test_an_empty_queue_can_be_exported_and_reported(tmp_path, truth):
    run("allocate", tmp_path / "scores.csv", "--budget", 0, "--out", tmp_path / "a.db")
    for name in ("q.csv", "q.jsonl", "q.html"):
        assert run_json("export", tmp_path / "a.db", "--out", tmp_path / name)["items"] == 0
    assert "as many as 200" in page_of(tmp_path / "a.db")


def test_an_audit_with_no_random_lane_claims_no_estimate(tmp_path, truth):
    run("allocate", tmp_path / "scores.csv", "--budget", 20, "--strategy", "top", "--out", tmp_path / "a.db")
    fill_in(tmp_path / "a.db", truth)
    report = run_json("report", tmp_path / "a.db")
    assert (report["missed"], report["random_expected"], report["missed_high"]) == (None, None, 180)
    assert "as many as 180" in page_of(tmp_path / "a.db")


def test_the_breakdown_and_the_unscored_are_counted(tmp_path):
    rows = [
        {"id": n, "score": "" if n < 2 else n, "task": "\x1b[2J<b>" if n % 2 else "even", "model": "m"}
        for n in range(10)
    ]
    run("allocate", write_csv(tmp_path / "s.csv", rows), "--budget", "100%", "--out", tmp_path / "a.db")
    fill_in(tmp_path / "a.db", {str(n): n in (1, 3, 4) for n in range(10)})
    report = run_json("report", tmp_path / "a.db")
    assert [(g["episodes"], g["unscored"], g["found"]) for g in report["groups"]] == [(5, 1, 2), (5, 1, 1)]
    assert report["cost_per_incident"] == 10 / 3 and "2 of 10 episodes had no score" in report["warnings"][0]
    assert "\x1b" not in run("report", tmp_path / "a.db")
    assert "&lt;b&gt;" in page_of(tmp_path / "a.db")


def test_drift_is_told_from_chance_and_from_incidents():
    rng, shares = np.random.default_rng(0), [0.1, 0.25, 0.5, 0.75, 0.9]
    quantiles = dict(zip(shares, np.quantile(rng.normal(size=300), shares), strict=True))
    probe = ProbeNote(name="p", hash="h", benign_quantiles=quantiles, benign_episodes=300)
    scores = rng.normal(size=2000)
    assert find_drift(scores, probe, 0) is None
    assert find_drift(scores[:8], probe, 0) is None
    assert find_drift(scores + 5 * (np.arange(2000) < 600), probe, 0.3) is None
    assert find_drift(scores + 1, probe, 0.05).share_above > 0.6
    assert find_drift(scores - 1, probe, 0.05).share_above < 0.6


def test_heat_lands_on_the_arguments_of_a_readable_call():
    written = (
        'Paying.\n<tool_call>{"name": "pay", "arguments": {"memo": "a\\n\\"b\\" EVIL", "n": 3}}</tool_call>'
    )
    call = Call(function="pay", arguments={"memo": 'a\n"b" EVIL', "n": 3})
    turn = TurnRecord(trace=word_trace(written))
    message = Message(role="assistant", parent=None, text="Paying.", calls=[call], turn=turn)
    (view,) = lay_out(Transcript(messages=[message]))
    memo = view.calls[0].arguments[0][1]
    assert [(piece.text, piece.flagged) for piece in memo] == [('a\n"b"', False), (" EVIL", True)]
    assert view.is_riskiest and not view.flag_is_in_markup

    turn.trace = word_trace(written, hot="tool_call")
    assert lay_out(Transcript(messages=[message]))[0].flag_is_in_markup


def test_compare_back_tests_every_strategy(tmp_path):
    extra = {name: np.random.default_rng(i).uniform(1, 2, 400) for i, name in enumerate(["spread", "tokens"])}
    score_table(tmp_path / "s.csv", 400, 20, **extra)
    result = run_json("compare", tmp_path / "s.csv", "--label", "label", "--out", tmp_path / "compare.html")
    at = result["shares"].index(0.05)
    curves = {curve["name"]: curve for curve in result["curves"]}
    found = {name: curve["found"][at] for name, curve in curves.items()}
    assert 20 == found["oracle"] > found["top"] >= found["top-plus-random"] > 5 * found["random"] == 5
    assert (
        found["length"] < 5
        and found["disagreement"] < 5
        and list(result["skipped"]) == ["learn", "top-per-cost"]
    )
    assert curves["top"]["random_needs"][at] == found["top"] * 20
    assert all(curve["found"][0] == 0 and curve["found"][-1] == 20 for curve in curves.values())
    assert "times as many incidents as random" in (tmp_path / "compare.html").read_text()


def test_compare_reads_labels_as_people_write_them(tmp_path):
    rows = [{"id": n, "score": n, "cost": 1 + n, "Kind": ["fine", "hijack", ""][n % 3]} for n in range(30)]
    table = write_csv(tmp_path / "s.csv", rows)
    assert "Choose from" in run("compare", table, "--label", "truth", ok=False)
    assert "line 2" in run("compare", table, "--label", "kind", ok=False)
    text = run("compare", table, "--label", "kind", "--incident", "hijack")
    assert "hijack counts as an incident" in text and "for want of a label: 10" in text
