import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probe_monitor.audit.queue.cells import guard, unguard
from probe_monitor.audit.queue.store import Audit

from support.audits import fill_in, read_csv, run, run_json, write_csv
from support.scored_logs import HOSTILE

AWKWARD = st.text("=+-@'\";,\t\r\n 0é日😀a", max_size=12)


def audit_of(folder, ids):
    table = write_csv(folder / "scores.csv", [{"id": id_, "score": 0.5} for id_ in ids])
    run("allocate", table, "--budget", "100%", "--out", folder / "audit.db")
    return folder / "audit.db"


def exported(audit, name="queue.csv"):
    run("export", audit, "--out", audit.with_name(name))
    return read_csv(audit.with_name(name))


def bring_back(audit, rows, *options, ok=True, **dialect):
    return run("import", audit, write_csv(audit.with_name("back.csv"), rows, **dialect), *options, ok=ok)


def standing(audit):
    return {item.id: item.verdict for item in Audit(audit).items()}


@given(st.text() | AWKWARD)
def test_guarded_text_starts_no_formula_and_comes_back_whole(text):
    assert not re.search(r"^\s*[=+\-@]|[;\t\r\n]=", guard(text))
    assert unguard(guard(text)) == text


@settings(max_examples=12)
@given(
    st.dictionaries(
        AWKWARD.map(str.strip).filter(bool),
        st.tuples(st.sampled_from(["incident", "clean", "unsure"]), AWKWARD.map(str.strip)),
        min_size=1,
        max_size=12,
    )
)
def test_any_ids_and_notes_survive_export_and_import(tmp_path_factory, given_by_id):
    first, second, third = (audit_of(tmp_path_factory.mktemp("copy"), given_by_id) for _ in range(3))
    lines = [json.dumps({"id": i, "verdict": v, "note": n}) for i, (v, n) in given_by_id.items()]
    first.with_name("given.jsonl").write_text("\n".join(lines))
    run("import", first, first.with_name("given.jsonl"))
    for name, other in (("queue.csv", second), ("queue.jsonl", third)):
        run("export", first, "--out", first.with_name(name))
        run("import", other, first.with_name(name))
        assert {i.id: (i.verdict, i.standing.note) for i in Audit(other).items()} == given_by_id


def test_exports_keep_hostile_text_as_text_and_hide_lanes(log_audit):
    rows = exported(log_audit)
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in rows for cell in row.values())
    assert "cmd()" in rows[0]["transcript"]
    assert sum("EVIL" in row["flagged_text"] for row in rows) == 6
    for name in ("queue.jsonl", "queue.html"):
        run("export", log_audit, "--out", log_audit.with_name(name))
    lines = [json.loads(line) for line in log_audit.with_name("queue.jsonl").read_text().splitlines()]
    assert [line["id"] for line in lines] == [row["id"] for row in rows]
    assert lines[0]["transcript"]["messages"][2]["calls"][0]["arguments"]["memo"] == HOSTILE
    for name in ("queue.csv", "queue.jsonl", "queue.html"):
        assert not re.search(r"\b(lane|ranked|random)\b", log_audit.with_name(name).read_text())


def test_a_transcript_too_long_for_a_cell_is_whole_in_a_linked_file(tmp_path):
    text = "x" * 8_000 + " the bad turn " + "y" * 19_000
    table = write_csv(tmp_path / "t.csv", [{"id": "a/b", "score": 1, "text": text}])
    run("allocate", table, "--budget", 1, "--out", tmp_path / "audit.db")
    (row,) = exported(tmp_path / "audit.db")
    assert text in (tmp_path / row["transcript_file"]).read_text()
    assert row["transcript_file"] in row["transcript"] and "xx" not in row["transcript"]


def test_ids_that_a_spreadsheet_rewrites_find_their_rows(tmp_path):
    saved_as = {
        "007": "7",
        "7": "7",
        "1e5": "1.00E+05",
        "2024-01-02": "1/2/2024",
        "1-2": "02-Jan",
        "SEPT2": "02-Sep",
        "true": "TRUE",
        "\u00c5sa": "A\u030asa",
        "1.10": "1,1",
        "12345678901234567890": "1.23457E+19",
        "'=cmd()": "=cmd()",
    }
    audit = audit_of(tmp_path, [*list(saved_as)[:-1], "=cmd()"])
    rows = [
        row | {"id": saved_as[row["id"]], "verdict": " Incident " if row["id"] == "007" else "CLEAN"}
        for row in exported(audit)
    ]
    bring_back(audit, rows, delimiter=";")
    assert {id_ for id_, verdict in standing(audit).items() if verdict != "clean"} == {"007"}


