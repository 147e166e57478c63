"""Each transcript's pooled states, kept in the cache so that no observer reads it twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from probe_monitor.audit.learning.records import RECORD_FORMAT, EpisodeRecord, episode_record
from probe_monitor.episodes.digests import content_digest
from probe_monitor.episodes.episode import Episode
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.atomic import replacing
from probe_monitor.files.locations import default_cache_folder
from probe_monitor.probes.card import ModelIdentity

State = NDArray[np.float16]
"""An `EpisodeRecord.state`: a few kilobytes, however long the transcript is."""


def observer_key(model: ModelIdentity, dtype: str, window: int, layers: Sequence[int]) -> str:
    """A name for all that decides a transcript's state, beside the transcript."""
    settings = RECORD_FORMAT, model.fingerprint, model.chat_template, dtype, window, tuple(layers)
    return sha256(repr(settings).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class StateCache:
    """One observer's states by `content_digest`. A file is written whole, so processes can share a folder."""

    observer: str
    """Its `observer_key`."""

    def get(self, digest: str) -> State | None:
        """A file that is damaged counts as missing, and will be written again."""
        try:
            return np.load(self._path(digest))
        except (FileNotFoundError, EOFError, ValueError):
            return None

    def has(self, digest: str | None) -> bool:
        return digest is not None and self.get(digest) is not None

    def put(self, digest: str, state: State) -> None:
        with replacing(self._path(digest)) as scratch, scratch.open("wb") as file:
            np.save(file, state)

    def record(self, episodes: Iterator[Episode]) -> Iterator[tuple[Episode, EpisodeRecord]]:
        """The `Recorder` that adds these states to the words."""
        for episode in episodes:
            record = episode_record(episode)
            state = self.get(content_digest(episode)) if episode.turns else record.state
            if state is None:
                raise ProbeMonitorError(
                    f"{episode.where} has changed, or left the cache, since the observer read it. "
                    "Run this command again, which reads only what is missing."
                )
            yield episode, replace(record, state=state)

    def _path(self, digest: str) -> Path:
        return default_cache_folder() / "states-1" / self.observer / digest[:2] / f"{digest}.npy"
