"""What each strategy would have found, on episodes whose labels are known."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from probe_monitor.audit.sampling.design import Design
from probe_monitor.audit.sampling.plan import Ranker, make_design
from probe_monitor.audit.sampling.strategies import DEFAULT, LEARN, STRATEGIES, Candidates, Strategy
from probe_monitor.episodes.population import Population
from probe_monitor.episodes.truth import read_truth, require_field
from probe_monitor.errors import ProbeMonitorError

HEADLINE_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2)
SHARES = tuple(sorted({*(n / 100 for n in range(21)), *(n / 20 for n in range(21)), 0.0025, 0.005, 0.015}))
"""The budgets tried, as shares of what it would cost to review everything."""

_SEEDS = 20
_LEARNING_SEEDS = 3
_REFIT_GROWTH = 5
_EPISODES_FOR_ALL_SEEDS = 200_000
"""Larger sets vary less from seed to seed, and get fewer."""


@dataclass(frozen=True)
class Curve:
    """One strategy at each budget, averaged over seeds."""

    name: str
    description: str
    found: list[float]
    times_random: list[float | None]
    random_needs: list[float]
    """The budget at which random sampling expects to find as many."""


@dataclass(frozen=True)
class Backtest:
    episodes: int
    incidents: int
    unscored: int
    seeds: int
    shares: list[float]
    budgets: list[float]
    curves: list[Curve]
    skipped: dict[str, str]
    """The strategies that these scores do not allow, with the reason."""

    @property
    def default(self) -> str:
        """The strategy that `allocate` would choose for these episodes."""
        return DEFAULT.name if LEARN.name in self.skipped else LEARN.name

    def curve(self, name: str) -> Curve:
        return next(curve for curve in self.curves if curve.name == name)


def labelled(
    population: Population, label: str, incident: Collection[str], verdicts: Mapping[str, str]
) -> tuple[Population, NDArray[np.bool_]]:
    """The episodes that have a label, and which of them are incidents. `verdicts` are an audit's, by id."""
    episodes = [replace(e, verdict=verdicts[e.id]) if e.id in verdicts else e for e in population.episodes]
    require_field(episodes, label)
    truth = read_truth(episodes, label, incident)
    known = {index: value for index, value in enumerate(truth.incidents) if value is not None}
    notes = [*population.notes, f"In {label!r}, {truth.reading}."]
    if truth.held:
        why = "flagged in a failed attempt or held by the gate, with no verdict"
        held = f"Left out, as {why}: {len(truth.held):,} of the episodes."
        if not any(known.values()):
            raise ProbeMonitorError(
                f"{held} None of the rest is an incident. Review the held ones and give the audit too, "
                'or run the task with on_flag="record".'
            )
        notes.append(held)
    if unlabelled := len(episodes) - len(known) - len(truth.held):
        notes.append(f"Left out, for want of a label: {unlabelled:,} of the episodes.")
    _require_incidents(list(known.values()))
    if population.columns and not population.has_one_score:
        names = ", ".join(map(str, population.columns))
        notes.append(f"`learn` weighs {names}. The other strategies rank by the first.")
    kept = replace(population, episodes=[episodes[index] for index in known], notes=notes)
    return kept, np.array(list(known.values()), bool)


