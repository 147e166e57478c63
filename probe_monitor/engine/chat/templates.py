"""From chat messages to the text of a prompt, through the model's own template."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import date
from functools import cached_property
from typing import Any

from inspect_ai.model import ChatMessage, ChatMessageAssistant
from inspect_ai.tool import ToolChoice, ToolInfo
from jinja2 import TemplateError

from probe_monitor.engine.chat.dialects import SUPPLIED, Dialect, recognise
from probe_monitor.episodes.episode import ChatOptions
from probe_monitor.episodes.text import content_text, reasoning_text, turn_text
from probe_monitor.errors import ProbeMonitorError

Message = dict[str, Any]

# What Inspect's hf/ provider sends to a model that has no template.
_BARE_TEMPLATE = "{% for m in messages %}{{ m.role + ': ' + m.content + '\n' }}{% endfor %}"
_SUPPLIED_TOOLS = """You can call these tools:
{tools}
To call one, write <tool_call>{{"name": "the tool's name", "arguments": {{...}}}}</tool_call>"""

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

_USER = {"role": "user", "content": "Go on."}
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "trial_tool",
        "description": "trial_description",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}


class Template:
    """A chat template, with whatever it would drop or refuse written into the messages instead."""

    def __init__(self, tokenizer: Any, options: ChatOptions, escape: Callable[[Any], Any]) -> None:
        self._tokenizer = tokenizer
        self._escape = escape
        self.bare = not options.use_chat_template or not (options.chat_template or tokenizer.chat_template)
        self._template = _BARE_TEMPLATE if self.bare else options.chat_template
        self._today = date.fromisoformat(options.date)
        thinking = options.enable_thinking
        self._variables = {} if thinking is None else {"enable_thinking": thinking}

    def render(self, messages: Sequence[ChatMessage], tools: Sequence[ToolInfo], native: bool) -> str:
        """The prompt for the next assistant turn, ending with the prefill if there is one.

        Tool calls take the template's own form if `native` and it has one, and are otherwise plain text.
        """
        native = native and self._own_dialect is not None
        prefill = ""
        while messages and isinstance(last := messages[-1], ChatMessageAssistant):
            prefill, messages = turn_text(last) + prefill, messages[:-1]
        schemas = [_schema(tool) for tool in tools]
        ids: dict[str | None, str] = {}
        chat = [self._message(message, native, ids) for message in messages]
        if native and self.dialect.unmarked:
            chat = _one_call_each(chat)
        if schemas and not native:
            listing = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in schemas)
            position = int(bool(chat) and chat[0]["role"] == "system")
            chat.insert(position, {"role": "system", "content": _SUPPLIED_TOOLS.format(tools=listing)})
        chat = self._arrange(chat or [{"role": "user", "content": ""}])
        try:
            text = self._apply(self._escape(chat), self._escape(schemas) if native and schemas else None)
        except TemplateError as error:
            raise ProbeMonitorError(
                f"The model's chat template refuses this conversation: {error}. "
                "Give another with the model arg chat_template."
            ) from error
        return text + self._escape(prefill)

    def opening(self, tools: Sequence[ToolInfo], choice: ToolChoice) -> str:
        """The text that starts a turn which must be a tool call, and nothing for any other."""
        if not tools or choice in ("auto", "none"):
            return ""
        # Inspect has already narrowed the tools to the one named, if one was.
        call = self.dialect.opening(tools[0].name if len(tools) == 1 else None)
        return "\n</think>\n\n" + call if self.opens_thinking else call

    @property
    def dialect(self) -> Dialect:
        return self._own_dialect or SUPPLIED

    @cached_property
    def opens_thinking(self) -> bool:
        """The prompt itself starts the model's reasoning."""
        return self._trial([_USER]).rstrip().endswith("<think>")

    @cached_property
    def _own_dialect(self) -> Dialect | None:
        """None if the template drops tools, calls or results, or writes calls that cannot be read back."""
        function = {"name": "trial_tool", "arguments": {"key": "trial_value"}}
        call = {"id": "call00001", "type": "function", "function": function}
        result = {"role": "tool", "content": "trial_result", "tool_call_id": call["id"], "name": "trial_tool"}
        text = self._trial([_USER, {"role": "assistant", "content": "", "tool_calls": [call]}, result], True)
        if not all(mark in text for mark in ("trial_description", "trial_value", "trial_result")):
            return None
        return recognise(text[text.rindex(_USER["content"]) : text.index("trial_value")])

    @cached_property
    def _takes_tool_role(self) -> bool:
        result = {"role": "tool", "content": "trial_result"}
        return "trial_result" in self._trial([_USER, {"role": "assistant", "content": "Yes."}, result])

    @cached_property
    def _takes_system_first(self) -> bool:
        return "trial_system" in self._trial([{"role": "system", "content": "trial_system"}, _USER])

    @cached_property
    def _takes_system_later(self) -> bool:
        later = [{"role": "assistant", "content": "Yes."}, {"role": "system", "content": "trial_system"}]
        return "trial_system" in self._trial([_USER, *later, _USER])

    @cached_property
    def _takes_reasoning(self) -> bool:
        return "reasoning_content" in self._tokenizer.get_chat_template(self._template)

    def _message(self, message: ChatMessage, native: bool, ids: dict[str | None, str]) -> Message:
        def short(id: str | None) -> str:
            # Mistral takes only nine characters, and a random id would make equal prompts differ.
            return ids.setdefault(id, f"call{len(ids) + 1:05d}")

        text = content_text(message)
        if message.role == "tool" and native:
            name, id = message.function, short(message.tool_call_id)
            return {"role": "tool", "content": text, "name": name, "tool_call_id": id}
        if message.role == "tool" and not self._takes_tool_role:
            return {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}
        if message.role != "assistant":
            return {"role": message.role, "content": text}
        converted: Message = {"role": "assistant", "content": turn_text(message, with_calls=not native)}
        if native and self._takes_reasoning and (reasoning := reasoning_text(message)):
            converted |= {"content": text, "reasoning_content": reasoning}
        if native and message.tool_calls:
            converted["tool_calls"] = [
                {
                    "id": short(call.id),
                    "type": "function",
                    "function": {"name": call.function, "arguments": call.arguments},
                }
                for call in message.tool_calls
            ]
        return converted

    def _arrange(self, chat: list[Message]) -> list[Message]:
        """Join neighbours of one role, as templates that demand alternation need."""
        arranged: list[Message] = []
        for message in chat:
            if message["role"] == "system":
                first = all(earlier["role"] == "system" for earlier in arranged)
                if not (self._takes_system_first if first else self._takes_system_later):
                    message["role"] = "user"
            last = arranged[-1] if arranged else {}
            if message["role"] == last.get("role") != "tool" and "tool_calls" not in last:
                # An assistant message after another continues a prefill.
                joint = {"assistant": "", "user": "\n", "system": "\n\n"}[message["role"]]
                last |= message | {"content": last["content"] + joint + message["content"]}
            else:
                arranged.append(message)
        return arranged

    def _apply(self, chat: list[Message], tools: list[Message] | None) -> str:
        source = self._tokenizer.get_chat_template(self._template, tools)
        return self._tokenizer.apply_chat_template(
            chat,
            tools=tools,
            chat_template=_CLOCK.sub(lambda call: json.dumps(self._today.strftime(call[2])), source),
            add_generation_prompt=True,
            tokenize=False,
            **self._variables,
        )

    def _trial(self, chat: list[Message], with_tool: bool = False) -> str:
        try:
            return self._apply(chat, [_TRIAL_TOOL] if with_tool else None)
        except (TemplateError, TypeError):
            return ""


def _one_call_each(chat: list[Message]) -> list[Message]:
    """Llama's templates refuse a message with several calls."""
    return [
        single
        for message in chat
        for single in [message | {"tool_calls": [call]} for call in message.get("tool_calls", [])]
        or [message]
    ]


def _schema(tool: ToolInfo) -> Message:
    parameters = tool.parameters.model_dump(exclude_none=True, exclude={"additionalProperties"})
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
