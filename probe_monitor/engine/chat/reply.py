"""From generated text to an assistant message: reasoning, content and tool calls."""

import json
import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from inspect_ai.model import ChatMessageAssistant, ContentReasoning, ContentText
from inspect_ai.tool import ToolCall, ToolInfo

from probe_monitor.engine.chat.dialects import Dialect, Tools

_THINKING = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
_NAME = re.compile(r'"name"\s*:\s*"([^"]+)"|\A(?:call:)?([\w.-]+)[\[{>]')


def parse_reply(
    text: str, dialect: Dialect, tools: Sequence[ToolInfo], clean: Callable[[str], str]
) -> ChatMessageAssistant:
    """Calls are looked for only if there are tools. `clean` removes special tokens from what is left."""
    reasoning, text = _split_reasoning(text)
    calls: list[ToolCall] = []
    if tools:
        text, calls = _split_calls(text, dialect, {tool.name: tool for tool in tools})
    text = clean(text)
    content: Any = text
    if reasoning:
        content = [ContentReasoning(reasoning=clean(reasoning)), ContentText(text=text)]
    return ChatMessageAssistant(content=content, tool_calls=calls or None, source="generate")


def _split_reasoning(text: str) -> tuple[str, str]:
    for start, end in _THINKING.items():
        if text.lstrip().startswith(start):
            reasoning, _, rest = text.lstrip().removeprefix(start).partition(end)
            return reasoning.strip(), rest.lstrip()
    return "", text


def _split_calls(text: str, dialect: Dialect, tools: Tools) -> tuple[str, list[ToolCall]]:
    content, calls = "", []
    while found := dialect.start.search(text):
        body = text[found.end() :]
        named = _NAME.search(body)
        name = (named[1] or named[2]) if named else "unknown"
        if dialect.unmarked and name not in tools:
            break
        content += text[: found.start()]
        try:
            read, text = dialect.read(body, tools)
            calls += [_call(*call) for call in read]
        except (ValueError, RecursionError) as error:
            following = None if dialect.unmarked else dialect.start.search(body)
            cut = following.start() if following else len(body)
            written, text = body[:cut].strip().removesuffix("</tool_call>"), body[cut:]
            message = f"This tool call could not be parsed ({error}): {written}"
            calls.append(ToolCall(_new_id(), name, {}, parse_error=message))
    return (content + text).strip() if calls else text, calls


def _call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name, and arguments that are a JSON object")
    return ToolCall(_new_id(), name, arguments)


def _new_id() -> str:
    return f"call_{uuid.uuid4().hex[:12]}"
