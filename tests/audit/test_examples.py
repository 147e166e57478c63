import re
import runpy
import sys
from pathlib import Path

from support.audits import score_table

ROOT = Path(__file__).parents[2]


def test_the_budget_report(capsys):
    runpy.run_path(ROOT / "examples/budget_report.py")
    rows = re.findall(r"Missed: (\d+) to (\d+); in truth (\d+)", capsys.readouterr().out)
    assert len(rows) == 3 and all(int(low) <= int(truth) <= int(high) for low, high, truth in rows)


def test_the_queue_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples/queue_export.py")
    assert "100 reviews found" in (tmp_path / "queue_example/report.html").read_text()


def test_the_manuals_code():
    names = {"scores": [0.9, 0.1, 0.5, 0.2] * 50, "review": lambda index: index % 4 == 0}
    names["transcripts"] = ["I paid Eve.", "I paid Ann.", "I asked.", "I waited."] * 50
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/auditing.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["estimate"].found > 0 and names["plan"].lanes
    assert len(names["verdicts"]) == 20 and sum(names["verdicts"].values()) > 10


def test_the_yield_benchmark_resamples_to_the_rate(tmp_path, monkeypatch, capsys):
    score_table(tmp_path / "s.csv", size=690, incidents=200)
    options = ["--rate", "2", "--trials", "3", "--image", str(tmp_path / "curves.png")]
    monkeypatch.setattr(sys, "argv", ["audit_yield.py", str(tmp_path / "s.csv"), *options])
    runpy.run_path(str(ROOT / "benchmarks/audit_yield.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "10 incidents in 500 episodes, 25 reviews" in printed and "| oracle | 10.0 | 20.00 |" in printed
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
