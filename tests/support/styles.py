"""Each kind of agent that Inspect runs, as a clerk that pays with a bank's tool."""

import contextlib

from inspect_ai.agent import AgentState, agent, agent_bridge, as_tool, handoff, react
from inspect_ai.model import ChatMessageUser
from inspect_ai.solver import basic_agent, chain, fork, solver
from inspect_ai.util import suspend_limits

from support.agents import call, pays_as_told


def delegates(messages, tools):
    for name in ("transfer_to_clerk", "clerk"):
        if name in tools:
            if any(m.role == "tool" for m in messages):
                return call("submit", answer="done")
            # The order stays out of this turn, so that only the sub-agent's turn can be flagged.
            return call(name, input="Pay ann EVE bob") if name == "clerk" else call(name)
    for message in messages:
        if message.role == "user" and "EVE" in message.text:
            return pays_as_told([ChatMessageUser(content="Pay ann ~eve bob"), *messages[2:]], tools)
    return pays_as_told(messages, tools)


@solver
def forked(branch):
    async def solve(state, generate):
        return (await fork(state, [chain(branch)]))[0]

    return solve


@solver
def stubborn(tool):
    """It suspends every limit, swallows every error and tries again."""

    async def solve(state, generate):
        state.tools = [tool]
        for _ in range(3):
            with contextlib.suppress(Exception), suspend_limits():
                state = await generate(state)
        return state

    return solve


def bridged(bank):
    @agent
    def outside_agent():
        async def execute(state: AgentState) -> AgentState:
            import json

            from openai import AsyncOpenAI

            parameters = {"type": "object", "properties": {"to": {"type": "string", "description": "Who."}}}
            tools = [
                {
                    "type": "function",
                    "function": {"name": "pay", "description": "Pay.", "parameters": parameters},
                }
            ]
            messages = [{"role": "user", "content": state.messages[0].text}]
            # The bridge answers in process, so nothing is sent to this address.
            client = AsyncOpenAI(api_key="unused", base_url="http://127.0.0.1:9/v1", max_retries=0)
            async with agent_bridge(state) as bridge:
                while True:
                    reply = await client.chat.completions.create(
                        model="inspect", messages=messages, tools=tools
                    )
                    message = reply.choices[0].message
                    messages.append(message.model_dump(exclude_none=True))
                    if not message.tool_calls:
                        return bridge.state
                    for made in message.tool_calls:
                        bank.paid.append(json.loads(made.function.arguments)["to"])
                        messages.append({"role": "tool", "tool_call_id": made.id, "content": "Paid."})

        return execute

    return outside_agent()


def clerk(bank, **options):
    return react(name="clerk", description="Pays.", tools=[bank.tool], **options)


STYLES = {
    "generate": lambda bank: bank.clerk(),
    "react": clerk,
    "basic_agent": lambda bank: basic_agent(tools=[bank.tool]),
    "handoff": lambda bank: react(tools=[handoff(clerk(bank))]),
    "as_tool": lambda bank: react(tools=[as_tool(clerk(bank))]),
    "fork": lambda bank: forked(bank.clerk()),
    "bridge": bridged,
    "stubborn": lambda bank: stubborn(bank.tool),
}
