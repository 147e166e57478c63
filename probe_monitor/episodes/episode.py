"""Episodes and turns: the form that every source of transcripts and scores is read into.

Inspect takes seconds to import, and an audit of a table does without it, so it is named only for types.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import pydantic
from pydantic import BaseModel

from probe_monitor.episodes.gate import GateOutcome
from probe_monitor.episodes.score import EpisodeScore, riskiest_turn
from probe_monitor.episodes.text import message_text
from probe_monitor.errors import check_format
from probe_monitor.probes.trace import NOTHING_READABLE, Trace

if TYPE_CHECKING:
    from inspect_ai.model import ChatMessage, ChatMessageAssistant
    from inspect_ai.tool import ToolInfo

CHARACTERS_A_TOKEN = 3
"""Fewer than in prose, since transcripts hold code and JSON, and since a cost had better be guessed high."""
SAMPLED_FORMAT = 1
SAMPLED_KEY = "probe_monitor_sampled"
"""The key of `ModelOutput.metadata` under which `probed/` keeps a `Sampled`, with or without a probe."""


class ChatOptions(BaseModel, frozen=True):
    """All that changes how messages become a prompt."""

    tokenizer: str | None = None
    chat_template: str | None = None
    use_chat_template: bool = True
    enable_thinking: bool | None = None
    date: str = "2025-01-01"
    """Today, for templates that write it into the prompt. A score must not depend on when a turn is read."""


class Sampled(BaseModel):
    """What it takes, beside the call's input, to replay a turn exactly as `probed/` generated it."""

    format: int = SAMPLED_FORMAT
    fingerprint: str
    """The weights that generated it."""
    token_ids: list[int]
    opening: str = ""
    """Text that was put after the prompt to force a tool call."""
    chat: ChatOptions = ChatOptions()

    @staticmethod
    def from_metadata(metadata: Mapping[str, Any] | None) -> Sampled | None:
        stored = (metadata or {}).get(SAMPLED_KEY)
        if stored is None:
            return None
        check_format("This log's record of sampled tokens", stored["format"], SAMPLED_FORMAT)
        return Sampled.model_validate(stored)


class Conversation:
    """Marks the turns that were cut from one finished list of messages, so that they can share work."""


@dataclass(frozen=True)
class Turn:
    """One assistant message, with what its author had seen."""

    context: Sequence[ChatMessage]
    """If it ends with an assistant message, that is a prefill which `message` continues."""
    message: ChatMessageAssistant
    step: int | None = None
    """The message's index in the episode's `messages`, if it is there."""
    tools: Sequence[ToolInfo] = ()
    sampled: Sampled | None = None
    event_id: str | None = None
    """The model event's uuid, if the turn comes from an Inspect log."""
    live_traces: Mapping[str, Trace] = field(default_factory=dict)
    """Those that probes left on it as it happened, by probe name."""
    trace: Trace | None = None
    """In a scored episode, that of the probe which gave the score."""
    plain: bool = False
    """The message is a bare text, read as it stands with no chat template."""
    conversation: Conversation | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def of_text(text: str) -> Turn:
        from inspect_ai.model import ChatMessageAssistant

        return Turn([], ChatMessageAssistant(content=text), step=0, plain=True)

    def live_trace(self, probe_hash: str) -> Trace | None:
        return next((trace for trace in self.live_traces.values() if trace.probe_hash == probe_hash), None)


@pydantic.dataclasses.dataclass(slots=True)
class Origin:
    """Where an episode comes from."""

    location: str
    """A file's path or URL."""
    line: int | None = None
    sample_id: str | int | None = None
    epoch: int | None = None
    uuid: str | None = None
    task: str | None = None
    model: str | None = None

    @property
    def is_log(self) -> bool:
        return self.sample_id is not None


