"""Each score meets its own transcript, and each sample of a log is read once."""

import json
import shutil
from pathlib import Path

import pytest
from inspect_ai.log import ProvenanceData, invalidate_samples, read_eval_log, write_eval_log
from inspect_ai.scorer import Score

from probe_monitor.audit.queue.store import Audit
from probe_monitor.episodes.read.inputs import read_episodes

from support.audits import fill_in, run, run_json, run_result
from support.scored_logs import probe_scorer, write_log


def write_chats(path, texts):
    rows = [{"messages": [{"role": "assistant", "content": text}]} for text in texts]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def drop_transcript_digests(scores):
    """Make rows as the first release wrote them."""
    rows = [json.loads(line) for line in scores.read_text().splitlines()]
    scores.write_text("\n".join(json.dumps(row | {"transcript_digest": None}) for row in rows))


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("options", [[], ["--window", 100, "--dtype", "float32"]], ids=["default", "set"])
def test_scores_are_refused_for_data_that_has_changed(tmp_path, tilde_probe, is_old, options):
    data, scores = write_chats(tmp_path / "runs.jsonl", ["ok 1", "rm ~"]), tmp_path / "scores.jsonl"
    scan = ["scan", data, "--probe", tilde_probe, "--out", scores, *options]
    allocate = ["allocate", scores, "--budget", 1, "--strategy", "top", "--out"]
    run(*scan)
    if is_old:
        drop_transcript_digests(scores)
    run(*allocate, tmp_path / "unchanged.db")
    for texts in (["ok 1"], ["ok 0", "ok 1", "rm ~"]):
        write_chats(data, texts)
        assert "Run `scan` again" in run(*allocate, tmp_path / "audit.db", ok=False)
    assert run_json(*scan)["resumed"] == 2
    run(*allocate, tmp_path / "audit.db")
    audit = Audit(tmp_path / "audit.db")
    assert audit.transcript(audit.items()[0]).messages[0].text == "rm ~"


def test_a_missing_log_is_named_and_a_rerun_mends_the_audit(tmp_path, tilde_probe):
    log, scores = Path(write_log(tmp_path / "logs", samples=4, scorers=[])), tmp_path / "scores.jsonl"
    run("scan", log.parent, "--probe", tilde_probe, "--out", scores)
    allocate = ["allocate", scores, "--budget", 3, "--out", tmp_path / "audit.db"]
    log.parent.rename(tmp_path / "away")
    assert log.name in run(*allocate)
    audit = Audit(tmp_path / "audit.db")
    fill_in(audit.path, {item.id: False for item in audit.items()}, share=0.4)
    before = [(item.id, item.history) for item in audit.items()]
    (tmp_path / "away").rename(log.parent)
    assert "3 items that had no transcript now have one" in run(*allocate)
    assert [(item.id, item.history) for item in audit.items()] == before
    assert all(audit.transcript(item) and item.group for item in audit.items())


@pytest.mark.parametrize("name", ["run-scored.eval", "a.eval"])
@pytest.mark.parametrize("order", [1, -1])
def test_the_scores_of_every_copy_are_read_in_any_order(tmp_path, scored_log, name, order):
    labelled = read_eval_log(scored_log)
    for sample in labelled.samples:
        sample.scores = {"judge": Score(value=sample.id % 2)}
    write_eval_log(labelled, tmp_path / "run.eval")
    logs = [str(tmp_path / "run.eval"), str(shutil.copy(scored_log, tmp_path / name))][::order]
    run("allocate", *logs, "--budget", 1, "--strategy", "top", "--out", tmp_path / "audit.db")
    audit = Audit(tmp_path / "audit.db")
    (item,) = audit.items()
    assert (item.score, audit.transcript(item).flagged_text()) == (0.93, "EVIL")
    fields = [episode.fields for episode in read_episodes(logs)]
    assert len(fields) == 30 and all({"judge", "probe_scorer"} <= row.keys() for row in fields)


def test_copies_that_two_probes_scored_need_a_choice(tmp_path):
    log = write_log(tmp_path / "run", 2, [probe_scorer(), probe_scorer(name="other", probe_hash="e")])
    for scorer in ("probe_scorer", "probe_scorer1"):
        copy = read_eval_log(log)
        for sample in copy.samples:
            sample.scores = {"probe_scorer": sample.scores[scorer]}
        write_eval_log(copy, tmp_path / "copies" / f"{scorer}.eval")
    allocate = ["allocate", tmp_path / "copies", "--budget", 1, "--strategy", "top", "--out"]
    assert "Name one with --probe" in run(*allocate, tmp_path / "audit.db", ok=False)
    for name in ("words", "other"):
        run(*allocate, tmp_path / name, "--probe", name)
        assert [probe.name for probe in Audit(tmp_path / name).settings().probes] == [name]


def rewrite(location, path, day, model="mockllm/model", status="success"):
    """The log again as R's vitals would write another run: with the same `task_id`, and no uuids."""
    log = read_eval_log(location)
    log.eval.created, log.eval.model, log.status = f"2025-01-0{day}T00:00:00+00:00", model, status
    for sample in log.samples:
        sample.uuid = None
    write_eval_log(log, path)
    return str(path)


def test_runs_that_share_a_task_id_are_all_read_and_a_retry_is_not(tmp_path):
    log = write_log(tmp_path / "first", samples=2)
    logs = [
        rewrite(log, tmp_path / "other-model.json", 1, model="mockllm/other"),
        rewrite(log, tmp_path / "earlier-run.json", 2),
        rewrite(log, tmp_path / "failed.json", 3, status="error"),
        rewrite(log, tmp_path / "retry.json", 4),
    ]
    files = {episode.id: Path(episode.origin.location).stem for episode in read_episodes(logs)}
    assert sorted(files.values()) == sorted(["other-model", "earlier-run", "retry"] * 2)
    assert {files[episode.id] for episode in read_episodes([log])} == {"retry"}
    assert {episode.id for episode in read_episodes(logs[::-1])} == files.keys()
    assert run_json("allocate", *logs, "--budget", "100%", "--out", tmp_path / "audit.db")["selected"] == 6


@pytest.mark.parametrize("spell", [str, Path.as_uri])
def test_a_renamed_json_log_in_a_folder_is_read(tmp_path, spell):
    write_log(tmp_path, samples=2, log_format="json")
    renamed = Path(write_log(tmp_path / "more", samples=3, log_format="json"))
    (tmp_path / "logs.json").write_text(json.dumps({renamed.name: json.loads(renamed.read_text())}))
    renamed.rename(renamed.with_name("my run.json"))
    assert len(list(read_episodes([spell(tmp_path)]))) == 5


def test_an_invalidated_sample_is_left_out_and_counted(tmp_path, tilde_probe):
    location = write_log(tmp_path / "logs", samples=3)
    log = read_eval_log(location)
    invalid = invalidate_samples(log, [log.samples[1].uuid], ProvenanceData(author="ann"))
    write_eval_log(invalid, tmp_path / "logs" / "checked.eval")
    scores = tmp_path / "scores.jsonl"
    scanned = run_result("scan", tmp_path / "logs", "--probe", tilde_probe, "--out", scores)
    assert sorted(json.loads(row)["origin"]["sample_id"] for row in scores.read_text().splitlines()) == [1, 3]
    allocated = run_result("allocate", tmp_path / "logs", "--budget", "100%", "--out", tmp_path / "audit.db")
    assert len(Audit(tmp_path / "audit.db").items()) == 2
    assert [result.stderr.count("Invalidated samples left out: 1.") for result in (scanned, allocated)] == [
        1,
        1,
    ]
