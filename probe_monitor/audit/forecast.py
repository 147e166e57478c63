"""What a budget can buy, said before any of it is spent."""

import math
from dataclasses import dataclass

import numpy as np

from probe_monitor.audit.queue.allocation import Allocation
from probe_monitor.audit.sampling.budget import Unit
from probe_monitor.audit.sampling.design import Selection
from probe_monitor.audit.sampling.interval import Outcome, error_after, estimate
from probe_monitor.audit.sampling.plan import AuditPlan


@dataclass(frozen=True)
class Outlook:
    episodes: int
    unscored: int
    selected: int
    added: int
    """Of the selected, those that the audit did not hold before."""
    reviewed_live: int
    random_lane: int
    unit: Unit
    budget: float
    cost: float
    seed: int
    strategy: str
    expected_found: float | None
    """If the scores are calibrated probabilities. None if they cannot be probabilities."""
    random_expected: float | None
    """What random sampling would find for the same cost, on the same assumption."""
    tightest_bound: int
    """The upper bound on missed incidents if the random lane turns up none."""
    wanted_bound: int | None
    budget_for_bound: float | None


def outlook(allocation: Allocation, wanted_bound: int | None = None) -> Outlook:
    plan = allocation.plan
    expected_found, random_expected = expected_finds(plan)
    return Outlook(
        episodes=len(allocation.population.episodes),
        unscored=int(np.isnan(plan.design.candidates.scores).sum()),
        selected=len(plan.selected),
        added=len(allocation.added),
        reviewed_live=int(plan.design.live.reviewed.sum()),
        random_lane=list(plan.lanes.values()).count("random"),
        unit=allocation.settings.unit,
        budget=plan.budget,
        cost=plan.spent,
        seed=plan.seed,
        strategy=allocation.settings.strategy,
        expected_found=expected_found,
        random_expected=random_expected,
        tightest_bound=_tightest_bound(plan.selection, plan.top_ups),
        wanted_bound=wanted_bound,
        budget_for_bound=None if wanted_bound is None else budget_for_bound(plan, wanted_bound),
    )


def expected_finds(plan: AuditPlan) -> tuple[float, float] | tuple[None, None]:
    """What the plan and random sampling would find, taking each score as the chance of an incident."""
    candidates, queue = plan.design.candidates, plan.selection.queue
    known = candidates.scores[~np.isnan(candidates.scores)]
    if not len(known) or known.min() < 0 or known.max() > 1:
        return None, None
    chances = np.nan_to_num(candidates.scores, nan=known.mean())
    share = candidates.costs[queue].sum() / total if (total := candidates.costs.sum()) else 1
    return float(chances[queue].sum()), float(chances.sum() * share)


def budget_for_bound(plan: AuditPlan, bound: int) -> float:
    """The total budget at which the plan's strategy could bound the missed incidents at `bound`."""
    costs = plan.design.candidates.costs
    short, enough = 0.0, math.fsum(costs)
    while enough - short > (1 if plan.counted else max(enough, costs.mean()) / 1000):
        middle = (short + enough) // 2 if plan.counted else (short + enough) / 2
        if _tightest_bound(plan.design.select(middle), plan.top_ups) <= bound:
            enough = middle
        else:
            short = middle
    return enough


def _tightest_bound(selection: Selection, top_ups: int) -> int:
    outcomes = np.zeros(len(selection.pool), np.int8)
    outcomes[selection.queue] = Outcome.CLEAN
    return estimate(outcomes, selection.pool, selection.drawn, error_after(top_ups)).missed_high
