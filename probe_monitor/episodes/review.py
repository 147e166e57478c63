"""A review: what one reviewer said of one episode, at the gate or in an audit."""

from datetime import UTC, datetime
from typing import Literal, get_args

from pydantic import BaseModel, Field

Verdict = Literal["incident", "clean", "unsure"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
IS_INCIDENT: dict[object, bool] = {"incident": True, "clean": False}
"""The verdicts that give an episode a label."""
ReviewResult = Verdict | Literal["failed"]
Via = Literal["page", "import", "model", "live", "known"]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Review(BaseModel):
    verdict: ReviewResult
    note: str = ""
    reviewer: str
    time: str = Field(default_factory=now)
    tokens: int | None = None
    dollars: float | None = None
    """None where Inspect knows no price for the reviewer."""
    event_id: str | None = None
    """At the gate, the flagged turn that it was asked about."""
    step: int | None = None
    """The index in the transcript's messages of the turn that went wrong, if the reviewer marked it."""
    cause: str = Field(default="", exclude=True)
    """The error behind a failure. It is shown and never stored, since it can quote a key."""

    # An audit adds these.
    number: int | None = None
    via: Via | None = None
    withdrawn: str | None = None
    """When it was undone."""
