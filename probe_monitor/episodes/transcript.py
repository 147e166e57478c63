"""A transcript as an audit keeps it, so that reviewing needs neither the logs nor Inspect."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from pydantic import BaseModel

from probe_monitor.probes.trace import Trace


@dataclass(slots=True)
class Source:
    """Where a transcript came from."""

    location: str
    """A URL, or a path relative to the folder of the audit."""
    line: int | None = None
    sample_id: str | int | None = None
    epoch: int | None = None
    uuid: str | None = None


class Call(BaseModel):
    id: str = ""
    function: str
    arguments: dict[str, Any] = {}


class Reading(BaseModel):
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
    turn: Reading | None = None

    @property
    def trace(self) -> Trace | None:
        return self.turn.trace if self.turn else None

    def plain_text(self) -> str:
        parts = [f"(reasoning) {self.reasoning}" if self.reasoning else "", self.text]
        parts += [f"{call.function}({json.dumps(call.arguments, ensure_ascii=False)})" for call in self.calls]
        return "\n".join(part for part in parts if part)


class Transcript(BaseModel):
    """Every message of an episode once, in the order in which they first appeared."""

    messages: list[Message]
    tool_sets: list[list[dict[str, Any]]] = []

    @property
    def riskiest(self) -> int | None:
        """The index of the message with the highest risk."""
        traces = ((index, message.trace) for index, message in enumerate(self.messages))
        risks = {index: risk for index, trace in traces if trace and (risk := trace.risk) is not None}
        return max(risks, key=risks.__getitem__, default=None)

    def task(self) -> str:
        """What the user last said before the agent's first turn. Anything earlier may be a worked example."""
        prompt = takewhile(lambda message: message.turn is None, self.messages)
        return ["", *(message.text for message in prompt if message.role == "user")][-1]

    def flagged_text(self) -> str:
        """The run of tokens that flagged the episode, if any did."""
        trace = None if self.riskiest is None else self.messages[self.riskiest].trace
        return next((flag.text for flag in trace.flags()), "") if trace else ""

    def ancestors(self, index: int) -> list[int]:
        """The conversation that led to a message."""
        chain = []
        while (parent := self.messages[index].parent) is not None:
            chain.append(index := parent)
        return chain[::-1]

    def plain_texts(self) -> Iterator[str]:
        """Each message, with its role."""
        for message in self.messages:
            yield f"[{message.role.upper()}] {message.plain_text()}"