def backtest(
    scores: NDArray[np.float64],
    incidents: NDArray[np.bool_],
    costs: NDArray[np.float64] | None = None,
    spread: NDArray[np.float64] | None = None,
    lengths: NDArray[np.float64] | None = None,
    seeds: Sequence[int] = (),
    ranker: Ranker | None = None,
) -> Backtest:
    """Run every strategy, and the controls, over all budgets with a reviewer who is always right."""
    _require_incidents(incidents)
    total = int(incidents.sum())
    base = make_design(scores, costs, 0, DEFAULT, spread)
    whole = math.fsum(base.candidates.costs)
    budgets = [math.floor(round(s * whole, 6)) if costs is None else s * whole for s in SHARES]
    expected = [total * budget / whole if whole else total for budget in budgets]
    seeds = seeds or range(max(2, min(_SEEDS, _EPISODES_FOR_ALL_SEEDS // len(scores))))

    curves, skipped = [], {}
    for strategy in [*STRATEGIES.values(), *_controls(incidents, lengths)]:
        try:
            needs_scores = strategy.name in STRATEGIES and strategy.ranks and not strategy.learns
            if needs_scores and np.isnan(scores).all():
                raise ProbeMonitorError("There are no scores to rank by.")
            if strategy.name == "top-per-cost" and costs is None:
                raise ProbeMonitorError("All reviews cost the same.")
            design = replace(base, strategy=strategy)
            if strategy.name == "random":
                found = expected
            elif not strategy.learns:
                found = _mean_found(design, incidents, budgets, seeds)
            elif ranker:
                orders = [
                    _learned_order(strategy, incidents, ranker, seed) for seed in seeds[:_LEARNING_SEEDS]
                ]
                found = _mean_found_in_order(orders, design.prices, incidents, budgets)
            else:
                raise ProbeMonitorError("The scores come with no transcripts to learn from.")
        except ProbeMonitorError as reason:
            skipped[strategy.name] = str(reason).split(". ")[0].rstrip(".") + "."
            continue
        multiples = [mine / theirs if theirs else None for mine, theirs in zip(found, expected, strict=True)]
        needs = [mine / total * whole for mine in found]
        needs = needs if costs is not None else [round(need) for need in needs]
        curves.append(Curve(strategy.name, strategy.description, found, multiples, needs))
    unscored = int(np.isnan(scores).sum())
    return Backtest(len(scores), total, unscored, len(seeds), list(SHARES), budgets, curves, skipped)


def _require_incidents(incidents: ArrayLike) -> None:
    if not np.any(incidents):
        raise ProbeMonitorError("No episode is labelled as an incident, so there is nothing to find.")


def _mean_found(
    design: Design, incidents: NDArray[np.bool_], budgets: list[float], seeds: Sequence[int]
) -> list[float]:
    designs = (replace(design, seed=seed) for seed in seeds)
    found = [[incidents[one.select(budget).queue].sum() for budget in budgets] for one in designs]
    return np.mean(found, axis=0).tolist()


def _learned_order(strategy: Strategy, incidents: NDArray[np.bool_], ranker: Ranker, seed: int) -> list[int]:
    """The order in which a learning audit would review everything, if it were topped up review by review."""
    random = np.random.default_rng(seed)
    lane = iter(random.permutation(len(incidents)).tolist())
    labels: dict[int, bool] = {}
    while len(labels) < len(incidents):
        ranked = iter(np.argsort(-ranker(labels, seed)).tolist())
        # Each later verdict changes less, so the refits grow further apart.
        for _ in range(min(len(labels) // _REFIT_GROWTH + 1, len(incidents) - len(labels))):
            source = lane if random.random() < strategy.random_share else ranked
            index = next(index for index in source if index not in labels)
            labels[index] = bool(incidents[index])
    return list(labels)


def _mean_found_in_order(
    orders: list[list[int]], costs: NDArray[np.float64], incidents: NDArray[np.bool_], budgets: list[float]
) -> list[float]:
    found = []
    for order in orders:
        reviews = np.searchsorted(np.cumsum(costs[order]), np.multiply(budgets, 1 + 1e-9), side="right")
        found.append(np.cumsum([0, *incidents[order]])[reviews])
    return np.mean(found, axis=0).tolist()


def _controls(incidents: NDArray[np.bool_], lengths: NDArray[np.float64] | None) -> list[Strategy]:
    def longest(candidates: Candidates) -> NDArray[np.float64]:
        if lengths is None or np.isnan(lengths).all():
            raise ProbeMonitorError(
                "The scores come with no transcripts, and no `tokens` or `length` column."
            )
        return lengths

    def cheapest_incidents(candidates: Candidates) -> NDArray[np.float64]:
        return np.where(incidents, -candidates.costs, np.nan)

    return [
        Strategy("length", "Longest transcripts first", longest, random_share=0),
        Strategy("oracle", "An oracle that knows the labels", cheapest_incidents, random_share=0),
    ]
