import re
import runpy
import sys
from pathlib import Path

import pytest

from probe_monitor import Probe, ProbeEnsemble
from probe_monitor.training.heads import HEADS
from probe_monitor.training.heads.streaming import StreamingTrainer

from support.labelled import sentences

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_ensembles(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["ensembles.py", tiny_model])
    runpy.run_path(str(EXAMPLES / "ensembles.py"), run_name="__main__")
    assert capsys.readouterr().out.count("±") == 3
    assert len(ProbeEnsemble.load("covert.onnx").probes) == 10


def test_the_posts_table(tiny_model, capsys):
    """A tiny model gets every sum wrong, so the answers are made up: the last character gives each away."""
    example = runpy.run_path(str(EXAMPLES / "arithmetic_post.py"))
    wrong = [index % 4 == 0 for index in range(40)]
    answers = [example["Answer"](f"{i}+1{'=?'[bad]}", f"sum {i}", bad, i / 40) for i, bad in enumerate(wrong)]
    example["compare"](answers[:28], answers[28:], tiny_model, layer=1, shipped_threshold=0.85)
    rows = {line[:34].strip(): line[34:].split() for line in capsys.readouterr().out.splitlines()}
    assert rows["AUROC"] == ["1.000", "0.333"]
    assert rows["Errors caught / missed"] == ["3", "/", "0", "1", "/", "2"]
    assert rows["Always predict correct"] == ["75.0%", "75.0%"]
    assert len(rows["Shuffled-label control accuracy"]) == 1


def test_the_manuals_code(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    positive, negative = sentences(10, marked=True), sentences(10, marked=False)
    names = {
        "model": tiny_model,
        "positive_prompts": positive,
        "negative_prompts": negative,
        "test_prompts": positive,
    }
    for code in re.findall(
        r"```python\n(.*?)```", (EXAMPLES.parent / "docs/training.md").read_text(), re.DOTALL
    ):
        exec(code, names)
    assert len(ProbeEnsemble.load("ensemble.onnx").probes) == 10
    monkeypatch.setitem(HEADS, "sum", StreamingTrainer(names["SumHead"]))
    with pytest.warns(UserWarning, match="Too few benign"):
        risks = Probe(tiny_model, 0, "sum").fit(positive, negative).predict_proba(positive + negative)[:, 1]
    assert risks[:10].min() > risks[10:].max()
