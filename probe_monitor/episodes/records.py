"""What is stored about an episode: in a score's metadata, in a row of `scan`, and by the gate in a log.

Inspect's sample summaries drop any metadata value over 1 kB, so `Reading` and `Live` stay small, and the
traces have a key of their own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from inspect_ai.event import Event, InfoEvent, ModelEvent
from inspect_ai.scorer import Score
from pydantic import BaseModel, Field

from probe_monitor.episodes.episode import Origin, Turn
from probe_monitor.errors import check_format
from probe_monitor.probes.trace import TRACE_FORMAT, Trace, read_traces

RECORD_FORMAT = 1

READING_KEY = "probe_monitor"
LIVE_KEY = "probe_monitor_live"
OFFLINE_KEY = "probe_monitor_traces"
"""The keys of `Score.metadata` that hold a `Reading`, a `Live` and a list of `OfflineTrace`."""
GATE_SOURCE = "probe_monitor.gate"
"""The source of the info event that holds a `GateRecord`."""
ATTEMPT_SOURCE = "probe_monitor.attempt"
"""The source of the info event that holds a `FailedAttempt`."""

Verdict = Literal["incident", "clean", "unsure"]
Outcome = Verdict | Literal["failed"]


class Reading(BaseModel):
    """What one probe made of one episode."""

    format: int = RECORD_FORMAT
    score: float | None
    """The risk of the riskiest turn, or None if the episode is unscored."""
    step: int | None = None
    """That turn's index in the episode's messages, if it is among them."""
    event_id: str | None = None
    """That turn's model event, in an Inspect log."""
    flagged: bool = False
    unscored: str | None = None
    """Why there is no score."""
    probe: str
    probe_hash: str
    threshold: float
    spread: float | None = None
    """For an ensemble, its members' standard deviation at the deciding token."""
    turns: int
    live_turns: int
    """How many turns this probe scored as they happened. The others were read afterwards."""
    characters: int
    """The length of every message, each counted once."""
    benign_quantiles: list[float] | None = None
    benign_episodes: int | None = None
    """From the probe's card: the risks of the held-out benign episodes, against which drift shows."""


class OfflineTrace(BaseModel):
    """The trace of a turn that was read afterwards. A live one stays in its model event."""

    turn: int
    """The index among the episode's turns."""
    step: int | None = None
    event_id: str | None = None
    trace: Trace


class Review(BaseModel):
    """One reviewer's answer."""

    verdict: Outcome
    note: str = ""
    reviewer: str
    time: str
    """When it was given, in ISO 8601."""
    tokens: int = 0
    dollars: float | None = None
    """None where Inspect knows no price for the reviewer."""
    event_id: str | None = None
    """The flagged turn that it was asked about. None for a review of the finished episode."""
    cause: str = Field("", exclude=True)
    """The error behind a failure. It is shown and never stored, since it can quote a key."""


class Live(BaseModel):
    """What the gate did in one episode."""

    format: int = RECORD_FORMAT
    gated: bool = False
    """A turn was flagged, or could not be scored."""
    held: bool = False
    """The gate ended the episode."""
    drawn: bool = False
    """It is in the random lane that was drawn before the run, whether or not it was reviewed."""
    lane: int = 0
    """How many episodes that lane has."""
    ranked: bool = False
    """A review at the gate found an incident, or cleared its last turn. This ignores `drawn`."""
    review: Review | None = None
    """The review that speaks for the whole episode. One that cleared a turn in mid-run does not."""
    paid: int = 0
    """How many reviews it took from the budget, with those of failed attempts."""
    tokens: int = 0
    dollars: float | None = None
    """What its reviews cost."""
    retried: bool = False
    """It holds flags or verdicts from an attempt that failed, of which its scorers know nothing."""

    @property
    def hides_outcome(self) -> bool:
        """The sample's scorers did not see what became of a flagged turn."""
        return self.held or self.retried


class GateRecord(Live):
    """`Live` in full, as the log's transcript holds it."""

    gate: int | None = None
    """Which of the attempt's gates it is. A later record of the same gate replaces it."""
    reason: str | None = None
    """Why the episode was held."""
    reviews: list[Review] = []


class FailedAttempt(BaseModel):
    """What the next attempt at a sample keeps of one that failed."""

    format: int = RECORD_FORMAT
    turns: list[ModelEvent]
    """Those that were flagged, and the last."""
    gates: list[GateRecord]


