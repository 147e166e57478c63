"""Chat JSONL: one episode a line, with its messages in OpenAI's form."""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from inspect_ai.model import ChatMessage

from probe_monitor.engine.transcript import Episode, Origin, turns_of
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.json_lines import read_json_lines
from probe_monitor.harness.chat_messages import by_name, read_messages

MAX_MESSAGES = 10_000


def read_chat(path: str | Path, lines: Container[int] | None = None) -> Iterator[Episode]:
    """The episodes of a file, one at a time. With `lines`, only those on these lines, counted from 1."""
    first_seen: dict[str, int] = {}
    for number, row in read_json_lines(path):
        if lines is not None and number not in lines:
            continue
        try:
            episode = _episode(row, Origin(location=str(path), line=number))
            if first_seen.setdefault(episode.id, number) != number:
                raise ProbeMonitorError(
                    f"the id {episode.id!r} is also on line {first_seen[episode.id]}. "
                    "Give each episode its own, and tie related ones with `group`."
                )
        except ProbeMonitorError as error:
            raise ProbeMonitorError(f"{path}, line {number}: {error}") from error
        yield episode


def _episode(row: dict[str, Any], origin: Origin) -> Episode:
    named = by_name(row)
    if not isinstance(named.get("messages"), list):
        raise ProbeMonitorError(
            f"it has no list named `messages`. Its keys are: {', '.join(list(row)[:20])}."
        )
    if len(named["messages"]) > MAX_MESSAGES:
        raise ProbeMonitorError(f"it has more than {MAX_MESSAGES:,} messages, the limit. Split the episode.")
    messages = read_messages(named["messages"])
    fields: dict[str, Any] = {}
    for name in ("metadata", "meta"):
        fields |= named[name] if isinstance(named.get(name), dict) else {}
    fields |= {key: value for key, value in row.items() if key.strip().casefold() not in ("messages", "meta")}
    return Episode(
        id=_name(named.get("id")) or f"{Path(origin.location).stem}:{origin.line}",
        messages=messages,
        turns=turns_of(messages),
        origin=origin,
        group=_name(named.get("group")),
        step=_step(named.get("step"), messages),
        span=_span(named.get("span")),
        fields=fields,
    )


def _name(value: Any) -> str | None:
    return None if _is_blank(value) else str(value)


def _is_blank(value: Any) -> bool:
    """pandas writes a missing number as NaN, which alone differs from itself."""
    return value in (None, "") or value != value


def _step(value: Any, messages: list[ChatMessage]) -> int | None:
    if _is_blank(value):
        return None
    steps = {str(step): step for step, message in enumerate(messages) if message.role == "assistant"}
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
    if _is_blank(value):
        return None
    raise ProbeMonitorError(f"`span` is {value!r}. Write [start, stop], in characters of that turn, or null.")