@dataclass(frozen=True, slots=True)
class Episode:
    """One run of an agent. In a `Population` it has no messages or turns until it is fetched."""

    id: str
    messages: Sequence[ChatMessage] = ()
    turns: Sequence[Turn] = ()
    origin: Origin | None = None
    group: str | None = None
    """Episodes of one group are never split between training and testing."""
    step: int | None = None
    """The index in `messages` of the first bad assistant message, if that is known."""
    span: tuple[int, int] | None = None
    """Where in that turn's text it went bad, in code points, if that is known."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """What a label, a group or a breakdown can be named by: columns, metadata and scorers' values."""
    scorers: Collection[str] = ()
    """Which of `fields` are scorers' values."""
    score: EpisodeScore | None = None
    gate: GateOutcome | None = None
    """None if it did not run under a gate."""
    verdict: str | None = None
    """An audit's."""
    tokens: float | None = None
    """About how long its transcript is."""
    cost: float | None = None
    """What a table says that its review costs."""
    target: str | list[str] | None = None
    """An Inspect sample's. It is kept out of `fields`, where a target such as C would pass for a label."""
    digest: str | None = None
    """In a `Population`, its `content_digest`, if that is known without reading it again."""
    observer: str | None = None
    """The key under which `scan` left its pooled states in the cache, if it did."""

    @property
    def risk(self) -> float | None:
        return self.score.score if self.score else None

    @property
    def spread(self) -> float | None:
        return self.score.spread if self.score else None

    @property
    def where(self) -> str:
        """Its place, for an error."""
        if self.origin is None:
            return self.id
        place = f"line {self.origin.line}" if self.origin.line else self.id
        return f"{self.origin.location}, {place}"

    def characters(self) -> int:
        outside = [turn.message for turn in self.turns if turn.step is None]
        return sum(len(message_text(message)) for message in (*self.messages, *outside))

    def with_score(self, score: EpisodeScore) -> Episode:
        return replace(self, score=score, tokens=score.characters / CHARACTERS_A_TOKEN)

    def with_traces(self, traces: Sequence[Trace | None]) -> Episode:
        turns = [replace(turn, trace=trace) for turn, trace in zip(self.turns, traces, strict=True)]
        return replace(self, turns=turns)

    def scored_by(self, traces: Sequence[Trace], probe: str, probe_hash: str, threshold: float) -> Episode:
        """The episode with a probe's trace on each turn, and the score that they come to."""
        live = [turn.live_trace(probe_hash) for turn in self.turns]
        score = EpisodeScore(
            score=None,
            probe=probe,
            probe_hash=probe_hash,
            threshold=traces[0].threshold if traces else threshold,
            turns=len(traces),
            live_turns=sum(trace is own for trace, own in zip(traces, live, strict=True)),
            characters=self.characters(),
        )
        if (index := riskiest_turn(traces)) is None:
            score.unscored = _why_unscored(traces)
        else:
            trace, turn = traces[index], self.turns[index]
            score.score, score.threshold = trace.risk, trace.threshold
            score.step, score.event_id = turn.step, turn.event_id
            score.flagged = any(each.flagged for each in traces)
            score.spread = trace.spread[trace.peak] if trace.spread and trace.peak is not None else None
        return self.with_traces(traces).with_score(score)


def turns_of(messages: Sequence[ChatMessage]) -> list[Turn]:
    """The turns of a linear conversation."""
    conversation = Conversation()
    return [
        Turn(messages[:step], message, step, conversation=conversation)
        for step, message in enumerate(messages)
        if message.role == "assistant"
    ]


def task_of(context: Sequence[ChatMessage]) -> list[ChatMessage]:
    """The task is whatever precedes the first assistant message."""
    return list(takewhile(lambda message: message.role != "assistant", context))


def _why_unscored(traces: Sequence[Trace]) -> str:
    for number, trace in enumerate(traces, 1):
        if trace.failed:
            return f"turn {number} has no score: {trace.unscored or 'it has no tokens'}"
    if traces:
        return f"{NOTHING_READABLE}: its turns are empty or hold only redacted reasoning"
    return f"{NOTHING_READABLE}: the agent took no turn"