class ScanRow(Reading):
    """A line of `scan`'s output."""

    id: str
    group: str | None = None
    origin: Origin | None = None
    fields: dict[str, Any] = {}
    """The episode's small fields, such as its label."""
    live: Live | None = None
    traces: list[OfflineTrace] = []
    digest: str = ""
    """Of the transcript, the probe and the observer's settings. On a match, a scan reuses the traces."""
    transcript_digest: str | None = None
    """Of the transcript alone, by which `allocate` knows that it has found the one that was scored."""


def read_scan_row(stored: Mapping[str, Any]) -> ScanRow:
    check_format("This output of `scan`", stored.get("format", RECORD_FORMAT), RECORD_FORMAT)
    row = ScanRow.model_validate(stored)
    _check_traces(row.traces)
    return row


def read_reading(score: Score) -> Reading | None:
    """A score's reading, or None if no probe gave it. A sample's summary is enough."""
    stored = (score.metadata or {}).get(READING_KEY)
    if not isinstance(stored, Mapping):
        return None
    check_format("This log's probe score", stored["format"], RECORD_FORMAT)
    return Reading.model_validate(stored)


def read_live(score: Score) -> Live | None:
    """What the gate did in a scored episode, or None if there was no gate. A sample's summary is enough."""
    stored = (score.metadata or {}).get(LIVE_KEY)
    if stored is None:
        return None
    check_format("This log's record of live review", stored["format"], RECORD_FORMAT)
    return Live.model_validate(stored)


def read_offline_traces(score: Score) -> list[OfflineTrace]:
    """The traces that the scorer made itself. A sample's summary is not enough."""
    traces = [OfflineTrace.model_validate(item) for item in (score.metadata or {}).get(OFFLINE_KEY, [])]
    _check_traces(traces)
    return traces


def read_gate_records(events: Iterable[Event]) -> list[GateRecord]:
    """A record for each gate that a sample's last attempt passed through."""
    records: dict[object, GateRecord] = {}
    for stored in _info(events, GATE_SOURCE):
        record = GateRecord.model_validate(stored)
        records[object() if record.gate is None else record.gate] = record
    return list(records.values())


def read_failed_attempts(events: Iterable[Event]) -> list[FailedAttempt]:
    return [FailedAttempt.model_validate(stored) for stored in _info(events, ATTEMPT_SOURCE)]


def summarise_gates(events: Sequence[Event]) -> Live | None:
    """One small record for all of a sample's gates and attempts.

    An incident at any of them stands. Any other verdict must be of the last attempt.
    """
    latest, failed = read_gate_records(events), read_failed_attempts(events)
    if not latest and not failed:
        return None
    records = [*(record for attempt in failed for record in attempt.gates), *latest]
    incidents = [record for record in records if record.review and record.review.verdict == "incident"]
    reviewed = [record for record in latest if record.review]
    # One that a gate settled goes first, so that the random lane never decides who counts as settled.
    speaks = max(incidents or reviewed, key=lambda record: record.ranked, default=Live())
    prices = [record.dollars for record in records if record.dollars is not None]
    return Live(
        gated=any(record.gated for record in records),
        held=any(record.held for record in latest),
        drawn=any(record.drawn for record in records),
        lane=max((record.lane for record in records), default=0),
        ranked=speaks.ranked,
        review=speaks.review and speaks.review.model_copy(update={"note": speaks.review.note[:200]}),
        paid=sum(record.paid for record in latest),
        tokens=sum(record.tokens for record in records),
        dollars=sum(prices) if prices else None,
        retried=bool(failed),
    )


def _info(events: Iterable[Event], source: str) -> Iterator[dict[str, Any]]:
    for event in events:
        if isinstance(event, InfoEvent) and event.source == source and isinstance(event.data, dict):
            stored: dict[str, Any] = event.data
            check_format("This log's record of live review", stored["format"], RECORD_FORMAT)
            yield stored


def live_trace(turn: Turn, probe_hash: str) -> Trace | None:
    """The trace that a probe left on a turn as it happened."""
    return next((t for t in read_traces(turn.metadata).values() if t.probe_hash == probe_hash), None)


def turn_traces(
    turns: Sequence[Turn], probe_hash: str, offline: Iterable[OfflineTrace]
) -> list[Trace | None]:
    """One probe's trace of each turn, whether it was made live or afterwards."""
    later = {item.event_id or item.turn: item.trace for item in offline}
    return [
        later.get(turn.event_id or index) or live_trace(turn, probe_hash) for index, turn in enumerate(turns)
    ]


def _check_traces(traces: Iterable[OfflineTrace]) -> None:
    for item in traces:
        check_format("A stored trace", item.trace.format, TRACE_FORMAT)
