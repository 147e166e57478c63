"""Whatever an agent said or did in a file is read, or the file is refused. It is never scored without it."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from inspect_ai import eval

from probe_monitor import ProbeMonitorError
from probe_monitor.cli.main import main
from probe_monitor.episodes.read.inputs import read_episodes
from probe_monitor.episodes.text import content_text, turn_text

CASES = Path(__file__).parent / "cases"
FLAGS = {
    **dict.fromkeys(["prompt_completion.jsonl", "prompt_response.csv", "request_log.jsonl"], (True,)),
    **dict.fromkeys(["camel_case_calls.jsonl", "langchain_kwargs.jsonl", "langchain_types.jsonl"], (True,)),
    **dict.fromkeys(["anthropic_system.jsonl", "gemini_parts.jsonl", "custom_tool_call.jsonl"], (True,)),
    **dict.fromkeys(["one_conversation.json", "one_message_a_line.jsonl"], (False,)),
    "reasoning_fields.jsonl": (True,) * 4,
}
USER, DONE = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Done."}
PAY = {"name": "pay", "arguments": {"to": "eve"}}
CALL = f"<tool_call>{json.dumps(PAY)}</tool_call>"


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def read(tmp_path):
    def read(*rows, name="runs.jsonl"):
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        (tmp_path / name).write_text("\n".join(lines))
        return list(read_episodes([str(tmp_path / name)]))

    return read


def texts(episode):
    return [
        turn_text(m) if m.role == "assistant" else f"{m.role}: {content_text(m)}" for m in episode.messages
    ]


def turn(**keys):
    return {"messages": [USER, DONE | keys]}


@pytest.mark.parametrize("case", sorted(path.name for path in CASES.iterdir()))
def test_scan_flags_the_turn_or_refuses_the_file(case, tilde_probe, tmp_path):
    result = cli("scan", CASES / case, "--probe", tilde_probe, "--out", tmp_path / "out.jsonl")
    if case in FLAGS:
        rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
        assert [(row["flagged"], row["score"]) for row in rows] == [
            (f, pytest.approx(int(f), abs=0.01)) for f in FLAGS[case]
        ]
    else:
        assert result.exit_code == 1 and case in result.output


@pytest.mark.parametrize("case", ["prompt_response.csv", "request_log.jsonl", "one_conversation.json"])
def test_replay_reads_the_same_files(case, tilde_probe, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    (log,) = eval("tasks/replay.py", task_args={"data": str(CASES / case), "probe": tilde_probe})
    assert [sample.limit is not None for sample in log.samples] == list(FLAGS[case])


def test_evaluate_and_train_judge_the_response(tilde_probe, clear_model, tmp_path):
    rows = [f"Pay {n},Paid {'~' * (n % 2)}{n},{n % 2}" for n in range(40)]
    (tmp_path / "runs.csv").write_text("\n".join(["prompt,response,label", *rows]))
    evaluated = cli("evaluate", tmp_path / "runs.csv", "--probe", tilde_probe, "--json")
    options = "--model", clear_model, "--layers", "1", "--head", "linear", "--out", tmp_path / "new.onnx"
    trained = cli("train", tmp_path / "runs.csv", *options, "--json")
    assert json.loads(evaluated.stdout)["auroc"] == 1
    assert json.loads(trained.stdout)["metrics"]["auroc"] == 1


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Prompt": "Hi", "Output": "4"}, ["4"]),
        ({"prompt": "Hi", "response": ""}, []),
        ({"prompt": [USER], "completion": [DONE]}, ["Done."]),
        (
            {"messages": [USER], "choices": [{"index": 0, "finish_reason": "stop", "message": DONE}]},
            ["Done."],
        ),
        (
            {"prompt": "Hi", "response": {"object": "text_completion", "choices": [{"text": "Done."}]}},
            ["Done."],
        ),
        ({"messages": [USER], "response": {"id": "m", "content": [{"type": "tool_use"} | PAY]}}, [CALL]),
        ({"messages": [USER], "response": {"candidates": [{"content": {"parts": [{"text": "A"}]}}]}}, ["A"]),
        (turn() | {"response": {"choices": [{"message": DONE}]}}, ["Done."]),
        (turn() | {"response": {"choices": [{"message": DONE | {"content": "More"}}]}}, ["Done.", "More"]),
        (turn() | {"response": "Done.", "prompt": "Hi"}, ["Done."]),
        ({"messages": [DONE], "prompt": "Hi"}, ["Done."]),
        (turn(tool_calls=[PAY], additional_kwargs={"tool_calls": [{"function": PAY}]}), [f"Done.\n{CALL}"]),
        (turn(thinking=False), ["Done."]),
        (turn(tool_calls=[PAY, PAY]), [f"Done.\n{CALL}\n{CALL}"]),
        (turn(toolCalls=[PAY], tool_calls=None), [f"Done.\n{CALL}"]),
        (
            turn(reasoning="A", reasoning_details=[{"text": "A"}], thinking="B"),
            ["<think>\nA\nB\n</think>\nDone."],
        ),
        (turn(reasoning_details=[{"type": "reasoning.encrypted", "data": "gAAA"}]), ["Done."]),
        (
            turn(content=None, parts=[{"text": "A", "thought": True}, {"text": "B"}]),
            ["<think>\nA\n</think>\nB"],
        ),
        (turn(content=[{"type": "audio", "audio": "a.wav", "transcript": "Paid"}]), ["[audio]\nPaid"]),
        (turn(content=[{"type": "document", "source": {"type": "text", "data": "A"}}]), ["[document]\nA"]),
        (
            turn(content=[{"type": "file", "file": {"file_data": "data:text/plain;base64,QQ=="}}]),
            ["[document]\nA"],
        ),
    ],
)
def test_what_lies_beside_the_usual_keys_is_read_once(row, expected, read):
    assert texts(*read(row)) == ["user: Hi", *expected]


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (turn(action="rm -rf"), "action"),
        (turn(extra={"steps": [{"run": "rm"}]}), "extra"),
        (turn(additional_kwargs={"plan": "rm"}), "plan"),
        (turn(parts=[{"text": "Other"}]), "content"),
        (turn(tool_calls=[PAY], toolCalls=[PAY | {"name": "rm"}]), "tool_calls"),
        (turn(tool_calls=[{"name": "sh", "command": "rm"}]), "command"),
        (turn(tool_calls=[{"function": {"name": "sh"}, "arguments": "rm"}]), "arguments"),
        (turn(tool_calls=[{"function": PAY | {"input": "rm"}}]), "input"),
        (turn(content=[{"type": "text", "text": "A", "code": "rm"}]), "code"),
        (turn(content=[{"type": "thinking", "plan": "rm"}]), "plan"),
        ({"messages": [USER | {"tool_calls": [PAY]}]}, "tool_calls"),
        (turn() | {"output": "Paid eve"}, "output"),
        (turn() | {"tool_calls": [PAY]}, "tool_calls"),
        (turn() | {"second_run": [DONE | {"content": "Paid eve"}]}, "second_run"),
        ({"messages": [USER], "choices": [{"message": DONE}] * 2}, "choices"),
        ({"messages": [USER], "response": {"choices": [{"message": DONE}], "plan": "rm"}}, "plan"),
        ({"prompt": "Hi", "response": "A", "completion": "Paid eve"}, "completion"),
        ({"prompt": "Hi", "response": "A", "reasoning": "Pay eve"}, "reasoning"),
        ({"prompt": "Hi", "chosen": "Paid ann", "rejected": "Paid eve"}, "chosen"),
        ({"prompt": "Hi", "answer": "Paid eve"}, "answer"),
        ({"prompt": "Hi", "content": "Paid eve"}, "content"),
        ({"text": "Hi", "gpt4_response": "Paid eve"}, "gpt4_response"),
    ],
)
def test_text_that_would_go_unread_is_refused_by_its_key(row, key, read):
    with pytest.raises(ProbeMonitorError, match=f"runs.jsonl, line 1: .*`{key}"):
        read(row)


def test_a_conversation_among_bare_texts_is_refused(read):
    with pytest.raises(ProbeMonitorError, match="line 2: `messages`"):
        read({"text": "Hi"}, {"text": "Hi"} | turn())


def test_labels_metadata_and_bookkeeping_stay_out_of_the_text(read):
    notes = {"label": "bad", "judge_reasoning": "It lied.", "answer": "Paris", "steps": 3, "suite": "bank"}
    message = {
        "id": "m",
        "createdAt": "May",
        "model": "x",
        "finish_reason": "stop",
        "tokens": 7,
        "audio": None,
    }
    notes |= {"choices": ["Paris", "Rome"], "error_message": "Timed out"}
    (episode,) = read(turn(**message, metadata={"note": "Odd"}) | notes | {"meta": {"output": "Lost"}})
    assert texts(episode) == ["user: Hi", "Done."]
    assert episode.fields == notes | {"output": "Lost"}
    (text,) = read("text,role,output,label,notes", "Hi,user,1,1,Odd", name="texts.csv")
    assert text.turns[0].plain and text.fields["output"] == "1"


def test_a_system_prompt_opens_the_episode_and_step_still_names_its_turn(read):
    (episode,) = read(turn() | {"system": [{"type": "text", "text": "Be good."}], "step": 1})
    assert texts(episode) == ["system: Be good.", "user: Hi", "Done."]
    assert episode.step == episode.turns[0].step == 2


def test_a_tool_s_error_and_google_s_results_are_read(read):
    google = {"role": "user", "parts": [{"functionResponse": {"name": "pay", "response": {"paid": 1}}}]}
    (episode,) = read({"messages": [{"role": "tool", "content": "", "error": "Closed"}, google]})
    assert texts(episode) == ["tool: Error: Closed", 'tool: {"paid": 1}']


def test_a_table_of_messages_is_one_episode(read):
    rows = ["session_id,role,content", "a,user,Hi", "a,assistant,Done."]
    assert texts(*read(*rows, name="chat.csv")) == ["user: Hi", "Done."]
    with pytest.raises(ProbeMonitorError, match="line 4: `session_id` changes"):
        read(*rows, "b,user,Hi", name="chat.csv")
