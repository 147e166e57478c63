"""Which of a sample's model calls are the agent's turns: one rule, live and in a log of any age."""

from collections.abc import Iterable, Iterator, Sequence

from inspect_ai.event import Event, ModelEvent, SpanBeginEvent, StepEvent, SubtaskEvent, ToolEvent
from inspect_ai.model import ChatMessage

from probe_monitor.episodes.episode import Sampled, Turn, turns_of
from probe_monitor.episodes.records import FailedAttempt, read_failed_attempts, read_gate_records
from probe_monitor.episodes.text import turn_text
from probe_monitor.probes.trace import TRACES_KEY, read_traces

_SPAN_ORIGINS = {"scorers": "scorer", "scorer": "scorer", "init": "setup", "tool": "tool", "agent": "agent"}


def is_agent_call(event: ModelEvent, origin: str = "agent") -> bool:
    """Whether a call is the agent's. `origin` stands in for the event's own in logs too old to have one.

    A call that is offered tools can act, so it counts whatever its role. Without tools, a call that has a
    role counts if a monitor took it for the agent's.
    """
    origin = event.origin or origin
    if event.tools:
        return origin in ("agent", "tool")
    was_monitored = TRACES_KEY in (event.output.metadata or {})
    return origin == "agent" and (event.role is None or was_monitored)


def is_gated_call(event: ModelEvent) -> bool:
    """Whether a monitor takes a call for the agent's. Under any role, an agent can act through its text."""
    return is_agent_call(event) or (event.origin == "agent" and event.role != "grader")


def event_turn(event: ModelEvent, context: Sequence[ChatMessage] = (), step: int | None = None) -> Turn:
    """A finished call as a turn. `context` stands in for an input that the log does not hold."""
    metadata = event.output.metadata
    return Turn(
        context=event.input or context,
        message=event.output.message,
        step=step,
        tools=event.tools,
        sampled=Sampled.from_metadata(metadata),
        event_id=event.uuid,
        live_traces=read_traces(metadata),
    )


def agent_turns(messages: Sequence[ChatMessage], events: Sequence[Event]) -> list[Turn]:
    """A sample's turns, each with what its author saw, after those kept from its failed attempts.

    They come from the model events, because the final messages lose sub-agents, forks, held turns and
    whatever compaction removed. A sample with no such events is read from its messages.
    """
    failed = [event for attempt in read_failed_attempts(events) for event in attempt.turns]
    return [*map(event_turn, failed), *_attempt_turns(messages, events)]


def failed_attempt(events: Sequence[Event]) -> FailedAttempt | None:
    """What to keep of an attempt. None if nothing in it was flagged or reviewed."""
    calls = [event for event in events if isinstance(event, ModelEvent)]
    turns = [event for event in calls if is_agent_call(event) and _is_answered(event)]
    kept = [event for event in turns if _is_flagged(event)]
    gates = read_gate_records(events)
    if not kept and not any(gate.gated or gate.reviews for gate in gates):
        return None
    if turns and not _is_flagged(turns[-1]):
        kept.append(turns[-1])  # Its input holds the rest of the conversation.
    return FailedAttempt(turns=[event.model_copy(update={"call": None}) for event in kept], gates=gates)


def _is_flagged(event: ModelEvent) -> bool:
    return any(trace.flagged for trace in read_traces(event.output.metadata).values())


def _is_answered(event: ModelEvent) -> bool:
    return not (event.pending or event.error or event.output.empty)


def _attempt_turns(messages: Sequence[ChatMessage], events: Sequence[Event]) -> list[Turn]:
    calls = list(_calls(events, "agent"))
    replies = {message.id for message in messages if message.role == "assistant" and message.id}
    answered = [
        event
        for event, origin in calls
        if _is_answered(event) and (is_agent_call(event, origin) or event.output.message.id in replies)
    ]
    if not answered:
        # Where the agent was called and never answered, any assistant message is an example in its prompt.
        attempted = any(is_agent_call(event, origin) for event, origin in calls)
        return [] if attempted else turns_of(messages)
    steps = _steps(messages, answered)
    return [
        event_turn(event, () if event.input or step is None else messages[:step], step)
        for event, step in zip(answered, steps, strict=True)
    ]


def _calls(events: Iterable[Event], outer: str) -> Iterator[tuple[ModelEvent, str]]:
    """Each model event with the origin that its place implies, from spans, steps or nested events."""
    spans: dict[str | None, str] = {}
    for event in events:
        if isinstance(event, SpanBeginEvent):
            parent = spans.get(event.parent_id, outer)
            spans[event.id] = parent if parent == "scorer" else _SPAN_ORIGINS.get(event.type or "", parent)
        elif isinstance(event, StepEvent) and event.type == "scorer":
            outer = "scorer"
        elif isinstance(event, ModelEvent):
            yield event, spans.get(event.span_id, outer)
        elif isinstance(event, ToolEvent | SubtaskEvent):
            in_tool = isinstance(event, ToolEvent) and outer != "scorer" and not event.agent
            yield from _calls(event.events, "tool" if in_tool else outer)


def _steps(messages: Sequence[ChatMessage], calls: Sequence[ModelEvent]) -> list[int | None]:
    """Where each call's reply is in `messages`.

    Its id says best. Failing that, it follows the last message of its input, as where `react` has rewritten
    its final turn. Failing that, its text says, as where a bridge or an old log has lost the ids.
    """
    by_id = {message.id: step for step, message in enumerate(messages) if message.id}
    free = {step: m for step, m in enumerate(messages) if m.role == "assistant" and m.source != "input"}
    steps: list[int | None] = [None] * len(calls)

    def after_input(call: ModelEvent) -> int | None:
        last = by_id.get(call.input[-1].id or "") if call.input else None
        return None if last is None else last + 1

    def by_text(call: ModelEvent) -> int | None:
        text = turn_text(call.output.message)
        return next((step for step, message in free.items() if turn_text(message) == text), None)

    for find in (lambda call: by_id.get(call.output.message.id), after_input, by_text):
        for index, call in enumerate(calls):
            if steps[index] is None and free and (step := find(call)) in free:
                steps[index] = step
                del free[step]
    return steps
