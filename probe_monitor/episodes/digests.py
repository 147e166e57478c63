"""The digests by which a transcript is known again: in a row of `scan`, in another file or in the cache."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import chain
from typing import TYPE_CHECKING

from probe_monitor.episodes.episode import Episode, Turn
from probe_monitor.episodes.text import message_text

if TYPE_CHECKING:
    from inspect_ai.model import ChatMessage

Settings = tuple[str | None, int | None]
"""A scan's --dtype and --window."""

_DTYPES = (None, "float32", "bfloat16", "float16", "auto")


def content_digest(episode: Episode) -> str:
    """Of all that was said, and all that decides how a model reads it. No id and no file name counts."""
    return _digest(_parts(episode, _how_read, episode.messages))


def transcript_digest(episode: Episode) -> str:
    return _digest(_content(episode))


def scan_digest(episode: Episode, probe_hash: str, settings: Settings) -> str:
    """It covers all that decides an episode's traces, so that a resumed run reuses none that are stale."""
    return _scan_digest(_content(episode), probe_hash, settings)


def find_settings(episode: Episode, probe_hash: str, digest: str, likely: Settings) -> Settings | None:
    """The settings under which an episode has this scan digest, or None if it is another episode's.

    The first release stored only this digest, and not the settings that went into it, so each is tried.
    """
    content = [b"".join(_content(episode))]
    windows = chain([None], range(1, 8192), range(8192, 2**17 + 1, 8))
    candidates = chain([likely], ((dtype, window) for window in windows for dtype in _DTYPES))
    return next((each for each in candidates if _scan_digest(content, probe_hash, each) == digest), None)


def _scan_digest(content: Iterable[bytes], probe_hash: str, settings: Settings) -> str:
    return _digest(chain([repr((probe_hash, *settings)).encode()], content))


def _digest(content: Iterable[bytes]) -> str:
    hashed = sha256()
    for part in content:
        hashed.update(part)
    return hashed.hexdigest()[:24]


def _how_read(turn: Turn) -> tuple[object, ...]:
    replay = turn.sampled and [each.model_dump_json() for each in (turn.sampled, *turn.tools)]
    return turn.plain, replay


def _content(episode: Episode) -> Iterator[bytes]:
    return _parts(episode, lambda turn: (turn.plain, turn.event_id, turn.sampled))


def _parts(
    episode: Episode, about: Callable[[Turn], tuple[object, ...]], more: Sequence[ChatMessage] = ()
) -> Iterator[bytes]:
    """What `about` says of each turn and the digests of its messages, and then those of `more` messages."""
    seen: dict[int, bytes] = {}

    def digest_of(message: ChatMessage) -> bytes:
        if id(message) not in seen:
            text = message_text(message)
            seen[id(message)] = sha256(json.dumps([message.role, text]).encode()).digest()
        return seen[id(message)]

    earlier: Sequence[ChatMessage] = []
    context = b""
    for turn in episode.turns:
        if turn.context[: len(earlier)] != earlier:
            earlier, context = [], b""
        context += b"".join(map(digest_of, turn.context[len(earlier) :]))
        earlier = turn.context
        yield repr((*about(turn), len(turn.context))).encode()
        yield context + digest_of(turn.message)
    yield from map(digest_of, more)
