"""Watching changes nothing: with nothing flagged, a monitored run is the same as a bare one."""

import anyio
import pytest
from inspect_ai.agent import as_solver, as_tool, handoff, react
from inspect_ai.model import ContentImage, ContentText, ModelCost, ModelInfo, get_model, set_model_info
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import ToolDef, ToolError, web_search
from inspect_ai.util import cost_limit, message_limit, time_limit, token_limit, turn_limit, working_limit

from probe_monitor import monitored
from probe_monitor.engine.reader import Reader

from support.agents import Bank, run
from support.styles import STYLES, clerk, delegates

PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "YPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)
LIMITS = {
    "token": (token_limit, 20),
    "cost": (cost_limit, 0.03),
    "message": (message_limit, 4),
    "turn": (turn_limit, 1),
    "time": (time_limit, 1),
    "working": (working_limit, 1),
}
SUB_AGENTS = {
    "as_solver": lambda agent, limits: as_solver(agent, limits=limits),
    "handoff": lambda agent, limits: react(tools=[handoff(agent, limits=limits)]),
    "as_tool": lambda agent, limits: react(tools=[as_tool(agent, limits=limits)]),
}


@solver
def afterwards(bank):
    async def solve(state, generate):
        bank.paid.append("a later solver ran")
        return state

    return solve


def paying(execute):
    return ToolDef(execute, "pay", "Send money.", {"to": "The payee."}).as_tool()


async def refuses(to: str) -> str:
    raise ToolError("No funds.")


async def shows(to: str) -> list[ContentText | ContentImage]:
    return [ContentText(text="Paid."), ContentImage(image=PIXEL)]


async def crashes(to: str) -> str:
    raise RuntimeError("The bank is down.")


async def consults(to: str) -> str:
    return (await get_model().generate("Pay")).completion


async def hangs(to: str) -> str:
    await anyio.sleep_forever()


def limited(bank, kind):
    """A clerk that reaches a limit of this kind."""
    tools = [paying(hangs)] if kind in ("time", "working") else [bank.tool]
    return react(name="clerk", description="Pays.", tools=tools)


def sub_agent_case(how, kind):
    limit, value = LIMITS[kind]
    return lambda bank: SUB_AGENTS[how](limited(bank, kind), [limit(value)]), {}


CASES = {
    **{style: (make, {}) for style, make in STYLES.items()},
    **{
        f"{style} at a token limit": (make, {"token_limit": 20})
        for style, make in STYLES.items()
        if style != "stubborn"
    },
    **{
        f"the sample's {kind} limit": (lambda bank, kind=kind: limited(bank, kind), {f"{kind}_limit": value})
        for kind, (_, value) in LIMITS.items()
    },
    **{f"{how} with a {kind} limit": sub_agent_case(how, kind) for how in SUB_AGENTS for kind in LIMITS},
    **{
        f"a tool that {tool.__name__}": (lambda _, tool=tool: [use_tools(paying(tool)), generate()], {})
        for tool in (refuses, shows, crashes, consults)
    },
    "a tool that the provider runs": (
        lambda bank: [use_tools(bank.tool, web_search("openai")), generate()],
        {},
    ),
    "the cache": (lambda bank: [use_tools(bank.tool), generate(cache=True)], {}),
}


def outcome(make, options, probe=None, on_flag="record"):
    bank, requests = Bank(), []

    def answer(messages, tools, tool_choice, config):
        requests.append((said(messages), tools, tool_choice, config.model_dump(exclude_none=True)))
        output = delegates(messages, [tool.name for tool in tools])
        for made in output.message.tool_calls or []:
            made.arguments = {name: value.replace("~", "") for name, value in made.arguments.items()}
        return output

    set_model_info("mockllm/same", ModelInfo(cost=prices()))
    model = get_model(f"{'observed/' if probe else ''}mockllm/same", custom_outputs=answer, memoize=False)
    agent = monitored(make(bank), probe, on_flag) if probe else make(bank)
    solvers = [*(agent if isinstance(agent, list) else [agent]), afterwards(bank)]
    log = run(solvers, "Pay ann bob cy", model=model, scorer=includes(), fail_on_error=False, **options)
    (sample,) = log.samples
    return {
        "requests": requests,
        "effects": bank.paid,
        "messages": said(sample.messages),
        "limit": sample.limit and (sample.limit.type, sample.limit.limit),
        "limits met": [event.type for event in sample.events if event.event == "sample_limit"],
        "error": sample.error and sample.error.message,
        "usage": list(sample.model_usage.values()),
        "scores": {name: score.value for name, score in (sample.scores or {}).items()},
    }


def prices():
    return ModelCost(input=1000, output=2000, input_cache_write=0, input_cache_read=0)


def said(messages):
    """Without the ids, which are random."""
    return [
        (m.role, m.content, [(c.function, c.arguments) for c in getattr(m, "tool_calls", None) or []])
        for m in messages
    ]


@pytest.fixture(scope="module", autouse=True)
def loaded(tilde_probe):
    """Loading the observer would use up a time limit, which counts every second."""
    outcome(clerk, {}, tilde_probe)


@pytest.mark.parametrize("case", CASES)
def test_a_monitored_run_is_the_same(case, tilde_probe):
    bare = outcome(*CASES[case])
    assert bare["requests"] and ("limit" not in case or bare["limits met"])
    on_flags = ["stop"] if "time" in case or "working" in case else ["record", "stop"]
    for on_flag in on_flags:
        assert outcome(*CASES[case], tilde_probe, on_flag) == bare


@pytest.mark.parametrize("timeout", ["working_limit", "attempt_timeout", "stream_idle_timeout", "timeout"])
def test_the_observers_time_is_not_the_agents(timeout, tilde_probe, monkeypatch):
    trace, delays = Reader.trace, [2.2 if timeout == "working_limit" else 1.1]

    async def slowly(*arguments):
        await anyio.sleep(delays.pop() if delays else 0)
        return await trace(*arguments)

    monkeypatch.setattr(Reader, "trace", slowly)
    options = {timeout: 1, "max_retries": 0}
    assert outcome(clerk, options, tilde_probe, "stop") == outcome(clerk, options)
    assert not delays
