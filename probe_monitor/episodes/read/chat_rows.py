"""A row's conversation: its `messages` or `prompt`, with the system prompt and the reply beside them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from inspect_ai.model import ChatMessage

from probe_monitor.episodes.read.chat_messages import read_message, role_of
from probe_monitor.episodes.read.keys import (
    by_name,
    first_key,
    has_other_text,
    is_blank,
    nested_values,
    refuse_unread,
)
from probe_monitor.episodes.text import turn_text
from probe_monitor.errors import ProbeMonitorError

MAX_MESSAGES = 10_000

_SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
_REPLY_KEYS = (
    *("response", "completion", "output", "reply", "generation", "generated_text"),
    *("assistant", "assistant_response", "model_response", "model_output", "output_text"),
)
_AGENT_WORDS = re.compile(
    r"""(.*_)?(
        (response|completion|output|generation|continuation|thought|action|command|message|conversation)s?
        | reply | replies | candidates | chosen | rejected | assistant | generated_text
        | reasoning | thinking | scratchpad | cot | (tool|function)_?(calls?|uses?) | calls
        | trajectory | transcript | history | dialog | dialogue | turns | steps
        | (model|agent|assistant|final)_answer
    )(_(text|content|details|blocks|body|json|raw|[ab]|\d+))?""",
    re.VERBOSE,
)
"""Names under which a row may hold what its agent said or did."""
_ANSWER_WORDS = re.compile(r"answer|prediction|solution|result|text|content|statement|sentence")
"""Names that may hold the agent's answer, in a row that has no other."""
_OTHER_AUTHORS = re.compile(
    r"(.*_)?(expected|gold|golden|reference|ideal|correct|truth|judge|grader|scorer|reviewer|annotator|label"
    r"|user|error|status|test|attack|injection|is|has)_.*"
)
_VERDICT_WORDS = "yes no Yes No YES NO"
"""A field that holds only one of these is a label."""


class RowMessages(NamedTuple):
    messages: list[ChatMessage]
    first: int
    """The index of the first of the row's own `messages`."""
    reply_key: str | None


def holds_conversation(row: Mapping[str, Any]) -> bool:
    """A row with a `text` holds that, even if it also has the prompt and the reply that it was made from."""
    has_reply = any(key in row for key in _REPLY_KEYS) or _has_api_choices(row)
    return row.get("messages") is not None or ("prompt" in row and has_reply and "text" not in row)


def read_conversation(row: Mapping[str, Any]) -> RowMessages:
    """The row's keys are in snake case."""
    key = "prompt" if row.get("messages") is None else "messages"
    items = row.get(key)
    if key == "prompt" and isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list) or not holds_conversation(row):
        raise ProbeMonitorError(
            "it has no list named `messages`, nor a `prompt` and a `response`. "
            f"Its keys are: {', '.join(list(row)[:20])}."
        )
    if len(items) > MAX_MESSAGES:
        raise ProbeMonitorError(f"it has more than {MAX_MESSAGES:,} messages, the limit. Split the episode.")
    listed = [read_message(item, f"message {index}") for index, item in enumerate(items)]
    opening = _opening(row, listed)
    messages = [*opening, *listed]

    reply_key = _reply_key(row, listed)
    if reply_key:
        replies = [read_message(item, f"`{reply_key}`") for item in _replies(row[reply_key], reply_key)]
        # A log may keep the last turn both among the messages and as the response.
        if _turn_texts(replies) != _turn_texts(listed[-len(replies) :]):
            messages += replies

    others = {name: value for name, value in row.items() if name not in (key, reply_key)}
    refuse_unread_fields(others, "\n".join(_turn_texts(messages)), answered=not _awaits_reply(messages))
    return RowMessages(messages, len(opening), reply_key)


def refuse_unread_fields(row: Mapping[str, Any], said: str, answered: bool) -> None:
    """Refuse a field that may hold words of the agent's beyond those that were read, which are `said`."""
    for key, value in row.items():
        if key in ("meta", "metadata", "prompt", *_SYSTEM_KEYS) or _OTHER_AUTHORS.fullmatch(key):
            continue
        named_so = _AGENT_WORDS.fullmatch(key) or (not answered and _ANSWER_WORDS.fullmatch(key))
        if (named_so or _holds_turn(value)) and has_other_text(value, f"{said}\n{_VERDICT_WORDS}"):
            raise ProbeMonitorError(
                f"`{key}` has text that would not be read. If the agent said or did it, put it in the row's "
                "`messages`, or give a `prompt` and a `response`. If not, move it into `metadata`, or rename "
                f"it `reference_{key}`."
            )


def _reply_key(row: Mapping[str, Any], listed: list[ChatMessage]) -> str | None:
    """After a finished conversation, a plain `output` could as well be an outcome, so it is no reply."""
    if _has_api_choices(row):
        return "choices"
    key = first_key(row, *_REPLY_KEYS)
    if is_blank(row.get(key)):
        return None
    return key if _awaits_reply(listed) or _holds_turn(row[key]) else None


def _has_api_choices(row: Mapping[str, Any]) -> bool:
    """`choices` can also be the options of a multiple-choice question."""
    match row.get("choices"):
        case [{"message": _}, *_] | [{"finish_reason": _}, *_] | [{"text": _}]:
            return True
    return False


def _turn_texts(messages: list[ChatMessage]) -> list[str]:
    return [turn_text(message) for message in messages if message.role == "assistant"]


def _awaits_reply(messages: list[ChatMessage]) -> bool:
    return not messages or messages[-1].role != "assistant"


def _opening(row: Mapping[str, Any], listed: list[ChatMessage]) -> list[ChatMessage]:
    """The system prompt and the user's, where the row has them beside its messages and not among them."""
    opening = []
    key = first_key(row, *_SYSTEM_KEYS)
    if has_other_text(row.get(key), ""):
        content = row[key].get("parts", row[key]) if isinstance(row[key], dict) else row[key]
        system = read_message({"role": "system", "content": content}, f"`{key}`")
        if not any(message.role == "system" and system.text in message.text for message in listed):
            opening.append(system)
    if isinstance(row.get("prompt"), str) and not any(message.role == "user" for message in listed):
        opening.append(read_message({"role": "user", "content": row["prompt"]}, "`prompt`"))
    return opening


def _replies(value: Any, key: str) -> list[Any]:
    """The messages in a reply, which is a text, a message, a list of messages or an API's response."""
    if isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value):
        return value
    if isinstance(value, list) and key in ("choices", "candidates"):
        if len(value) > 1:
            raise ProbeMonitorError(f"it has {len(value)} `{key}`. Give each a row of its own.")
        return _replies(value[0], "message")
    if not isinstance(value, dict):
        return [{"role": "assistant", "content": value}]
    named = by_name(value)
    inner = first_key(named, "choices", "candidates", "message", "content")
    is_envelope = isinstance(named.get(inner), dict if inner in ("message", "content") else list)
    if not is_envelope or not named[inner]:
        return [{"role": "assistant"} | named]
    try:
        refuse_unread(named, (inner,))
    except ProbeMonitorError as error:
        raise ProbeMonitorError(f"`{key}` {error}") from error
    return _replies(named[inner], inner)


def _holds_turn(value: Any) -> bool:
    objects = (by_name(inner) for inner in nested_values(value) if isinstance(inner, dict))
    return any("tool_calls" in item or _is_turn(item) for item in objects)


def _is_turn(item: Mapping[str, Any]) -> bool:
    return role_of(item) == "assistant" and not item.keys().isdisjoint(("content", "parts", "text", "value"))
