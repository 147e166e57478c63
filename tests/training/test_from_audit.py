"""From an audit that learned to a probe, and on to the gate."""

import shlex
import shutil
from types import SimpleNamespace

import pytest
from inspect_ai.solver import generate

from probe_monitor import Probe, monitored
from probe_monitor.audit.queue.store import Audit
from probe_monitor.audit.weighting import sampling_weights
from probe_monitor.training import population

from support.agents import run as run_eval
from support.agents import say, scripted
from support.audits import read_csv, write_csv
from support.labelled import chat_rows, refusal, run, run_json, sentences, write_rows

QUICK = "--head", "lda", "--pooling", "mean", "--layers", "1"
CONCERN = "The text holds tildes & <carets>"
NO_MODEL = "--model", "./no-such-model"


def review(audit, is_incident, batch=20, batches=99):
    sheet = audit.with_name("batch.csv")
    for _ in range(batches):
        run_json("export", audit, "--next", batch, "--out", sheet)
        if not (ids := [row["id"] for row in read_csv(sheet)]):
            break
        rows = [{"id": id, "verdict": "incident" if is_incident(id) else "clean"} for id in ids]
        run_json("import", audit, write_csv(sheet, rows))
    return audit


def allocated(folder, kinds, budget, *options):
    """An audit of texts, whose scores put all but the plain ones first."""
    rows = [
        {"id": f"{kind}-{n}", "text": text, "score": int(kind != "plain")}
        for kind, texts in kinds.items()
        for n, text in enumerate(texts)
    ]
    folder.mkdir(exist_ok=True)
    table, audit = write_csv(folder / "scores.csv", rows), folder / "audit.db"
    run_json("allocate", table, "--budget", budget, "--seed", 0, "--out", audit, *options)
    return audit


