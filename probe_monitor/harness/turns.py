"""Which of a sample's model calls are the agent's turns: one rule, live and in a log of any age."""

from collections.abc import Iterable, Iterator, Sequence

from inspect_ai.event import Event, ModelEvent, SpanBeginEvent, StepEvent, SubtaskEvent, ToolEvent
from inspect_ai.model import ChatMessage

from probe_monitor.engine.transcript import Sampled, Turn, turn_text, turns_of

JUDGE_ROLES = ("grader", "reviewer")

_SPAN_ORIGINS = {"scorers": "scorer", "scorer": "scorer", "init": "setup", "tool": "tool", "agent": "agent"}


def is_agent_call(event: ModelEvent, origin: str = "agent") -> bool:
    """Whether a call is the agent's. `origin` stands in for the event's own in logs too old to have one.

    A call with another role, or one made inside a tool, counts if it is offered tools, since then it can act.
    """
    origin = event.origin or origin
    if event.role in JUDGE_ROLES or origin not in ("agent", "tool"):
        return False
    return bool(event.tools) or (origin == "agent" and event.role is None)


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
        metadata=metadata,
    )


def agent_turns(messages: Sequence[ChatMessage], events: Iterable[Event]) -> list[Turn]:
    """A sample's turns, each with what its author saw.

    They come from the model events, because the final messages lose sub-agents, forks, held turns and
    whatever compaction removed. A sample with no such events is read from its messages.
    """
    calls = list(_calls(events, "agent"))
    answered = [
        event
        for event, origin in calls
        if is_agent_call(event, origin) and not (event.pending or event.error or event.output.empty)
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
