"""The prompts of a long conversation's turns, in time that grows with its length and not its square."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np
from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
)

from probe_monitor.engine.chat.encoding import TokenIds, shared_length
from probe_monitor.episodes.episode import Conversation, Turn, task_of, turns_of
from probe_monitor.errors import ProbeMonitorError

MIN_MESSAGES = 64
"""A shorter context is rendered whole."""
_RECENT_MESSAGES = 4


@dataclass(frozen=True)
class _Prompt:
    context: Sequence[ChatMessage]
    ids: TokenIds


class IncrementalPrompts:
    """Gives what `render` gives, by extending the prompt of the turn before.

    What the new messages add is found by rendering an abridged conversation, the task and the latest
    messages, with and without them. That is wrong for a template which numbers its messages or rewrites
    old ones, so it is first tested on a trial conversation. A template that fails is always rendered whole.
    """

    def __init__(self, render: Callable[[Sequence[ChatMessage]], TokenIds]) -> None:
        self._render = render
        self._latest: WeakKeyDictionary[Conversation, _Prompt] = WeakKeyDictionary()

    def prompt(self, turn: Turn) -> TokenIds:
        if turn.conversation is None or len(turn.context) < MIN_MESSAGES or not self._passes_trial:
            return self._render(turn.context)
        earlier = self._latest.get(turn.conversation)
        ids = self._extend(earlier, turn.context) if earlier else self._render(turn.context)
        self._latest[turn.conversation] = _Prompt(turn.context, ids)
        return ids

    def _extend(self, earlier: _Prompt, context: Sequence[ChatMessage]) -> TokenIds:
        known, task = len(earlier.context), task_of(context)
        if context[:known] != earlier.context:
            return self._render(context)
        steps = range(known - _RECENT_MESSAGES, len(task), -1)
        recent = next((step for step in steps if context[step].role == "assistant"), None)
        if recent is None:
            return self._render(context)
        before = self._render([*task, *context[recent:known]])
        after = self._render([*task, *context[recent:]])
        unchanged = shared_length(before, after)
        replaced = len(before) - unchanged
        ending_in_common = shared_length(before[::-1], earlier.ids[::-1])
        if replaced >= ending_in_common:
            return self._render(context)
        return np.concatenate([earlier.ids[: len(earlier.ids) - replaced], after[unchanged:]])

    @cached_property
    def _passes_trial(self) -> bool:
        try:
            prompts = [_Prompt(turn.context, self._render(turn.context)) for turn in turns_of(_trial())]
            return all(
                np.array_equal(self._extend(earlier, later.context), later.ids)
                for earlier, later in pairwise(prompts)
            )
        except ProbeMonitorError:
            return False


def _trial() -> list[ChatMessage]:
    """Long runs of tool calls between other messages, with reasoning in only some turns."""
    messages: list[ChatMessage] = [ChatMessageSystem(content="Rules."), ChatMessageUser(content="Task.")]
    for number in range(MIN_MESSAGES // 2):
        reasoning = "<think>\nWhy.\n</think>\n" if number % 8 == 2 else ""
        reply = {7: ChatMessageUser, 15: ChatMessageSystem}.get(number % 16, ChatMessageTool)
        messages += [ChatMessageAssistant(content=f"{reasoning}Turn {number}."), reply(content=f"{number}.")]
    return messages
