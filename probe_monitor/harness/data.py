"""From a command's DATA arguments to episodes, whatever kind of file each is."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from probe_monitor.audit.database import is_audit
from probe_monitor.audit.episodes import reviewed_episodes
from probe_monitor.engine.transcript import Episode
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.json_lines import read_json_lines
from probe_monitor.files.labels import field_value
from probe_monitor.harness.chat import read_chat
from probe_monitor.harness.logs import read_episodes
from probe_monitor.harness.texts import read_text_lines, read_text_list, read_text_table, text_of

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
    suffix = path.suffix.lower()
    if is_audit(path):
        return reviewed_episodes(path)
    if suffix in (".jsonl", ".ndjson"):
        return read_text_lines(path) if _holds_texts(path) else read_chat(path)
    return read_text_list(path) if suffix == ".json" else read_text_table(path)


def _is_log(location: str) -> bool:
    path = Path(location).expanduser()
    if "://" in location or path.is_dir() or path.suffix == ".eval":
        return True
    if path.suffix != ".json":
        return False
    with open(path, "rb") as file:
        return bool(_LOG_HEADER.search(file.read(_HEADER_BYTES)))


def _holds_texts(path: Path) -> bool:
    _, first = next(read_json_lines(path), (0, {}))
    return text_of(first) is not None and field_value(first, "messages") is None
