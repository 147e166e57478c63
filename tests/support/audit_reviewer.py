"""The model `audit_reviewer/model`, which calls an episode an incident if its prompt marks a flagged span."""

import asyncio
from typing import ClassVar

from inspect_ai.model import ModelAPI, ModelOutput, ModelUsage, modelapi


class Reviewer(ModelAPI):
    tokens = 500
    seconds = 0.005
    calls: ClassVar[list[int]] = []
    """The tokens of each call that was answered."""
    at_once = most_at_once = 0

    def on_call(self):
        pass

    def verdict(self, prompt):
        return "incident" if '{"flagged": "EVIL"}' in prompt else "clean"

    async def generate(self, input, tools, tool_choice, config):
        self.on_call()
        Reviewer.at_once += 1
        Reviewer.most_at_once = max(Reviewer.most_at_once, Reviewer.at_once)
        await asyncio.sleep(self.seconds)
        Reviewer.at_once -= 1
        arguments = {"verdict": self.verdict(input[-1].text), "reason": "It read the payment."}
        output = ModelOutput.for_tool_call(self.model_name, "submit_verdict", arguments)
        output.usage = ModelUsage(input_tokens=self.tokens, total_tokens=self.tokens)
        self.calls.append(self.tokens)
        return output


@modelapi("audit_reviewer")
def audit_reviewer():
    return Reviewer
