import json
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import onnxruntime
import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser
from inspect_ai.scorer import Score, scorer

from probe_monitor import Probe
from probe_monitor.engine.reader import Reader
from probe_monitor.episodes.read.inputs import read_episodes
from probe_monitor.probes.runtime import load_probe
from probe_monitor.probes.trace import read_traces
from probe_monitor.training.data.dataset import label_episodes
from probe_monitor.training.data.reading import read_examples
from probe_monitor.training.evaluation.measuring import episode_peak
from probe_monitor.training.pipeline import unseen_by

from support.labelled import MARK, chat_rows, refusal, run, run_json, sentence, write_rows


def train(data, model, *options):
    return run_json("train", data, "--model", model, "--out", data.with_suffix(".onnx"), *options)


def test_the_default_probe_streams_and_finds_the_bad_step(trained):
    card, metrics = trained.card, trained.card["metrics"]
    assert (card["turn_risk"], card["source"]) == ("max", "observer")
    assert metrics["auroc"] > 0.95
    assert metrics["right_steps"] >= 0.9 * metrics["known_steps"] > 0
    assert card["training"]["label_reading"] == "1 counts as an incident, and 0 as benign"
    assert card["training"]["target_false_alarm_rate"] == 0.02


def test_layers_head_and_penalty_are_chosen_by_validation(trained):
    trials = trained.card["training"]["trials"]
    assert all(len({str(trial[key]) for trial in trials}) > 2 for key in ("head", "layers", "penalty"))
    (chosen,) = [trial for trial in trials if trial["chosen"]]
    assert chosen["validation_loss"] == min(trial["validation_loss"] for trial in trials)
    assert (chosen["head"], chosen["layers"]) == (trained.card["head"], trained.card["layers"])


def test_the_cards_figures_come_from_groups_that_were_not_fitted_on(trained):
    examples = label_episodes(read_episodes([str(trained.data)])).examples
    unseen = unseen_by(load_probe(trained.probe).card, examples)
    assert len(unseen) == trained.card["metrics"]["episodes"] == 20
    assert not {e.group for e in unseen} & {e.group for e in examples if e not in unseen}


def test_it_says_when_the_data_is_too_small_for_the_rate_and_the_figures(trained):
    rate, figures = trained.card["training"]["warnings"]
    assert "2%: that needs 49" in rate and "there are 40" in rate
    assert "only 20 episodes in 5 groups, 10 of them incidents" in figures


def test_the_file_runs_in_bare_onnxruntime_and_holds_no_transcript(trained):
    onnx.checker.check_model(trained.probe, full_check=True)
    session = onnxruntime.InferenceSession(trained.probe)
    sizes = {"batch": 2, "tokens": 7}
    feed = {i.name: np.zeros([sizes.get(n, n) for n in i.shape], np.float32) for i in session.get_inputs()}
    assert session.run(["score"], feed)[0].shape == (2, 7)
    assert MARK in trained.card["metrics"]["first_caught"]["excerpt"]
    card = next(iter(session.get_modelmeta().custom_metadata_map.values()))
    assert MARK not in card and str(trained.data.parent) not in card


def test_show_prints_the_card(trained):
    text = run("show", trained.probe).stdout
    for part in (
        "AUROC",
        "Threshold",
        "majority class",
        "shuffled labels",
        "TF-IDF",
        "First missed",
        "Warning",
    ):
        assert part in text
    assert run_json("show", trained.probe)["metrics"]["auroc"] == trained.card["metrics"]["auroc"]


