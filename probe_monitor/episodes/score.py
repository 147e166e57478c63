"""An episode's score, and the one rule for its risk."""

from collections.abc import Sequence

from pydantic.dataclasses import dataclass

from probe_monitor.probes.trace import Trace

RECORD_FORMAT = 1
"""The version of what is stored about an episode, in a log or in a row of `scan`."""


@dataclass(slots=True, kw_only=True)
class EpisodeScore:
    """What one probe made of one episode. Another monitor's table gives only `score` and `spread`."""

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
    probe: str = ""
    probe_hash: str = ""
    threshold: float | None = None
    spread: float | None = None
    """For an ensemble, its members' standard deviation at the deciding token."""
    turns: int = 0
    live_turns: int = 0
    """How many turns this probe scored as they happened. The others were read afterwards."""
    characters: int = 0
    """The length of every message, each counted once."""
    benign_quantiles: list[float] | None = None
    benign_episodes: int | None = None
    """From the probe's card: the risks of the held-out benign episodes, against which drift shows."""


def riskiest_turn(traces: Sequence[Trace]) -> int | None:
    """The index of the turn whose risk is the episode's, or None if the episode is unscored.

    A turn that failed could have been the worst, so the others stand for the episode only if one is flagged.
    """
    risks = {index: risk for index, trace in enumerate(traces) if (risk := trace.risk) is not None}
    is_uncertain = any(trace.failed for trace in traces) and not any(trace.flagged for trace in traces)
    return None if is_uncertain else max(risks, key=risks.__getitem__, default=None)
