"""Several probes, scorers and other monitors' tables in one audit, joined by id."""

import json

import numpy as np
import pytest
from inspect_ai.analysis import samples_df
from inspect_ai.log import read_eval_log
from inspect_ai.scorer import Score, mean, scorer

from probe_monitor.audit.queue.store import Audit
from probe_monitor.episodes.read.inputs import read_episodes, read_scores

from support.audits import review_in_sheets, run, run_json, write_chats, write_csv
from support.scored_logs import is_incident, probe_scorer, truth_of, write_log


@scorer(metrics=[mean()])
def judge(right, wrong):
    async def score(state, target):
        return Score(value=wrong if is_incident(state.metadata["number"]) else right)

    return score


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Ten samples, twice each, with two probes and three other scorers."""
    probes = [probe_scorer(), probe_scorer(name="other", probe_hash="e")]
    judges = [judge("C", "I"), judge(1, 0), judge({"safe": 1}, {"safe": 0})]
    return write_log(tmp_path_factory.mktemp("log"), 10, [*probes, *judges], epochs=2)


def columns(*locations, **options):
    population = read_scores(list(map(str, locations)), **options)
    names = [column.name for column in population.columns]
    return population, dict(zip(names, population.score_columns(), strict=True))


def test_probes_scorers_and_a_table_are_columns_of_one_audit(tmp_path, log):
    rows = [{"id": each.id, "score": 7 * truth_of(each.id)} for each in read_episodes([log])]
    table = write_csv(tmp_path / "guard.csv", rows[::-1])
    population, found = columns(table, log, scorers=["judge", "judge1", "judge2.safe"])
    truth = np.array([truth_of(episode.id) for episode in population.episodes])
    assert list(found) == ["other", "words", "guard.csv", "judge", "judge1", "judge2.safe"]
    assert ((found["words"] > 0.5) == truth).all() and (found["guard.csv"] == 7 * truth).all()
    assert (found["judge"] == truth).all() and (found["judge1"] == ~truth).all()
    assert list(columns(log, probes=["words"])[1]) == ["words"]

    audit = tmp_path / "audit.db"
    options = ["--probe", "words", "--probe", "other", "--budget", 8, "--out", audit]
    result = run_json("allocate", log, table, "--scorer", "judge", *options)
    assert (result["episodes"], len(result["scores"]), result["expected_found"]) == (20, 4, None)
    Audit(audit).require_transcripts(Audit(audit).items())
    assert "give the same data, --probe and --scorer" in run("allocate", log, table, *options, ok=False)
    assert "`learn` weighs the probe other" in run("compare", log, table, "--label", "astray")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--strategy", "top"], "ranks by one score, and there are 2: the probe other, the probe words"),
        (["--probe", "word"], "Choose from: other, probe_scorer, probe_scorer1, words"),
        (["--scorer", "jugde"], "Choose from: judge"),
        (["--scorer", "judge2"], "Name one of them: judge2.safe"),
        (["--scorer", "task"], "'payments' from the scorer 'task' is not a number"),
    ],
)
def test_a_bad_choice_of_scores_names_the_fix(tmp_path, log, options, message):
    assert message in run("allocate", log, *options, "--budget", 2, "--out", tmp_path / "a.db", ok=False)


@pytest.mark.parametrize("form", ["uuid", "sample_id", "id", "dataframe", "jsonl"])
def test_a_table_may_name_samples_as_inspect_does(tmp_path, log, form):
    samples, table = read_eval_log(log).samples, tmp_path / "guard.csv"
    names = {
        "uuid": lambda sample: {"uuid": sample.uuid},
        "id": lambda sample: {"id": sample.id, "epoch": float(sample.epoch)},
    }.get(form, lambda sample: {"sample_id": sample.id, "epoch": sample.epoch})
    rows = [names(sample) | {"score": 10 * sample.id + sample.epoch} for sample in samples]
    write_csv(table, rows)
    if form == "dataframe":
        frame = samples_df(log)
        frame.assign(score=10 * frame["id"].astype(int) + frame["epoch"]).to_csv(table)
    if form == "jsonl":
        (table := table.with_suffix(".jsonl")).write_text("\n".join(map(json.dumps, rows)))
    population, found = columns(log, table)
    origins = [episode.origin for episode in population.episodes]
    assert found[table.name].tolist() == [10 * origin.sample_id + origin.epoch for origin in origins]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": "run-1"}], "No id in"),
        ([{"id": 1, "epoch": 1, "uuid": "of-another-run"}], "No id in"),
        ([{"id": 1, "epoch": 1, "sample_id": "of-another-run"}], "No id in"),
        ([{"sample_id": 1}], "add the columns `epoch`"),
        ([{"sample_id": 1, "epoch": 1}] * 2, "is also at"),
    ],
)
def test_a_table_that_does_not_fit_the_logs_is_refused(tmp_path, log, rows, message):
    table = write_csv(tmp_path / "guard.csv", [row | {"score": 1} for row in rows])
    assert message in run("allocate", log, table, "--budget", 2, "--out", tmp_path / "a.db", ok=False)


def test_rows_that_match_nothing_are_counted_aloud(tmp_path):
    chats = write_chats(tmp_path / "runs.jsonl", {"a": "One", "b": "Two", "c": "Three"})
    rows = [{"id": id, "score": 0.5} for id in "abz"]
    options = ["--budget", 1, "--dry-run", "--out", tmp_path / "audit.db"]
    said = run("allocate", chats, write_csv(tmp_path / "guard.csv", rows), *options)
    assert "of 3 episodes" in said and "1 of the 3 rows" in said and "The first is 'z'" in said
    assert "1 of the episodes are unscored" in said and "rank last" not in said
    texts = write_csv(tmp_path / "texts.csv", [{"id": "z", "score": 1, "text": "Four"}])
    assert "count as further episodes" in run("allocate", chats, texts, *options)


def test_scans_by_two_probes_join_unless_an_id_has_two_transcripts(tmp_path, tilde_probe, tiny_probe):
    def scan(name, texts, probe):
        out = tmp_path / f"{name}-scores.jsonl"
        run("scan", write_chats(tmp_path / f"{name}.jsonl", texts), "--probe", probe, "--out", out)
        return out

    texts = {"1": "ok", "2": "rm ~"}
    first, second = scan("a", texts, tilde_probe), scan("b", texts, tiny_probe)
    population, found = columns(first, second, tmp_path / "a.jsonl")
    assert (len(population.episodes), sorted(found)) == (2, ["tilde", "tiny"])
    options = ["--budget", 1, "--probe", "tilde", "--strategy", "top", "--out", tmp_path / "audit.db"]
    run("allocate", second, tmp_path / "a.jsonl", first, *options)
    audit = Audit(tmp_path / "audit.db")
    assert audit.transcript(audit.items()[0]).flagged_text() == "~"

    unrelated = scan("c", {"1": "ok", "2": "Something else"}, tiny_probe)
    table = write_csv(tmp_path / "c.csv", [{"id": 2, "score": 1, "text": "Something else"}])
    for other in (unrelated, tmp_path / "c.jsonl", table):
        assert "with another transcript" in run("allocate", first, other, *options, ok=False)


def test_tables_with_no_id_in_common_are_one_monitors(tmp_path):
    tables = [write_csv(tmp_path / f"{id}.csv", [{"id": id, "score": s}]) for id, s in (("a", 1), ("b", 2))]
    run("allocate", *tables, "--budget", 1, "--strategy", "top", "--out", tmp_path / "audit.db")
    assert [item.id for item in Audit(tmp_path / "audit.db").items()] == ["b"]


def test_the_verdicts_find_a_scorers_direction_and_pass_over_a_useless_table(tmp_path):
    rng = np.random.default_rng(0)
    truth = {f"run-{i}": bool(place < 30) for i, place in enumerate(rng.permutation(300))}
    reward = {id: rng.normal() - 4 * is_bad for id, is_bad in truth.items()}
    chats = write_chats(tmp_path / "runs.jsonl", dict.fromkeys(truth, "Done."), reward=reward)
    table = write_csv(tmp_path / "guard.csv", [{"id": id, "score": rng.random()} for id in truth])
    audit = tmp_path / "audit.db"
    run("allocate", chats, table, "--scorer", "reward", "--budget", 60, "--seed", 0, "--out", audit)
    assert sum(truth[id] for id in review_in_sheets(audit, truth.get)) >= 18


def test_chat_rows_with_a_score_keep_their_transcripts(tmp_path):
    chats = write_chats(tmp_path / "runs.jsonl", {"a": "One", "b": "Two"}, score={"a": 0.1, "b": 0.9})
    run("allocate", chats, "--budget", 1, "--strategy", "top", "--out", tmp_path / "audit.db")
    audit = Audit(tmp_path / "audit.db")
    assert audit.transcript(audit.items()[0]).messages[-1].text == "Two"


@pytest.mark.parametrize("form", ["table", "chat"])
def test_a_scored_rows_group_reaches_the_audit(tmp_path, form):
    rows = [{"id": n, "score": n, "Group": f"g{n % 2}", "text": f"Run {n}."} for n in range(4)]
    data = write_csv(tmp_path / "runs.csv", rows)
    if form == "chat":
        for row in rows:
            row["messages"] = [{"role": "assistant", "content": row.pop("text")}]
        (data := tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run_json("allocate", data, "--budget", 4, "--out", tmp_path / "audit.db")
    groups = {item.id: item.group for item in Audit(tmp_path / "audit.db").items()}
    assert groups == {"0": "g0", "1": "g1", "2": "g0", "3": "g1"}
