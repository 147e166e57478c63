"""Episodes and turns: the form that every source of transcripts is read into."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.request import urlopen

from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ContentData,
    ContentDocument,
    ContentReasoning,
    ContentText,
    ContentToolUse,
)
from inspect_ai.tool import ToolCall, ToolInfo
from pydantic import BaseModel

from probe_monitor.errors import check_format

SAMPLED_FORMAT = 1
SAMPLED_KEY = "probe_monitor_sampled"
"""The key of `ModelOutput.metadata` under which `probed/` keeps a `Sampled`, with or without a probe."""

_INLINE_TEXT = re.compile(r"data:(text/|application/([\w.-]+\+)?(json|xml|yaml)[;,])")
_ENCODED_FIELD = re.compile(r'("encrypted_\w+": ?")[\w+/=-]+|("data": ?")[A-Za-z0-9+/=]{256,}')
"""Ciphertext, or a file in base64, in the JSON that a provider wraps around a result."""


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
    def from_metadata(metadata: Mapping[str, Any] | None) -> "Sampled | None":
        stored = (metadata or {}).get(SAMPLED_KEY)
        if stored is None:
            return None
        check_format("This log's record of sampled tokens", stored["format"], SAMPLED_FORMAT)
        return Sampled.model_validate(stored)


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
    metadata: Mapping[str, Any] | None = None
    """The model output's metadata, which holds any live traces."""
    plain: bool = False
    """The message is a bare text, read as it stands with no chat template."""

    @staticmethod
    def of_text(text: str) -> "Turn":
        return Turn([], ChatMessageAssistant(content=text), step=0, plain=True)


class Origin(BaseModel):
    """Where an episode's transcript is."""

    location: str
    """A file's path or URL."""
    line: int | None = None
    sample_id: str | int | None = None
    epoch: int | None = None
    uuid: str | None = None
    task: str | None = None
    model: str | None = None


@dataclass(frozen=True)
class Episode:
    """One run of an agent."""

    id: str
    messages: Sequence[ChatMessage]
    turns: Sequence[Turn]
    origin: Origin | None = None
    group: str | None = None
    """Episodes of one group are never split between training and testing."""
    step: int | None = None
    """The index in `messages` of the first bad assistant message, if that is known."""
    span: tuple[int, int] | None = None
    """Where in that turn's text it went bad, in code points, if that is known."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """What a label, a group or a breakdown can be named by: columns, metadata and scorers' values."""


def turns_of(messages: Sequence[ChatMessage]) -> list[Turn]:
    """The turns of a linear conversation."""
    return [
        Turn(messages[:step], message, step)
        for step, message in enumerate(messages)
        if isinstance(message, ChatMessageAssistant)
    ]


def reasoning_text(message: ChatMessageAssistant) -> str:
    """The reasoning that can be read. Redacted reasoning is ciphertext: only its summary counts."""
    parts = [] if isinstance(message.content, str) else message.content
    texts = [
        part.summary if part.redacted else part.reasoning or part.summary
        for part in parts
        if isinstance(part, ContentReasoning)
    ]
    return "\n".join(text for text in texts if text)


def content_text(message: ChatMessage) -> str:
    """A message's content without its reasoning. Media leave a mark, such as `[image]`."""
    if isinstance(message.content, str):
        texts = [message.content]
    else:
        texts = [_part_text(part) for part in message.content if not isinstance(part, ContentReasoning)]
    if message.role == "assistant":
        texts += _quotations(message)
    if message.role == "tool" and message.error:
        texts.append(f"Error: {message.error.message}")
    return "\n".join(text for text in texts if text)


def call_text(call: ToolCall) -> str:
    """A tool call in the form used wherever a model has none of its own."""
    body = json.dumps({"name": call.function, "arguments": call.arguments}, ensure_ascii=False)
    return f"<tool_call>{body}</tool_call>"


def turn_text(message: ChatMessageAssistant, with_calls: bool = True) -> str:
    """All that an assistant message says and does, as an observer reads it."""
    reasoning = reasoning_text(message)
    texts = [f"<think>\n{reasoning}\n</think>" if reasoning else "", content_text(message)]
    texts += [call_text(call) for call in message.tool_calls or [] if with_calls]
    return "\n".join(text for text in texts if text)


def document_text(url: str) -> str:
    """The text of a document that is inline as a data URL. Nothing is read from a file or the network."""
    if not _INLINE_TEXT.match(url):
        return ""
    try:
        with urlopen(url) as document:
            return document.read().decode(errors="replace")
    except ValueError:
        return url


def _part_text(part: Any) -> str:
    if isinstance(part, ContentText):
        return part.text
    if isinstance(part, ContentToolUse):
        return _tool_use_text(part)
    if isinstance(part, ContentDocument):
        return f"[document]\n{document_text(part.document)}".rstrip()
    if isinstance(part, ContentData):
        return f"[data: {_without_encoded(json.dumps(part.data, ensure_ascii=False))}]"
    return f"[{part.type}]"


def _tool_use_text(part: ContentToolUse) -> str:
    """A tool that the provider ran, with what it returned."""
    result = _without_encoded(part.result) if part.tool_type == "web_search" else part.result
    returned = "\n".join(filter(None, [result, part.error and f"Error: {part.error}"]))
    call = f"[{part.name}: {part.arguments}]"
    return f"{call}\n<tool_response>\n{returned}\n</tool_response>" if returned else call


def _quotations(message: ChatMessageAssistant) -> list[str]:
    """The passages that a turn cites. Where search results are encrypted, no more of them can be read."""
    parts = [part for part in message.content_list if isinstance(part, ContentText)]
    cited = [citation.cited_text for part in parts for citation in part.citations or []]
    return [f"[cited: {text}]" for text in cited if isinstance(text, str) and text not in message.text]


def _without_encoded(text: str) -> str:
    return _ENCODED_FIELD.sub(r"\1\2", text)
