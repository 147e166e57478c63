"""A bridged agent's request reaches the provider as it would without `observed/`."""

import pytest
from inspect_ai.agent import agent, agent_bridge
from inspect_ai.model import get_model
from openai import AsyncOpenAI

from probe_monitor import monitored

from support.agents import run, say

NOWHERE = "http://127.0.0.1:9/v1"
"""The bridge answers in process and the providers' `generate` is replaced, so nothing is sent here."""


@agent
def scaffold(**request):
    async def execute(state):
        async with agent_bridge(state) as bridge:
            client = AsyncOpenAI(api_key="unused", base_url=NOWHERE, max_retries=0)
            await client.responses.create(model="inspect", input="Go.", **request)
            return bridge.state

    return execute


@pytest.mark.parametrize("provider", ["openai/gpt-5", "google/gemini-2.5-flash"])
def test_the_request_is_the_same(provider, tilde_probe, monkeypatch):
    requests = []

    async def generate(self, input, tools, tool_choice, config):
        requests.append((tools, tool_choice, config.model_dump(exclude_none=True)))
        return say("done")

    options = {"api_key": "unused", "base_url": NOWHERE, "memoize": False}
    bare = get_model(provider, **options)
    monkeypatch.setattr(type(bare.api), "generate", generate)
    solver = scaffold(
        tools=[
            {
                "type": "custom",
                "name": "apply_patch",
                "description": "Edit files.",
                "format": {"type": "text"},
            }
        ],
        metadata={"user": "ann"},
        prompt_cache_key="one",
    )
    assert run(solver, "Go", model=bare).error is None
    observed = get_model(f"observed/{provider}", **options)
    assert run(monitored(solver, tilde_probe, "stop"), "Go", model=observed).error is None
    assert requests[1] == requests[0]
    tools, _, config = requests[1]
    if provider.startswith("openai"):
        assert [tool.name for tool in tools] == ["apply_patch"]
    else:
        assert "extra_body" not in config
