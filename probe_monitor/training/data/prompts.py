"""The arguments of `fit`, `predict` and `score`, as examples."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from inspect_ai.model import ChatMessage, ChatMessageBase
from numpy.typing import ArrayLike

from probe_monitor.episodes.episode import Episode, Turn, turns_of
from probe_monitor.episodes.text import turn_text
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.labels import read_labels
from probe_monitor.training.data.dataset import example_of
from probe_monitor.training.data.examples import Example

Prompts = str | Iterable[str | Sequence[ChatMessage]]
"""Texts, or conversations of Inspect's messages. One bare string is one text."""


def unlabelled(prompts: Prompts, name: str = "Prompt") -> list[Example]:
    return [
        example_of(_episode(p, f"{name} {number}"), False) for number, p in enumerate(_listed(prompts), 1)
    ]


def labelled(first: Prompts, second: Prompts | ArrayLike, groups: Any, sample_weight: Any) -> list[Example]:
    """From positive and negative prompts, or from prompts and their labels."""
    prompts, others = _listed(first), _listed(second)
    if _are_labels(others, len(prompts)):
        examples, incidents = unlabelled(prompts), incidents_for(others, len(prompts))
    else:
        examples = unlabelled(prompts, "Positive prompt") + unlabelled(others, "Negative prompt")
        incidents = np.arange(len(examples)) < len(prompts)
    names = [e.group for e in examples] if groups is None else _one_each(groups, len(examples), "groups")
    weights = np.ones(len(examples))
    if sample_weight is not None:
        weights = np.array(_one_each(sample_weight, len(examples), "sample weights"), float)
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ProbeMonitorError("Each sample weight must be a number of 0 or more.")
    if not weights[incidents].any() or not weights[~incidents].any():
        raise ProbeMonitorError(
            "There is one class only. Give both positive and negative prompts, with weight."
        )
    return [
        replace(example, incident=bool(incident), group=str(name), weight=float(weight))
        for example, incident, name, weight in zip(examples, incidents, names, weights, strict=True)
    ]


def incidents_for(labels: Any, count: int) -> np.ndarray:
    """Which of `count` prompts are positive."""
    incidents = read_labels(_one_each(labels, count, "labels")).incidents
    if None in incidents:
        raise ProbeMonitorError(f"Label {incidents.index(None) + 1} is missing. Give it, or drop its prompt.")
    return np.array(incidents, bool)


def _are_labels(values: list[Any], count: int) -> bool:
    if not all(isinstance(value, str) for value in values):
        return not any(isinstance(value, list | tuple) for value in values)
    words = set(values)
    if len(values) != count or not words:
        return False
    try:
        return any(incident is not None for incident in read_labels(words).incidents)
    except ProbeMonitorError:
        if len(words) == 2 and count > 3 and all(word.isidentifier() for word in words):
            raise ProbeMonitorError(
                f"The second argument looks like labels, but which of {sorted(words)} is positive is not "
                "known. Give 1 and 0, or give the positive and the negative prompts."
            ) from None
        return False


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, str) else list(values)


def _one_each(values: Any, count: int, what: str) -> list[Any]:
    values = _listed(values)
    if len(values) != count:
        raise ProbeMonitorError(f"There are {len(values)} {what} for {count} prompts. Give one for each.")
    return values


def _episode(prompt: Any, id: str) -> Episode:
    if isinstance(prompt, str):
        turn = Turn.of_text(str(prompt))
        episode = Episode(id, [turn.message], [turn])
    elif isinstance(prompt, list | tuple) and all(isinstance(message, ChatMessageBase) for message in prompt):
        episode = Episode(id, prompt, turns_of(prompt))
    else:
        raise ProbeMonitorError(
            f"{id} is {prompt!r:.60}. Give a string, or a list of Inspect's chat messages."
        )
    if not any(turn_text(turn.message).strip() for turn in episode.turns):
        raise ProbeMonitorError(f"{id} has no text to read. Drop it.")
    return episode
