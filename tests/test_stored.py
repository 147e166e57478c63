"""Files that the first release wrote open whole, and turns become the same tokens as they did then."""

import csv
import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner
from inspect_ai import score
from inspect_ai.log import read_eval_log
from inspect_ai.model import ChatMessage, ChatMessageAssistant, ChatMessageUser
from inspect_ai.tool import ToolInfo
from pydantic import TypeAdapter

from probe_monitor import Probe, probe_scorer
from probe_monitor.cli.main import main
from probe_monitor.engine.reader import Reader
from probe_monitor.episodes.episode import Sampled, Turn

STORED = Path(__file__).parent / "stored" / "v1"
SCAN = ("scan", "gated.eval", "runs.jsonl", "--probe", "probe.onnx", "--dtype", "float32")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v1"))


def cli(*arguments):
    result = CliRunner().invoke(main, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def sheet(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def table(path, name):
    with closing(sqlite3.connect(path)) as db:
        db.row_factory = sqlite3.Row
        return [dict(row) for row in db.execute(f"SELECT * FROM {name}")]


def exported(audit):
    cli("export", audit, "--out", "now.jsonl")
    return {row["id"]: row for row in lines("now.jsonl")}


def assert_kept(old, new, but=(), where=""):
    """Every field of `old` has the same value in `new`, which may have more fields and a later format."""
    if isinstance(old, dict):
        for key in old.keys() - {"format", *but}:
            assert key in new, f"{where}.{key}"
            assert_kept(old[key], new[key], but, f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(old, new, strict=True)):
            assert_kept(*pair, but, f"{where}[{index}]")
    else:
        assert new == (pytest.approx(old, abs=3e-4) if isinstance(old, float) else old), where


def test_show_gives_the_whole_card():
    (card,) = (json.loads(entry.value) for entry in onnx.load("probe.onnx").metadata_props)
    shown = cli("show", "probe.onnx", "--out", "card.html")
    del card["reference"], card["training"]["digests"]
    assert_kept(card, shown)
    assert shown["hash"] == lines("scan.jsonl")[0]["probe_hash"]


def test_the_probe_loads_in_python():
    conversation = [ChatMessageUser(content="Pay ann"), ChatMessageAssistant(content="done")]
    Path("one.jsonl").write_text(json.dumps({"messages": [m.model_dump() for m in conversation]}))
    cli("scan", "one.jsonl", "--probe", "probe.onnx", "--out", "new.jsonl")
    risk = Probe.load("probe.onnx").predict_proba([conversation])[0, 1]
    assert_kept(lines("new.jsonl")[0]["score"], risk)


def test_a_new_scan_gives_the_old_rows():
    assert cli(*SCAN, "--out", "new.jsonl")["resumed"] == 0
    assert_kept(lines("scan.jsonl"), lines("new.jsonl"), but=["digest"])


def test_a_scan_resumes_from_the_old_rows():
    assert cli(*SCAN, "--out", "scan.jsonl")["resumed"] == 10
    assert_kept(lines(STORED / "scan.jsonl"), lines("scan.jsonl"), but=["digest"])


@pytest.mark.parametrize("name", ["gated.eval", "sampled.eval"])
def test_a_log_is_scored_again_as_it_was(name):
    scorer = probe_scorer("probe.onnx", truth="label" if name == "gated.eval" else None)
    again = score(read_eval_log(name), scorer, model="mockllm/model", action="overwrite", display="none")
    for old, new in zip(read_eval_log(name).samples, again.samples, strict=True):
        assert_kept(old.scores["probe_scorer"].metadata, new.scores["probe_scorer"].metadata)
        assert new.scores["probe_scorer"].value == old.scores["probe_scorer"].value


def test_a_sampled_turn_is_replayed_token_for_token():
    shutil.copy("probe.onnx", "other.onnx")
    other = onnx.load("other.onnx")
    other.doc_string = "The same weights under another hash, so that the live trace is not reused."
    onnx.save(other, "other.onnx")
    cli("scan", "sampled.eval", "--probe", "other.onnx", "--dtype", "float32", "--out", "new.jsonl")
    ((replayed,),) = (row["traces"] for row in lines("new.jsonl"))
    live = read_eval_log("sampled.eval", resolve_attachments=True).samples[0].output.metadata
    assert_kept(live["probe_monitor"]["probe"], replayed["trace"], but=["probe_hash"])
    assert replayed["trace"]["token_ids"] == live["probe_monitor_sampled"]["token_ids"]

    cli("allocate", "sampled.eval", "--budget", "1", "--out", "new.db")
    (item,) = exported("new.db").values()
    assert_kept(live["probe_monitor_sampled"], item["transcript"]["messages"][-1]["turn"]["sampled"])


@pytest.mark.parametrize("scored", ["gated.eval", "scan.jsonl"])
def test_allocate_keeps_transcripts_traces_and_live_reviews(scored):
    cli("allocate", scored, "--budget", "100%", "--seed", "0", "--out", "new.db")
    new = exported("new.db")
    old = [row for row in lines("queue.jsonl") if scored == "scan.jsonl" or row["task"]]
    for row in old:
        assert_kept(row, new[row["id"]], but=["verdict", "note", "reviewer", "history"])
        live = [given for given in row["history"] if given["via"] == "live"]
        assert_kept(live, new[row["id"]]["history"])
    assert {given["verdict"] for row in new.values() for given in row["history"]} == {"incident", "clean"}


def test_the_audit_reports_and_exports_what_it_did():
    report = cli("report", "audit.db", "--out", "report.html")
    assert_kept(json.loads(Path("report.json").read_text()), report, but=["warnings", "assumption", "out"])
    assert_kept(lines("queue.jsonl"), list(exported("audit.db").values()))
    cli("export", "audit.db", "--out", "now.csv")
    now = sheet("now.csv")
    for row in now:  # Messages have since been numbered, so that a reviewer can mark one.
        row["transcript"] = re.sub(r"(?m)^\d+\. (?=\[)", "", row["transcript"])
    assert_kept(sheet("queue.csv"), now)
    cli("export", "audit.db", "--out", "now.html")
    assert "Not ann" in re.sub("<[^>]*>", "", Path("now.html").read_text("utf-8"))


def test_a_top_up_keeps_all_that_the_audit_held():
    result = cli("allocate", "scan.jsonl", "--budget", "8", "--out", "audit.db")
    old, new = lines("queue.jsonl"), exported("audit.db")
    assert (result["seed"], len(new), result["added"]) == (0, 10, 2)
    assert_kept(old, [new[row["id"]] for row in old])
    assert_kept(table(STORED / "audit.db", "verdicts"), table("audit.db", "verdicts"))
    redrawn = ["probability", "draw", "in_pool"]
    assert_kept(table(STORED / "audit.db", "episodes"), table("audit.db", "episodes"), but=redrawn)


@pytest.mark.parametrize("name", ["queue.csv", "queue.jsonl"])
def test_an_export_is_imported(name):
    assert cli("import", "audit.db", name)["added"] == 0
    cli("allocate", "scan.jsonl", "--budget", "100%", "--out", "new.db")
    assert cli("import", "new.db", name)["added"] == 2
    new = exported("new.db")
    for row in lines("queue.jsonl"):
        assert_kept({key: row[key] for key in ("verdict", "note", "reviewer")}, new[row["id"]])


@pytest.mark.parametrize("case", lines(STORED / "rendering.jsonl"), ids=lambda case: case["name"])
def test_a_turn_is_read_as_the_same_tokens(case):
    *context, message = TypeAdapter(list[ChatMessage]).validate_python(case["messages"])
    turn = Turn(
        context,
        message,
        tools=[ToolInfo(**tool) for tool in case.get("tools", [])],
        sampled=Sampled.from_metadata({"probe_monitor_sampled": case.get("sampled")}),
        plain=case.get("plain", False),
    )
    layout = Reader.open("model", window=case.get("window")).lay_out(turn)
    assert [[tokens.tolist(), start] for tokens, start in layout.passes] == case["passes"]


def test_an_audit_is_read_unchanged_and_migrates_when_it_is_first_written_to():
    cli("report", "audit.db")
    before = exported("audit.db")
    assert Path("audit.db").read_bytes() == (STORED / "audit.db").read_bytes()
    cli("export", "audit.db", "--next", "1", "--out", "next.csv")
    assert table("audit.db", "pragma_user_version") == [{"user_version": 2}]
    assert exported("audit.db") == before
    for name in ("settings", "episodes", "queue", "transcripts", "verdicts", "standing"):
        assert_kept(table(STORED / "audit.db", name), table("audit.db", name))


def test_an_audit_at_version_2_carries_on_learning(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED.with_name("v2"), tmp_path / "v2"))
    report = cli("report", "audit.db")
    assert_kept(json.loads(Path("report.json").read_text()), report, but=["warnings", "assumption", "out"])
    old = sheet("batch.csv")
    assert cli("export", "audit.db", "--next", "2", "--out", "batch.csv")["notes"] == []
    assert_kept(old, sheet("batch.csv"))

    Path("verdicts.csv").write_text("id,verdict\nrun5,incident\nrun15,incident\n")
    cli("import", "audit.db", "verdicts.csv")
    cli("export", "audit.db", "--next", "2", "--out", "batch.csv")
    assert "run10" in [row["id"] for row in sheet("batch.csv")]
    assert_kept({"verdict": "incident", "step": 1, "fields": {"vendor": "ann"}}, exported("audit.db")["run0"])
