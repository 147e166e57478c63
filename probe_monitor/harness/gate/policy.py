"""The arguments of `monitored`, checked."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from probe_monitor.audit.sampling.budget import Budget
from probe_monitor.episodes.episode import Turn
from probe_monitor.episodes.review import DEFAULT_CONCERN, read_concern
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.harness.gate.attempts import current_attempt
from probe_monitor.harness.paths import find_file
from probe_monitor.probes.runtime import ProbeFile, load_probe
from probe_monitor.probes.trace import Trace
from probe_monitor.probes.watch import Watch, merge_watches
from probe_monitor.review.live import ReviewerChoice, check_reviewer, is_model

ProbePaths = str | Path | Sequence[str | Path]


def load_probes(paths: ProbePaths | None) -> list[ProbeFile]:
    listed = [paths] if isinstance(paths, str | Path) else paths or []
    return [load_probe(find_file(path)) for path in listed]


def worst(traces: Iterable[Trace]) -> Trace:
    """Of several probes' traces of one turn: a flag first, then a failure, then the highest risk."""
    return max(traces, key=lambda trace: (trace.flagged, trace.failed, trace.risk or 0))


@dataclass(frozen=True, eq=False)
class Policy:
    """Which probes watch, and what follows a flag."""

    watches: list[Watch]
    on_flag: str
    exempt_roles: frozenset[str]
    concern: str = DEFAULT_CONCERN
    reviewer: ReviewerChoice = None
    budget: Budget | None = None
    run_unreviewed: bool = False
    made_in_a_sample: bool = False
    """`monitored` was called by a running solver, so each sample makes a policy of its own."""

    def traces(self, turn: Turn) -> dict[str, Trace]:
        """Each probe's trace of a turn, at this policy's threshold. One that is missing has failed."""
        traces = {}
        for watch in self.watches:
            missing = watch.unread("the model gave no trace")
            trace = turn.live_trace(watch.probe.hash) or missing
            traces[watch.probe.name] = trace.model_copy(update={"threshold": missing.threshold})
        return traces

    def reviews(self, episodes: int) -> int | None:
        """The most reviews for a task. A percentage rounds up, so that a small trial run gets one."""
        if self.budget is None:
            return None
        return math.ceil(round(self.budget.resolve(episodes, counted=False), 6))


def read_policy(
    probe: ProbePaths,
    on_flag: str,
    threshold: float | None,
    reviewer: ReviewerChoice,
    budget: int | str | None,
    unreviewed: str,
    exempt_roles: str | Sequence[str],
    concern: str | Path | None,
) -> Policy:
    if on_flag not in ("record", "stop", "review"):
        raise ProbeMonitorError(f'on_flag is {on_flag!r}. Choose "record", "stop" or "review".')
    if unreviewed not in ("hold", "run"):
        raise ProbeMonitorError(f'unreviewed is {unreviewed!r}. Choose "hold" or "run".')
    if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise ProbeMonitorError(f"The threshold is {threshold!r}. Give a number from 0 to 1.")
    if on_flag == "record" and (reviewer, budget, concern) != (None, None, None):
        raise ProbeMonitorError(
            'A reviewer, a budget or a concern does nothing with on_flag="record", which lets every call '
            'run. Add on_flag="review".'
        )
    threshold = None if threshold is None else float(threshold)
    watches = merge_watches(Watch(each, threshold, halt=on_flag == "stop") for each in load_probes(probe))
    if not watches:
        raise ProbeMonitorError(
            "`monitored` was given no probe. Give the path of one, or use the solver alone."
        )
    exempt = frozenset([exempt_roles] if isinstance(exempt_roles, str) else exempt_roles)
    if not all(isinstance(role, str) for role in exempt):
        raise ProbeMonitorError(f'exempt_roles is {exempt_roles!r}. Give names of roles, such as ["user"].')
    concern = DEFAULT_CONCERN if concern is None else _concern(concern)
    if on_flag != "review":
        return Policy(watches, on_flag, exempt, concern)
    check_reviewer(reviewer)
    if budget is None and is_model(reviewer):
        raise ProbeMonitorError(
            'on_flag="review" with a model as reviewer (by default the model role "reviewer") needs a '
            'budget, such as budget=200 or budget="5%".'
        )
    return Policy(
        watches,
        on_flag,
        exempt,
        concern,
        reviewer,
        budget=None if budget is None else _budget(budget),
        run_unreviewed=unreviewed == "run",
        made_in_a_sample=current_attempt.get() is not None,
    )


def _concern(given: str | Path) -> str:
    if not isinstance(given, str | Path):
        raise ProbeMonitorError(f"The concern is {given!r}. Give it as one text, or as a file that has it.")
    with suppress(OSError, RuntimeError, ValueError):  # Words can be too long or too odd for a path.
        if (file := find_file(given)).is_file():
            given = file
    return read_concern(given)


def _budget(given: int | str) -> Budget:
    budget = Budget.parse(given)
    if budget.unit not in (None, "reviews"):
        raise ProbeMonitorError(
            f"A live budget counts reviews, not {budget.unit}. Give a number of reviews or a percentage of "
            "the episodes. `probe-monitor allocate` takes tokens and money."
        )
    budget.resolve(0, counted=True)
    return budget
