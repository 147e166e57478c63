"""Which episodes are incidents, from a named field, reviewers' verdicts and what the gate did."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from probe_monitor.files.labels import field_column, field_value, read_labels

SCORERS_KEY = "probe_monitor_scorers"
"""The field of an episode from an Inspect log that lists which of its other fields are scorers' values."""
AUDIT_SCORER = "audit"
"""The score that holds a verdict in the logs that `export` writes."""

_IS_INCIDENT: dict[Any, bool] = {"incident": True, "clean": False}


@dataclass(frozen=True)
class Evidence:
    """All that bears on one episode's label."""

    where: str
    """Its place, for an error."""
    fields: Mapping[str, Any]
    held: bool = False
    """The gate ended it, so its scorers saw a run that was cut short."""
    live_verdict: str | None = None
    audit_verdict: str | None = None

    def is_scorer(self, name: str) -> bool:
        scores = {scorer: self.fields.get(scorer) for scorer in self.fields.get(SCORERS_KEY, ())}
        return field_value(scores, name) is not None

    def verdict(self, name: str) -> bool | None:
        """The verdict that takes the place of the field `name`, if there is one."""
        verdicts = [self.audit_verdict]
        if self.lacks_outcome(name):
            verdicts += [str(self.fields.get(AUDIT_SCORER)), self.live_verdict]
        return next((_IS_INCIDENT[verdict] for verdict in verdicts if verdict in _IS_INCIDENT), None)

    def lacks_outcome(self, name: str) -> bool:
        """Whether the gate kept the field from saying what the agent would have done."""
        return self.held and (self.is_scorer(name) or field_value(self.fields, name) is None)


@dataclass(frozen=True)
class Truth:
    """The labels of some episodes."""

    incidents: list[bool | None]
    """None where there is no label."""
    reading: str
    """How they were arrived at, in words."""
    held: list[int]
    """The episodes that have no label because the gate held them."""


def read_truth(episodes: Sequence[Evidence], name: str, incident: Collection[Any] = ()) -> Truth:
    """Label episodes by a field. An audit's verdict wins, and a held episode takes no label from a scorer.

    Args:
        episodes: Those to label.
        name: The scorer, column or metadata field.
        incident: Its values that are incidents, in place of the usual ones.
    """
    verdicts = [episode.verdict(name) for episode in episodes]
    undecided = [index for index, verdict in enumerate(verdicts) if verdict is None]
    held = [index for index in undecided if episodes[index].lacks_outcome(name)]
    by_field = [index for index in undecided if not episodes[index].lacks_outcome(name)]
    labels = read_labels(
        (field_value(episodes[index].fields, name) for index in by_field),
        lambda row: episodes[by_field[row]].where,
        incident,
        scorer=name if any(episodes[index].is_scorer(name) for index in by_field) else None,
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


def require_field(episodes: Sequence[Evidence], name: str) -> None:
    """Refuse a name that no episode has. Verdicts alone are enough for the default name, `label`."""
    if name != "label" or not any(episode.audit_verdict for episode in episodes):
        field_column([episode.fields for episode in episodes], name)
