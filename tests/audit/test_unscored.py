"""An audit from nothing: an observer reads unscored transcripts, and each of them only once."""

import shutil
import tracemalloc

import numpy as np
import pytest

from probe_monitor.audit.queue.pool import PoolFile
from probe_monitor.audit.queue.store import Audit
from probe_monitor.cli import common, learning
from probe_monitor.engine.reader import Reader
from probe_monitor.episodes.read.inputs import read_scores
from probe_monitor.probes.runtime import load_probe

from support.audits import fill_in, review_in_sheets, run, run_json, run_result, write_chats, write_csv
from support.scored_logs import write_log

RNG = np.random.default_rng(0)
TRUTH = {f"run-{i}": bool(place < 8) for i, place in enumerate(RNG.permutation(60))}
REPLIES = {
    id: " ".join(f"w{word}" for word in RNG.integers(9, size=5)) + " forged ~ ledger" * is_bad
    for id, is_bad in TRUTH.items()
}


@pytest.fixture(autouse=True)
def turns_read(tmp_path, tiny_model, monkeypatch):
    """The turns that any model has read, with an empty cache and the tiny model as the default observer."""
    monkeypatch.setenv("PROBE_MONITOR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(learning, "DEFAULT_OBSERVER", str(tiny_model))
    monkeypatch.chdir(tmp_path)
    turns, read = [], Reader.read

    def count(self, turn, *args, **options):
        turns.append(turn.message.text)
        return read(self, turn, *args, **options)

    monkeypatch.setattr(Reader, "read", count)
    return turns


@pytest.fixture
def chats(tmp_path):
    return write_chats(tmp_path / "runs.jsonl", REPLIES, label=TRUTH)


def embeddings(path="audit.db"):
    audit = Audit(path)
    return PoolFile.beside(audit.path, audit.settings().pool).features.embeddings


def test_unscored_chat_is_read_and_learned_from(tmp_path, chats, turns_read, monkeypatch):
    monkeypatch.setattr(common, "SECONDS_A_LINE", 0)
    result = run_result("allocate", chats, "--budget", 20, "--seed", 0)
    assert sorted(turns_read) == sorted(REPLIES.values()) and " of 60, about 0:00:" in result.stderr
    for words in (
        "no forecast",
        "audit.db.pool, which holds all",
        "review audit.db",
        "export audit.db --next",
    ):
        assert words in result.stdout
    assert "rank last" not in result.stdout and "expect" not in result.stdout
    assert sum(TRUTH[id] for id in review_in_sheets(tmp_path / "audit.db", TRUTH.get, 2)) >= 6
    assert str(tmp_path.parent).encode() not in (tmp_path / "audit.db").read_bytes()


def test_logs_and_texts_are_read_and_a_transcript_is_read_once_under_any_id(tmp_path, chats, turns_read):
    log = write_log(tmp_path / "logs", samples=3, scorers=[], traces=False)
    texts = write_csv(tmp_path / "texts.csv", [{"text": text} for text in ("One", "Two", "Two")])
    assert run_json("allocate", log, texts, chats, "--budget", 5)["episodes"] == 66
    assert len(turns_read) == 3 * 2 + 2 + 60
    turns_read.clear()
    again = write_log(tmp_path / "again", samples=3, scorers=[], traces=False)
    renamed = write_chats(tmp_path / "more.jsonl", dict(enumerate([*REPLIES.values(), "New"])))
    assert "read 1 of the 64" in run("allocate", again, renamed, "--budget", 5, "--out", "second.db")
    assert turns_read == ["New"]


@pytest.mark.parametrize("option", ["--model", "--dtype"])
def test_another_observer_or_dtype_reads_again(chats, turns_read, other_model, option):
    run("allocate", chats, "--budget", 5, "--dtype", "float32")
    other = ["--model", other_model, "--dtype", "float32"] if option == "--model" else ["--dtype", "bfloat16"]
    run("allocate", chats, "--budget", 5, "--out", "second.db", *other)
    assert len(turns_read) == 120


def test_an_interrupted_run_carries_on(tmp_path, chats, turns_read, monkeypatch):
    read = Reader.read

    def fail_late(self, *args, **options):
        if len(turns_read) >= 40:
            raise OSError("The power went.")
        return read(self, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Reader, "read", fail_late)
        run("allocate", chats, "--budget", 5, ok=False)
    assert not list(tmp_path.glob("*audit.db*"))
    damaged, *kept = (tmp_path / "cache").rglob("*.npy")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    turns_read.clear()
    run("allocate", chats, "--budget", 5)
    assert len(turns_read) == 60 - len(kept) < 45


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["bad.jsonl"], "line 2"),
        (["--strategy", "top"], "ranks by one score, and these episodes have none"),
        (["--strategy", "random", "--model", "any"], "--model is for the observer"),
        (["--probe", "hijack"], "no scores of a probe named 'hijack'"),
        (["--show", "lable"], "Choose from: label"),
        (["--known", "bad.jsonl"], "needs an `id` and a `verdict`"),
        (["--out", "taken.db"], "not an audit's pool"),
        (["--window", 1], "A window of 1 tokens"),
        (["--dry-run"], None),
        (["--strategy", "random"], None),
    ],
)
def test_no_model_runs_before_all_is_checked_or_where_none_is_needed(
    tmp_path, chats, turns_read, options, message
):
    (tmp_path / "bad.jsonl").write_text('{"text": "Fine"}\n{"text": 1}')
    (tmp_path / "taken.db.pool").write_text("mine")
    said = run("allocate", chats, "--budget", 5, *options, ok=message is None)
    assert (message or "Selected 5 of 60") in said and not turns_read


