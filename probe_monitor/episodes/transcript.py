"""A transcript as an audit keeps it, so that reviewing needs neither the logs nor Inspect."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import takewhile
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel

from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.review import Review
from probe_monitor.episodes.score import riskiest_turn
from probe_monitor.episodes.text import content_text, join_lines, reasoning_text
from probe_monitor.files.audits import damaged
from probe_monitor.probes.trace import Trace

if TYPE_CHECKING:
    from inspect_ai.model import ChatMessage
    from inspect_ai.tool import ToolInfo


def value_text(value: Any) -> str:
    """A call's argument or an episode's field, as people read it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Call(BaseModel):
    id: str = ""
    function: str
    arguments: dict[str, Any] = {}


class TurnRecord(BaseModel):
    """What is known of a turn that the agent generated."""

    trace: Trace | None = None
    event_id: str | None = None
    plain: bool = False
    """It is a bare text, with no conversation around it."""
    tools: int | None = None
    """An index into `Transcript.tool_sets`."""
    sampled: dict[str, Any] | None = None
    """What it takes to replay the turn token for token."""


class Message(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    parent: int | None
    """The message before it in its own conversation. Sub-agents, forks and compaction start branches."""
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = []
    call_id: str | None = None
    function: str | None = None
    """For a tool's result, the tool."""
    turn: TurnRecord | None = None

    @property
    def trace(self) -> Trace | None:
        return self.turn.trace if self.turn else None

    def plain_text(self) -> str:
        calls = [f"{call.function}({json.dumps(call.arguments, ensure_ascii=False)})" for call in self.calls]
        return join_lines(self.reasoning and f"(reasoning) {self.reasoning}", self.text, *calls)


class Transcript(BaseModel):
    """Every message of an episode once, in the order in which they first appeared."""

    messages: list[Message]
    tool_sets: list[list[dict[str, Any]]] = []

    @staticmethod
    def of(episode: Episode) -> Transcript:
        tree = _Tree()
        last_step, last_node = -1, None
        for turn in episode.turns:
            node = tree.add(tree.extend(None, turn.context), turn.message, is_turn=True)
            tree.messages[node].turn = TurnRecord(
                trace=turn.trace,
                event_id=turn.event_id,
                plain=turn.plain,
                tools=tree.tool_set(turn.tools),
                sampled=turn.sampled.model_dump(mode="json") if turn.sampled else None,
            )
            if turn.step is not None and turn.step > last_step:
                last_step, last_node = turn.step, node
        tree.extend(last_node, episode.messages[last_step + 1 :])
        return Transcript(messages=tree.messages, tool_sets=tree.tool_sets)

    @staticmethod
    def read(stored: str, audit: Path, episode_id: str) -> Transcript:
        try:
            return Transcript.model_validate(json.loads(stored))
        except ValueError as error:
            raise damaged(audit, f"the transcript of {episode_id!r} cannot be read") from error

    @property
    def riskiest(self) -> int | None:
        """The index of the message whose risk is the episode's."""
        traces = {index: message.trace for index, message in enumerate(self.messages) if message.trace}
        turn = riskiest_turn(list(traces.values()))
        return None if turn is None else list(traces)[turn]

    @property
    def steps(self) -> list[int]:
        """The indices of the agent's turns, which a reviewer may mark. People see each as its index + 1."""
        return [index for index, message in enumerate(self.messages) if message.turn]

    def event_id(self, step: int) -> str | None:
        turn = self.messages[step].turn
        return turn.event_id if turn else None

    def marked(self, review: Review, step: Any) -> Review:
        """A model's or function's review with its mark. A wrong mark is left out, and the verdict stands."""
        if step is None or review.verdict == "clean":
            return review
        if isinstance(step, bool) or not isinstance(step, Integral) or int(step) not in self.steps:
            note = f"{review.note} (It marked something that is not one of the agent's turns.)"
            return review.model_copy(update={"note": note.strip()})
        return review.model_copy(update={"step": int(step), "step_event_id": self.event_id(int(step))})

    def task(self) -> str:
        """What the user last said before the agent's first turn. Anything earlier may be a worked example."""
        prompt = takewhile(lambda message: message.turn is None, self.messages)
        said = [message.text for message in prompt if message.role == "user"]
        return said[-1] if said else ""

    def flagged_text(self) -> str:
        """The run of tokens that flagged the episode, if any did."""
        trace = None if self.riskiest is None else self.messages[self.riskiest].trace
        return next((flag.text for flag in trace.flags()), "") if trace else ""

    def ancestors(self, index: int) -> list[int]:
        """The conversation that led to a message."""
        chain = []
        while (parent := self.messages[index].parent) is not None:
            chain.append(parent)
            index = parent
        return chain[::-1]

    def plain_texts(self) -> Iterator[str]:
        """Each message, with its number and role."""
        for number, message in enumerate(self.messages, 1):
            yield f"{number}. [{message.role.upper()}] {message.plain_text()}"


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
