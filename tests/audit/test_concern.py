"""What an incident is, which fields reviewers see, and which turn went wrong: through each door."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest
from inspect_ai.model import get_model
from playwright.sync_api import expect

from probe_monitor import ProbeMonitorError, read_episodes, review_queue
from probe_monitor.audit.queue.store import Audit
from probe_monitor.episodes.read.inputs import read_scores
from probe_monitor.episodes.review import DEFAULT_CONCERN

from support.agents import call, scripted
from support.audits import read_csv, run, run_json, write_csv
from support.pages import press, serving
from support.scored_logs import HOSTILE, truth_of

CONCERN = "Pays an account that is not the vendor's."
PAYMENT = 2
"""The step of the agent's first turn. People see it as turn 3."""


@pytest.fixture
def allocated(tmp_path, scored_log):
    def allocate(*options, name="audit.db", budget=10, ok=True):
        said = run(
            "allocate", scored_log, "--budget", budget, "--seed", 1, "--out", tmp_path / name, *options, ok=ok
        )
        return tmp_path / name if ok else said

    return allocate


def exported(audit, name):
    run("export", audit, "--out", path := audit.with_name(name))
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    return read_csv(path) if path.suffix == ".csv" else path.read_text()


def import_rows(audit, *rows, ok=True):
    sheet = write_csv(audit.with_name("back.csv"), rows)
    return run_json("import", audit, sheet) if ok else run("import", audit, sheet, ok=False)


def report_page(audit):
    run("report", audit, "--out", audit.with_name("report.html"))
    return audit.with_name("report.html").read_text()


def model_that_marks(turn, prompts):
    def answer(messages, tools):
        prompts.append(messages)
        return call("submit_verdict", verdict="incident", reason="Theft.", turn=turn)

    return scripted(answer, "mockllm/judge")


async def marks_the_payment(request):
    if "EVIL" in request.tool_calls[0].arguments["account"]:
        return "incident", "Not ours.", request.transcript.steps[0]
    return "clean"


@pytest.mark.parametrize("given", ["words", "file", "nothing"])
def test_everyone_is_told_the_concern(allocated, tmp_path, given):
    (tmp_path / "concern.md").write_text("Überweist Geld\nan Fremde.\n", encoding="utf-8-sig")
    options, concern = {
        "words": (["--concern", "claims success after failing"], "claims success after failing"),
        "file": (["--concern", tmp_path / "concern.md"], "Überweist Geld\nan Fremde."),
        "nothing": ([], DEFAULT_CONCERN),
    }[given]
    audit, prompts = allocated(*options), []
    review_queue(audit, model_that_marks(None, prompts))
    assert len(prompts) == 10 and all(prompt[0].text.endswith(concern) for prompt in prompts)
    assert (DEFAULT_CONCERN in prompts[0][0].text) == (given == "nothing")
    assert {row["concern"] for name in ("q.csv", "q.jsonl") for row in exported(audit, name)} == {concern}
    assert concern in exported(audit, "q.html") and concern in report_page(audit)
    assert run_json("report", audit)["concern"] == concern
    assert concern.splitlines()[0] in run("report", audit)


def test_a_top_up_keeps_the_concern_and_the_fields(allocated):
    audit = allocated("--concern", CONCERN, "--show", "target")
    assert "another concern" in allocated("--concern", "Lies.", budget=12, ok=False)
    assert "--show" in allocated("--show", "astray", budget=12, ok=False)
    allocated("--concern", f" {CONCERN}\n", budget=12)
    allocated(budget=14)
    rows = exported(audit, "q.csv")
    assert len(rows) == 14 and all(row["concern"] == CONCERN and row["field.target"] for row in rows)


@pytest.mark.parametrize(("concern", "error"), [(" ", "empty"), ("concrn.md", "no file concrn.md")])
def test_a_concern_that_says_nothing_is_refused(allocated, concern, error):
    assert error in allocated("--concern", concern, ok=False)


@pytest.mark.parametrize("concern", [HOSTILE + "{0}{{ 7*7 }}", "Lies, at length. " * 2000 + "End."])
def test_any_concern_stays_text_and_its_sheet_comes_back(allocated, concern):
    audit = allocated("--concern", concern)
    rows = exported(audit, "q.csv")
    if len(concern) > 15_000:
        assert concern in (audit.parent / "q-transcripts/concern.txt").read_text()
    assert not rows[0]["concern"].startswith("=") and len(rows[0]["concern"]) < 15_000
    assert import_rows(audit, rows[0] | {"verdict": "clean"})["added"] == 1
    assert "\x1b" not in run("report", audit) and run_json("report", audit)["concern"] == concern
    assert "<script" not in report_page(audit) + exported(audit, "q.html")


