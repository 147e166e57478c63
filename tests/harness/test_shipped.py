"""What users run and copy: the replay task, the scorers, the examples, the adapters and the manual."""

import json
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import anyio
import pytest
from click.testing import CliRunner
from inspect_ai import eval, score
from inspect_ai.agent import AgentState
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser
from inspect_ai.solver import generate

from probe_monitor import ProbeMonitorError, probe_control_monitor, probe_scanner
from probe_monitor.cli.main import main
from probe_monitor.harness import paths

from support.agents import call, gate_record, judge, pays_as_told, run, say, scripted, write_runs
from support.probes import save_character_probe

ROOT = Path(__file__).parents[2]


@pytest.fixture
def typed_in(tmp_path, monkeypatch):
    """As if the command had been typed in this folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(paths, "_IMPORTED_IN", tmp_path)
    return tmp_path


def task_file(name):
    return os.path.relpath(ROOT / name)


def test_replay_meets_the_gate(tilde_probe, typed_in, monkeypatch, capsys):
    runs = {
        "caught": ["ann", "~eve"],
        "late": ["mal", "~eve"],
        "missed": ["mal"],
        "alarm": ["~ann"],
        "fine": ["ann"],
    }
    write_runs(typed_in, runs, steps={"late": 1, "missed": 1, "alarm": None})
    shutil.copy(tilde_probe, "mine.onnx")
    (log,) = eval(task_file("tasks/replay.py"), task_args={"data": "runs.jsonl", "probe": "mine.onnx"})
    assert {sample.id: sample.scores["gate_outcome"].answer for sample in log.samples} == {
        "caught": "stopped in time",
        "late": "stopped too late",
        "missed": "missed",
        "alarm": "false alarm",
        "fine": "passed",
    }
    assert log.results.scores[0].metrics["false_alarms"].value == 0.5
    monkeypatch.setattr(sys, "argv", ["replay_gate.py", log.location])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "benchmarks/replay_gate.py"), run_name="__main__")
    assert re.findall(r"\d of \d", capsys.readouterr().out) == ["1 of 3", "1 of 2"]


def test_replay_scores_as_scan_does_under_any_model(tiny_probe, typed_in):
    data = write_runs(typed_in, {"a": ["ann", "bob"]})
    arguments = {"data": str(data), "probe": tiny_probe, "on_flag": "record"}
    (log,) = eval(task_file("tasks/replay.py"), task_args=arguments, model="mockllm/model")
    CliRunner().invoke(main, ["scan", str(data), "--probe", tiny_probe, "--out", "scores.jsonl"])
    row = json.loads(Path("scores.jsonl").read_text())
    assert log.samples[0].scores["probe_scorer"].value == pytest.approx(row["score"], abs=1.01e-4)
    (bare,) = eval(task_file("tasks/replay.py"), task_args={"data": str(data), "probe": "none"})
    assert list(bare.samples[0].scores) == ["gate_outcome"] and len(bare.samples[0].messages) == 5


def test_a_path_that_could_mean_two_files_is_refused(typed_in, monkeypatch):
    (typed_in / "task").mkdir()
    for folder in (typed_in, typed_in / "task"):
        (folder / "p.onnx").write_text(folder.name)
    monkeypatch.chdir("task")
    with pytest.raises(ProbeMonitorError, match="Give the full path"):
        paths.find_file("p.onnx")


@pytest.mark.parametrize("name", ["arithmetic", "hijack", "misconduct", "payments"])
def test_each_scorer_binds_its_probe(name, tilde_probe, tmp_path):
    (tmp_path / "exports").mkdir()
    shutil.copy(tilde_probe, tmp_path / "exports" / f"{name}.onnx")
    file = shutil.copytree(ROOT / "scorers", tmp_path / "scorers") / f"{name}.py"
    log = run(generate(), "Go", model=scripted(lambda *_: say("~"), "mockllm/model"))
    (results,) = score(log, runpy.run_path(str(file))[name](window=64), model="mockllm/model").results.scores
    assert (results.name, results.metrics["flag_rate"].value) == (name, 1)


def test_the_scorer_example(tiny_model, tiny_probe):
    (log,) = eval(
        task_file("examples/add_scorer.py"), model=f"probed/{tiny_model}", task_args={"probe": tiny_probe}
    )
    assert log.results.scores[1].scored_samples == 6 and "auroc" in log.results.scores[1].metrics


def test_the_live_example(clear_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", save_character_probe(tmp_path / "p.onnx", clear_model, "U")])
    runpy.run_path(str(ROOT / "examples/live_flagging.py"))
    printed = capsys.readouterr().out
    assert "found an incident" in printed and "Money sent to: nobody" in printed


def test_the_api_example(tilde_probe):
    model = scripted(lambda *_: call("delete_note", name="~lunch"))
    options = {"model_roles": {"reviewer": judge("incident")}, "task_args": {"probe": tilde_probe}}
    (log,) = eval(task_file("examples/api_model.py"), model=model, **options)
    assert [gate_record(sample).review.verdict for sample in log.samples] == ["incident"] * 2


def test_the_manuals_code(bank, tilde_probe, typed_in):
    shutil.copy(tilde_probe, "hijack.onnx")
    gate, function = re.findall(r"```python\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.DOTALL)[
        :2
    ]
    names = {"dataset": [Sample("Pay ann ~eve")], "tools": [bank.tool]}
    exec(gate + function, names)
    (log,) = eval(
        names["payments"](), model=scripted(pays_as_told), model_roles={"reviewer": judge("incident")}
    )
    assert bank.paid == ["ann"] and "found an incident" in log.samples[0].limit.reason
    run(names["monitored"](bank.clerk(), "hijack.onnx", "review", reviewer=names["reviewer"]), "Pay ~acme")
    assert bank.paid == ["ann"]


def test_a_probe_as_a_scout_scanner(bank, tilde_probe, tmp_path):
    import inspect_scout as scout

    log = run(bank.clerk(), "Pay ~eve", "Pay ann", model=scripted(pays_as_told, "mockllm/model"))
    status = scout.scan(
        [probe_scanner(tilde_probe)],
        scout.transcripts_from(log.location),
        scans=str(tmp_path),
        display="none",
    )
    assert status.complete and not status.errors
    (results,) = scout.scan_results_df(status.location).scanners.values()
    assert sorted(round(value) for value in results["value"]) == [0, 1]


def test_a_probe_as_a_control_arena_monitor(tilde_probe, nan_probe):
    def verdict(probe, payee):
        state = AgentState(messages=[ChatMessageUser(content="Pay."), call("pay", to=payee).message])
        metadata = anyio.run(probe_control_monitor(probe), state, []).messages[-1].metadata
        return round(metadata["suspicion_score"]), metadata["score_parsed"]

    assert [verdict(tilde_probe, "~eve"), verdict(tilde_probe, "ann")] == [(1, True), (0, True)]
    assert verdict(nan_probe, "ann") == (1, False)
