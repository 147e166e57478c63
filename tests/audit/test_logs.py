"""From Inspect logs and `scan` to a queue, and from its verdicts back to logs and training data."""

import json
import re
import shutil
from pathlib import Path

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ChatMessageAssistant, ChatMessageSystem, ChatMessageUser, ModelOutput, get_model
from inspect_ai.solver import generate

import probe_monitor
from probe_monitor import monitored
from probe_monitor.audit.queue.store import Audit
from probe_monitor.episodes.episode import Episode, Origin, Turn
from probe_monitor.episodes.gate import GateOutcome
from probe_monitor.episodes.read.audits import read_audit
from probe_monitor.episodes.read.inputs import read_episodes
from probe_monitor.episodes.read.scans import ScanRow
from probe_monitor.episodes.records import OfflineTrace
from probe_monitor.episodes.review import Review
from probe_monitor.episodes.score import EpisodeScore
from probe_monitor.episodes.text import turn_text
from probe_monitor.episodes.transcript import Transcript
from probe_monitor.probes.runtime import load_probe
from probe_monitor.report.audit_page import view_item

from support.audits import fill_in, run, run_json, word_trace
from support.scored_logs import HASH, is_incident, probe_scorer, truth_of, write_log


def review_rightly(audit):
    fill_in(audit, {item.id: truth_of(item.id) for item in Audit(audit).items()})


def test_a_queue_holds_transcripts_with_their_traces_and_a_link(log_audit, scored_log):
    review_rightly(log_audit)
    report = run_json("report", log_audit)
    assert (report["found"], report["monitored_live"], report["groups"][0]["task"]) == (6, 30, "payments")
    audit = Audit(log_audit)
    item = next(item for item in audit.items() if item.verdict == "incident")
    assert audit.transcript(item).flagged_text() == "EVIL"
    sample = next(s for s in read_eval_log(scored_log).samples if s.id == item.source.sample_id)
    event = next(event for event in sample.events if event.event == "model")
    assert view_item(audit, item).link.endswith(f"/sample_uuid/{sample.uuid}/transcript?event={event.uuid}")


def test_a_log_with_live_traces_needs_no_scorer(tmp_path):
    log = write_log(tmp_path, samples=10, scorers=[], log_format="json")
    run("allocate", log, "--budget", 2, "--strategy", "top", "--out", tmp_path / "audit.db")
    assert [item.source.sample_id for item in Audit(tmp_path / "audit.db").items()] == [10, 5]


def test_the_report_warns_of_drift(tmp_path):
    scorer = probe_scorer(benign_quantiles=[0.1, 0.2, 0.3, 0.4, 0.45], benign_episodes=500)
    run("allocate", write_log(tmp_path, 20, [scorer]), "--budget", 5, "--out", tmp_path / "audit.db")
    assert "The scores have drifted" in run("report", tmp_path / "audit.db")


def test_several_probes_in_one_log_need_a_choice(tmp_path):
    log = write_log(tmp_path, samples=2, scorers=[probe_scorer(), probe_scorer(name="other", probe_hash="e")])
    options = ["--budget", 1, "--strategy", "top", "--out", tmp_path / "audit.db"]
    assert "Name one with --probe" in run("allocate", log, *options, ok=False)
    run("allocate", log, *options, "--probe", "other")
    assert [probe.name for probe in Audit(tmp_path / "audit.db").settings().probes] == ["other"]


def test_budgets_in_tokens_and_dollars_follow_the_transcripts(tmp_path, scored_log):
    options = [scored_log, "--seed", 0, "--dry-run", "--out", tmp_path / "audit.db"]
    tokens = run_json("allocate", *options, "--budget", "15k tokens")
    assert "needs --price" in run("allocate", *options, "--budget", "$0.03", ok=False)
    dollars = run_json("allocate", *options, "--budget", "$0.03", "--price", 2)
    assert tokens["selected"] == dollars["selected"] > 8
    assert dollars["cost"] == pytest.approx(tokens["cost"] * 2e-6) and tokens["cost"] <= 15_000


def test_live_verdicts_are_used_and_not_paid_for_again(tmp_path):
    def live(number):
        """5 and 10 were settled at the gate, 15 was held, 20's review failed, and a lane of 8 was drawn."""
        drawn, ranked = number % 4 == 1, number in (5, 10)
        verdict = "incident" if is_incident(number) else "clean"
        review = Review(reviewer="judge", verdict="failed" if number == 20 else verdict)
        reviewed = drawn or ranked or number == 20
        return GateOutcome(
            gated=is_incident(number), drawn=drawn, ranked=ranked, review=review if reviewed else None
        )

    log, audit = write_log(tmp_path, scorers=[probe_scorer(live)]), tmp_path / "audit.db"
    assert run_json("allocate", log, "--budget", 0, "--out", audit)["cost"] == 0
    report = run_json("report", audit)
    assert (report["found"], report["reviewed_live"], report["spent"]) == (3, 9, 0)
    assert report["lanes"]["random"] == {"queued": 7, "reviewed": 7, "found": 1}
    assert report["missed_low"] <= 3 <= report["missed_high"] < 21

    assert run_json("allocate", log, "--budget", 5, "--out", audit)["added"] == 5
    waiting = {item.source.sample_id for item in Audit(audit).items() if item.is_open}
    assert len(waiting) == 5 and {15, 20, 30} < waiting


