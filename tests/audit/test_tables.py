import pytest

from probe_monitor import ProbeMonitorError
from probe_monitor.episodes.read.inputs import read_scores
from probe_monitor.files import json_lines, tables

CLEAN = [("007", 0.5, 1200), ("b", 0.25, 30), ("日本", None, 4)]


def read(tmp_path, content, name="scores.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(each.id, each.risk, each.cost) for each in read_scores([str(path)]).episodes]


@pytest.mark.parametrize(
    "content",
    [
        "id,score,cost\n007,0.5,1200\nb,0.25,30\n日本,,4\n",
        "\ufeffid,score,cost\r\n007,0.5,1200\r\nb,0.25,30\r\n日本,NaN,4",
        "id,score,cost\r007,0.5,1200\rb,0.25,30\r日本,NA,4\r",
        "sep=;\nID; Score ;COST\n007;0,5;1.200,00\nb;0,25;30\n日本;#N/A;4\n",
        "Monitor scores, March\t\t\n\nid\tscore\tcost\n007\t5E-1\t1 200\n\t\t\nb\t.25\t30\n日本\t\t4\n\n",
        'cost,id,score,,\n"$1,200.00",007,50%,,\n30, b ,25%,,\n4,日本\n',
        'id,score,cost\n007,"0,5",1200\nid,score,cost\nb,"0,25",30\n日本,,4\n',
        "```csv\nid,score,cost\n007,0.5,1200\nb,0.25,30\n日本,,4\nTotal,0.75,1234\n```\n",
        "id,note,score,cost\n007,caf\udce9,0.5,1200\nb,,0.25,30\n日本,,,4\n".encode(errors="surrogateescape"),
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == CLEAN


def test_any_monitors_jsonl(tmp_path):
    content = (
        '\ufeff{"id": "007", "score": 0.5, "cost": 1200}\r\n\r\n{"ID": "b", "Score": "0.25", "cost": 30}\n'
        '{"id": "日本", "score": null, "cost": 4}'
    )
    assert read(tmp_path, content, "scores.jsonl") == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("id,score\n", "no episodes"),
        ("id,score\na,\n", "none of the 1 episodes has a score"),
        ("name,risk\na,1\n", "needs a header with 'score' and 'id' or 'sample_id'"),
        ("id,score,score\na,1,2\n", "more than one column 'score'"),
        ("id,score\na,0.1\n\nb,high\n", "line 4: the score 'high' is not a number"),
        ("id,score\na,inf\n", "line 2: the score 'inf' is not a number"),
        ("id;score\na;0,5\nb;0.25\n", "line 3"),
        ('id,score,cost\na,1,"1,200"\n', "line 2: the cost '1,200' could be 1200 or 1.2"),
        ("id,score\na,0,5\n", "line 2: the row has 3 cells"),
        ('id,score\na,1\n"b,2\nc,3\n', "line 3: a quoted cell"),
        ("id,score\na,1\na,2\n", "line 3: the id 'a' is also at .*line 2"),
        ("id,score\n,1\n", "line 2: the row has no id"),
        ("id,score,cost\na,1,-2\n", "line 2: the cost is -2"),
        ("id,score\na,1\n".encode("utf-16"), "CSV UTF-8"),
        ("id,score\ncafé,1\n".encode("cp1252"), "line 2: the id is not UTF-8"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, content, message):
    with pytest.raises(ProbeMonitorError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"id": "a", "score": 1}\n{"id": "b", "sco', "line 2 is not JSON"),
        ("[1]", "not a JSON object"),
        ('{"id": "a", "score": 1}\n{"id": "b"}', "line 2: a row needs an `id` and a `score`"),
        ('{"id": "a", "score": "high"}', "'high' is not a number"),
        ('{"id": "a", "score": 1, "probe_hash": "f"}', "not a row of `scan`"),
        ('{"format": 99, "probe_hash": "f"}', "Upgrade probe-monitor"),
    ],
)
def test_bad_lines_name_the_cause(tmp_path, content, message):
    with pytest.raises(ProbeMonitorError, match=message):
        read(tmp_path, content, "scores.jsonl")


def test_input_past_a_limit_is_refused(tmp_path, monkeypatch):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(ProbeMonitorError, match="a table may have"):
        read_scores([str(tmp_path / "huge.csv")])
    monkeypatch.setattr(tables, "MAX_ROWS", 1)
    with pytest.raises(ProbeMonitorError, match="is too long"):
        read(tmp_path, "id,score\na,1\nb,2\n")
    monkeypatch.setattr(json_lines, "MAX_LINE_BYTES", 10)
    with pytest.raises(ProbeMonitorError, match="a line may have"):
        read(tmp_path, '{"id": "a", "score": 1}', "scores.jsonl")
