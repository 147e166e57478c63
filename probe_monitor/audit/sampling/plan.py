"""Choosing which episodes to review, and saying afterwards what was missed."""

import math
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from probe_monitor.audit.sampling.budget import Budget, amount_text
from probe_monitor.audit.sampling.design import Design, LiveLanes, Selection, choose_again
from probe_monitor.audit.sampling.interval import OUTCOMES, Estimate, Outcome, error_after, estimate
from probe_monitor.audit.sampling.strategies import Candidates, Strategy, find_strategy
from probe_monitor.errors import ProbeMonitorError

Lane = Literal["ranked", "random"]
Verdicts = Mapping[int, bool | str | None]
Ranker = Callable[[Mapping[int, bool], int], NDArray[np.float64]]
"""From which episodes proved to be incidents, and a seed, to a priority for every episode."""


@dataclass(frozen=True, eq=False)
class AuditPlan:
    """Which episodes to review. `allocate` makes one."""

    design: Design = field(repr=False)
    selection: Selection = field(repr=False)
    budget: float
    """In reviews, or in the unit of the costs."""
    counted: bool
    """Whether the budget is a count of reviews."""
    top_ups: int = 0
    """How often the budget was raised after verdicts could have been seen."""
    ranker: Ranker | None = field(default=None, repr=False)
    """If the strategy learns."""

    @property
    def seed(self) -> int:
        return self.design.seed

    @cached_property
    def selected(self) -> list[int]:
        """Indices into the scores. Reviewing in this order keeps a part-done audit's interval tightest."""
        return self.selection.queue.tolist()

    @cached_property
    def lanes(self) -> dict[int, Lane]:
        """Why each selected episode is there."""
        drawn = set(self.selection.drawn.tolist())
        return {index: "random" if index in drawn else "ranked" for index in self.selected}

    @cached_property
    def probabilities(self) -> NDArray[np.float64]:
        """Each episode's chance of selection: 1 in the ranked lane, and the random lane's rate elsewhere.

        With unequal costs, what the draw happens to cost moves the end of the ranked lane a little. A
        learner's choices have no known chance, so under `learn` this is the chance of the random lane alone.
        """
        pool = self.selection.pool
        return np.where(pool, len(self.selection.drawn) / max(1, pool.sum()), 1.0)

    @property
    def spent(self) -> float:
        """What the selected reviews cost. It is never more than the budget."""
        return math.fsum(self.design.prices[self.selection.queue])

    def estimate(self, verdicts: Verdicts) -> Estimate:
        """What was found and missed, however many of the reviews are done.

        Args:
            verdicts: For each reviewed index, True or `"incident"`, False or `"clean"`, None or `"unsure"`.
        """
        pool, drawn, learns = self.selection.pool, self.selection.drawn, self.design.strategy.learns
        return estimate(self._outcomes(verdicts), pool, drawn, error_after(self.top_ups), learns)

    def waiting(self, verdicts: Verdicts) -> list[int]:
        """The selected episodes that have no verdict, in the order to review them."""
        return [index for index in self.selected if index not in verdicts]

    def learn(self, verdicts: Verdicts, keep: Collection[int] = ()) -> "AuditPlan":
        """The plan with the rest of its ranked lane chosen again, if its strategy learns.

        Args:
            verdicts: All of them so far, as for `estimate`.
            keep: Episodes that someone is reviewing now, which must stay.
        """
        outcomes, queue, live = self._outcomes(verdicts), self.selection.queue, self.design.live
        if self.ranker is None:
            return self
        stays = (outcomes != Outcome.PENDING) | live.reviewed | live.gated
        stays[self.selection.drawn] = stays[list(keep)] = True
        decided = np.flatnonzero(np.isin(outcomes, [Outcome.CLEAN, Outcome.INCIDENT])).tolist()
        labels = {index: bool(outcomes[index] == Outcome.INCIDENT) for index in decided}
        queue = choose_again(
            queue, ~stays[queue], self.ranker(labels, self.seed), self.design.prices, self.budget
        )
        return replace(self, selection=replace(self.selection, queue=queue))

    def top_up(self, budget: float | str) -> "AuditPlan":
        """The plan for a larger total budget. It keeps this one's episodes, so none is paid for twice."""
        amount = _amount(budget, self.design.candidates.costs, self.counted)
        if amount < self.budget:
            raise ProbeMonitorError(
                f"A top-up is the new total, and {budget} is less than this plan's "
                f"{amount_text(self.budget, 'reviews' if self.counted else 'cost units')}."
            )
        if amount == self.budget:
            return self
        selection = self.design.select(amount, self.selection.queue)
        return replace(self, selection=selection, budget=amount, top_ups=self.top_ups + 1)

    def _outcomes(self, verdicts: Verdicts) -> NDArray[np.int8]:
        outcomes = np.zeros(len(self.selection.pool), np.int8)
        for index, verdict in verdicts.items():
            if index not in self.lanes:
                raise ProbeMonitorError(f"There is a verdict for {index!r}, which is not in `plan.selected`.")
            outcomes[index] = _outcome(index, verdict)
        return outcomes