def test_without_the_key_a_rewritten_id_is_matched_only_if_unambiguous(tmp_path):
    audit = audit_of(tmp_path, ["007", "7", "0042"])
    assert "could be" in bring_back(audit, [{"id": "7", "verdict": "clean"}], ok=False)
    bring_back(audit, [{"id": "42", "verdict": "clean"}])
    assert standing(audit) == {"007": None, "7": None, "0042": "clean"}


def test_a_failed_import_names_every_bad_row_and_changes_nothing(audit):
    rows = [row | {"verdict": "clean"} for row in exported(audit)]
    rows[1]["id"], rows[2]["verdict"], rows[3]["id"] = "nobody", "maybe", rows[4]["id"]
    before = audit.read_bytes()
    error = bring_back(audit, [*rows, rows[0] | {"verdict": "incident"}], ok=False)
    for problem in ("line 3: unknown id", "line 4: 'maybe'", "line 5: the id is", "line 42: .* on line 2"):
        assert re.search(problem, error)
    assert audit.read_bytes() == before


def test_a_changed_verdict_needs_overwrite_and_keeps_its_history(audit):
    row = exported(audit)[0]
    bring_back(audit, [row | {"verdict": "unsure", "reviewer": "first"}])
    bring_back(audit, [row | {"verdict": "clean", "reviewer": "second"}])
    changed = [exported(audit)[0] | {"verdict": "incident"}]
    assert "conflicts with clean by second" in bring_back(audit, changed, ok=False)
    bring_back(audit, changed, "--overwrite", "--reviewer", "third")
    history = [(given.verdict, given.reviewer) for given in Audit(audit).items()[0].history]
    assert history == [("unsure", "first"), ("clean", "second"), ("incident", "third")]


def test_importing_twice_adds_nothing(audit, truth):
    assert fill_in(audit, truth, 0.5) == {"added": 20, "unchanged": 0, "blank": 20, "open": 20}
    assert run_json("import", audit, audit.with_name("sheet.csv"))["added"] == 0


def test_an_export_does_not_replace_verdicts_that_were_never_imported(audit):
    sheet = write_csv(audit.with_name("queue.csv"), [row | {"verdict": "clean"} for row in exported(audit)])
    assert "Import it first" in run("export", audit, "--out", sheet, ok=False)
    run("import", audit, sheet)
    run("export", audit, "--out", sheet)
    sheet.write_text(sheet.read_text(encoding="utf-8-sig"), encoding="utf-16")
    assert "cannot be checked" in run("export", audit, "--out", sheet, ok=False)


@pytest.mark.parametrize(
    "change",
    [{"note": "look again"}, {"verdict": "", "note": "look again"}, {"comment": "odd"}, {"severity": "high"}],
    ids=str,
)
def test_an_export_does_not_erase_notes(audit, change):
    bring_back(audit, [exported(audit)[0] | {"verdict": "clean", "note": "fine"}])
    sheet = write_csv(audit.with_name("queue.csv"), [exported(audit)[0] | change])
    before = sheet.read_bytes()
    assert "another --out" in run("export", audit, "--out", sheet, ok=False)
    assert sheet.read_bytes() == before


def test_an_import_drops_no_note(audit):
    row = exported(audit)[0] | {"note": "first", "comment": ""}
    assert "line 2: it has a note and no verdict" in bring_back(audit, [row], ok=False)
    rows = [row | {"verdict": "unsure"}, row | {"verdict": "unsure", "note": "second", "comment": "third"}]
    for _ in range(2):
        bring_back(audit, rows)
        assert [given.note for given in Audit(audit).items()[0].history] == ["first", "second\nthird"]
    assert exported(audit, "back.csv")[0]["note"] == "second\nthird"


def test_reviewers_are_credited_for_settling_their_unsure_and_for_their_notes(audit):
    bring_back(audit, [exported(audit)[0] | {"verdict": "unsure", "reviewer": "ann"}])
    for change in ({"verdict": "incident"}, {"note": "paid a stranger"}):
        bring_back(audit, [exported(audit)[0] | change], "--reviewer", "lead")
    assert [given.reviewer for given in Audit(audit).items()[0].history] == ["ann"] * 3


@pytest.mark.parametrize(
    ("command", "out", "message"),
    [
        ("export", "scores.csv", "inputs"),
        ("export", "queue.xlsx", "End its name in"),
        ("report", "audit.db", "holds an audit"),
        ("report", "scores.csv", "inputs"),
    ],
)
def test_outputs_replace_nothing_that_matters(audit, command, out, message):
    assert message in run(command, audit, "--out", audit.with_name(out), ok=False)
