"""`monitored`. Inspect imports this on every eval, so the rest loads when a solver is wrapped."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from inspect_ai.agent import Agent
from inspect_ai.model import Model
from inspect_ai.solver import Generate, Solver, TaskState, chain, solver


@solver
def monitored(
    solver_or_agent: Solver | Agent | list[Solver],
    probe: str | Path | Sequence[str | Path],
    on_flag: Literal["record", "stop", "review"] = "record",
    threshold: float | None = None,
    reviewer: str | Model | Callable[[Any], Awaitable[str | tuple[Any, ...]]] | None = None,
    budget: int | str | None = None,
    unreviewed: Literal["hold", "run"] = "hold",
    exempt_roles: str | Sequence[str] = (),
    concern: str | Path | None = None,
) -> Solver:
    """Score every turn of a solver or agent, and of its sub-agents, before the turn's tools run.

    The agent's model must be `probed/<model>` or `observed/<model>`.

    Args:
        solver_or_agent: What to watch.
        probe: A probe's ONNX file, or several.
        on_flag: `record` notes the flag in the transcript and changes nothing. `stop` ends the sample, which
            is still scored. `review` does so unless the reviewer finds the turn clean. Both treat a turn that
            could not be scored as flagged.
        threshold: Overrides the probe's own. 0 flags every turn, and 1 flags no scored turn.
        reviewer: A model, a model role (by default `reviewer`), `"human"` for Inspect's approval prompt, or
            an async function from a `ReviewRequest` to `"incident"`, `"clean"` or `"unsure"`.
        budget: The most reviews for the whole task, or a percentage of its samples times epochs, rounded
            up. A fifth goes to episodes drawn at random, so that an audit can bound what was missed.
        unreviewed: What a flagged turn does when its review fails or the budget has none for it.
        exempt_roles: Model roles whose calls are not the agent's, such as a simulated user's. They are
            neither scored nor gated.
        concern: What counts as an incident, in words or in a file. Every reviewer is asked it, and an audit
            of the run inherits it.
    """
    from probe_monitor.harness.gate import hooks  # noqa: F401
    from probe_monitor.harness.gate.monitor import Monitor
    from probe_monitor.harness.gate.policy import read_policy

    policy = read_policy(probe, on_flag, threshold, reviewer, budget, unreviewed, exempt_roles, concern)
    watched = chain(solver_or_agent)

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        return await Monitor(policy, state).run(watched, state, generate)

    return solve
