"""Bare texts with labels, one in each row."""

from pathlib import Path

from probe_monitor.episodes.episode import Episode, Turn
from probe_monitor.episodes.read.chat import is_message
from probe_monitor.episodes.read.chat_rows import holds_conversation, refuse_unread_fields
from probe_monitor.episodes.read.keys import by_name
from probe_monitor.episodes.read.rows import TEXT_NAMES, Row
from probe_monitor.errors import ProbeMonitorError


def holds_text(row: Row) -> bool:
    named = by_name(row.values)
    has_text = any(name in named for name in TEXT_NAMES)
    return has_text and not holds_conversation(named) and not is_message(named)


def text_episode(row: Row) -> Episode:
    named = by_name(row.values)
    text = next((named[name] for name in TEXT_NAMES if named.get(name) is not None), None)
    if not isinstance(text, str):
        raise row.error("there is no string `text`. Add one, or drop the row.")
    turn = Turn.of_text(text.replace("\r\n", "\n"))
    try:
        refuse_unread_fields(named, f"{text}\n{turn.message.text}", answered=False)
    except ProbeMonitorError as error:
        raise row.error(error) from error
    id, group = ("" if named.get(name) is None else str(named[name]).strip() for name in ("id", "group"))
    others = {name: value for name, value in row.values.items() if name not in TEXT_NAMES}
    id = id or f"{Path(row.origin.location).name}:{row.number}"
    return Episode(id, [turn.message], [turn], row.origin, group or None, fields=others)
