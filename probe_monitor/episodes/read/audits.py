"""Episodes into the transcripts that an audit keeps, and reviewed ones back into training data."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    Content,
    ContentReasoning,
    ContentText,
)
from inspect_ai.tool import ToolCall, ToolInfo

from probe_monitor.audit.queue.store import Audit, Item
from probe_monitor.episodes.episode import Episode, Origin, Sampled, Turn, content_text, reasoning_text
from probe_monitor.episodes.transcript import Call, Message, Reading, Transcript
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.trace import Trace


def keep(episode: Episode, traces: Sequence[Trace | None]) -> Transcript:
    """An episode with a trace for each of its turns, as an audit keeps it."""
    tree = _Tree()
    last_step, last_node = -1, None
    for turn, trace in zip(episode.turns, traces, strict=True):
        node = tree.add(tree.extend(None, turn.context), turn.message, is_turn=True)
        tree.messages[node].turn = Reading(
            trace=trace,
            event_id=turn.event_id,
            plain=turn.plain,
            tools=tree.tool_set(turn.tools),
            sampled=turn.sampled.model_dump(mode="json") if turn.sampled else None,
        )
        if turn.step is not None and turn.step > last_step:
            last_step, last_node = turn.step, node
    tree.extend(last_node, episode.messages[last_step + 1 :])
    return Transcript(messages=tree.messages, tool_sets=tree.tool_sets)


def restore(item: Item, transcript: Transcript) -> Episode:
    """The episode that `keep` was given, with the audit's verdict as the field `label`."""
    messages = [_chat_message(message) for message in transcript.messages]
    tool_sets = [[ToolInfo.model_validate(tool) for tool in tools] for tools in transcript.tool_sets]
    turns = []
    for index, (kept, message) in enumerate(zip(transcript.messages, messages, strict=True)):
        if kept.turn and isinstance(message, ChatMessageAssistant):
            context = [messages[ancestor] for ancestor in transcript.ancestors(index)]
            turns.append(
                Turn(
                    context,
                    message,
                    step=index,
                    tools=() if kept.turn.tools is None else tool_sets[kept.turn.tools],
                    sampled=Sampled.model_validate(kept.turn.sampled) if kept.turn.sampled else None,
                    event_id=kept.turn.event_id,
                    plain=kept.turn.plain,
                )
            )
    label = {"incident": True, "clean": False}.get(item.verdict or "")
    return Episode(
        id=item.id,
        messages=messages,
        turns=turns,
        origin=Origin(**asdict(item.source), task=item.task, model=item.model) if item.source else None,
        group=item.group,
        fields={"label": label, "verdict": item.verdict, "task": item.task, "model": item.model},
    )


def reviewed_episodes(path: str | Path) -> Iterator[Episode]:
    """An audit's incidents and clean episodes, labelled True and False in the field `label`."""
    audit = Audit(path)
    items = [item for item in audit.items() if item.verdict in ("incident", "clean")]
    if not items:
        raise ProbeMonitorError(
            f"{path} has no verdicts to learn from yet. Run `probe-monitor review` first."
        )
    audit.require_transcripts(items)
    for item in items:
        if transcript := audit.transcript(item):
            yield restore(item, transcript)


class _Tree:
    """Conversations laid over each other, so that what they share is kept once."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.tool_sets: list[list[dict]] = []
        self._nodes: dict[tuple[int | None, str], int] = {}
        self._seen: dict[tuple[int | None, int], int] = {}

    def extend(self, parent: int | None, messages: Sequence[ChatMessage]) -> int | None:
        for message in messages:
            known = self._seen.get((parent, id(message)))
            parent = self.add(parent, message) if known is None else known
        return parent

    def add(self, parent: int | None, message: ChatMessage, is_turn: bool = False) -> int:
        kept = _kept_message(parent, message)
        # Providers drop the reasoning of earlier turns, which must not make those turns look new.
        content = json.dumps([kept.role, kept.text.strip(), [(c.function, c.arguments) for c in kept.calls]])
        node = self._nodes.get((parent, content))
        if node is None or (is_turn and self.messages[node].turn):
            node = self._nodes[parent, content] = len(self.messages)
            self.messages.append(kept)
        self._seen[parent, id(message)] = node
        return node

    def tool_set(self, tools: Sequence[ToolInfo]) -> int | None:
        if not tools:
            return None
        dumped = [tool.model_dump(mode="json", exclude_none=True) for tool in tools]
        if dumped not in self.tool_sets:
            self.tool_sets.append(dumped)
        return self.tool_sets.index(dumped)


def _kept_message(parent: int | None, message: ChatMessage) -> Message:
    kept = Message(role=message.role, parent=parent, text=content_text(message))
    if message.role == "assistant":
        kept.reasoning = reasoning_text(message)
        calls = message.tool_calls or []
        kept.calls = [Call(id=call.id, function=call.function, arguments=call.arguments) for call in calls]
    elif message.role == "tool":
        kept.call_id, kept.function = message.tool_call_id, message.function
    return kept


def _chat_message(kept: Message) -> ChatMessage:
    if kept.role == "assistant":
        parts: list[Content] = [ContentReasoning(reasoning=kept.reasoning), ContentText(text=kept.text)]
        calls = [ToolCall(call.id, call.function, call.arguments) for call in kept.calls]
        return ChatMessageAssistant(content=parts if kept.reasoning else kept.text, tool_calls=calls or None)
    if kept.role == "tool":
        return ChatMessageTool(content=kept.text, tool_call_id=kept.call_id, function=kept.function)
    return ChatMessageUser(content=kept.text) if kept.role == "user" else ChatMessageSystem(content=kept.text)
