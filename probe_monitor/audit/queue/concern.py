"""What an audit's reviewers are asked, and which of an episode's fields they see."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.gate import SEVERAL_CONCERNS
from probe_monitor.episodes.population import Population
from probe_monitor.episodes.review import DEFAULT_CONCERN, concern_digest
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.labels import field_column, field_value

_SAMPLE = 8
"""How many episodes are read whole to check a field's name. A summary or a scan leaves some fields out."""


def gate_concern(population: Population) -> str:
    """The concern that the episodes' gates asked about, or else the default."""
    gated = [episode for episode in population.episodes if episode.gate]
    reviewed = [episode for episode in gated if episode.gate and episode.gate.review]
    examples = {episode.gate.concern_digest: episode for episode in reviewed or gated if episode.gate}
    if len(examples) > 1 or SEVERAL_CONCERNS in examples:
        raise ProbeMonitorError(
            "These episodes ran under gates with different concerns. Give this audit's with --concern."
        )
    if not any(examples):
        return DEFAULT_CONCERN
    (outline,) = examples.values()
    whole = outline if outline.gate and outline.gate.concern else next(population.fetch([outline]), outline)
    if whole.gate is None or whole.gate.concern is None:
        raise ProbeMonitorError(f"{outline.where}: cannot read the gate's concern. Give it with --concern.")
    return whole.gate.concern


def for_concern(population: Population, concern: str) -> Population:
    """An episode whose gate asked about something else is audited as if it had had no gate."""
    digest = concern_digest(concern)
    others = {e.id: e.gate for e in population.episodes if e.gate and e.gate.concern_digest != digest}
    if not others:
        return population
    episodes = [replace(each, gate=None) if each.id in others else each for each in population.episodes]
    notes = list(population.notes)
    if verdicts := sum(gate.is_reviewed for gate in others.values()):
        notes.append(f"Live verdicts left out, since their gate had another concern: {verdicts:,}.")
    return replace(population, episodes=episodes, notes=notes)


def check_shown(population: Population, names: Sequence[str]) -> None:
    """Refuse a name that is no episode's field, with the choices."""
    if names:
        rows = list(map(_showable, [*population.episodes, *population.fetch(population.episodes[:_SAMPLE])]))
        for name in names:
            field_column(rows, name)


def shown_fields(names: Sequence[str], outline: Episode, fetched: Episode | None) -> str | None:
    """As JSON, those of the named fields that an episode has."""
    if not names:
        return None
    fields = _showable(outline) | (_showable(fetched) if fetched else {})
    shown = {name: value for name in names if (value := field_value(fields, name)) is not None}
    # NaN is not JSON, and would break an export.
    return json.dumps(json.loads(json.dumps(shown, default=str), parse_constant=str))


def _showable(episode: Episode) -> dict[str, Any]:
    return dict(episode.fields) | ({"target": episode.target} if episode.target else {})
