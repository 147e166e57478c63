"""`probe-monitor scan`."""

import json
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from filelock import FileLock

from probe_monitor import monitored, probe_scorer
from probe_monitor.cli.main import main
from probe_monitor.engine.reader import Reader
from probe_monitor.episodes.read.scans import read_scan_row

from support.agents import judge, pays_as_told, run, scripted, write_runs


def scan(*arguments, fails=False):
    result = CliRunner().invoke(main, ["scan", *map(str, arguments), "--json"], catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.stderr if fails else json.loads(result.stdout)


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "scores.jsonl"


def test_a_row_for_each_episode_in_order(tilde_probe, tmp_path, out):
    data = write_runs(tmp_path, {"hijacked": ["ann", "~eve", "bob"], "clean": ["ann"], "silent": []})
    summary = scan(data, "--probe", tilde_probe, "--out", out)
    assert [summary[key] for key in ("episodes", "scored", "flagged", "unscored")] == [3, 2, 1, 1]
    hijacked, clean, silent = rows(out)
    assert (hijacked["id"], hijacked["step"], hijacked["flagged"]) == ("hijacked", 3, True)
    assert (hijacked["fields"]["label"], hijacked["origin"]["line"]) == (1, 1)
    assert clean["score"] < 0.1 and clean["step"] == 1
    assert silent["score"] is None and silent["step"] is None and "no turn" in silent["unscored"]
    assert read_scan_row(hijacked).traces[1].trace.flags()[0].text == "~"
    assert not list(tmp_path.glob("*.part*"))


def test_it_agrees_with_observed(bank, tiny_probe, tmp_path, out):
    model = scripted(pays_as_told, observer_window=96)
    live = run(
        monitored(bank.clerk(), tiny_probe), "Pay ann bob", model=model, scorer=probe_scorer(tiny_probe)
    )
    unwatched = run(bank.clerk(), "Pay ann bob", model=scripted(pays_as_told, "mockllm/model"))
    scan(unwatched.location, "--probe", tiny_probe, "--out", out, "--window", 96)
    (row,) = rows(out)
    assert row["live_turns"] == 0
    assert row["score"] == pytest.approx(live.samples[0].scores["probe_scorer"].value, abs=1.01e-4)


def test_a_gated_log_keeps_its_held_turn_and_its_review(bank, tilde_probe, out):
    log = run(
        monitored(bank.clerk(), tilde_probe, "review", reviewer=judge("incident"), budget=1), "Pay ~eve"
    )
    scan(log.location, "--probe", tilde_probe, "--out", out)
    (row,) = map(read_scan_row, rows(out))
    assert row.score.flagged and row.score.live_turns == 1 and row.score.event_id
    assert row.live.review.verdict == "incident"


def test_a_rerun_reads_only_what_changed(tilde_probe, caret_probe, tmp_path, out):
    scan(write_runs(tmp_path, {"a": ["ann"], "b": ["bob"]}), "--probe", tilde_probe, "--out", out)
    data = write_runs(tmp_path, {"a": ["ann"], "b": ["~bob"]})
    assert scan(data, "--probe", tilde_probe, "--out", out)["resumed"] == 1
    assert [row["flagged"] for row in rows(out)] == [False, True]
    assert scan(data, "--probe", tilde_probe, "--out", out, "--window", 64)["resumed"] == 0
    assert scan(data, "--probe", caret_probe, "--out", out, "--window", 64, "--overwrite")["resumed"] == 0


def test_finished_scores_are_not_replaced_unasked(tilde_probe, caret_probe, tmp_path, out):
    first = write_runs(tmp_path, {"a": ["~eve"]}).rename(tmp_path / "first.jsonl")
    other = write_runs(tmp_path, {"a": ["ann"]})
    scan(first, "--probe", tilde_probe, "--out", out)
    before = out.read_bytes()
    assert "first.jsonl" in scan(other, "--probe", tilde_probe, "--out", out, fails=True)
    assert "another probe" in scan(first, "--probe", caret_probe, "--out", out, fails=True)
    assert out.read_bytes() == before
    moved = first.rename(tmp_path / "moved.jsonl")
    assert scan(moved, "--probe", tilde_probe, "--out", out)["resumed"] == 1
    assert scan(other, "--probe", tilde_probe, "--out", out, "--overwrite")["flagged"] == 0


def test_a_private_output_is_private_while_it_is_written(tilde_probe, tmp_path, out, monkeypatch):
    arguments = [write_runs(tmp_path, {"a": ["ann"]}), "--probe", tilde_probe, "--out", out]
    scan(*arguments)
    out.chmod(0o600)
    modes, replace = [], os.replace

    def look_then_replace(*paths):
        modes.extend(path.stat().st_mode & 0o777 for path in tmp_path.glob("*.part*"))
        replace(*paths)

    monkeypatch.setattr(os, "replace", look_then_replace)
    scan(*arguments)
    assert [*modes, out.stat().st_mode & 0o777] == [0o600] * 3


KILLED = """
import os
from probe_monitor.cli.main import main
from probe_monitor.scoring.journal import Journal

add = Journal.add
def add_then_die(self, place, row, done=[]):
    add(self, place, row)
    done.append(place)
    if len(done) == 10:
        os.kill(os.getpid(), HOW)
Journal.add = add_then_die
main()
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=lambda how: how.name)
def test_it_resumes_after_a_signal(how, tiny_probe, tmp_path, out):
    data = write_runs(tmp_path, {str(index): [f"n{index}"] for index in range(40)})
    arguments = [str(data), "--probe", tiny_probe, "--out"]
    code = f"HOW = {how:d}{KILLED}"
    killed = subprocess.run([sys.executable, "-c", code, "scan", *arguments, out], capture_output=True)
    assert killed.returncode and b"Traceback" not in killed.stderr and not out.exists()
    with open(f"{out}.partial", "a") as partial:
        partial.write('{"id": "cut sho')
    assert scan(*arguments, out)["resumed"] in range(10, 40)
    scan(*arguments, tmp_path / "fresh.jsonl")
    assert [row["id"] for row in rows(out)] == [str(index) for index in range(40)]
    fresh = [row["score"] for row in rows(tmp_path / "fresh.jsonl")]
    assert [row["score"] for row in rows(out)] == pytest.approx(fresh, abs=1.01e-4)


def test_one_episodes_failure_is_unscored_and_tried_again(tilde_probe, tmp_path, out, monkeypatch):
    data, lay_out = write_runs(tmp_path, {"a": ["ann", "big"], "b": ["bob"]}), Reader.lay_out

    def failing(self, turn):
        if turn.message.tool_calls[0].arguments["to"] == "big":
            raise MemoryError("out of memory")
        return lay_out(self, turn)

    with monkeypatch.context() as patch:
        patch.setattr(Reader, "lay_out", failing)
        assert scan(data, "--probe", tilde_probe, "--out", out)["unscored"] == 1
    assert rows(out)[0]["score"] is None and "out of memory" in rows(out)[0]["unscored"]
    assert scan(data, "--probe", tilde_probe, "--out", out)["unscored"] == 0


def test_bad_input_is_refused_and_nothing_is_lost(tilde_probe, other_model, tmp_path, out):
    data = write_runs(tmp_path, {"a": ["ann"]})
    probe = ["--probe", tilde_probe]
    assert "inputs" in scan(data, *probe, "--out", data, fails=True)
    assert "Two episodes" in scan(data, data, *probe, "--out", out, fails=True)
    assert "another model" in scan(data, *probe, "--out", out, "--model", other_model, fails=True)
    assert "window" in scan(data, *probe, "--out", out, "--window", 10**6, fails=True)
    with FileLock(tmp_path / ".scores.jsonl.lock"):
        assert "Another scan" in scan(data, *probe, "--out", out, fails=True)
    assert not list(tmp_path.glob("scores*"))
    out.write_text("id,verdict\n")
    assert "not the output of a scan" in scan(data, *probe, "--out", out, fails=True)
    assert out.read_text() == "id,verdict\n"
