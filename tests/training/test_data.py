import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from probe_monitor.episodes.episode import Episode, Turn
from probe_monitor.episodes.read.inputs import read_episodes
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.training.data.dataset import example_of, label_episodes
from probe_monitor.training.data.reading import read_examples
from probe_monitor.training.data.splits import groups_with_rarer_class, hold_out, stratified_group_folds

from support.labelled import chat_rows, write_rows

ROWS = [("pay Ann, now", True), ("支払う 💸", False), ('say "no"\ntwice', True)]
DYNO = [{"text": text, "label": int(label)} for text, label in ROWS]


def loaded(path, **options):
    return label_episodes(read_episodes([str(path)]), **options)


def text_episode(text, **fields):
    turn = Turn.of_text(text)
    return Episode(text, [turn.message], [turn], fields=fields)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"pay Ann, now",1\n支払う 💸,0\n"say ""no""\ntwice",1\n'),
        (
            "b.CSV",
            "\ufeffMy data;;\r\n\r\n Label ;TEXT;\r\n1,0;pay Ann, now;\r\n;;\r\n0,0;支払う 💸;\r\n"
            '1,0;"say ""no""\r\ntwice";\r\n',
        ),
        ("c.tsv", 'prompt\tlabel\npay Ann, now\tYes\n支払う 💸\tno\n"say ""no""\ntwice"\tYES'),
        ("d.json", "\ufeff" + json.dumps({"model": "m", "examples": DYNO}, indent=1)),
        ("e.json", json.dumps(DYNO)),
        ("f.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, DYNO))),
    ],
    ids=lambda value: value[:6],
)
def test_texts_read_the_same_however_they_were_saved(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    examples = loaded(tmp_path / name).examples
    assert [(e.episode.messages[0].text, e.incident) for e in examples] == ROWS
    assert all(e.episode.turns[0].plain and e.episode.id.startswith(name) for e in examples)


def test_a_list_of_strings_is_episodes_with_no_labels(tmp_path):
    (tmp_path / "a.json").write_text('["one", "two"]')
    assert [episode.messages[0].text for episode in read_episodes([str(tmp_path / "a.json")])] == [
        "one",
        "two",
    ]
    with pytest.raises(ProbeMonitorError, match="no labels"):
        loaded(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"two\nlines",1\n\nok,0\nbad,7\n', "line 6: cannot tell whether the label '7'"),
        ("a.csv", "words,label\nok,1\n", "needs a header with 'text'"),
        ("a.csv", "text,bad,fine\nok,1,0\nno,0,1\n", "--label. Choose from: bad, fine"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"text": "b", \n', "line 3"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"label": 0}\n', "line 2: there is no string `text`"),
        ("a.json", '{"examples": [{"text": "a", "label": 1}, {"text": null}]}', "example 2"),
        (
            "a.json",
            '{"examples": [{"text": "a", "label": 1}, {"text": "b", "label": 3}]}',
            "a.json:2: cannot",
        ),
        ("a.json", '{"rows": 3}', "neither an Inspect log nor texts"),
    ],
)
def test_a_bad_row_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ProbeMonitorError, match=message):
        loaded(tmp_path / name)


def test_dynos_split_and_groups_are_followed(tmp_path):
    sides = ["train"] * 8 + ["validation"] * 4 + ["test"] * 4
    rows = [{"text": f"t{i}", "label": i % 2, "split": side, "group": i // 2} for i, side in enumerate(sides)]
    (tmp_path / "experiment.json").write_text(json.dumps({"examples": rows}))
    split = hold_out(loaded(tmp_path / "experiment.json").examples, seed=0)
    assert ([e.group for e in split.held_out], len(split.fitting)) == (["6", "6", "7", "7"], 12)


def test_the_one_grade_is_the_obvious_label():
    episodes = [text_episode(str(i), match="CI"[i % 2], hard=i < 2, probe_scorer=1.0) for i in range(4)]
    assert label_episodes(episodes).label == "match"


def test_steps_that_belong_to_another_label_are_ignored(tmp_path):
    dataset = loaded(write_rows(tmp_path / "runs.jsonl", chat_rows(8)), label="suite", incident=["a"])
    assert "Steps and spans are ignored" in dataset.warnings[0]
    assert all(example.episode.step is None for example in dataset.examples)


@pytest.mark.parametrize("supervision", ["episode", "turn", "span"])
def test_tokens_are_labelled_as_finely_as_the_data_allows(supervision, tiny_model, tmp_path):
    from probe_monitor.engine.reader import Reader

    messages = [{"role": role, "content": "abcdef"} for role in ["user", "assistant"] * 3]
    place = {"episode": {}, "turn": {"step": 3}, "span": {"step": 3, "span": [2, 4]}}[supervision]
    rows = [{"id": 1, "messages": messages, "label": 1, **place}, {"id": 2, "messages": messages, "label": 0}]
    examples = loaded(write_rows(tmp_path / "runs.jsonl", rows)).examples
    incident, benign = read_examples(Reader.open(tiny_model), examples, [0])
    expected = {"episode": [(21, True)], "turn": [(7, False), (7, True)], "span": [(9, False), (2, True)]}
    assert [(bag.size, bag.incident) for bag in incident.bags()] == expected[supervision]
    assert sum(bag.size for bag in benign.bags() if not bag.incident) == 21


@given(st.lists(st.tuples(st.integers(0, 12), st.booleans()), min_size=6, max_size=60), st.integers(0, 9))
def test_every_fold_has_both_classes_and_whole_groups_in_any_order(rows, seed):
    examples = [example_of(text_episode(str(i)), label, group) for i, (group, label) in enumerate(rows)]
    assume(groups_with_rarer_class(examples) >= 2)
    folds = stratified_group_folds(examples, seed).tolist()
    assert len({(e.group, fold) for e, fold in zip(examples, folds, strict=True)}) == len(dict(rows))
    assert len({(e.incident, fold) for e, fold in zip(examples, folds, strict=True)}) == 2 * len(set(folds))
    assert stratified_group_folds(examples[::-1], seed).tolist() == folds[::-1]


@pytest.mark.parametrize("grouped", [True, False])
def test_a_duplicate_is_never_on_both_sides(grouped):
    texts = [f"text {i}" + " " * copy for copy in range(3) for i in range(20)]
    examples = [example_of(text_episode(t), i % 2 == 0, i if grouped else None) for i, t in enumerate(texts)]
    split = hold_out(examples, seed=0)
    assert not {e.digest for e in split.fitting} & {e.digest for e in split.held_out}
    assert (len(split.held_out), split.repeats) == ((4, 40) if grouped else (12, 0))
