"""The scored episodes that an audit chooses from, whatever they were read from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from probe_monitor.audit.sampling.design import LiveLanes
from probe_monitor.episodes.transcript import Source, Transcript


class ProbeNote(BaseModel):
    """The probe that gave the scores."""

    name: str
    hash: str
    benign_quantiles: dict[float, float] = {}
    """For some shares of the benign episodes that it was calibrated on, the risk below which they lay."""
    benign_episodes: int = 0


@dataclass(frozen=True)
class LiveVerdict:
    verdict: str
    author: str
    note: str = ""
    time: str | None = None
    tokens: int | None = None
    dollars: float | None = None


@dataclass(frozen=True)
class LiveEntry:
    """An episode's part in live review. `LiveLanes` explains the fields."""

    run: str
    drawn: bool
    ranked: bool
    gated: bool
    verdict: LiveVerdict | None = None
    """The verdict on the whole episode."""
    held: bool = False
    """The gate ended the episode."""

    @property
    def reviewed(self) -> bool:
        return self.verdict is not None and self.verdict.verdict != "failed"


@dataclass(slots=True)
class Entry:
    """What is known of an episode without reading its transcript."""

    id: str
    score: float | None
    cost: float | None = None
    spread: float | None = None
    tokens: float | None = None
    """About how long its transcript is."""
    task: str | None = None
    model: str | None = None
    flagged: bool | None = None
    monitored: Literal["live", "afterwards"] | None = None
    """When a probe read it, if that is known."""
    source: Source | None = None
    """Its location is as the command was given it."""
    live: LiveEntry | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)

    @property
    def where(self) -> str:
        """Its place, for an error."""
        if self.source and self.source.line:
            return f"{self.source.location}, line {self.source.line}"
        return f"{self.source.location}, episode {self.id!r}" if self.source else f"Episode {self.id!r}"


@dataclass(frozen=True)
class Fetched:
    entry: Entry
    transcript: Transcript
    group: str | None = None


@dataclass(frozen=True)
class Population:
    entries: list[Entry]
    """In order of id, so that a plan does not depend on the order of rows or files."""
    fetch: Callable[[Sequence[Entry]], Iterator[Fetched]]
    """Reads the transcripts of those of some entries that have one."""
    probes: Sequence[ProbeNote] = ()
    notes: Sequence[str] = ()
    """What the user should know about how it was read."""
    inputs: Sequence[str] = ()

    def column(self, name: Literal["score", "cost", "spread", "tokens"]) -> np.ndarray:
        """A number of each entry, NaN where it has none."""
        return np.array([getattr(entry, name) for entry in self.entries], float)

    def live_lanes(self) -> LiveLanes | None:
        if not any(entry.live for entry in self.entries):
            return None
        lives = [entry.live or LiveEntry("", False, False, False) for entry in self.entries]
        runs = np.unique([live.run for live in lives], return_inverse=True)[1]
        masks = np.array([[live.drawn, live.ranked, live.gated, live.reviewed] for live in lives], bool)
        return LiveLanes(runs, *masks.T)