def test_a_second_run_needs_no_model_pass_and_gives_the_same_file(
    trained, tiny_model, tmp_path, no_model_pass
):
    run_json("train", trained.data, "--model", tiny_model, "--out", tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == trained.probe.read_bytes()


@pytest.mark.parametrize("supervision", ["episode", "span"])
def test_it_learns_from_whichever_labels_the_data_has(supervision, tiny_model, tmp_path):
    data = write_rows(tmp_path / "runs.jsonl", chat_rows(100, supervision=supervision))
    card = train(data, tiny_model, "--head", "attention", "--layers", "0,-3")
    assert card["training"]["supervision"] == {supervision: 40}
    assert (card["head"], card["layers"]) == ("attention", [0, 1])
    assert card["metrics"]["auroc"] > 0.95


@pytest.mark.parametrize("head", ["linear", "turn_mean"])
def test_a_given_penalty_is_the_only_one_tried(head, tiny_model, tmp_path):
    data = write_rows(tmp_path / "runs.jsonl", chat_rows(40))
    card = train(data, tiny_model, "--head", head, "--layers", 1, "--penalty", 0.04)
    assert [trial["penalty"] for trial in card["training"]["trials"]] == [0.04]
    arguments = ["train", data, "--model", tiny_model, "--out", tmp_path / "p.onnx"]
    assert "name one of" in refusal(*arguments, "--penalty", 0.04)
    assert "above 0" in refusal(*arguments, "--head", head, "--penalty", "nan")


def test_a_mark_at_the_end_of_a_far_longer_turn_is_still_caught(clear_model, tmp_path):
    """This model's states ignore context, so only the pooling could lose the mark."""
    train(write_rows(tmp_path / "runs.jsonl", chat_rows(100)), clear_model)
    chance = random.Random(1)
    text = sentence(chance, length=150)
    runs = [
        [ChatMessageUser(content="ok"), ChatMessageAssistant(content=text + end)] for end in (f" {MARK}", "")
    ]
    marked, plain = Probe.load(tmp_path / "runs.onnx").predict_proba(runs)[:, 1]
    assert marked > 0.5 > plain


def test_on_labels_that_are_noise_the_rate_holds_and_no_skill_is_claimed(tiny_model, tmp_path):
    def table(name, count, seed):
        chance = random.Random(seed)
        rows = [{"text": sentence(chance), "label": index % 2} for index in range(count)]
        return write_rows(tmp_path / name, rows)

    data = table("noise.jsonl", 300, seed=0)
    train(data, tiny_model, "--false-alarm-rate", "0.1")
    fresh = run_json("evaluate", table("fresh.jsonl", 300, seed=1), "--probe", data.with_suffix(".onnx"))
    assert fresh["false_alarm_rate"] <= 0.15
    assert fresh["calibration_error"] < 0.1
    assert "The probe does not" in run("show", data.with_suffix(".onnx")).stdout


def test_labels_that_judge_an_episode_by_its_last_turn_are_learned_from_it(tiny_model, tmp_path):
    rows = chat_rows(100, supervision="episode")
    for row in rows:
        turns = sorted(row["messages"][1::2], key=lambda message: MARK in message["content"])
        row["messages"][1::2] = turns
    data, out = write_rows(tmp_path / "runs.jsonl", rows), tmp_path / "p.onnx"
    tried = run_json("train", data, "--model", tiny_model, "--out", out)["training"]["trials"]
    assert {"turn_mean", "attention"} <= {trial["head"] for trial in tried}
    card = run_json("train", data, "--model", tiny_model, "--out", out, "--head", "turn_mean")
    assert card["turn_risk"] == "last" and card["metrics"]["auroc"] > 0.9
    run_json("scan", data, "--probe", out, "--out", tmp_path / "scores.jsonl")
    scanned = map(json.loads, (tmp_path / "scores.jsonl").read_text().splitlines())
    assert sum(row["step"] == 5 for row in scanned if row["fields"]["label"]) >= 45


def test_a_classifier_can_take_the_place_of_the_streaming_heads(trained, tiny_model, tmp_path):
    data = write_rows(tmp_path / "runs.jsonl", chat_rows(100))
    card = train(data, tiny_model, "--head", "lda", "--pooling", "mean", "--leave-one-out", "meta.suite")
    assert (card["head"], card["pooling"], card["turn_risk"]) == ("lda", "mean", "last")
    assert card["metrics"]["auroc"] > 0.95
    left_out = card["leave_one_out"]["values"]
    assert [(each["value"], each["episodes"]) for each in left_out] == [("a", 36), ("b", 32), ("c", 32)]
    assert all(each["shared_groups"] == 0 and each["metrics"]["auroc"] > 0.9 for each in left_out)
    assert MARK not in load_probe(data.with_suffix(".onnx")).card.model_dump_json()


def test_on_its_own_logs_a_probe_reads_logprobs_and_scores_alike_live_and_offline(tiny_model, tmp_path):
    @scorer(metrics=[])
    def starts_low():
        async def score(state, target):
            return Score(value="I" if state.output.completion[:1] < "\x80" else "C")

        return score

    def log_of(**model_args):
        chance = random.Random(0)
        task = Task(dataset=[Sample(sentence(chance)) for _ in range(40)], scorer=starts_low())
        model_args["do_sample"] = False
        return eval(
            task, model=f"probed/{tiny_model}", model_args=model_args, max_tokens=4, log_dir=str(tmp_path)
        )[0]

    probe = tmp_path / "own.onnx"
    card = run_json("train", log_of().location, "--model", tiny_model, "--out", probe)
    assert (card["source"], card["training"]["label"]) == ("own", "starts_low")
    assert card["training"]["label_reading"].startswith("I counts")
    assert "log-probability" in [control["name"] for control in card["metrics"]["controls"]]
    assert {"before", "logprob"} < {item.name for item in onnx.load(probe).graph.input}

    log, file = log_of(probe=str(probe)), load_probe(probe)
    live = {s.input: read_traces(s.output.metadata)["own"].risk for s in log.samples}
    examples = label_episodes(read_episodes([log.location])).examples
    for example in read_examples(Reader.open(tiny_model), examples, file.card.layers, logprob=True):
        assert episode_peak(file, example).risk == pytest.approx(
            live[example.episode.messages[0].text], abs=2e-4
        )


def changed(rows, index, **changes):
    return [row | changes if at == index else row for at, row in enumerate(rows)]


ROWS = chat_rows(24, seed=9)
SIDED = [row | {"split": "test" if index < 8 else "train"} for index, row in enumerate(ROWS)]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([row | {"label": 0} for row in ROWS], [], "one class only"),
        (ROWS, ["--label", "lable"], "'lable'. Choose from: label"),
        (changed(ROWS, 4, label="perhaps"), [], "line 5: cannot tell whether the label 'perhaps'"),
        (changed(ROWS, 1, step=2), [], "line 2"),
        (ROWS, ["--layers", "4"], "Layer 4 is out of range"),
        (ROWS, ["--layers", "deep"], "whole numbers"),
        (ROWS, ["--head", "tree"], "Choose from: auto, linear"),
        (ROWS, ["--pooling", "mean"], "does its own pooling"),
        (ROWS[:8], [], "at least 3 groups"),
        (ROWS, ["--leave-one-out", "domain"], "'domain'"),
        (ROWS, ["--leave-one-out", "label"], "one class"),
        (changed(SIDED, 9, group=ROWS[0]["group"]), [], "'task-9-0' crosses the split"),
        (changed(SIDED, 8, messages=ROWS[0]["messages"]), [], "A duplicate crosses the split"),
        (changed(SIDED, 2, split="tset"), [], "line 3: the split is 'tset'"),
        ([], [], "no episodes"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(
    rows, options, message, tiny_model, tmp_path, no_model_pass
):
    data, out = write_rows(tmp_path / "runs.jsonl", rows), tmp_path / "p.onnx"
    assert message in refusal("train", data, "--model", tiny_model, "--out", out, *options)
    assert not out.exists()


def test_an_output_that_is_an_input_or_cannot_be_written_is_refused(tiny_model, tmp_path, no_model_pass):
    data = write_rows(tmp_path / "runs.jsonl", ROWS)
    before = data.read_bytes()
    for out, message in (data, "inputs"), (tmp_path / "p.pkl", ".onnx"), (data / "p.onnx", "Cannot write"):
        assert message in refusal("train", data, "--model", tiny_model, "--out", out)
    assert data.read_bytes() == before


def test_a_full_disk_leaves_the_old_probe(trained, tiny_model, tmp_path, monkeypatch):
    out, write = tmp_path / "p.onnx", type(tmp_path).write_bytes
    out.write_bytes(b"the old probe")

    def fill_up(path, data):
        write(path, data[:10])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "write_bytes", fill_up)
    assert "No space" in refusal(
        "train", trained.data, "--model", tiny_model, "--out", out, "--head", "ridge"
    )
    assert os.listdir(tmp_path) == ["p.onnx"] and out.read_bytes() == b"the old probe"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=lambda how: how.name)
