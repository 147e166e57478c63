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
from probe_monitor.episodes.records import gate_outcome, read_gate_records, score_metadata
from probe_monitor.episodes.score import riskiest_turn
from probe_monitor.episodes.truth import read_truth
from probe_monitor.episodes.turns import agent_turns
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.labels import field_value
from probe_monitor.harness.scorer.metrics import TRUTH_KEY
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.scoring.episode import score_episode
from probe_monitor.scoring.observer import Observer


def sample_scorer(
    probe: ProbeFile, observer: Observer, truth: str | None, incident: Collection[Any]
) -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        events = list(transcript().events)
        values = {name: score.value for name, score in (state.scores or {}).items()}
        episode = Episode(
            f"Sample {state.sample_id}",
            state.messages,
            agent_turns(state.messages, events),
            fields=state.metadata | values,
            scorers=list(values),
            gate=gate_outcome(events),
        )
        episode = await score_episode(episode, probe, observer)
        assert episode.score
        explanation, references = explain(episode)
        reasons = [gate.reason for gate in read_gate_records(events) if gate.reason]
        explanation = "\n\n".join([explanation, *reasons])
        metadata = score_metadata(episode)
        metadata["scanner_references"] = [each.model_dump() for each in references]
        if truth is not None:
            metadata[TRUTH_KEY] = _label(episode, truth, incident)
        if episode.risk is None:
            reason = episode.score.unscored
            warn_once(getLogger(__name__), f"{probe.name} left an episode unscored: {reason}.")
            return Score.unscored(reason=reason, explanation=explanation, metadata=metadata)
        return Score(value=episode.risk, explanation=explanation, metadata=metadata)

    return score


def explain(episode: Episode) -> tuple[str, list[Reference]]:
    """Markdown that points at the deciding tokens, and the links for the turns that it cites."""
    assert episode.score
    traces = [turn.trace for turn in episode.turns if turn.trace]
    top = riskiest_turn(traces)
    if top is None:
        return f"Unscored: {episode.score.unscored}.", []
    others = [index for index, trace in enumerate(traces) if trace.flagged and index != top]
    cites = {index: f"[E{index + 1}]" for index in (top, *others)}
    references = []
    for index, cite in cites.items():
        turn = episode.turns[index]
        if turn.event_id:
            references.append(Reference(type="event", id=turn.event_id, cite=cite))
        elif turn.message.id:
            references.append(Reference(type="message", id=turn.message.id, cite=cite))
    text = describe(episode.score.probe, f"turn {top + 1} {cites[top]}", traces[top])
    if others:
        text += f"\n\nAlso flagged: {', '.join(f'turn {index + 1} {cites[index]}' for index in others)}."
    return text, references


def _label(episode: Episode, truth: str, incident: Collection[Any]) -> bool | None:
    fields = episode.fields
    if field_value(fields, truth) is None and truth not in fields and not _has_run(truth):
        raise ProbeMonitorError(
            f"probe_scorer's truth is {truth!r}, and no earlier scorer or metadata field has that name. "
            f"List that scorer before probe_scorer, or choose from: {', '.join(fields) or 'nothing'}."
        )
    return read_truth([episode], truth, incident).incidents[0]


def _has_run(scorer: str) -> bool:
    """A scorer may pass over a sample, which leaves it with no label."""
    return any(
        isinstance(event, SpanBeginEvent) and (event.type, event.name) == ("scorer", scorer)
        for event in transcript().events
    )
