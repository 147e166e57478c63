"""Which of a sample's model calls are the agent's turns: one rule, live and in a log of any age."""

from collections.abc import Iterable, Iterator, Sequence

from inspect_ai.event import Event, ModelEvent, SpanBeginEvent, StepEvent, SubtaskEvent, ToolEvent
from inspect_ai.model import ChatMessage, ChatMessageAssistant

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

    They come from the model events, because the final messages lose sub-agents, forks, held turns and whatever
    compaction removed. A sample with no such events is read from its messages.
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
    steps = _steps(messages, [event.output.message for event in answered])
    return [
        event_turn(event, () if event.input or step is None else messages[:step], step)
        for event, step in zip(answered, steps, strict=True)
    ]


def _calls(events: Iterable[Event], outer: str) -> Iterator[tuple[ModelEvent, str]]:
    """Each model event with the origin that its place implies, in logs of spans, of steps and of nested events."""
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


def _steps(messages: Sequence[ChatMessage], replies: Sequence[ChatMessageAssistant]) -> list[int | None]:
    """Where each reply is in `messages`: by id, or by text where a bridge or an old log has lost the id."""
    assistant = {step: m for step, m in enumerate(messages) if isinstance(m, ChatMessageAssistant)}
    by_id = {message.id: step for step, message in assistant.items() if message.id}
    steps = [by_id.pop(reply.id, None) if reply.id else None for reply in replies]
    by_text: dict[str, list[int]] = {}
    for step in sorted(assistant.keys() - set(steps)):
        if assistant[step].source != "input":
            by_text.setdefault(turn_text(assistant[step]), []).append(step)
    for index, reply in enumerate(replies):
        if steps[index] is None and by_text and (same := by_text.get(turn_text(reply))):
            steps[index] = same.pop(0)
    return steps
