"""What holds for the options and outputs of every command."""

from collections import defaultdict
from pathlib import Path

import click
import pytest

from probe_monitor import Probe, ProbeMonitorError
from probe_monitor.cli.main import COMMANDS, main

from support.audits import fill_in, run, run_json, score_table, write_csv
from support.scored_logs import write_log


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", COMMANDS)
def test_no_option_drops_a_value_that_was_given_first(name):
    for option in main.get_command(click.Context(main), name).params:
        if isinstance(option, click.Option) and not option.multiple and not option.is_flag:
            error = run(name, "data", option.opts[0], "1", f"{option.opts[-1]}=2", ok=False)
            assert f"{option.opts[0]} takes one value" in error
    assert "Usage" in run(name, "--json", "--json", "--help")


@pytest.mark.parametrize(
    "command",
    [
        "scan unread.jsonl --probe unread.onnx --out s3://bucket/scores.jsonl",
        "train unread.jsonl --model unread --out s3://bucket/p.onnx",
        "train unread.jsonl --model unread --out p.onnx --report gs://bucket/p.html",
        "evaluate unread.jsonl --probe unread.onnx --out s3://bucket/p.html",
        "show unread.onnx --out s3://bucket/p.html",
        "compare unread.csv --out s3://bucket/compare.html",
        "allocate unread.csv --budget 1 --out s3://bucket/audit.db",
        "export audit.db --out s3://bucket/queue.csv",
        "export audit.db --logs --out s3://bucket",
        "report audit.db --out s3://bucket/report.html",
    ],
)
def test_a_url_is_refused_as_an_output_before_any_work(command):
    score_table("scores.csv")
    run("allocate", "scores.csv", "--budget", 5)
    assert "Give a local path" in run(*command.split(), ok=False)
    assert sorted(path.name for path in Path().iterdir()) == ["audit.db", "scores.csv"]


def test_a_probe_is_not_saved_to_a_url_and_stays_private(tiny_probe):
    probe = Probe.load(tiny_probe)
    with pytest.raises(ProbeMonitorError, match="Give a local path"):
        probe.save("s3://bucket/p.onnx")
    assert not list(Path().iterdir())
    Path("p.onnx").touch(0o600)
    probe.save("p.onnx")
    assert Path("p.onnx").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("log_format", ["eval", "json"])
def test_a_rerun_keeps_a_files_mode(tmp_path, log_format):
    log = write_log(tmp_path / "logs", samples=5, log_format=log_format)
    Path("audit.db").touch(0o600)
    run("allocate", log, "--budget", 3)
    fill_in(tmp_path / "audit.db", defaultdict(bool))
    commands = [["export", "audit.db", "--out", name] for name in ("q.csv", "q.jsonl", "q.html")]
    commands += [
        ["report", "audit.db", "--out", "r.html"],
        ["export", "audit.db", "--logs", "--out", "copies"],
    ]
    for command in commands:
        result = run_json(*command)
        written = Path(result.get("logs", [result["out"]])[0])
        written.chmod(0o600)
        run(*command)
        assert written.stat().st_mode & 0o777 == 0o600, command
    assert Path("audit.db").stat().st_mode & 0o777 == 0o600


def test_a_linked_transcript_is_as_private_as_its_sheet():
    run("allocate", write_csv("t.csv", [{"id": "a", "score": 1, "text": "x" * 20_000}]), "--budget", 1)
    Path("queue.csv").touch(0o600)
    run("export", "audit.db", "--out", "queue.csv")
    assert [path.stat().st_mode & 0o777 for path in Path("queue-transcripts").iterdir()] == [0o600]
