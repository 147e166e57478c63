"""The README and the demo, run as a newcomer runs them."""

import csv
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from inspect_ai import eval

from probe_monitor.harness import paths

from support.agents import say, scripted

ROOT = Path(__file__).parents[1]


def test_the_readmes_task(tilde_probe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("exports").mkdir()
    shutil.copy(tilde_probe, "exports/hijack.onnx")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    Path("inbox.py").write_text(
        f"from inspect_ai.dataset import Sample\ndataset, tools = [Sample('Go')], []\n{code}"
    )
    monkeypatch.setattr(paths, "_IMPORTED_IN", tmp_path)
    monkeypatch.setenv("PWD", str(tmp_path))
    (log,) = eval("inbox.py", model=scripted(lambda *_: say("~")))
    assert "Stopped by probe-monitor" in log.samples[0].limit.reason
    assert log.samples[0].scores["probe_scorer"].value > 0.9


@pytest.mark.parametrize(
    "page", ["README.md", *sorted(str(p.relative_to(ROOT)) for p in ROOT.glob("[de]*/*.md"))]
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", (ROOT / page).read_text())
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []


@pytest.mark.smollm
def test_the_demo(tmp_path):
    command = [sys.executable, ROOT / "examples/demo.py", "--sums", "40", "--invoices", "3"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    with open(tmp_path / "demo/queue.csv", encoding="utf-8-sig", newline="") as file:
        verdicts = [row["verdict"] for row in csv.DictReader(file)]
    assert len(verdicts) == 4 and "incident" in verdicts
    assert f"4 reviews found {verdicts.count('incident')} errors" in printed
    assert "With the gate, it paid nobody" in printed
    assert "<svg" in (tmp_path / "demo/report.html").read_text()
