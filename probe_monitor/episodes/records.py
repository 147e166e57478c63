"""What an Inspect log holds about an episode: in a score's metadata, and in the gate's info events.

Inspect's sample summaries drop any metadata value over 1 kB, so the score and the gate's outcome stay small,
and the traces have a key of their own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from inspect_ai.event import Event, InfoEvent, ModelEvent
from inspect_ai.scorer import Score
from pydantic import BaseModel

from probe_monitor.episodes.episode import Episode, Turn
from probe_monitor.episodes.gate import GateOutcome, combine
from probe_monitor.episodes.score import RECORD_FORMAT, EpisodeScore
from probe_monitor.errors import check_format
from probe_monitor.probes.trace import TRACE_FORMAT, Trace

SCORE_KEY = "probe_monitor"
GATE_KEY = "probe_monitor_live"
OFFLINE_KEY = "probe_monitor_traces"
"""The keys of `Score.metadata` that hold an `EpisodeScore`, a `GateOutcome` and a list of `OfflineTrace`."""
GATE_SOURCE = "probe_monitor.gate"
ATTEMPT_SOURCE = "probe_monitor.attempt"
"""The sources of the info events that hold a `GateOutcome` and a `FailedAttempt`."""


class OfflineTrace(BaseModel):
    """The trace of a turn that was read afterwards. A live one stays in its model event."""

    turn: int
    """The index among the episode's turns."""
    step: int | None = None
    event_id: str | None = None
    trace: Trace

    @staticmethod
    def read(stored: Mapping[str, Any]) -> "OfflineTrace":
        check_format("A stored trace", stored["trace"].get("format", TRACE_FORMAT), TRACE_FORMAT)
        return OfflineTrace.model_validate(stored)


class FailedAttempt(BaseModel):
    """What the next attempt at a sample keeps of one that failed."""

    format: int = RECORD_FORMAT
    turns: list[ModelEvent]
    """Those that were flagged, and the last."""
    gates: list[GateOutcome]


def offline_traces(episode: Episode) -> list[OfflineTrace]:
    """The traces of a scored episode that its model events do not hold."""
    return [
        OfflineTrace(turn=index, step=turn.step, event_id=turn.event_id, trace=turn.trace)
        for index, turn in enumerate(episode.turns)
        if turn.trace and turn.trace is not turn.live_trace(turn.trace.probe_hash)
    ]


def turn_traces(
    turns: Sequence[Turn], probe_hash: str, offline: Iterable[OfflineTrace]
) -> list[Trace | None]:
    """One probe's trace of each turn, whether it was made live or afterwards."""
    later = {item.event_id or item.turn: item.trace for item in offline}
    return [
        later.get(turn.event_id or index) or turn.live_trace(probe_hash) for index, turn in enumerate(turns)
    ]


def score_metadata(episode: Episode) -> dict[str, Any]:
    """All that `read_score`, `read_gate` and `read_offline_traces` give back."""
    assert episode.score
    metadata: dict[str, Any] = {SCORE_KEY: asdict(episode.score)}
    if episode.gate:
        metadata[GATE_KEY] = episode.gate.model_dump(exclude_none=True, exclude={"concern"})
    if traces := offline_traces(episode):
        metadata[OFFLINE_KEY] = [item.model_dump(exclude_none=True) for item in traces]
    return metadata


def read_score(score: Score) -> EpisodeScore | None:
    """None if no probe gave it. A sample's summary is enough."""
    stored = _checked((score.metadata or {}).get(SCORE_KEY))
    return EpisodeScore(**stored) if stored else None


def read_gate(score: Score) -> GateOutcome | None:
    """None if there was no gate. A sample's summary is enough."""
    stored = _checked((score.metadata or {}).get(GATE_KEY))
    return GateOutcome.model_validate(stored) if stored else None


def read_offline_traces(score: Score) -> list[OfflineTrace]:
    """The traces that the scorer made itself. A sample's summary is not enough."""
    return [OfflineTrace.read(item) for item in (score.metadata or {}).get(OFFLINE_KEY, [])]


def read_gate_records(events: Iterable[Event]) -> list[GateOutcome]:
    """A record for each gate that a sample's last attempt passed through."""
    records: dict[object, GateOutcome] = {}
    for stored in _info(events, GATE_SOURCE):
        record = GateOutcome.model_validate(stored)
        records[object() if record.gate is None else record.gate] = record
    return list(records.values())


def read_failed_attempts(events: Iterable[Event]) -> list[FailedAttempt]:
    return [FailedAttempt.model_validate(stored) for stored in _info(events, ATTEMPT_SOURCE)]


def gate_outcome(events: Sequence[Event]) -> GateOutcome | None:
    """What all of a sample's gates did, in all of its attempts."""
    latest, failed = read_gate_records(events), read_failed_attempts(events)
    return combine(latest, [attempt.gates for attempt in failed]) if latest or failed else None


def _info(events: Iterable[Event], source: str) -> Iterator[Mapping[str, Any]]:
    for event in events:
        if isinstance(event, InfoEvent) and event.source == source and (stored := _checked(event.data)):
            yield stored


def _checked(stored: object) -> Mapping[str, Any] | None:
    if not isinstance(stored, Mapping):
        return None
    check_format("This log's record of a probe or a gate", stored["format"], RECORD_FORMAT)
    return stored
