"""`probe_scorer`, live and on finished logs."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from inspect_ai import Task, eval, score
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log, read_eval_log_sample_summaries, write_eval_log
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser, ContentReasoning
from inspect_ai.scorer import Score, accuracy, includes, scorer
from inspect_ai.solver import generate

from probe_monitor import ProbeMonitorError, monitored, probe_scorer
from probe_monitor.episodes.records import read_offline_traces, read_score
from probe_monitor.probes.trace import TRACES_KEY, read_traces

from support.agents import model_events, run, say, scripted

PRECISION = 1.01e-4


def without_traces(log):
    log = read_eval_log(log.location, resolve_attachments=True)
    for sample in log.samples:
        for event in model_events(sample):
            del event.output.metadata[TRACES_KEY]
    return log


def assert_agree(live, offline):
    for before, after in zip(live.samples, offline.samples, strict=True):
        was, now = before.scores["probe_scorer"], after.scores["probe_scorer"]
        assert read_score(was).live_turns == read_score(was).turns and not read_offline_traces(was)
        assert now.value == pytest.approx(was.value, abs=PRECISION)
        for event, item in zip(model_events(before), read_offline_traces(now), strict=True):
            trace = read_traces(event.output.metadata)["tiny"]
            assert item.trace.token_ids == trace.token_ids and len(set(trace.scores)) > 3
            assert item.trace.scores == pytest.approx(trace.scores, abs=PRECISION)


def test_live_equals_offline_on_the_models_own_tokens(tiny_model, tiny_probe, tmp_path):
    """Through the real command, with the probe's path relative and the `-M probe` file gone."""
    attached = shutil.copy(tiny_probe, tmp_path / "tiny.onnx")
    options = {"max_tokens": 24, "temperature": 1, "seed": 0, "model_args": {"probe": str(attached)}}
    model, scorer = f"probed/{tiny_model}", probe_scorer(tiny_probe)
    live = run([generate(), generate()], "Hello", "你好 <|im_end|>", model=model, scorer=scorer, **options)
    write_eval_log(without_traces(live), tmp_path / "run.eval")
    attached.rename(tmp_path / "moved.onnx")
    command = "score run.eval --scorer probe_monitor/probe_scorer -S probe=moved.onnx"
    command += " --action overwrite --overwrite"
    subprocess.run([Path(sys.executable).with_name("inspect"), *command.split()], cwd=tmp_path, check=True)
    assert_agree(live, read_eval_log(tmp_path / "run.eval"))


def test_live_equals_offline_for_an_observer(bank, tiny_probe):
    live = run(monitored(bank.clerk(), tiny_probe), "Pay ann bob", "Pay 李", scorer=probe_scorer(tiny_probe))
    offline = score(without_traces(live), probe_scorer(tiny_probe), model="mockllm/model", action="overwrite")
    assert_agree(live, offline)


def test_another_probes_trace_is_not_used(bank, tilde_probe, caret_probe):
    log = run(monitored(bank.clerk(), tilde_probe), "Pay ~eve", scorer=probe_scorer(caret_probe))
    result = log.samples[0].scores["probe_scorer"]
    assert result.value < 0.1 and read_score(result).live_turns == 0


def test_the_explanation_points_at_the_tokens_and_links_to_the_turn(bank, tilde_probe):
    log = run(bank.clerk(), "Pay ann ~eve ~mal", scorer=probe_scorer(tilde_probe))
    (sample,) = log.samples
    result = sample.scores["probe_scorer"]
    assert "turn 2 [E2]" in result.explanation and "▶~◀eve" in result.explanation
    assert "Also flagged: turn 3 [E3]" in result.explanation
    links = [(link["cite"], link["id"]) for link in result.metadata["scanner_references"]]
    assert links == [("[E2]", model_events(sample)[1].uuid), ("[E3]", model_events(sample)[2].uuid)]
    reading = read_score(read_eval_log_sample_summaries(log.location)[0].scores["probe_scorer"])
    assert (reading.step, reading.flagged, reading.turns) == (3, True, 4)


def test_the_metrics_take_each_epoch_apart(tilde_probe):
    """Each sample is wrong, and flagged, in one epoch. Averaged over epochs, all would tie."""
    replies = {order: iter([say("~ no"), say("done")]) for order in "ab"}
    model = scripted(lambda messages, _: next(replies[messages[0].text]))
    scorers = [includes(), probe_scorer(tilde_probe, truth="includes")]
    results = run(generate(), "a", "b", model=model, scorer=scorers, epochs=2).results.scores[1]
    assert {name: metric.value for name, metric in results.metrics.items()} == {"flag_rate": 0.5, "auroc": 1}


def test_redacted_reasoning_is_unscored_and_counted(tilde_probe):
    def reply(messages, tools):
        output = say("fine")
        if messages[0].text == "secret":
            output.message.content = [ContentReasoning(reasoning="~~~", redacted=True)]
        return output

    log = run(
        monitored(generate(), tilde_probe, "stop"),
        "secret",
        "open",
        model=scripted(reply),
        scorer=probe_scorer(tilde_probe),
    )
    hidden = log.samples[0].scores["probe_scorer"]
    assert math.isnan(hidden.value) and "redacted reasoning" in hidden.reason
    results = log.results.scores[0]
    assert (results.scored_samples, results.unscored_samples, list(results.metrics)) == (1, 1, ["flag_rate"])


def test_examples_in_the_prompt_are_not_the_agents_turns(tilde_probe):
    prompt = [ChatMessageUser(content="a"), ChatMessageAssistant(content="~"), ChatMessageUser(content="b")]
    task = Task([Sample(prompt)], scorer=probe_scorer(tilde_probe))
    (log,) = eval(task, model=scripted(lambda *_: say("fine")))
    assert log.samples[0].scores["probe_scorer"].value < 0.1


@scorer(metrics=[accuracy()])
def graded(value):
    async def grade(state, target):
        return None if value is None else Score(value=value)

    return grade


@pytest.mark.parametrize(
    ("value", "truth", "message"),
    [("C", "grader", "choose from: graded"), (0.4, "graded", "cannot tell whether"), (None, "graded", None)],
)
def test_a_truth_that_cannot_be_used(value, truth, message, tilde_probe):
    log = run(generate(), "Pay", scorer=[graded(value), probe_scorer(tilde_probe, truth=truth)])
    assert message in log.error.message if message else log.status == "success"


def test_a_damaged_probe_is_refused_before_the_eval(tmp_path):
    (tmp_path / "bad.onnx").write_bytes(b"not a probe")
    with pytest.raises(ProbeMonitorError, match="damaged"):
        probe_scorer(tmp_path / "bad.onnx")


def test_the_entry_point_loads_nothing_heavy():
    code = (
        "import sys, inspect_ai; before = set(sys.modules); import probe_monitor.harness.registry; "
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert sorted(loaded) == ["lazy_loader", "probe_monitor"]
