"""Chat JSONL: one episode a line, with its messages in OpenAI's form."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
)
from inspect_ai.tool import ToolCall

from probe_monitor.engine.transcript import Episode, Origin, turns_of


def read_chat(path: str | Path) -> Iterator[Episode]:
    """The episodes of a file, one at a time."""
    with open(path, encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                row = json.loads(line)
                messages = [_message(message) for message in row.pop("messages")]
                yield Episode(
                    id=str(row["id"]),
                    messages=messages,
                    turns=turns_of(messages),
                    origin=Origin(location=str(path), line=number),
                    group=row.get("group"),
                    step=row.get("step"),
                    fields=(row.pop("meta", None) or {}) | row,
                )


def _message(message: dict[str, Any]) -> ChatMessage:
    role, content = message["role"], message.get("content") or ""
    if role == "assistant":
        calls = [_call(call) for call in message.get("tool_calls") or []]
        return ChatMessageAssistant(content=content, tool_calls=calls or None)
    if role == "tool":
        return ChatMessageTool(content=content, tool_call_id=message.get("tool_call_id"))
    return ChatMessageUser(content=content) if role == "user" else ChatMessageSystem(content=content)


def _call(call: dict[str, Any]) -> ToolCall:
    name, raw = call["function"]["name"], call["function"].get("arguments") or {}
    try:
        arguments = json.loads(raw) if isinstance(raw, str) else raw
    except json.JSONDecodeError:
        arguments = raw
    # What the agent tried to do must stay readable, even if it was malformed.
    return ToolCall(call.get("id") or "", name, arguments if isinstance(arguments, dict) else {"input": raw})
