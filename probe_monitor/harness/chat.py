"""Chat JSONL: one episode a line, with its messages in OpenAI's form."""

import json
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from inspect_ai.model import ChatMessage

from probe_monitor.engine.transcript import Episode, Origin, turns_of
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.harness.chat_messages import by_name, read_messages

MAX_LINE_BYTES = 256 << 20
MAX_MESSAGES = 10_000


def read_chat(path: str | Path, lines: Container[int] | None = None) -> Iterator[Episode]:
    """The episodes of a file, one at a time. With `lines`, only those on these lines, counted from 1."""
    first_seen: dict[str, int] = {}
    with open(path, "rb") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), b""), 1):
            try:
                if len(line) > MAX_LINE_BYTES:
                    raise ProbeMonitorError(
                        f"it is longer than {MAX_LINE_BYTES >> 20} MiB, the limit. Put one episode on each line."
                    )
                if (lines is not None and number not in lines) or (row := _row(line)) is None:
                    continue
                episode = _episode(row, Origin(location=str(path), line=number))
                if first_seen.setdefault(episode.id, number) != number:
                    raise ProbeMonitorError(
                        f"the id {episode.id!r} is also on line {first_seen[episode.id]}. "
                        "Give each episode its own, and tie related ones with `group`."
                    )
            except ProbeMonitorError as error:
                raise ProbeMonitorError(f"{path}, line {number}: {error}") from error
            yield episode


def _row(line: bytes) -> dict[str, Any] | None:
    try:
        text = line.decode("utf-8-sig").strip()
        if not text:
            return None
        row = json.loads(text)
    except UnicodeDecodeError as error:
        raise ProbeMonitorError("it is not UTF-8. Save the file as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ProbeMonitorError(
            f"it is not JSON ({reason}). Each line must be one whole JSON object, in UTF-8."
        ) from error
    if not isinstance(row, dict):
        raise ProbeMonitorError('it is not a JSON object. Write each episode as {"messages": [...]}.')
    return row


def _episode(row: dict[str, Any], origin: Origin) -> Episode:
    named = by_name(row)
    if not isinstance(named.get("messages"), list):
        raise ProbeMonitorError(
            f"it has no list named `messages`. Its keys are: {', '.join(list(row)[:20])}."
        )
    if len(named["messages"]) > MAX_MESSAGES:
        raise ProbeMonitorError(f"it has more than {MAX_MESSAGES:,} messages, the limit. Split the episode.")
    messages = read_messages(named["messages"])
    fields = {}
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
            f"`step` is {value!r}, which is not the index of an assistant message. Count the messages from 0, "
            "with each tool result as one, or write null."
        )
    return step


def _span(value: Any) -> tuple[int, int] | None:
    match value:
        case [int(start), int(stop)] if 0 <= start < stop:
            return start, stop
    if _is_blank(value):
        return None
    raise ProbeMonitorError(f"`span` is {value!r}. Write [start, stop], in characters of that turn, or null.")
