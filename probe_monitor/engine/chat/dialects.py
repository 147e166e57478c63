"""How each family of models writes a tool call."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from inspect_ai.tool import ToolInfo

Tools = Mapping[str, ToolInfo]
Call = tuple[Any, Any]
"""A name and its arguments, not yet checked."""


@dataclass(frozen=True)
class Dialect:
    """One way of writing tool calls."""

    start: re.Pattern[str]
    """Matches where a call begins. Text that it does not match is never a call."""
    read: Callable[[str, Tools], tuple[list[Call], str]]
    """From the text after `start`, gives the calls and the text that remains, or raises ValueError."""
    before_name: str
    after_name: str
    unmarked: bool = False
    """Calls look like any other JSON, so only one to a tool on offer counts."""

    def opening(self, name: str | None) -> str:
        """Text that commits the model to a call, of the named tool if there is one."""
        return self.before_name + (name + self.after_name if name else "")


def _json_prefix(text: str) -> tuple[Any, str]:
    text = text.lstrip()
    value, end = json.JSONDecoder(strict=False).raw_decode(text)
    return value, text[end:]


def _read_json(text: str, tools: Tools) -> tuple[list[Call], str]:
    """`{"name": ..., "arguments": ...}`, or a list of them."""
    value, rest = _json_prefix(text)
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, dict) for item in items):
        raise ValueError("a call must be a JSON object with a name and arguments")
    calls = [(item.get("name"), item.get("arguments", item.get("parameters", {}))) for item in items]
    return calls, rest.lstrip().removeprefix("</tool_call>").removeprefix(";")


def _read_mistral(text: str, tools: Tools) -> tuple[list[Call], str]:
    """A JSON list in older models; `name[ARGS]{...}` in newer ones."""
    head = re.match(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", text)
    if head is None:
        return _read_json(text, tools)
    arguments, rest = _json_prefix(text[head.end() :])
    return [(head[1], arguments)], rest


def _read_xml(text: str, tools: Tools) -> tuple[list[Call], str]:
    """`<function=name><parameter=key>value</parameter></function>`, where only the schema gives types."""
    name, _, rest = text.partition(">")
    properties = tools[name].parameters.properties if name in tools else {}
    arguments = {}
    while found := re.match(r"\s*<parameter=([^>]+)>\n?(.*?)\n?</parameter>", rest, re.DOTALL):
        key, value, rest = found[1], found[2], rest[found.end() :]
        schema = properties.get(key)
        types = [option.type for option in schema.anyOf or [schema]] if schema else ["string"]
        if "string" not in types:
            value = json.loads(value.lower() if value in ("True", "False") else value)
        arguments[key] = value
    end = re.match(r"\s*</function>(\s*</tool_call>)?", rest)
    if end is None:
        raise ValueError("expected <parameter=...>...</parameter> or </function>")
    return [(name, arguments)], rest[end.end() :]


def _gemma(start: str, quote: str, end: str) -> Dialect:
    """`call:name{key:value}`: JSON with bare keys, and strings between special tokens."""

    def read(text: str, tools: Tools) -> tuple[list[Call], str]:
        body, _, rest = text.partition(end)
        name, brace, fields = body.removeprefix("call:").partition("{")
        parts = (brace + fields).split(quote)
        parts[1::2] = [json.dumps(part) for part in parts[1::2]]
        parts[::2] = [re.sub(r"([{,]\s*)([\w.-]+)\s*:", r'\1"\2":', part) for part in parts[::2]]
        return [(name, json.loads("".join(parts)))], rest

    return Dialect(re.compile(re.escape(start)), read, f"{start}call:", "{")


_ARGUMENTS = '", "arguments":'
_MISTRAL = re.compile(r"\[TOOL_CALLS\]")

SUPPLIED = Dialect(re.compile("<tool_call>"), _read_json, '<tool_call>{"name": "', _ARGUMENTS)
"""What a model is taught when its template has no tools, or has them in a form not listed here."""

_BY_MARK = {
    "<function=": Dialect(
        re.compile(r"<tool_call>\s*<function="), _read_xml, "<tool_call>\n<function=", ">\n"
    ),
    "<tool_call>": Dialect(SUPPLIED.start, _read_json, '<tool_call>\n{"name": "', _ARGUMENTS),
    "[ARGS]": Dialect(_MISTRAL, _read_mistral, "[TOOL_CALLS]", "[ARGS]"),
    "[TOOL_CALLS]": Dialect(_MISTRAL, _read_mistral, '[TOOL_CALLS][{"name": "', _ARGUMENTS),
    "<|tool_call>": _gemma("<|tool_call>", '<|"|>', "<tool_call|>"),
    "<start_function_call>": _gemma("<start_function_call>", "<escape>", "<end_function_call>"),
    '"parameters"': Dialect(
        re.compile(
            r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters")'
        ),
        _read_json,
        '{"name": "',
        '", "parameters":',
        unmarked=True,
    ),
}


def recognise(sample: str) -> Dialect | None:
    """The dialect in which a chat template wrote this sample call."""
    return next((dialect for mark, dialect in _BY_MARK.items() if mark in sample), None)
