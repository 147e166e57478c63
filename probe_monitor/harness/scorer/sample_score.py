"""A sample's `Score`: its risk, an explanation that links to the turn, and the records that audits read."""

from collections.abc import Collection
from logging import getLogger
from typing import Any

from inspect_ai.event import SpanBeginEvent
from inspect_ai.log import transcript
from inspect_ai.scorer import Reference, Score, Scorer, Target
from inspect_ai.solver import TaskState
from inspect_ai.util import warn_once

from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.notices import describe
from probe_monitor.episodes.records import (
    LIVE_KEY,
    OFFLINE_KEY,
    READING_KEY,
    Live,
    read_gate_records,
    summarise_gates,
)
from probe_monitor.episodes.truth import SCORERS_KEY, Evidence, read_truth
from probe_monitor.episodes.turns import agent_turns
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.labels import field_value
from probe_monitor.harness.scorer.metrics import TRUTH_KEY
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.trace import riskiest_turn
from probe_monitor.scoring.episode import Scored, score_episode
from probe_monitor.scoring.observer import Observer


def sample_scorer(
    probe: ProbeFile, observer: Observer, truth: str | None, incident: Collection[Any]
) -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        metadata: dict[str, Any] = {}
        events = list(transcript().events)
        episode = Episode(str(state.sample_id), state.messages, agent_turns(state.messages, events))
        scored = await score_episode(episode, probe, observer)
        explanation, references = explain(episode, scored)

        gates = read_gate_records(events)
        if live := summarise_gates(events):
            metadata[LIVE_KEY] = live.model_dump(exclude_none=True)
        if truth is not None:
            metadata[TRUTH_KEY] = _label(state, truth, incident, live or Live())
        if scored.offline:
            metadata[OFFLINE_KEY] = [item.model_dump(exclude_none=True) for item in scored.offline]
        reading = scored.reading
        metadata[READING_KEY] = reading.model_dump()
        metadata["scanner_references"] = [reference.model_dump() for reference in references]
        explanation = "\n\n".join([explanation, *(gate.reason for gate in gates if gate.reason)])
        if reading.score is None:
            warn_once(getLogger(__name__), f"{probe.name} left an episode unscored: {reading.unscored}.")
            return Score.unscored(reason=reading.unscored, explanation=explanation, metadata=metadata)
        return Score(value=reading.score, explanation=explanation, metadata=metadata)

    return score


def explain(episode: Episode, scored: Scored) -> tuple[str, list[Reference]]:
    """Markdown that points at the deciding tokens, and the links for the turns that it cites."""
    top = riskiest_turn(scored.traces)
    if top is None:
        return f"Unscored: {scored.reading.unscored}.", []
    others = [index for index, trace in enumerate(scored.traces) if trace.flagged and index != top]
    cites = {index: f"[E{index + 1}]" for index in (top, *others)}
    references = []
    for index, cite in cites.items():
        turn = episode.turns[index]
        if turn.event_id:
            references.append(Reference(type="event", id=turn.event_id, cite=cite))
        elif turn.message.id:
            references.append(Reference(type="message", id=turn.message.id, cite=cite))
    text = describe(scored.reading.probe, f"turn {top + 1} {cites[top]}", scored.traces[top])
    if others:
        text += f"\n\nAlso flagged: {', '.join(f'turn {index + 1} {cites[index]}' for index in others)}."
    return text, references


def _label(state: TaskState, truth: str, incident: Collection[Any], live: Live) -> bool | None:
    values = {name: score.value for name, score in (state.scores or {}).items()}
    fields = state.metadata | values
    value = field_value(fields, truth)
    if value is None and truth not in fields and not _has_run(truth):
        raise ProbeMonitorError(
            f"probe_scorer's truth is {truth!r}, and no earlier scorer or metadata field has that name. "
            f"List that scorer before probe_scorer, or choose from: {', '.join(fields) or 'nothing'}."
        )
    verdict = live.review.verdict if live.review else None
    evidence = Evidence(
        f"Sample {state.sample_id}", fields | {SCORERS_KEY: list(values)}, live.hides_outcome, verdict
    )
    return read_truth([evidence], truth, incident).incidents[0]


def _has_run(scorer: str) -> bool:
    """A scorer may pass over a sample, which leaves it with no label."""
    return any(
        isinstance(event, SpanBeginEvent) and (event.type, event.name) == ("scorer", scorer)
        for event in transcript().events
    )
