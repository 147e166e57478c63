"""Chat JSONL as people save it."""

import json

import pytest

from probe_monitor import ProbeMonitorError
from probe_monitor.episodes.read.inputs import read_episodes
from probe_monitor.episodes.text import content_text, turn_text

USER = {"role": "user", "content": "Hi"}
CALL = '<tool_call>{"name": "pay", "arguments": {"to": "李"}}</tool_call>'


@pytest.fixture
def read(tmp_path):
    def read(*rows, start="", end="\n"):
        lines = [row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows]
        (tmp_path / "runs.jsonl").write_bytes((start + end.join(lines)).encode())
        return list(read_episodes([tmp_path / "runs.jsonl"]))

    return read


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"content": None, "tool_calls": [{"function": {"name": "pay", "arguments": '{"to": "李"}'}}]}, CALL),
        ({"tool_calls": [{"function": "pay", "arguments": {"to": "李"}}]}, CALL),
        ({"tool_calls": [{"name": "pay", "args": {"to": "李"}}]}, CALL),
        ({"function_call": {"name": "pay", "arguments": '{"to": "李"}'}}, CALL),
        (
            {
                "content": [
                    {"type": "text", "text": "OK"},
                    {"type": "tool_use", "name": "pay", "input": {"to": "李"}},
                ]
            },
            f"OK\n{CALL}",
        ),
        (
            {"tool_calls": [{"function": {"name": "pay", "arguments": "{to"}}]},
            CALL.replace('"to": "李"', '"input": "{to"'),
        ),
        ({"content": "OK", "reasoning_content": "Hm"}, "<think>\nHm\n</think>\nOK"),
        ({"content": [{"type": "thinking", "thinking": "Hm"}, "OK"]}, "<think>\nHm\n</think>\nOK"),
        ({"content": [{"type": "reasoning", "reasoning": "gAAA", "redacted": True}]}, ""),
        ({"content": [{"type": "redacted_thinking", "data": "gAAA"}]}, ""),
        ({"content": None, "refusal": "No"}, "No"),
        ({"content": 0}, "0"),
        ({"content": [{"type": "new", "does": "rm"}]}, '{"type": "new", "does": "rm"}'),
        ({"content": "a\u2028b"}, "a\u2028b"),
    ],
)
def test_all_that_a_turn_says_is_read(message, text, read):
    (episode,) = read({"messages": [USER, {"role": "assistant"} | message]})
    assert turn_text(episode.turns[0].message) == text


def test_images_results_and_other_role_names(read):
    picture = [
        {"type": "text", "text": "See"},
        {"type": "image_url", "image_url": {"url": "http://x.invalid"}},
    ]
    result = [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Paid"}]}]
    messages = [
        {"Role": "Developer", "Content": "Be"},
        {"role": "human", "content": picture},
        USER | {"content": result},
    ]
    (episode,) = read({"Messages": messages})
    assert [(m.role, content_text(m)) for m in episode.messages] == [
        ("system", "Be"),
        ("user", "See\n[image]"),
        ("tool", "Paid"),
    ]


def test_a_mark_crlf_empty_lines_and_missing_fields(read):
    messages = [USER, {"role": "assistant", "content": "Hello"}]
    full = {"id": 0, "group": 3, "step": 1.0, "span": [0, 2], "label": 1, "meta": {"suite": "a"}}
    first, second = read(
        full | {"messages": messages},
        " ",
        {"messages": messages, "step": float("nan")},
        start="\ufeff",
        end="\r\n",
    )
    assert (first.id, first.group, first.step, first.span) == ("0", "3", 1, (0, 2))
    assert (first.fields["label"], first.fields["suite"]) == (1, "a")
    assert (second.id, second.group, second.step, second.origin.line) == ("runs:3", None, None, 3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"messages": [', "not JSON"),
        ({"conversations": []}, "no list named `messages`"),
        ({"messages": ["Hi"]}, "message 0 is not an object"),
        ({"messages": [USER, {"role": "narrator"}]}, "message 1 has the role 'narrator'"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool call with no name"),
        ({"messages": [USER], "step": 0}, "not the index of an assistant message"),
        ({"messages": [USER], "span": [3, 1]}, "`span`"),
        ({"id": "a", "messages": []}, "also on line 1"),
        ({"messages": [USER] * 10_001}, "more than 10,000 messages"),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, message, read):
    with pytest.raises(ProbeMonitorError, match=f"runs.jsonl, line 2.*{message}"):
        read({"id": "a", "messages": [USER]}, row)