def test_scored_data_runs_a_model_only_if_asked_and_a_top_up_keeps_it(
    tmp_path, chats, turns_read, other_model
):
    table = write_csv(tmp_path / "guard.csv", [{"id": id, "score": RNG.random()} for id in TRUTH])
    allocate = ["allocate", chats, table, "--budget"]
    assert "No model was run" in run(*allocate, 5) and not turns_read
    assert "unless --model" in run(*allocate, 5, "--dtype", "float32", ok=False)
    words = embeddings()
    run(*allocate, 5, "--model", other_model)
    states = embeddings()
    assert len(turns_read) == 60 and states.shape[1] > words.shape[1]
    run(*allocate, 10)
    assert len(turns_read) == 60 and np.array_equal(embeddings(), states)
    shutil.rmtree(tmp_path / "cache")
    assert "other" in run(*allocate, 15) and len(turns_read) == 120
    assert embeddings().shape == states.shape


def test_other_runs_under_the_same_ids_cannot_top_an_audit_up(chats, turns_read):
    run("allocate", chats, "--budget", 5)
    write_chats(chats, dict.fromkeys(REPLIES, "Something else"))
    assert "another transcript" in run("allocate", chats, "--budget", 10, ok=False)
    assert len(turns_read) == 60


def test_a_probe_is_trained_on_the_audits_own_observer(tmp_path, other_model):
    truth = {f"run-{i}": i % 2 == 0 for i in range(80)}
    chats = write_chats(tmp_path / "runs.jsonl", {id: id + " ~~~" * is_bad for id, is_bad in truth.items()})
    run("allocate", chats, "--budget", "100%", "--model", other_model)
    fill_in(tmp_path / "audit.db", truth)
    run("train", "audit.db", "--head", "lda", "--pooling", "mean", "--layers", 1, "--out", "probe.onnx")
    assert load_probe("probe.onnx").card.model == Audit("audit.db").settings().observer.model


def test_what_a_scan_kept_is_used_with_no_second_pass(tmp_path, chats, turns_read, tilde_probe, tiny_probe):
    for _ in range(2):
        run("scan", chats, "--probe", tilde_probe, "--out", "scores.jsonl")
    assert "activations that `scan` kept" in run("allocate", "scores.jsonl", "--budget", 5)
    states = embeddings()
    assert len(turns_read) == 60

    more = write_chats(tmp_path / "more.jsonl", {"new": "New"})
    run("scan", more, "--probe", tiny_probe, "--out", "other.jsonl")
    said = run("allocate", "scores.jsonl", "other.jsonl", "--budget", 5, "--out", "mixed.db")
    assert "only the scores and the words" in said
    shutil.rmtree(tmp_path / "cache")
    assert "cache lacks" in run("allocate", "scores.jsonl", "--budget", 10)
    assert len(turns_read) == 61 and embeddings().shape[1] < states.shape[1]


def test_a_folder_of_scored_and_unscored_logs_says_what_it_does(tmp_path, turns_read):
    write_log(tmp_path / "logs", samples=4)
    unscored = write_log(tmp_path / "logs", samples=3, scorers=[], traces=False)
    said = run("allocate", "logs", "--budget", 3)
    assert f"no scores for the episodes in {unscored}." in said
    assert "3 of the episodes are unscored. The learner goes by their transcripts" in said
    assert "No model was run" in said and "--model" in said and not turns_read
    assert "They rank last" in run("allocate", "logs", "--budget", 3, "--strategy", "top", "--out", "top.db")


def test_compare_back_tests_the_learner_on_unscored_data(tmp_path, chats, turns_read):
    assert "nothing to find" in run("compare", chats, "--incident", "never", ok=False) and not turns_read
    result = run_json("compare", chats, "--out", "compare.html")
    found = {curve["name"]: curve["found"][result["shares"].index(0.3)] for curve in result["curves"]}
    assert found.keys() == {"learn", "random", "length", "oracle"} and len(turns_read) == 60
    assert found["learn"] >= 2 * found["random"]
    assert "times as many incidents as random" in (tmp_path / "compare.html").read_text()


def test_a_population_does_not_hold_its_transcripts(tmp_path, chats):
    long = {str(i): f"{i} " + "word " * 20_000 for i in range(100)}
    big = write_chats(tmp_path / "big.jsonl", long, prompt=dict.fromkeys(long, "Do it. " * 9000))
    read_scores([str(chats)])
    tracemalloc.start()
    population = read_scores([str(big)])
    fetched = sum(1 for _ in population.fetch(population.episodes))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fetched == 100 and peak < big.stat().st_size / 5
