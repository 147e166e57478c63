"""What a budget can buy, said before any of it is spent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probe_monitor.audit.queue.allocation import Allocation
from probe_monitor.audit.sampling.budget import Unit
from probe_monitor.audit.sampling.design import Mask, Selection
from probe_monitor.audit.sampling.interval import Outcome, error_after, estimate
from probe_monitor.audit.sampling.plan import AuditPlan
from probe_monitor.episodes.population import ScoreColumn


@dataclass(frozen=True)
class Outlook:
    episodes: int
    unscored: int
    """Those that have no score from any source."""
    scores: dict[str, int]
    """How many episodes each probe, table and scorer scored."""
    selected: int
    added: int
    """Of the selected, those that the audit did not hold before."""
    reviewed_live: int
    known: int
    """Of the selected, those whose verdict came from a sheet or another audit."""
    ranked_lane: int
    """Without those whose verdicts were known."""
    random_lane: int
    unit: Unit
    budget: float
    cost: float
    seed: int
    strategy: str
    learns: bool
    expected_found: float | None
    """In the queue as it starts, if there is one score and it is a calibrated probability. Otherwise None."""
    random_expected: float | None
    """What random sampling would find for the same cost, on the same assumption."""
    tightest_bound: int
    """The upper bound on missed incidents if the random lane turns up none."""
    wanted_bound: int | None
    budget_for_bound: float | None


def outlook(allocation: Allocation, wanted_bound: int | None = None) -> Outlook:
    plan, population = allocation.plan, allocation.population
    has_live = np.array([bool(e.gate and e.gate.is_reviewed) for e in population.episodes], bool)
    is_known = plan.design.live.reviewed & ~has_live
    is_risk = population.has_one_score and population.columns[0].kind != "scorer"
    expected_found, random_expected = expected_finds(plan, is_known) if is_risk else (None, None)
    return Outlook(
        episodes=len(population.episodes),
        unscored=population.unscored(),
        scores={name: column.scored for name, column in _named(population.columns).items()},
        selected=len(plan.selected),
        added=len(allocation.added),
        reviewed_live=int(has_live.sum()),
        known=int(is_known.sum()),
        ranked_lane=sum(lane == "ranked" and not is_known[index] for index, lane in plan.lanes.items()),
        random_lane=list(plan.lanes.values()).count("random"),
        unit=allocation.settings.unit,
        budget=plan.budget,
        cost=plan.spent,
        seed=plan.seed,
        strategy=allocation.settings.strategy,
        learns=allocation.settings.learns,
        expected_found=expected_found,
        random_expected=random_expected,
        tightest_bound=_tightest_bound(plan.selection, plan.top_ups),
        wanted_bound=wanted_bound,
        budget_for_bound=None if wanted_bound is None else budget_for_bound(plan, wanted_bound),
    )


def _named(columns: Sequence[ScoreColumn]) -> dict[str, ScoreColumn]:
    """Two versions of a probe may have one name."""
    named: dict[str, ScoreColumn] = {}
    for place, column in enumerate(columns, 1):
        named[f"{column} ({place})" if str(column) in named else str(column)] = column
    return named


def expected_finds(plan: AuditPlan, is_known: Mask | bool = False) -> tuple[float, float] | tuple[None, None]:
    """What the plan and random sampling would newly find, taking each score as the chance of an incident."""
    candidates, queue = plan.design.candidates, plan.selection.queue
    scores = candidates.scores[~np.isnan(candidates.scores)]
    if not len(scores) or scores.min() < 0 or scores.max() > 1:
        return None, None
    chances = np.where(is_known, 0, np.nan_to_num(candidates.scores, nan=scores.mean()))
    costs = np.where(is_known, 0, candidates.costs)
    share = costs[queue].sum() / total if (total := costs.sum()) else 1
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