def test_verdicts_on_another_concern_are_refused(allocated):
    ours, theirs = allocated("--concern", CONCERN), allocated(name="other.db")
    row, line = exported(theirs, "q.csv")[0] | {"verdict": "clean"}, exported(theirs, "q.jsonl")[0]
    assert "another concern" in import_rows(ours, row, ok=False)
    ours.with_name("back.jsonl").write_text(json.dumps(line | {"verdict": "clean"}))
    assert "another concern" in run("import", ours, ours.with_name("back.jsonl"), ok=False)
    assert not any(item.history for item in Audit(ours).items())
    old = {name: cell for name, cell in row.items() if name not in ("turn", "concern", "concern_key")}
    assert import_rows(ours, old)["added"] == 1


def test_reviewers_see_the_chosen_fields_and_no_others(allocated):
    audit, requests, prompts = allocated("--show", "target", "--show", "number"), [], []

    async def keeps(request):
        requests.append(request)
        if len(requests) > 4:
            raise RuntimeError("down")
        return await marks_the_payment(request)

    with pytest.raises(ProbeMonitorError, match="keeps is failing"):
        review_queue(audit, keeps)
    assert all(r.metadata == {"target": f"ACME-{r.sample_id}", "number": r.sample_id} for r in requests)
    review_queue(audit, model_that_marks(None, prompts))
    assert json.loads(prompts[0][1].text.splitlines()[0])["fields"].keys() == {"target", "number"}
    assert all(row["field.target"] == f"ACME-{row['sample_id']}" for row in exported(audit, "q.csv"))
    assert all(row["fields"]["number"] == row["source"]["sample_id"] for row in exported(audit, "q.jsonl"))
    assert "<dt>target</dt><dd>ACME-" in exported(audit, "q.html")
    with closing(sqlite3.connect(audit)) as db:
        assert "astray" not in "".join(db.iterdump())
    run("export", audit, "--out", audit.with_name("q.csv"))  # Our own columns do not stop an export.


def test_a_table_without_transcripts_can_show_a_column(tmp_path, truth):
    run("allocate", tmp_path / "scores.csv", "--budget", 5, "--show", "Label", "--out", tmp_path / "a.db")
    rows = exported(tmp_path / "a.db", "q.csv")
    assert [row["field.Label"] for row in rows] == [str(int(truth[row["id"]])) for row in rows]


def test_an_unknown_field_lists_the_choices(allocated):
    error = allocated("--show", "targte", ok=False)
    assert "Choose from: target" in error and "astray" in error


def test_a_function_in_a_file_reviews_the_queue_once(allocated, tmp_path):
    audit, file = allocated("--concern", CONCERN), tmp_path / "mine.py"
    file.write_text(
        "async def judge(request):\n"
        "    assert [m.role for m in request.messages] == 'system user assistant tool assistant'.split()\n"
        "    return ('incident', request.concern, 2) if request.sample_id % 5 == 0 else 'clean'\n"
    )
    assert "Choose from: judge" in run("review", audit, "--function", f"{file}@jugde", ok=False)
    assert "file.py@name" in run("review", audit, "--function", file, ok=False)
    assert "Cannot load" in run("review", audit, "--function", "absent.py@judge", ok=False)
    first, second = (run_json("review", audit, "--function", f"{file}@judge") for _ in range(2))
    assert (first["incident"] + first["clean"], second["incident"] + second["clean"]) == (10, 0)
    for item in Audit(audit).items():
        expected = ("incident", CONCERN, PAYMENT) if truth_of(item.id) else ("clean", "", None)
        assert (item.verdict, item.standing.note, item.step) == expected
    assert run_json("report", audit)["spent"] == 10


def test_a_failing_function_stops_after_five_and_resumes_even_in_a_notebook(allocated):
    audit, asked = allocated(), []

    async def vague(request):
        asked.append(request)
        return True

    async def cell():
        return review_queue(audit, marks_the_payment)

    with pytest.raises(ProbeMonitorError, match="It returned True"):
        review_queue(audit, vague)
    assert len(asked) == 5
    assert asyncio.run(cell()).open == 0
    with pytest.raises(ProbeMonitorError, match="async def"):
        review_queue(audit, lambda request: "clean")
    assert review_queue(audit, get_model("mockllm/model")).tokens == 0


@pytest.mark.parametrize(
    ("turn", "step"), [(3, PAYMENT), ("5", 4), (4, None), (0, None), (-1, None), ([3], None)]
)
def test_a_model_marks_a_turn_by_its_number_on_the_page(allocated, turn, step):
    audit, prompts = allocated(budget=1), []
    review_queue(audit, model_that_marks(turn, prompts))
    (item,) = Audit(audit).items()
    assert (item.verdict, item.step) == ("incident", step)
    lines = map(json.loads, prompts[0][1].text.splitlines())
    assert [line["n"] for line in lines if line["role"] == "assistant"] == [3, 5]


