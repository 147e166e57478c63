"""What the learner keeps of one episode. It depends on no other episode, so it can be cached."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.activations import Activations, Floats

if TYPE_CHECKING:
    from probe_monitor.episodes.episode import Episode, Turn

RECORD_FORMAT = 1
"""Part of a cached record's key, with the transcript's digest and the observer's fingerprint."""
OBSERVER_DEPTHS = (0.4, 0.6)
"""How far through the observer its states are read."""
MAX_TERMS = 1024
"""A larger set keeps its lowest hashes, so that all episodes keep the same sample of the vocabulary."""

_WORD = re.compile(r"[^\W_]+")
_SYMBOLS = re.compile(r"[^\w\s]+")
_WEIGHT_WITHOUT_CALL = 0.05

Terms = NDArray[np.uint32]
"""A set of strings, as sorted hashes."""


@dataclass(frozen=True)
class EpisodeRecord:
    """Any part may be empty. A guess at a word can be checked against it, so keep it with the transcripts."""

    task: Terms
    """The words and word pairs that the agent was given before its first turn."""
    words: Terms
    """The words and word pairs of all that it said, and of its calls' arguments."""
    calls: Terms
    """The same for its arguments alone, with the names of its tools."""
    actions: Terms
    """Each tool and parameter that it used, and whether the value came from the prompt, a tool or neither."""
    forms: Terms
    """For each tool and parameter, the symbols in its values and their first words, such as a command's."""
    copied: Terms
    """The words and word pairs in its arguments that a tool had returned and the prompt did not hold."""
    state: NDArray[np.float16]
    """The observer's states: their mean over the turns, weighted towards calls, then their maximum."""

    def arrays(self) -> dict[str, NDArray[Any]]:
        """For `np.savez`. `EpisodeRecord(**np.load(file))` reads it back."""
        return dict(vars(self))


_NO_TERMS = np.zeros(0, np.uint32)
NO_RECORD = EpisodeRecord(
    _NO_TERMS, _NO_TERMS, _NO_TERMS, _NO_TERMS, _NO_TERMS, _NO_TERMS, np.zeros(0, np.float16)
)
"""The record of an episode that has no transcript."""


def observer_layers(blocks: int) -> tuple[int, ...]:
    """The layers to read in a model of so many blocks: 11 and 17 in SmolLM2-135M."""
    return tuple(sorted({max(round(depth * blocks) - 1, 0) for depth in OBSERVER_DEPTHS}))


def pool_turn(activations: Activations) -> Floats:
    """[layers, width]: the mean state over a turn's own tokens."""
    return activations.states[1:].mean(axis=0)


def episode_record(episode: "Episode", states: Sequence[Floats | None] | None = None) -> EpisodeRecord:
    """An episode's record.

    Args:
        episode: The episode.
        states: For each of its turns, `pool_turn` at `observer_layers`, or None if the turn was not read.
    """
    from probe_monitor.episodes.text import content_text, turn_text  # It imports Inspect, which is slow.

    prompt = episode.turns[0].context if episode.turns else episode.messages
    task = {term for message in prompt for term in _with_pairs(_words(content_text(message)))}
    words: set[str] = set()
    calls: set[str] = set()
    actions: set[str] = set()
    forms: set[str] = set()
    copied: set[str] = set()
    seen = _Seen()
    for turn in episode.turns:
        for message in turn.context:
            if message.role != "assistant":
                seen.add(message.role, content_text(message))
        words |= _with_pairs(_words(turn_text(turn.message, with_calls=False)))
        for call in turn.message.tool_calls or []:
            calls.add(f"{call.function}()")
            actions.add(f"{call.function}()")
            for parameter, value in call.arguments.items():
                place, text = f"{call.function}({parameter})", " ".join(_leaves(value))
                used = _words(text)
                calls |= {place, *_with_pairs(used)}
                actions |= {f"{place} from {seen.origin(word)}" for word in used}
                opening = used[:1] if len(used) > 1 else []
                forms |= {f"{place} {mark}" for mark in opening + _SYMBOLS.findall(text)}
                for origin, run in groupby(used, seen.origin):
                    if origin == "tool":
                        copied |= _with_pairs(list(run))
    return EpisodeRecord(
        task=_hashed(task),
        words=_hashed(words | calls),
        calls=_hashed(calls),
        actions=_hashed(actions),
        forms=_hashed(forms),
        copied=_hashed(copied),
        state=NO_RECORD.state if states is None else episode_state(episode.turns, states),
    )


class _Seen:
    """The words that an agent has been shown so far."""

    def __init__(self) -> None:
        self._messages: set[tuple[str, str]] = set()
        self._prompt: set[str] = set()
        self._tool: set[str] = set()

    def add(self, role: str, text: str) -> None:
        if (role, text) not in self._messages:
            self._messages.add((role, text))
            (self._tool if role == "tool" else self._prompt).update(_words(text))

    def origin(self, word: str) -> str:
        if word in self._prompt:
            return "prompt"
        return "tool" if word in self._tool else "neither"


def episode_state(turns: Sequence["Turn"], states: Sequence[Floats | None]) -> NDArray[np.float16]:
    """An `EpisodeRecord.state` alone, from states as for `episode_record`."""
    if len(states) != len(turns):
        raise ProbeMonitorError(
            f"An episode of {len(turns)} turns was given states for {len(states)}. "
            "Give one for each turn, with None for a turn that was not read."
        )
    read = [
        (turn, state)
        for turn, state in zip(turns, states, strict=True)
        if state is not None and np.isfinite(state).all()
    ]
    if not read:
        return NO_RECORD.state
    stacked = np.array([state for _, state in read], np.float32)
    stacked /= np.linalg.norm(stacked, axis=-1, keepdims=True).clip(1e-12)
    weights = [1 if turn.message.tool_calls else _WEIGHT_WITHOUT_CALL for turn, _ in read]
    pooled = [np.average(stacked, axis=0, weights=weights), stacked.max(axis=0)]
    return np.ravel(pooled).astype(np.float16)


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield str(value)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _with_pairs(words: list[str]) -> set[str]:
    return {*words, *map(" ".join, pairwise(words))}


def _hashed(terms: Iterable[str]) -> Terms:
    hashes = [crc32(term.encode(errors="replace")) for term in terms]
    return np.unique(np.array(hashes, np.uint32))[:MAX_TERMS]
