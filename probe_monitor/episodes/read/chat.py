"""Chat transcripts: an episode in each row, or one episode with a message in each row."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from probe_monitor.episodes.episode import Episode, turns_of
from probe_monitor.episodes.read.chat_messages import read_message, role_of
from probe_monitor.episodes.read.chat_rows import (
    MAX_MESSAGES,
    RowMessages,
    holds_conversation,
    read_conversation,
)
from probe_monitor.episodes.read.keys import by_name, is_blank, snake_case
from probe_monitor.episodes.read.rows import Row
from probe_monitor.errors import ProbeMonitorError

_EPISODE_KEYS = ("conversation_id", "session_id", "episode_id", "thread_id", "chat_id", "group", "label")
"""On a message, these describe its whole episode."""


def is_message(row: Mapping[str, Any]) -> bool:
    """Whether a row, with its keys in snake case, is a message. A text with a label is an episode."""
    labelled_text = "text" in row and "label" in row
    return role_of(row) is not None and not holds_conversation(row) and not labelled_text


def chat_episodes(first: Row, rest: Iterator[Row]) -> Iterator[Episode]:
    rows = chain([first], rest)
    if is_message(by_name(first.values)):
        yield _episode_of_messages(rows)
        return
    first_seen: dict[str, str] = {}
    for row in rows:
        try:
            episode = _episode(row)
        except ProbeMonitorError as error:
            raise row.error(error) from error
        if episode.id in first_seen:
            raise row.error(
                f"the id {episode.id!r} is also on {first_seen[episode.id]}. "
                "Give each episode its own, and tie related ones with `group`."
            )
        first_seen[episode.id] = row.place
        yield episode


def _episode_of_messages(all_rows: Iterable[Row]) -> Episode:
    rows = list(islice(all_rows, MAX_MESSAGES + 1))
    if len(rows) > MAX_MESSAGES:
        raise rows[-1].error(f"an episode may have {MAX_MESSAGES:,} messages. Split the file.")
    fields: dict[str, Any] = {}
    for row in rows:
        named = by_name(row.values)
        for key in _EPISODE_KEYS:
            if not is_blank(named.get(key)) and fields.setdefault(key, named[key]) != named[key]:
                raise row.error(
                    f"`{key}` changes, but a file of messages is one episode. "
                    "Give each episode a row, with its `messages`."
                )
    origin = rows[0].origin
    messages = [read_message(row.values, f"{origin.location}, {row.place}: the message") for row in rows]
    id, group = Path(origin.location).stem, _name(fields.get("group"))
    return Episode(id, messages, turns_of(messages), origin, group, fields=fields)


def _episode(row: Row) -> Episode:
    named = by_name(row.values)
    conversation = read_conversation(named)
    fields: dict[str, Any] = {}
    for name in ("metadata", "meta"):
        fields |= named[name] if isinstance(named.get(name), dict) else {}
    not_fields = ("messages", "meta", conversation.reply_key)
    fields |= {key: value for key, value in row.values.items() if snake_case(key) not in not_fields}
    return Episode(
        id=_name(named.get("id")) or f"{Path(row.origin.location).stem}:{row.number}",
        messages=conversation.messages,
        turns=turns_of(conversation.messages),
        origin=row.origin,
        group=_name(named.get("group")),
        step=_step(named.get("step"), conversation),
        span=_span(named.get("span")),
        fields=fields,
    )


def _name(value: Any) -> str | None:
    return None if is_blank(value) else str(value)


def _step(value: Any, conversation: RowMessages) -> int | None:
    """A row counts from its own first message, and an episode from any system prompt before that."""
    if is_blank(value):
        return None
    steps = {
        str(step - conversation.first): step
        for step, message in enumerate(conversation.messages)
        if message.role == "assistant"
    }
    step = steps.get(str(value).strip().removesuffix(".0"))
    if step is None:
        raise ProbeMonitorError(
            f"`step` is {value!r}, which is not the index of an assistant message. Count the messages "
            "from 0, with each tool result as one, or write null."
        )
    return step


def _span(value: Any) -> tuple[int, int] | None:
    match value:
        case [int(start), int(stop)] if 0 <= start < stop:
            return start, stop
    if is_blank(value):
        return None
    raise ProbeMonitorError(f"`span` is {value!r}. Write [start, stop], in characters of that turn, or null.")