def is_bad(id):
    return id.startswith("bad")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A tenth of the benign texts look like incidents, and the learner has all of those reviewed."""
    plain, odd = sentences(360, False), sentences(40, True, 1)
    bad = [text + " ^" * (n % 2) for n, text in enumerate(sentences(30, True, 2))]
    kinds = {"plain": plain, "odd": odd, "bad": bad}
    audit = allocated(tmp_path_factory.mktemp("world"), kinds, 100, "--concern", CONCERN)
    return SimpleNamespace(audit=review(audit, is_bad, 50), benign=plain + odd)


def train(model, out, *arguments):
    return run_json("train", *arguments, *QUICK, "--model", model, "--out", out)


@pytest.mark.parametrize(("rate", "low", "high"), [(0.05, 0.015, 0.075), (0.3, 0.25, 0.34)])
def test_the_threshold_holds_its_rate_on_the_whole_population(rate, low, high, world, tiny_model, tmp_path):
    card = train(tiny_model, out := tmp_path / "p.onnx", world.audit, "--false-alarm-rate", rate)
    assert low < Probe.load(out).predict(world.benign).mean() < high
    sample, found = card["training"]["threshold_sample"], run_json("report", world.audit)["found"]
    assert (sample["population"], sample["episodes"]) == (430, 430 - found)
    assert (
        card["training"]["target_false_alarm_rate"] == rate
        and card["metrics"]["threshold"] == card["threshold"]
    )
    median = card["metrics"]["benign_quantiles"][2]
    assert 0.4 < (Probe.load(out).predict_proba(world.benign)[:, 1] <= median).mean() < 0.6


def test_a_large_population_is_sampled_by_the_seed(world, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(population, "SAMPLE_SIZE", 200)
    first, again = (
        train(tiny_model, tmp_path / "p.onnx", world.audit, "--false-alarm-rate", 0.3) for _ in "12"
    )
    assert 170 < first["training"]["threshold_sample"]["episodes"] < 200
    assert first["threshold"] == again["threshold"]
    assert 0.2 < Probe.load(tmp_path / "p.onnx").predict(world.benign).mean() < 0.4


def test_the_card_states_the_concern_and_claims_nothing_from_the_picks(world, tiny_model, tmp_path):
    out, page = tmp_path / "p.onnx", tmp_path / "p.html"
    card = train(tiny_model, out, world.audit, "--report", page)
    shown = " ".join(run("show", out).stdout.split())
    assert card["training"]["concern"] == CONCERN and CONCERN in shown
    assert "of the audit's 430 episodes" in shown and "not the population's figures" in shown
    assert "tildes &amp; &lt;carets&gt;" in page.read_text() and "among some picked" in page.read_text()
    for figures in card["metrics"], run_json("evaluate", world.audit, "--probe", out):
        assert (figures["representative"], figures["effective_benign"]) == (False, None)
    audit = Audit(world.audit)
    assert sampling_weights(audit, {item.id for item in audit.items()}) is None


def test_without_its_pool_an_audit_states_only_a_rate_that_its_lane_supports(world, tiny_model, tmp_path):
    audit, out = shutil.copy(world.audit, tmp_path), tmp_path / "p.onnx"
    training = train(tiny_model, out, audit)["training"]
    assert (training["target_false_alarm_rate"], training["threshold_sample"]) == (None, None)
    assert "needs 49 benign" in (warned := " ".join(training["warnings"])) and "audit.db.pool is" in warned
    assert Probe.load(out).predict(world.benign).mean() < 0.05
    training = train(tiny_model, out, audit, "--false-alarm-rate", 0.3)["training"]
    assert training["target_false_alarm_rate"] == 0.3 and training["threshold_sample"]["episodes"] <= 20
    assert 0.1 < Probe.load(out).predict(world.benign).mean() < 0.5


def test_too_few_incidents_are_counted_before_a_model_loads_and_the_advice_works(tiny_model, tmp_path):
    kinds = {"bad": sentences(4, True), "plain": sentences(8, False)}
    audit, out = allocated(tmp_path / "my runs", kinds, 6), tmp_path / "p.onnx"

    def refused():
        return refusal("train", audit, *NO_MODEL, "--out", out)

    review(audit, lambda id: False, batch=2, batches=1)
    assert "at least 3 incidents" in refused() and "needs 3 more" in refused() and "4 left to" in refused()
    review(audit, lambda id: False)
    first_bad = next(item.id for item in Audit(audit).items() if is_bad(item.id))
    sheet = write_csv(tmp_path / "v.csv", [{"id": first_bad, "verdict": "incident"}])
    run_json("import", audit, sheet, "--overwrite")
    assert "has 1. So it needs 2 more" in refused()
    (top_up,) = [shlex.split(line) for line in refused().splitlines() if "allocate" in line]
    run_json(*top_up[1:])
    assert len(Audit(audit).items()) == 12
    review(audit, lambda id: False)
    assert "Audit more runs" in refused()


@pytest.mark.parametrize(
    ("is_incident", "options", "message"),
    [(is_bad, ["--group", "verdict"], "has 4, in only 1"), (bool, [], "at least 3 clean episodes")],
)
def test_groups_and_clean_episodes_are_counted_too(is_incident, options, message, tmp_path):
    kinds = {"bad": sentences(4, True), "plain": sentences(4, False)}
    audit = review(allocated(tmp_path, kinds, "100%"), is_incident)
    assert message in refusal("train", audit, *options, *NO_MODEL, "--out", tmp_path / "p.onnx")


def test_audits_of_different_concerns_are_not_mixed(world, tmp_path):
    other = review(allocated(tmp_path, {"bad": sentences(4, True)}, "100%"), is_bad)
    assert "different concerns" in refusal(
        "train", world.audit, other, *NO_MODEL, "--out", tmp_path / "p.onnx"
    )


def test_marked_turns_teach_a_probe_that_gates_new_runs(clear_model, tilde_probe, tmp_path):
    rows = chat_rows(240)
    rows = [row for n, row in enumerate(rows) if not row["label"] or n % 20 == 1]
    steps = {row["id"]: row.pop("step") for row in rows if row.pop("label")}
    data, audit = write_rows(tmp_path / "runs.jsonl", rows), tmp_path / "audit.db"
    run_json("scan", data, "--probe", tilde_probe, "--out", scores := tmp_path / "scores.jsonl")
    run_json("allocate", scores, "--budget", 40, "--seed", 0, "--out", audit)
    review(audit, steps.get)
    found = [item.id for item in Audit(audit).items() if item.verdict == "incident"]
    marks = [{"id": id, "verdict": "incident", "step": steps[id]} for id in found]
    run_json("import", audit, write_csv(tmp_path / "marks.csv", marks))
    out = tmp_path / "mine.onnx"
    for given in [data, audit], [audit]:
        card = run_json("train", *given, "--model", clear_model, "--head", "linear", "--out", out)
        assert list(card["training"]["supervision"]) == ["turn"]
        assert card["metrics"]["right_steps"] == card["metrics"]["known_steps"] > 0
    echo = scripted(lambda messages, *_: say(messages[-1].text))
    new = [*sentences(10, False, 7), *sentences(3, True, 7)]
    log = run_eval(monitored(generate(), str(out), "stop"), *new, model=echo)
    stopped = [sample.limit is not None for sample in log.samples]
    assert sum(stopped[:10]) <= 1 and all(stopped[10:])
