"""From a command's DATA arguments to episodes, whatever kind of file each is."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePath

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


def read_labelled(locations: Sequence[str], label: str | None) -> tuple[Iterable[Episode], str | None]:
    """Episodes to learn from, and their label's name.

    An audit, among `locations` or as `label`, gives its verdicts to the other data's episodes as the field
    `label`, and adds the reviewed episodes that the other data lacks.
    """
    if label and is_audit(label):
        locations, label = [*locations, label], None
    audits = [location for location in locations if is_audit(location)]
    others = read_data([location for location in locations if location not in audits])
    reviewed = {_identity(episode): episode for episode in read_data(audits)}
    return _with_verdicts(others, reviewed), label


def _with_verdicts(
    episodes: Iterable[Episode], reviewed: dict[tuple[str, str], Episode]
) -> Iterator[Episode]:
    for episode in episodes:
        if match := reviewed.pop(_identity(episode), None):
            episode = replace(episode, fields={**episode.fields, "label": match.fields["label"]})
            if not match.fields["label"]:
                episode = replace(episode, step=None, span=None)
        yield episode
    yield from reviewed.values()


def _identity(episode: Episode) -> tuple[str, str]:
    """Two files may use the same ids, and a file may have moved since it was audited."""
    return episode.id, PurePath(episode.origin.location).name if episode.origin else ""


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