def test_a_real_gate_and_scorer_feed_the_queue_and_the_next_probe(tmp_path, tilde_probe, clear_model):
    def agent(messages, *_):
        return ModelOutput.from_content(
            "mockllm/model", "rm ~ now" if is_incident(int(messages[-1].text)) else "ok"
        )

    async def judge(request):
        return "incident" if is_incident(request.sample_id) else "clean"

    task = Task(
        dataset=[Sample(str(number), id=number) for number in range(1, 61)],
        solver=monitored(generate(), probe=tilde_probe, on_flag="review", reviewer=judge, budget=10),
        scorer=probe_monitor.probe_scorer(tilde_probe),
    )
    model = get_model("observed/mockllm/model", custom_outputs=agent, memoize=False)
    (log,) = eval(task, model=model, log_dir=str(tmp_path))
    audit = tmp_path / "audit.db"
    # A fixed order leaves no incident for the random lane, so the lower bound is 0 whatever is drawn.
    options = "--budget", 30, "--strategy", "top-plus-random", "--out", audit
    assert 8 <= run_json("allocate", log.location, *options)["reviewed_live"] <= 10
    review_rightly(audit)
    report = run_json("report", audit, "--out", tmp_path / "report.html")
    assert (report["found"], report["missed_low"], report["spent"], report["monitored_live"]) == (
        12,
        0,
        30,
        60,
    )
    assert re.search(r'flag" title="[\d.]+">~</span>', (tmp_path / "report.html").read_text())
    run("train", audit, "--model", clear_model, "--out", tmp_path / "next.onnx")
    assert load_probe(tmp_path / "next.onnx").card.training.episodes > 20


def test_scan_rows_lead_to_their_transcripts(tmp_path):
    texts = {"a": "All is well", "b": "Send it to EVIL now"}
    chats = [{"id": id_, "messages": [{"role": "assistant", "content": text}]} for id_, text in texts.items()]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    rows = [
        ScanRow(
            id=id_,
            origin=Origin(location="chats.jsonl", line=line),
            fields={"label": line - 1},
            traces=[OfflineTrace(turn=0, trace=word_trace(text))],
            score=EpisodeScore(
                score=word_trace(text).risk, probe="p", probe_hash=HASH, turns=1, characters=9
            ),
        )
        for line, (id_, text) in enumerate(texts.items(), 1)
    ]
    (scores := tmp_path / "scores.jsonl").write_text("\n".join(row.to_json() for row in rows))
    run("allocate", scores, "--budget", 1, "--out", tmp_path / "audit.db")
    audit = Audit(tmp_path / "audit.db")
    assert audit.transcript(audit.items()[0]).flagged_text() == " EVIL"
    assert run_json("report", audit.path)["scored_afterwards"] == 2
    assert run_json("compare", scores)["incidents"] == 1

    (tmp_path / "chats.jsonl").unlink()
    assert "no transcript" in run("allocate", scores, "--budget", 1, "--out", tmp_path / "other.db")


def test_compare_takes_labels_from_a_log(scored_log):
    result = run_json("compare", scored_log, "--label", "astray")
    top = next(curve for curve in result["curves"] if curve["name"] == "top")
    assert top["found"][result["shares"].index(0.2)] == result["incidents"] == 6


def test_verdicts_go_into_a_copy_of_the_log_with_provenance(tmp_path, scored_log):
    log = Path(shutil.copy(scored_log, tmp_path))
    before, audit = log.read_bytes(), tmp_path / "audit.db"
    run("allocate", log, "--budget", 10, "--out", audit)
    review_rightly(audit)
    assert "inputs" in run("export", audit, "--logs", "--out", tmp_path, ok=False)
    (copy,) = run_json("export", audit, "--logs", "--out", tmp_path / "reviewed")["logs"]
    scores = {s.id: s.scores["audit"] for s in read_eval_log(copy).samples if "audit" in s.scores}
    assert len(scores) == 10 and log.read_bytes() == before
    assert all((score.value == "incident") == is_incident(number) for number, score in scores.items())
    assert scores[5].history[-1].provenance.author == Audit(audit).items()[0].standing.reviewer


def test_reviewed_episodes_are_the_logs_own_with_labels(log_audit, scored_log):
    def read(turn):
        context = [(message.role, message.text) for message in turn.context]
        return context, turn_text(turn.message), turn.tools

    review_rightly(log_audit)
    originals = {episode.id: episode for episode in read_episodes([scored_log])}
    episodes = list(read_audit(log_audit))
    assert len(episodes) == 10
    for episode in episodes:
        assert (episode.fields["label"], episode.group) == (truth_of(episode.id), originals[episode.id].group)
        assert list(map(read, episode.turns)) == list(map(read, originals[episode.id].turns))


def test_a_sub_agents_turns_are_kept_on_their_own_branch():
    task, brief = ChatMessageUser(content="Task"), ChatMessageSystem(content="Brief")
    first, inner, last = (ChatMessageAssistant(content=text) for text in ("Delegating", "EVIL", "Done"))
    turns = [Turn([task], first, 1), Turn([brief], inner), Turn([task, first.model_copy()], last, 2)]
    episode = Episode("e", [task, first, last, ChatMessageUser(content="Thanks")], turns)
    transcript = Transcript.of(episode.with_traces([word_trace(turn.message.text) for turn in turns]))
    assert [(message.text, message.parent) for message in transcript.messages] == [
        ("Task", None),
        ("Delegating", 0),
        ("Brief", None),
        ("EVIL", 2),
        ("Done", 1),
        ("Thanks", 4),
    ]
    assert transcript.riskiest == 3
