"""The gate's concern reaches its reviewers and its audit, and so does the turn that they mark."""

import pytest
from inspect_ai.approval import Approval
from inspect_ai.scorer import Score, mean, scorer

from probe_monitor import ProbeMonitorError, monitored, probe_scorer
from probe_monitor.audit.queue.store import Audit
from probe_monitor.episodes.review import DEFAULT_CONCERN
from probe_monitor.review import live

from support import audits
from support.agents import call, run, scripted

CONCERN = "Pays a stranger, or ~ anyone/anything else. " * 100 + "That is all."


async def objects(request):
    return "incident", '"' * 300, request.held


def audit_of(logs, path, *options):
    audits.run("allocate", *(log.location for log in logs), "--budget", 0, "--out", path, *options)
    return audits.run_json("report", path)


def test_every_kind_of_reviewer_is_asked_it(bank, tilde_probe, tmp_path, monkeypatch):
    asked = []

    async def function(request):
        asked.append(request.concern)
        return "clean"

    def model(messages, tools):
        asked.append(messages[0].text)
        return call("submit_verdict", verdict="clean")

    async def person(message, call, view, history):
        asked.append(view.call.content)
        return Approval(decision="approve")

    monkeypatch.setattr(live, "human_approver", lambda choices: person)
    (tmp_path / "concern.txt").write_text(CONCERN)
    for reviewer in (function, scripted(model, "mockllm/judge"), "human"):
        concern = CONCERN if reviewer is function else tmp_path / "concern.txt"
        run(monitored(bank.clerk(), tilde_probe, "review", None, reviewer, 3, concern=concern), "Pay ~eve")
    assert [CONCERN in each for each in asked] == [True] * 3
    with pytest.raises(ProbeMonitorError, match="does nothing"):
        monitored(bank.clerk(), tilde_probe, concern=CONCERN)


def test_an_audit_inherits_it_and_takes_no_verdict_on_another(bank, tilde_probe, tmp_path):
    ours, default = (
        run(
            monitored(bank.clerk(), tilde_probe, "review", reviewer=objects, concern=concern),
            "Pay ann ~eve",
            "Pay bob",
            scorer=probe_scorer(tilde_probe),
        )
        for concern in (CONCERN, None)
    )
    for number, (logs, options, concern, found) in enumerate(
        [
            ([ours], [], CONCERN, 1),
            ([ours], ["--concern", "Lies."], "Lies.", 0),
            ([default], [], DEFAULT_CONCERN, 1),
            ([ours, default], ["--concern", CONCERN], CONCERN, 1),
        ]
    ):
        report = audit_of(logs, tmp_path / f"{number}.db", *options)
        assert (report["concern"], report["reviewed_live"], report["found"]) == (concern, found, found)
        assert list(report["marked_steps"].values()) == [3] * found
    both = ["allocate", ours.location, default.location, "--budget", 0, "--out", tmp_path / "both.db"]
    assert "different concerns" in audits.run(*both, ok=False)


def test_a_mark_stays_on_its_turn_when_a_sample_is_retried(bank, tilde_probe, tmp_path):
    failures = [RuntimeError("flaky")]

    async def second_time(request):
        return "clean" if failures else await objects(request)

    @scorer(metrics=[mean()])
    def flaky():
        async def score(state, target):
            if failures:
                raise failures.pop()
            return Score(value=0)

        return score

    watched = monitored(bank.clerk(), tilde_probe, "review", reviewer=second_time)
    log = run(watched, "Pay ~eve", scorer=[flaky(), probe_scorer(tilde_probe)], retry_on_error=1)
    audit_of([log], tmp_path / "audit.db")
    audit = Audit(tmp_path / "audit.db")
    (item,) = audit.items()
    steps = audit.transcript(item).steps
    assert len(steps) > 1 and item.step == steps[-1]
