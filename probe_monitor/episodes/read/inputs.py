"""From a command's DATA arguments to episodes, whatever kind of file each is."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from probe_monitor.audit.queue.database import is_audit
from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.read.audits import reviewed_episodes
from probe_monitor.episodes.read.chat import chat_episodes, is_message
from probe_monitor.episodes.read.chat_rows import holds_conversation
from probe_monitor.episodes.read.keys import by_name
from probe_monitor.episodes.read.logs import read_episodes
from probe_monitor.episodes.read.rows import TEXT_NAMES, read_rows
from probe_monitor.episodes.read.texts import text_episode
from probe_monitor.errors import ProbeMonitorError

_LOG_HEADER = re.compile(rb'"eval"\s*:\s*\{.*"task_id"\s*:', re.DOTALL)
_HEADER_BYTES = 1 << 14


def read_data(locations: Sequence[str]) -> Iterator[Episode]:
    """The episodes of Inspect logs, chat JSONL, texts and audits, one at a time."""
    for location in locations:
        if "://" not in location and not Path(location).expanduser().exists():
            raise ProbeMonitorError(f"There is no file or folder {location}. Check the path.")
    # Logs are read together, so that a sample which a retry or a scored copy repeats counts once.
    logs = [location for location in locations if _is_log(location)]
    files = [Path(location).expanduser() for location in locations if location not in logs]
    return chain(read_episodes(map(os.path.expanduser, logs)), chain.from_iterable(map(_read_file, files)))


def _read_file(path: Path) -> Iterator[Episode]:
    """The first row says whether a file holds bare texts or chat."""
    if is_audit(path):
        return reviewed_episodes(path)
    rows = read_rows(path)
    first = next(rows, None)
    if first is None:
        return iter(())
    rows = chain([first], rows)
    return map(text_episode, rows) if _holds_text(by_name(first.values)) else chat_episodes(rows)


def _holds_text(row: Mapping[str, Any]) -> bool:
    return any(name in row for name in TEXT_NAMES) and not holds_conversation(row) and not is_message(row)


def _is_log(location: str) -> bool:
    path = Path(location).expanduser()
    if "://" in location or path.is_dir() or path.suffix == ".eval":
        return True
    if path.suffix != ".json":
        return False
    with open(path, "rb") as file:
        return bool(_LOG_HEADER.search(file.read(_HEADER_BYTES)))