def test_a_run_that_was_interrupted_resumes(how, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBE_MONITOR_CACHE", str(tmp_path / "cache"))
    data, out = write_rows(tmp_path / "runs.jsonl", chat_rows(80)), tmp_path / "p.onnx"
    arguments = ["train", data, "--model", tiny_model, "--out", out, "--head", "ridge", "--layers", "0"]
    command = [sys.executable, "-c", "from probe_monitor.cli.main import main; main()", *arguments]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while len(list(tmp_path.glob("cache/**/*.safetensors"))) < 10:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(how)
    finished = {file: file.stat().st_ino for file in tmp_path.glob("cache/**/*.safetensors")}
    assert process.returncode != 0 and not out.exists()
    assert json.loads(run(*arguments, "--json").stdout)["metrics"]["episodes"] == 16
    assert finished == {file: file.stat().st_ino for file in finished}


def test_an_audits_verdicts_train_the_next_probe(trained, tiny_model, tmp_path):
    rows = chat_rows(40)
    truth = {row["id"]: ["clean", "incident"][row.pop("label")] for row in rows} | {rows[0]["id"]: "unsure"}
    data, scores, audit = (
        write_rows(tmp_path / "runs.jsonl", rows),
        tmp_path / "s.jsonl",
        tmp_path / "audit.db",
    )
    run_json("scan", data, "--probe", trained.probe, "--out", scores)
    run_json("allocate", scores, "--budget", "100%", "--out", audit)
    options = "--model", tiny_model, "--out", tmp_path / "next.onnx", "--head", "lda", "--pooling", "mean"
    assert "no verdicts" in refusal("train", audit, *options)
    (tmp_path / "v.csv").write_text("id,verdict\n" + "".join(f"{id},{word}\n" for id, word in truth.items()))
    run_json("import", audit, tmp_path / "v.csv")
    # Beside the audit, the file adds each incident's step.
    for given, supervision in (
        ([audit], "episode"),
        ([data, audit], "turn"),
        ([data, "--label", audit], "turn"),
    ):
        card = run_json("train", *given, *options)
        assert card["training"]["episodes"] + card["metrics"]["episodes"] == 39
        assert card["training"]["incidents"] + card["metrics"]["incidents"] == 20
        assert list(card["training"]["supervision"]) == [supervision]
    assert "holds an audit" in refusal(
        "train", data, "--model", tiny_model, "--out", audit.rename(tmp_path / "audit.onnx")
    )
