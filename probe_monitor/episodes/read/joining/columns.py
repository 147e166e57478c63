"""The scores that inputs hold, sorted by who gave them: probes, other monitors' tables and scorers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.population import Population, ScoreColumn
from probe_monitor.episodes.score import EpisodeScore
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.labels import field_column, read_labels
from probe_monitor.files.tables import parse_number

_GRADE_RISKS = {"C": 0.0, "P": 0.5, "I": 1.0, "N": None}
"""Inspect's grades: correct, partial, incorrect and no answer."""


@dataclass
class ProbeChoice:
    """Which probes' scores to take. It remembers those that it was asked about."""

    names: Sequence[str]
    """None at all means every probe."""
    _offered: set[str] = field(default_factory=set)

    def takes(self, *names: str) -> bool:
        """Whether to take a probe that goes by these names: its own, and its scorer's."""
        self._offered.update(names)
        return not self.names or any(name in self.names for name in names)

    def check(self) -> None:
        """Refuse a name that no input held."""
        for name in self.names:
            if name not in self._offered:
                held = f"Choose from: {', '.join(sorted(self._offered))}." if self._offered else ""
                raise ProbeMonitorError(
                    f"The data holds no scores of a probe named {name!r}. "
                    + (held or "Score it with `probe-monitor scan` first, or leave out --probe.")
                )


def probe_columns(parts: Sequence[Population]) -> list[ScoreColumn]:
    """A column for each probe, whichever inputs hold its scores. The one that scored most comes first."""
    columns: dict[str, ScoreColumn] = {}
    for episode in (episode for part in parts for episode in part.episodes):
        if (score := episode.score) and score.probe_hash:
            held = columns.setdefault(score.probe_hash, ScoreColumn("probe", score.probe, {})).scores
            if held.setdefault(episode.id, score).score is None:
                held[episode.id] = score
    return sorted((columns[key] for key in sorted(columns)), key=lambda each: (-each.scored, each.name))


def table_columns(parts: Sequence[Population]) -> list[ScoreColumn]:
    """A column for each table. Tables that share no episode are pieces of one monitor's scores."""
    columns: list[ScoreColumn] = []
    for part in parts:
        scores = {e.id: e.score for e in part.episodes if e.score and not e.score.probe_hash}
        if not scores:
            continue
        name = PurePath(part.inputs[0]).name
        for place, column in enumerate(columns):
            if column.scores.keys().isdisjoint(scores):
                column.scores.update(scores)
                columns[place] = replace(column, name=f"{column.name} + {name}")
                break
        else:
            columns.append(ScoreColumn("table", name, scores))
    return columns


def scorer_column(episodes: Sequence[Episode], name: str) -> ScoreColumn:
    """The values of a scorer, or of any other field. Numbers stay as they are, and a wrong answer is 1."""
    values = field_column([episode.fields for episode in episodes], name)
    scores = {
        episode.id: EpisodeScore(score=_number(episode, name, value))
        for episode, value in zip(episodes, values, strict=True)
    }
    return ScoreColumn("scorer", name, scores)


def _number(episode: Episode, name: str, value: Any) -> float | None:
    if isinstance(value, Mapping):
        parts = ", ".join(f"{name}.{key}" for key in value)
        raise ProbeMonitorError(f"The scorer {name!r} gives several values. Name one of them: {parts}.")
    if str(value) in _GRADE_RISKS:
        return _GRADE_RISKS[str(value)]
    with suppress(ValueError):
        return parse_number(str(value))
    try:
        (is_incident,) = read_labels([value]).incidents
    except ProbeMonitorError:
        raise ProbeMonitorError(
            f"{episode.where}: {str(value)[:60]!r} from the scorer {name!r} is not a number, a grade such as "
            "C or I, or true or false. Name another --scorer."
        ) from None
    return None if is_incident is None else float(is_incident)
