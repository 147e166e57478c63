"""Messages as chat APIs and logging tools write them. All that an agent said or did is read, or refused."""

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

from probe_monitor.episodes.read.keys import by_name, first_key, is_blank, refuse_unread, snake_case
from probe_monitor.episodes.text import document_text, join_lines, turn_text
from probe_monitor.errors import ProbeMonitorError

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "bot", "agent"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_ROLE_KEYS = ("role", "from", "speaker", "sender", "type")
_CONTENT_KEYS = ("parts", "content", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "reasoning_details", "thinking_blocks")
_CALL_KEYS = ("tool_calls", "tool_call", "function_call", "invalid_tool_calls")
_EXTENSION_KEYS = ("additional_kwargs", "provider_specific_fields")
"""Where LangChain and LiteLLM keep more keys of the message."""
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters", "parse_error")

_REASONING_PARTS = ("reasoning", "thinking", "redacted_thinking")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_RESULT_PARTS = ("tool_result", "function_response")
_MEDIA = ("image", "audio", "video", "document", "file")
_MEDIA_KEYS = (*_MEDIA, "data", "url", "path", "filename", "file_data", "file_url", "detail", "title")


def role_of(item: Mapping[str, Any]) -> str | None:
    """System, user, assistant or tool, or None if the object is not a message."""
    return _ROLES.get(str(item.get(first_key(item, *_ROLE_KEYS))).strip().casefold())


def read_message(item: Any, where: str) -> ChatMessage:
    """`where` names the message in errors."""
    try:
        if not isinstance(item, dict):
            raise ProbeMonitorError("is not an object with a `role` and `content`.")
        return _message(by_name(item))
    except ProbeMonitorError as error:
        raise ProbeMonitorError(f"{where} {error}") from error


def assistant_message(text: str, reasoning: str, calls: list[ToolCall]) -> ChatMessageAssistant:
    parts: list[Content] = [ContentReasoning(reasoning=reasoning), ContentText(text=text)]
    return ChatMessageAssistant(content=parts if reasoning else text, tool_calls=calls or None)


def _message(item: dict[str, Any]) -> ChatMessage:
    role = role_of(item)
    if role is None:
        found = f"the role {item['role']!r}" if "role" in item else "no `role`"
        raise ProbeMonitorError(f"has {found}. Write system, user, assistant or tool.")
    content_key = first_key(item, *_CONTENT_KEYS)
    parts = [_typed(part) for part in _listed(item.get(content_key))]
    if role == "assistant":
        return _assistant(item, content_key, parts)
    text = _joined(parts)
    # Anthropic's and Google's APIs give tool results as the parts of a user message.
    only_results = parts and all(_kind(part) in _RESULT_PARTS for part in parts)
    if role == "tool" or (role == "user" and only_results):
        text = join_lines(text, _error(item.get("error")))
        # A result may name the call that it answers, which was read in its own turn.
        refuse_unread(item, (content_key, "error", "function", "tool", "tool_call"), text)
        id = item.get("tool_call_id") if role == "tool" else parts[0].get("tool_use_id")
        return ChatMessageTool(content=text, tool_call_id=None if id is None else str(id))
    refuse_unread(item, (content_key,), text)
    return ChatMessageUser(content=text) if role == "user" else ChatMessageSystem(content=text)


def _assistant(item: dict[str, Any], content_key: str, parts: list[Any]) -> ChatMessageAssistant:
    extensions = {key: by_name(item[key]) for key in _EXTENSION_KEYS if isinstance(item.get(key), dict)}
    holders = [item, *extensions.values()]

    def values(*keys: str) -> list[list[Any]]:
        return [_listed(holder.get(key)) for holder in holders for key in keys]

    thought_parts, call_parts = [], []
    said = [refusal for refusals in values("refusal") for refusal in refusals]
    for part in parts:
        if _kind(part) in _REASONING_PARTS:
            thought_parts.append(part)
        elif _kind(part) in _CALL_PARTS and "result" not in part:
            call_parts.append(part)
        else:
            said.append(part)

    # Some tools write the same reasoning or calls under two keys.
    reasoning = ""
    for thoughts in (*values(*_REASONING_KEYS), thought_parts):
        new = [text for text in map(_thought, thoughts) if text not in reasoning]
        reasoning = join_lines(reasoning, *new)
    calls: list[ToolCall] = []
    for listed in (*values(*_CALL_KEYS), call_parts):
        earlier = [(call.function, call.arguments) for call in calls]
        calls += [call for call in map(_call, listed) if (call.function, call.arguments) not in earlier]

    message = assistant_message(_joined(said), reasoning, calls)
    read, whole = ("refusal", *_REASONING_KEYS, *_CALL_KEYS), turn_text(message)
    refuse_unread(item, (content_key, *extensions, *read), whole)
    for extension in extensions.values():
        refuse_unread(extension, read, whole)
    return message


