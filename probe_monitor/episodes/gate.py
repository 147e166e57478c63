"""What the gate did in one episode."""

from collections.abc import Sequence

from pydantic import BaseModel

from probe_monitor.episodes.review import Review
from probe_monitor.episodes.score import RECORD_FORMAT

SEVERAL_CONCERNS = "several"
"""The digest of an episode whose gates asked different things. No audit takes over its verdicts."""


class GateOutcome(BaseModel):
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
    retried: bool = False
    """It holds flags or verdicts from an attempt that failed."""
    concern_digest: str | None = None
    """Of what its reviewer was asked. None is the default concern."""

    # Only a log's transcript has these. A score's metadata leaves them out, to fit in a sample's summary.
    gate: int | None = None
    """Which of the attempt's gates it is. A later record of the same gate replaces it."""
    reason: str | None = None
    """Why the episode was held."""
    reviews: list[Review] | None = None
    concern: str | None = None

    @property
    def verdict(self) -> str | None:
        return self.review.verdict if self.review else None

    @property
    def is_reviewed(self) -> bool:
        return self.verdict not in (None, "failed")

    @property
    def hides_outcome(self) -> bool:
        """The sample's scorers did not see what became of a flagged turn."""
        return self.held or self.retried

    def add_cost(self, parts: "Sequence[Review | GateOutcome]") -> None:
        prices = [part.dollars for part in (self, *parts) if part.dollars is not None]
        self.tokens += sum(part.tokens or 0 for part in parts)
        self.dollars = sum(prices) if prices else None


def combine(latest: Sequence[GateOutcome], failed: Sequence[Sequence[GateOutcome]]) -> GateOutcome:
    """One outcome for the gates of a sample's last attempt, and those of each attempt that failed.

    An incident at any of them stands. Any other verdict must be of the last attempt.
    """
    every = [*(outcome for attempt in failed for outcome in attempt), *latest]
    incidents = [outcome for outcome in every if outcome.verdict == "incident"]
    reviewed = [outcome for outcome in latest if outcome.review]
    # One that a gate settled goes first, so that the random lane never decides who counts as settled.
    deciding = max(incidents or reviewed, key=lambda outcome: outcome.ranked, default=GateOutcome())
    asking = [outcome for outcome in every if outcome.concern_digest or outcome.lane or outcome.reviews]
    concerns = {outcome.concern_digest: outcome.concern for outcome in asking} or {None: None}
    digest = SEVERAL_CONCERNS if len(concerns) > 1 else next(iter(concerns))
    combined = GateOutcome(
        gated=any(outcome.gated for outcome in every),
        held=any(outcome.held for outcome in latest),
        drawn=any(outcome.drawn for outcome in every),
        lane=max((outcome.lane for outcome in every), default=0),
        ranked=deciding.ranked,
        review=deciding.review and deciding.review.model_copy(update={"note": deciding.review.note[:200]}),
        paid=sum(outcome.paid for outcome in latest),
        retried=bool(failed),
        concern_digest=digest,
        concern=concerns.get(digest),
    )
    combined.add_cost(every)
    return combined