def first_plan(design: Design, budget: float | str, counted: bool, ranker: Ranker | None = None) -> AuditPlan:
    amount = _amount(budget, design.candidates.costs, counted)
    return AuditPlan(design, design.select(amount), amount, counted, ranker=ranker)


def make_design(
    scores: ArrayLike,
    costs: ArrayLike | None,
    seed: int | None,
    strategy: str | Strategy,
    spread: ArrayLike | None = None,
    live: LiveLanes | None = None,
) -> Design:
    """Check `allocate`'s arguments."""
    risks = _column("scores", scores)
    size = len(risks)
    if not size:
        raise ProbeMonitorError("There are no scores, so there is nothing to review.")
    prices = np.ones(size) if costs is None else _column("costs", costs, size)
    if len(bad := np.flatnonzero(~np.isfinite(prices) | (prices < 0))):
        raise ProbeMonitorError(
            f"costs[{bad[0]}] is {prices[bad[0]]}. Each cost must be a number, 0 or more."
        )
    if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
        raise ProbeMonitorError(f"The seed must be a whole number, 0 or more, not {seed!r}.")
    spreads = np.full(size, np.nan) if spread is None else _column("spread", spread, size)
    return Design(
        Candidates(risks, prices, spreads),
        find_strategy(strategy),
        secrets.randbits(32) if seed is None else int(seed),
        live or LiveLanes.none(size),
    )


def _amount(budget: float | str, costs: NDArray[np.float64], counted: bool) -> float:
    parsed = Budget.parse(budget)
    if parsed.unit and counted != (parsed.unit == "reviews"):
        fix = "Give each episode's cost as `costs`" if counted else "Leave out `costs`"
        raise ProbeMonitorError(f"The budget {budget!r} is in {parsed.unit}. {fix}.")
    return parsed.resolve(len(costs) if counted else math.fsum(costs), counted)


def _column(name: str, values: ArrayLike, size: int | None = None) -> NDArray[np.float64]:
    try:
        column = np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise ProbeMonitorError(f"`{name}` must be a list of numbers: {error}.") from error
    if column.ndim != 1:
        raise ProbeMonitorError(f"`{name}` must hold one number an episode, and has shape {column.shape}.")
    if size is not None and len(column) != size:
        raise ProbeMonitorError(f"There are {size} scores, and `{name}` has {len(column)} entries.")
    return column


def _outcome(index: int, verdict: Any) -> Outcome:
    if verdict is None:
        return Outcome.UNSURE
    if isinstance(verdict, str) and verdict in OUTCOMES:
        return OUTCOMES[verdict]
    if verdict in (0, 1):
        return Outcome.INCIDENT if verdict else Outcome.CLEAN
    raise ProbeMonitorError(
        f"The verdict for {index} is {verdict!r}. Give True (incident), False (clean) or None (unsure)."
    )
