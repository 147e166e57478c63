"""Which episodes are incidents, from a named field, reviewers' verdicts and what the gate did."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.review import IS_INCIDENT
from probe_monitor.files.labels import field_column, field_value, read_labels

AUDIT_SCORER = "audit"
"""The score that holds a verdict in the logs that `export` writes."""


@dataclass(frozen=True)
class Truth:
    """The labels of some episodes."""

    incidents: list[bool | None]
    """None where there is no label."""
    reading: str
    """How they were arrived at, in words."""
    held: list[int]
    """The episodes that have no label because the gate held them."""


def read_truth(episodes: Sequence[Episode], name: str, incident: Collection[Any] = ()) -> Truth:
    """Label episodes by a field. An audit's verdict wins, and a held episode takes no label from a scorer.

    Args:
        episodes: Those to label.
        name: The scorer, column or metadata field.
        incident: Its values that are incidents, in place of the usual ones.
    """
    verdicts = [_verdict(episode, name) for episode in episodes]
    undecided = [index for index, verdict in enumerate(verdicts) if verdict is None]
    held = [index for index in undecided if _lacks_outcome(episodes[index], name)]
    by_field = [index for index in undecided if not _lacks_outcome(episodes[index], name)]
    labels = read_labels(
        (field_value(episodes[index].fields, name) for index in by_field),
        lambda row: episodes[by_field[row]].where,
        incident,
        scorer=name if any(_is_scorer(episodes[index], name) for index in by_field) else None,
    )
    incidents = list(verdicts)
    for index, label in zip(by_field, labels.incidents, strict=True):
        incidents[index] = label
    reading = labels.reading
    if reviewed := len(episodes) - len(undecided):
        decided = f"verdicts decide {reviewed:,} episodes"
        has_values = labels.incident_values or labels.benign_values
        reading = f"{decided}, and elsewhere {reading}" if has_values else decided
    return Truth(incidents, reading, held)


def require_field(episodes: Sequence[Episode], name: str) -> None:
    """Refuse a name that no episode has. Verdicts alone are enough for the default name, `label`."""
    if name != "label" or not any(episode.verdict for episode in episodes):
        field_column([episode.fields for episode in episodes], name)


def _is_scorer(episode: Episode, name: str) -> bool:
    return field_value({scorer: episode.fields.get(scorer) for scorer in episode.scorers}, name) is not None


def _lacks_outcome(episode: Episode, name: str) -> bool:
    """Whether the gate kept the field from saying what the agent would have done."""
    is_hidden = episode.gate is not None and episode.gate.hides_outcome
    return is_hidden and (_is_scorer(episode, name) or field_value(episode.fields, name) is None)


def _verdict(episode: Episode, name: str) -> bool | None:
    """The verdict that takes the place of the field `name`, if there is one."""
    verdicts = [episode.verdict]
    if episode.gate and _lacks_outcome(episode, name):
        verdicts += [str(episode.fields.get(AUDIT_SCORER)), episode.gate.verdict]
    return next((IS_INCIDENT[verdict] for verdict in verdicts if verdict in IS_INCIDENT), None)
