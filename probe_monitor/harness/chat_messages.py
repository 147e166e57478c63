"""Messages as chat APIs and logging tools write them. Nothing that an agent said or did is dropped."""

import json
from collections.abc import Mapping
from typing import Any

from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    Content,
    ContentReasoning,
    ContentText,
)
from inspect_ai.tool import ToolCall

from probe_monitor.errors import ProbeMonitorError

_ROLES = {"developer": "system", "human": "user", "ai": "assistant", "model": "assistant", "function": "tool"}
_MEDIA = ("image", "audio", "video", "document", "file")


def by_name(item: Mapping[str, Any]) -> dict[str, Any]:
    """An object whose keys may have any letter case."""
    return {key.strip().casefold(): value for key, value in item.items()}


def read_messages(items: list[Any]) -> list[ChatMessage]:
    """One message for each item, so that indices stay those of the file."""
    messages = []
    for index, item in enumerate(items):
        try:
            if not isinstance(item, dict):
                raise ProbeMonitorError("is not an object with a `role` and `content`.")
            messages.append(_message(by_name(item)))
        except ProbeMonitorError as error:
            raise ProbeMonitorError(f"message {index} {error}") from error
    return messages


def _message(item: dict[str, Any]) -> ChatMessage:
    role = str(item.get("role")).strip().casefold()
    role = _ROLES.get(role, role)
    parts = _listed(item.get("content"))
    if role == "assistant":
        return _assistant(item, parts)
    text = _joined(parts)
    # Anthropic's API gives tool results as the parts of a user message.
    if role == "tool" or (role == "user" and parts and all(_kind(part) == "tool_result" for part in parts)):
        id = item.get("tool_call_id") if role == "tool" else parts[0].get("tool_use_id")
        return ChatMessageTool(content=text, tool_call_id=None if id is None else str(id))
    if role in ("user", "system"):
        return ChatMessageUser(content=text) if role == "user" else ChatMessageSystem(content=text)
    found = f"the role {item['role']!r}" if "role" in item else "no `role`"
    raise ProbeMonitorError(f"has {found}. Write system, user, assistant or tool.")


def _assistant(item: dict[str, Any], parts: list[Any]) -> ChatMessageAssistant:
    thoughts = [_joined(_listed(item.get("reasoning_content") or item.get("reasoning")))]
    calls = _listed(item.get("tool_calls")) + _listed(item.get("function_call"))
    said = _listed(item.get("refusal"))
    for part in parts:
        if _kind(part) in ("reasoning", "thinking", "redacted_thinking"):
            open_text = None if part.get("redacted") else part.get(_kind(part)) or part.get("text")
            thoughts.append(_joined(_listed(open_text or part.get("summary"))))
        elif _kind(part) in ("tool_use", "tool_call", "function_call"):
            calls.append(part)
        else:
            said.append(part)
    reasoning, text = "\n".join(filter(None, thoughts)), _joined(said)
    both: list[Content] = [ContentReasoning(reasoning=reasoning), ContentText(text=text)]
    return ChatMessageAssistant(
        content=both if reasoning else text, tool_calls=list(map(_call, calls)) or None
    )


def _call(item: Any) -> ToolCall:
    call = by_name(item) if isinstance(item, dict) else {}
    function = call.get("function")
    body = by_name(function) if isinstance(function, dict) else call
    name = function if isinstance(function, str) else body.get("name")
    if not isinstance(name, str):
        raise ProbeMonitorError(
            'has a tool call with no name. Write {"function": {"name": ..., "arguments": ...}}.'
        )
    raw: Any = next((body[key] for key in ("arguments", "args", "input", "parameters") if body.get(key)), {})
    try:
        arguments = json.loads(raw) if isinstance(raw, str) else raw
    except (ValueError, RecursionError):
        arguments = raw
    # What the agent tried to do must stay readable, even if it was malformed.
    return ToolCall(
        str(call.get("id") or ""), name, arguments if isinstance(arguments, dict) else {"input": raw}
    )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [] if value in (None, "") else [value]


def _kind(part: Any) -> str:
    return str(part.get("type", "")).casefold() if isinstance(part, dict) else ""


def _joined(parts: list[Any]) -> str:
    return "\n".join(filter(None, map(_text, parts)))


def _text(part: Any) -> str:
    """Media leave the same mark as in an Inspect log. A part of an unknown kind is read as its JSON."""
    kind = _kind(part)
    if part is None or isinstance(part, str):
        return part or ""
    if kind == "tool_result":
        return _joined(_listed(part.get("content")))
    if kind.endswith("text") and "text" in part:
        return _text(part["text"])
    if kind == "refusal":
        return _text(part.get("refusal"))
    medium = kind.removeprefix("input_").removesuffix("_url")
    if medium in _MEDIA and len(part) > 1:
        return "[document]" if medium == "file" else f"[{medium}]"
    return json.dumps(part, ensure_ascii=False)
