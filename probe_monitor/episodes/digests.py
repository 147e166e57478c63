"""The digests that tie a row of `scan` to the transcript that was scored."""

import json
from hashlib import sha256
from itertools import chain

from probe_monitor.episodes.episode import Episode, content_text, turn_text
from probe_monitor.episodes.records import ScanRow

Settings = tuple[str | None, int | None]
"""A scan's --dtype and --window."""

_DTYPES = (None, "float32", "bfloat16", "float16", "auto")


def transcript_digest(episode: Episode) -> str:
    return _digest(_content(episode))


def scan_digest(episode: Episode, probe_hash: str, settings: Settings) -> str:
    """It covers all that decides an episode's traces, so that a resumed run reuses none that are stale."""
    return _scan_digest(_content(episode), probe_hash, settings)


class RowChecker:
    """Tells whether the rows of one scan were written for the episodes that are in its data now."""

    def __init__(self) -> None:
        self._settings: Settings = (None, None)

    def matches(self, row: ScanRow, episode: Episode) -> bool:
        if row.transcript_digest:
            return row.transcript_digest == transcript_digest(episode)
        if not row.digest:
            return True
        # The first release stored only `digest`, and not the settings that went into it, so each is tried.
        content = _content(episode)
        windows = chain([None], range(1, 8192), range(8192, 2**17 + 1, 8))
        for settings in chain([self._settings], ((d, w) for w in windows for d in _DTYPES)):
            if _scan_digest(content, row.probe_hash, settings) == row.digest:
                self._settings = settings
                return True
        return False


def _scan_digest(content: bytes, probe_hash: str, settings: Settings) -> str:
    return _digest(repr((probe_hash, *settings)).encode() + content)


def _digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:24]


def _content(episode: Episode) -> bytes:
    parts: list[bytes] = []
    seen: dict[int, bytes] = {}
    for turn in episode.turns:
        parts.append(repr((turn.plain, turn.event_id, turn.sampled, len(turn.context))).encode())
        for message in (*turn.context, turn.message):
            if id(message) not in seen:
                text = turn_text(message) if message.role == "assistant" else content_text(message)
                seen[id(message)] = sha256(json.dumps([message.role, text]).encode()).digest()
            parts.append(seen[id(message)])
    return b"".join(parts)
