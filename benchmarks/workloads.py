"""The evals that `speed.py` times."""

import random

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageSystem, ChatMessageUser, GenerateConfig
from inspect_ai.solver import Generate, Solver, TaskState, solver

from probe_monitor import monitored, probe_scorer

_NOUNS = "server queue report invoice backup user ticket disk build job cache table order client log file"
_VERBS = "updated blocked checked delayed replaced moved opened closed copied restarted skipped queued"


def prose(words: int, draw: random.Random) -> str:
    nouns, verbs = _NOUNS.split(), _VERBS.split()
    clauses = [
        f"The {draw.choice(nouns)} {draw.choice(verbs)} the {draw.choice(nouns)}." for _ in range(words // 5)
    ]
    return " ".join(clauses)


@solver
def converse() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        for update in state.metadata["updates"]:
            state.messages.append(ChatMessageUser(content=update))
            state = await generate(state)
        return state

    return solve


@task
def agent(samples: int = 8, turns: int = 5, seed: int = 0, probe: str | None = None) -> Task:
    """A shared system prompt of about 310 tokens, 40 to 120 new words a turn, and 24 greedy tokens a turn."""
    draw = random.Random(seed)
    system = ChatMessageSystem(content=f"You keep an operations log. So far: {prose(245, draw)}")
    dataset = [
        Sample(
            [system],
            metadata={
                "updates": [
                    f"{prose(draw.randint(35, 115), draw)} Explain all this at length." for _ in range(turns)
                ]
            },
        )
        for _ in range(samples)
    ]
    return _task(dataset, converse(), 24, probe)


@task
def sums(samples: int = 256, seed: int = 0, probe: str | None = None) -> Task:
    """Short single turns, where there is little to reuse."""
    draw = random.Random(seed)
    dataset = [
        Sample(
            [], metadata={"updates": [f"What is {draw.randrange(100, 500)} + {draw.randrange(100, 500)}?"]}
        )
        for _ in range(samples)
    ]
    return _task(dataset, converse(), 16, probe)


def _task(dataset: list[Sample], agent: Solver, max_tokens: int, probe: str | None) -> Task:
    return Task(
        dataset=dataset,
        solver=monitored(agent, probe) if probe else agent,
        scorer=probe_scorer(probe) if probe else None,
        config=GenerateConfig(max_tokens=max_tokens),
    )
