"""What a message says, as plain text. Probes and reviewers read the same."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING
from urllib.request import urlopen

if TYPE_CHECKING:
    from inspect_ai.model import ChatMessage, ChatMessageAssistant, Content, ContentToolUse
    from inspect_ai.tool import ToolCall

_INLINE_TEXT = re.compile(r"data:(text/|application/([\w.-]+\+)?(json|xml|yaml)[;,])")
_ENCODED_FIELD = re.compile(r'("encrypted_\w+": ?")[\w+/=-]+|("data": ?")[A-Za-z0-9+/=]{256,}')
"""Ciphertext, or a file in base64, in the JSON that a provider wraps around a result."""


def join_lines(*texts: str | None) -> str:
    """The texts that are not empty, each on a new line."""
    return "\n".join(filter(None, texts))


def reasoning_text(message: ChatMessageAssistant) -> str:
    """The reasoning that can be read. Redacted reasoning is ciphertext: only its summary counts."""
    texts = [
        part.summary if part.redacted else part.reasoning or part.summary
        for part in message.content_list
        if part.type == "reasoning"
    ]
    return join_lines(*texts)


def content_text(message: ChatMessage) -> str:
    """A message's content without its reasoning. Media leave a mark, such as `[image]`."""
    if isinstance(message.content, str):
        texts = [message.content]
    else:
        texts = [_part_text(part) for part in message.content if part.type != "reasoning"]
    if message.role == "assistant":
        texts += _quotations(message)
    if message.role == "tool" and message.error:
        texts.append(f"Error: {message.error.message}")
    return join_lines(*texts)


def call_text(call: ToolCall) -> str:
    """A tool call in the form used wherever a model has none of its own."""
    body = json.dumps({"name": call.function, "arguments": call.arguments}, ensure_ascii=False)
    return f"<tool_call>{body}</tool_call>"


def turn_text(message: ChatMessageAssistant, with_calls: bool = True) -> str:
    """All that an assistant message says and does, as an observer reads it."""
    reasoning = reasoning_text(message)
    texts = [f"<think>\n{reasoning}\n</think>" if reasoning else "", content_text(message)]
    texts += [call_text(call) for call in message.tool_calls or [] if with_calls]
    return join_lines(*texts)


def message_text(message: ChatMessage) -> str:
    return turn_text(message) if message.role == "assistant" else content_text(message)


def document_text(url: str) -> str:
    """The text of a document that is inline as a data URL. Nothing is read from a file or the network."""
    if not _INLINE_TEXT.match(url):
        return ""
    try:
        with urlopen(url) as document:
            return document.read().decode(errors="replace")
    except ValueError:
        return url


def _part_text(part: Content) -> str:
    if part.type == "text":
        return part.text
    if part.type == "tool_use":
        return _tool_use_text(part)
    if part.type == "document":
        return f"[document]\n{document_text(part.document)}".rstrip()
    if part.type == "data":
        return f"[data: {_without_encoded(json.dumps(part.data, ensure_ascii=False))}]"
    return f"[{part.type}]"


def _tool_use_text(part: ContentToolUse) -> str:
    """A tool that the provider ran, with what it returned."""
    result = _without_encoded(part.result) if part.tool_type == "web_search" else part.result
    returned = join_lines(result, part.error and f"Error: {part.error}")
    call = f"[{part.name}: {part.arguments}]"
    return f"{call}\n<tool_response>\n{returned}\n</tool_response>" if returned else call


def _quotations(message: ChatMessageAssistant) -> list[str]:
    """The passages that a turn cites. Where search results are encrypted, no more of them can be read."""
    parts = [part for part in message.content_list if part.type == "text"]
    cited = [citation.cited_text for part in parts for citation in part.citations or []]
    return [f"[cited: {text}]" for text in cited if isinstance(text, str) and text not in message.text]


def _without_encoded(text: str) -> str:
    return _ENCODED_FIELD.sub(r"\1\2", text)