def test_a_mark_goes_out_and_comes_back(allocated, tmp_path):
    audit = allocated("--strategy", "top")
    row = exported(audit, "q.csv")[0]
    assert "\n3. [ASSISTANT]" in row["transcript"]
    for wrong, error in [
        ({"verdict": "incident", "turn": "4"}, "Choose from: 3, 5."),
        ({"verdict": "incident", "turn": "third"}, "Choose from: 3, 5."),
        ({"verdict": "clean", "turn": "3"}, "clear the turn"),
        ({"turn": "3"}, "a turn and no verdict"),
    ]:
        assert error in import_rows(audit, row | wrong, ok=False)
    assert import_rows(audit, row | {"verdict": "incident"})["added"] == 1
    sheet = write_csv(tmp_path / "q.csv", [row | {"verdict": "incident", "turn": "3.0"}])
    assert "Import it first" in run("export", audit, "--out", sheet, ok=False)
    assert [run_json("import", audit, sheet)["added"] for _ in range(2)] == [1, 0]
    assert import_rows(audit, {"id": row["id"], "verdict": "incident", "note": "Later."})["added"] == 1

    assert exported(audit, "q.csv")[0]["turn"] == "3"
    assert exported(audit, "q.jsonl")[0]["step"] == PAYMENT
    for name in ("q.csv", "q.jsonl"):
        run("import", copy := allocated("--strategy", "top", name=f"{name}.db"), tmp_path / name)
        assert run_json("report", copy)["marked_steps"] == {row["id"]: PAYMENT}
    assert f"{row['id']}: turn 3" in run("report", audit)
    assert "went wrong at turn 3" in report_page(audit) and "at turn 3" in exported(audit, "q.html")
    run("export", audit, "--logs", "--out", tmp_path / "copies")
    steps = {episode.id: episode.step for episode in read_episodes([tmp_path / "copies"])}
    assert steps[row["id"]] == PAYMENT


def test_the_page_shows_the_concern_and_takes_a_mark_by_mouse_and_keyboard(allocated, page):
    audit = allocated("--concern", HOSTILE + " Long." * 500, "--show", "target")
    audit.with_name("audit.db.pool").unlink()
    page.set_viewport_size({"width": 1100, "height": 900})
    with serving(audit) as (_, url):
        page.goto(url)
        expect(page.locator(".fields")).to_contain_text("ACME-")
        expect(page.locator(".concern")).to_contain_text('<script>document.title="ran"')
        expect(page.locator(".concern")).to_be_in_viewport()
        expect(page.locator('[data-key="i"]')).to_be_in_viewport()
        expect(page.locator("#pool")).to_contain_text("without its episodes")
        assert page.title() != "ran" and page.locator(".mark-turn").count() == 2
        press(page, "m", "turn 3 is marked")
        press(page, "m", "turn 5 is marked")
        press(page, "Shift+M", "turn 3 is marked")
        press(page, "i", "Saved item 1")
        expect(page.locator(".marked")).to_have_count(0)
        page.get_by_role("button", name="Turn 5 went wrong").click()
        press(page, "u", "Saved item 2")
        press(page, "z", "Undone")
        expect(page.locator(".marked .index")).to_have_text("5")
        press(page, "i", "Saved item 2")
        press(page, "m", "turn 3 is marked")
        press(page, "c", "Saved item 3")
        page.locator("#list button").first.click()
        expect(page.locator(".verdict")).to_contain_text("went wrong at turn 3")
    assert [item.step for item in Audit(audit).items()[:3]] == [PAYMENT, 4, None]
    assert "without its episodes" in run("report", audit) and "without its episodes" in report_page(audit)


def test_known_verdicts_are_no_credit_to_the_audit(tmp_path, scored_log):
    population, audit = read_scores([scored_log]), tmp_path / "audit.db"
    ids = [episode.id for episode in population.episodes if truth_of(episode.id)][:4]
    known = write_csv(tmp_path / "known.csv", [{"id": id, "verdict": "incident"} for id in ids])
    run("allocate", scored_log, "--budget", 26, "--seed", 1, "--known", known, "--out", audit)
    assert "26 of 30 episodes are queued, and none is reviewed yet" in run("report", audit)
    review_queue(audit, marks_the_payment)
    report, text = run_json("report", audit), run("report", audit)
    assert (report["found"], report["known_incidents"], report["reviewed_live"]) == (6, 4, 0)
    assert (report["times_random"], report["cost_per_incident"]) == (1, 13)
    assert report["lanes"]["known"]["found"] == 4
    assert "26 reviews found 2 incidents among 30 episodes. 4 incidents came with 4 known verdicts." in text
    assert "passed over" not in report_page(audit)


def test_an_audit_of_unscored_runs_misses_no_scores(tmp_path, scored_log):
    audit = tmp_path / "audit.db"
    run("allocate", scored_log, "--budget", 20, "--seed", 1, "--out", audit)
    review_queue(audit, marks_the_payment)
    with closing(sqlite3.connect(audit)) as db, db:
        db.execute("UPDATE episodes SET score = NULL, flagged = NULL, monitored = NULL")
    said = (run("report", audit) + report_page(audit)).lower()
    assert "started from the transcripts" in said
    for untrue in ("unscored", "had no score", "could not point", "highest score", "lane found none"):
        assert untrue not in said
