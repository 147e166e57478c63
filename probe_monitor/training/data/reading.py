"""One pass of the model over episodes, for fitting or measuring a probe."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from probe_monitor.engine.extraction import Extraction, extract
from probe_monitor.engine.reader import Reader
from probe_monitor.episodes.episode import Episode
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.activations import Activations
from probe_monitor.probes.card import TurnSource
from probe_monitor.training.data.examples import Example, ReadTurn

Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
"""Given a stage's name and size, yields a function to call with how many more are done."""


def no_progress(description: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda done: None)


def source_of(reader: Reader, examples: Sequence[Example]) -> TurnSource:
    """Whether the turns are all this model's own, all plain text, or to be read as an observer."""
    turns = [turn for example in examples for turn in example.episode.turns]
    if all(map(reader.is_own, turns)):
        return "own"
    return "text" if all(turn.plain for turn in turns) else "observer"


def templates_of(reader: Reader, examples: Sequence[Example]) -> set[str]:
    """The digests of the chat templates that the examples are read with."""
    digests = {reader.template_of(turn) for example in examples for turn in example.episode.turns}
    return {digest for digest in digests if digest}


def read_examples(
    reader: Reader,
    examples: Sequence[Example],
    layers: Sequence[int],
    logprob: bool = False,
    progress: Progress = no_progress,
) -> list[Example]:
    """The examples with their readable turns, which may be none. Turns already in the cache cost nothing."""
    turns = [turn for example in examples for turn in example.episode.turns]
    with progress("Reading turns", len(turns)) as advance:
        extraction = extract(reader, turns, layers, logprob, advance=advance)
    indices, read = count(), []
    for example in examples:
        readable = [
            ReadTurn(turn, extraction.tokens[index], partial(_load, extraction, index))
            for turn, index in zip(example.episode.turns, indices, strict=False)
            if extraction.keys[index]
        ]
        read.append(replace(example, turns=readable))
    return read


def require_finite(values: np.ndarray, episode: Episode) -> None:
    if not np.isfinite(values).all():
        raise ProbeMonitorError(
            f"{episode.where}: the model's activations are not finite. Use --dtype bfloat16 or float32."
        )


def _load(extraction: Extraction, turn: int, layers: Sequence[int]) -> Activations:
    activations = extraction.load(turn, layers)
    assert activations is not None
    return activations
