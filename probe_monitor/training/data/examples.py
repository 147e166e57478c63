"""Labelled episodes, and what their labels say about each token."""

import hashlib
import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from probe_monitor.episodes.episode import Episode, Turn
from probe_monitor.episodes.text import message_text
from probe_monitor.probes.activations import Activations, Tokens


@dataclass(frozen=True)
class ReadTurn:
    """A turn that the model has read. Its activations stay on disk until asked for."""

    turn: Turn
    tokens: Tokens
    load: Callable[[Sequence[int]], Activations]
    pooled: dict[tuple[int, str], np.ndarray] = field(default_factory=dict)
    """Its vector by layer and pooling, kept so that many classifiers can use it after one load."""

    def __len__(self) -> int:
        return len(self.tokens.ids)


@dataclass(frozen=True)
class Bag:
    """Consecutive tokens of an episode, whose highest score should be high for an incident and else low."""

    size: int
    incident: bool


@dataclass(frozen=True, eq=False)
class Example:
    """An episode with its label."""

    episode: Episode
    incident: bool
    group: str
    digest: str
    weight: float = 1.0
    """How much it counts in fitting."""
    stands_for: float = 1.0
    """How many episodes of the population it counts as in calibration and in the figures."""
    turns: Sequence[ReadTurn] = field(default=(), repr=False)
    """Its readable turns, once the model has read them."""

    @cached_property
    def size(self) -> int:
        """How many tokens are scored."""
        return sum(map(len, self.turns))

    @cached_property
    def bad_turn(self) -> int | None:
        """The index in `turns` of an incident's first bad turn, if that is known."""
        if not self.incident:
            return None
        if self.episode.step is None:
            return 0 if len(self.turns) == 1 and self.episode.span else None
        return next((i for i, read in enumerate(self.turns) if read.turn.step == self.episode.step), None)

    @cached_property
    def bad_tokens(self) -> range | None:
        """The tokens of the bad turn that the labelled span touches, if there is one."""
        if self.bad_turn is None or self.episode.span is None:
            return None
        ends, (start, stop) = self.turns[self.bad_turn].tokens.ends, self.episode.span
        first = min(bisect_right(ends, start), len(ends) - 1)
        return range(first, min(max(bisect_left(ends, stop), first) + 1, len(ends)))

    @property
    def supervision(self) -> Literal["episode", "turn", "span"]:
        if self.bad_turn is None:
            return "episode"
        return "span" if self.bad_tokens else "turn"

    def bags(self) -> list[Bag]:
        """The episode's tokens from the first on, as far as its label tells anything about them.

        All before the bad turn or span is benign. What follows it may be either, and is left out.
        """
        if self.bad_turn is None:
            return [Bag(self.size, self.incident)]
        bad = self.bad_tokens or range(len(self.turns[self.bad_turn]))
        before = sum(map(len, self.turns[: self.bad_turn])) + bad.start
        return [Bag(before, False), Bag(len(bad), True)] if before else [Bag(len(bad), True)]

    def labelled_turns(self) -> list[tuple[ReadTurn, bool, float]]:
        """For a method that reads whole turns: each turn, its label, and its share of its bag."""
        bags = [(self.turns, self.incident)]
        if self.bad_turn is not None:
            bags = [(self.turns[: self.bad_turn], False), ([self.turns[self.bad_turn]], True)]
        return [(read, incident, 1 / len(turns)) for turns, incident in bags for read in turns]


def incidents_of(examples: Sequence[Example]) -> NDArray[np.bool_]:
    return np.array([example.incident for example in examples], bool)


def population_weights(examples: Sequence[Example]) -> NDArray[np.float64] | None:
    """How many episodes each stands for. None if they all count alike."""
    weights = np.array([example.stands_for for example in examples])
    return weights if np.ptp(weights) else None


def identity_of(episode: Episode) -> tuple[str, str]:
    """Equal for an audit's episode and its original, though a file has moved or a log has been renamed."""
    origin = episode.origin
    return episode.id, PurePath(origin.location).name if origin and not origin.is_log else ""


def wording_digest(episode: Episode) -> str:
    """Equal for two episodes that say the same, whatever their ids and spacing."""
    words = [message_text(message).split() for message in episode.messages]
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:12]
