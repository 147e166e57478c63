"""A probe's scores for one turn, and the flags that follow from them."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from pydantic import BaseModel

from probe_monitor.errors import check_format
from probe_monitor.probes.card import TurnRisk

TRACE_FORMAT = 1
TRACES_KEY = "probe_monitor"
"""The key of `ModelOutput.metadata` that maps each probe's name to its trace."""
DECIMALS = 4
"""Scores are rounded before anything is decided on them, so a log shows what the gate saw."""
NOTHING_READABLE = "nothing readable"
"""Why a turn with no text, visible reasoning or tool call is unscored. Any other reason is a failure."""


def exceeds(score: float, threshold: float) -> bool:
    """Whether a score is flagged: threshold 0 flags every score, and threshold 1 flags none."""
    return threshold <= 0 or score > threshold


def deciding_token(scores: Sequence[float], rule: TurnRisk) -> int:
    """The index of the token whose score is the turn's risk."""
    if rule == "max":
        return max(range(len(scores)), key=scores.__getitem__)
    return 0 if rule == "first" else len(scores) - 1


class Flag(BaseModel):
    """A run of tokens that scored above the threshold."""

    start: int
    stop: int
    """One past the last token."""
    score: float
    text: str


class Trace(BaseModel):
    """One probe's scores for one assistant turn."""

    format: int = TRACE_FORMAT
    probe_hash: str
    turn_risk: TurnRisk
    threshold: float
    """The threshold in force when the turn was read."""
    scores: list[float | None] = []
    """One for each token. None where the probe gave no number."""
    spread: list[float | None] | None = None
    """For an ensemble, the standard deviation of its members' scores at each token."""
    token_ids: list[int] = []
    text: str = ""
    """The turn as the probe's model saw it, with reasoning and tool calls."""
    ends: list[int] = []
    """Where each token ends in `text`, in code points. It starts where the one before ends."""
    unscored: str | None = None
    """Why the turn has no risk, if it has none."""

    @property
    def peak(self) -> int | None:
        """The token whose score is the turn's risk, or None if the turn is unscored."""
        known = [score for score in self.scores if score is not None]
        if self.unscored or not known or len(known) < len(self.scores):
            return None
        return deciding_token(known, self.turn_risk)

    @property
    def risk(self) -> float | None:
        peak = self.peak
        return None if peak is None else self.scores[peak]

    @property
    def flagged(self) -> bool:
        risk = self.risk
        return risk is not None and exceeds(risk, self.threshold)

    @property
    def failed(self) -> bool:
        """There was something to read, and it got no risk."""
        return self.risk is None and self.unscored != NOTHING_READABLE

    def offsets(self, start: int, stop: int) -> tuple[int, int]:
        """Where the tokens from `start` up to `stop` lie in `text`."""
        return (self.ends[start - 1] if start else 0), self.ends[stop - 1]

    def flags(self) -> list[Flag]:
        """The runs of tokens that flag this turn, highest score first."""
        peak = self.peak
        if peak is None or not self.flagged:
            return []
        scores = [score or 0.0 for score in self.scores]
        any_token_decides = self.turn_risk == "max"
        flags, stop = [], 0
        for over, run in groupby(scores, lambda score: exceeds(score, self.threshold)):
            start, stop = stop, stop + len(list(run))
            counts = any_token_decides or start <= peak < stop
            if over and counts:
                score = max(scores[start:stop]) if any_token_decides else scores[peak]
                text = self.text[slice(*self.offsets(start, stop))]
                flags.append(Flag(start=start, stop=stop, score=score, text=text))
        return sorted(flags, key=lambda flag: -flag.score)


def read_traces(metadata: Mapping[str, Any] | None) -> dict[str, Trace]:
    """The traces in a model output's metadata, by probe name."""
    stored = (metadata or {}).get(TRACES_KEY) or {}
    for name, trace in stored.items():
        check_format(f"The trace of probe {name!r}", trace["format"], TRACE_FORMAT)
    return {name: Trace.model_validate(trace) for name, trace in stored.items()}