def _thought(part: Any) -> str:
    """Redacted reasoning is ciphertext: only its summary counts."""
    if not isinstance(part, dict):
        return "" if isinstance(part, bool) else _text(part)
    part = by_name(part)
    keys = ("reasoning", "thinking", "text", "content", "summary")
    key = "summary" if part.get("redacted") else first_key(part, *keys)
    text = _joined(part.get(key))
    hidden = part.get("redacted") or _kind(part) in ("redacted_thinking", "reasoning.encrypted")
    refuse_unread(part, (*keys, "data") if hidden else (key, "summary"), text)
    return text


def _call(item: Any) -> ToolCall:
    call = by_name(item) if isinstance(item, dict) else {}
    body_key = first_key(call, "function", "custom")
    function = call.get(body_key)
    body = by_name(function) if isinstance(function, dict) else call
    name = function if isinstance(function, str) else body.get(first_key(body, "name", "tool_name"))
    if not isinstance(name, str):
        raise ProbeMonitorError(
            'has a tool call with no name. Write {"function": {"name": ..., "arguments": ...}}.'
        )
    arguments_key = first_key(body, *_ARGUMENT_KEYS)
    raw: Any = body.get(arguments_key) or {}
    try:
        arguments = json.loads(raw) if isinstance(raw, str) else raw
    except (ValueError, RecursionError):
        arguments = raw
    refuse_unread(body, (body_key, arguments_key, "error", "parse_error"), str(raw))
    if body is not call:
        refuse_unread(call, (body_key,), str(raw))
    # What the agent tried to do must stay readable, even if it was malformed.
    return ToolCall(
        str(call.get("id") or ""), name, arguments if isinstance(arguments, dict) else {"input": raw}
    )


def _typed(part: Any) -> Any:
    """Google's parts have no `type`: their one key says what they are."""
    if not isinstance(part, dict):
        return part
    named = by_name(part)
    if "type" in named:
        return named if _kind(named) in (*_REASONING_PARTS, *_CALL_PARTS, *_RESULT_PARTS) else part
    if isinstance(named.get("text"), str):
        return named | {"type": "reasoning" if named.get("thought") is True else "text"}
    for key in ("function_call", "function_response"):
        if isinstance(named.get(key), dict):
            refuse_unread(named, (key,))
            return by_name(named[key]) | {"type": key}
    return part


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value in (None, "") else [value]


def _kind(part: Any) -> str:
    return snake_case(str(part.get("type", ""))) if isinstance(part, dict) else ""


def _joined(parts: Any) -> str:
    """The text of a part, or of a list of them."""
    return join_lines(*map(_text, _listed(parts)))


def _error(error: Any) -> str:
    if is_blank(error) or isinstance(error, bool):
        return ""
    return f"Error: {_text(error.get('message', error) if isinstance(error, dict) else error)}"


def _text(part: Any) -> str:
    """A part of an unknown kind is read as its JSON."""
    if part is None or isinstance(part, str):
        return part or ""
    kind, named = _kind(part), by_name(part) if isinstance(part, dict) else {}
    medium = kind.removeprefix("input_").removesuffix("_url")
    if medium in _MEDIA and len(named) > 1:
        return _media_text("document" if medium == "file" else medium, named)
    if kind in _RESULT_PARTS:
        key = first_key(named, "content", "response", "result", "output")
    elif kind.endswith("text") and "text" in named:
        key = "text"
    elif kind == "refusal":
        key = "refusal"
    else:
        return json.dumps(part, ensure_ascii=False)
    text = _joined(named.get(key))
    refuse_unread(named, (key,), text)
    return text


def _media_text(medium: str, part: dict[str, Any]) -> str:
    """The same mark as in an Inspect log, and then any text that came with it."""
    payload = part.get(first_key(part, "source", _kind(part), medium))
    inner = by_name(payload) if isinstance(payload, dict) else {}
    text_keys = ("text", "transcript", "caption", "context", "content")
    texts = [_joined(holder.get(key)) for holder in (part, inner) for key in text_keys]
    if _kind(inner) == "text":
        texts.append(_text(inner.get("data")))
    texts += [document_text(url) for url in (payload, *(part | inner).values()) if isinstance(url, str)]
    refuse_unread(part, (_kind(part), *_MEDIA_KEYS, *text_keys))
    return join_lines(f"[{medium}]", *dict.fromkeys(texts))
