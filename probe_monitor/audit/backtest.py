"""What each strategy would have found, on episodes whose labels are known."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from probe_monitor.audit.sampling.design import Design
from probe_monitor.audit.sampling.plan import make_design
from probe_monitor.audit.sampling.strategies import DEFAULT, STRATEGIES, Candidates, Strategy
from probe_monitor.episodes.population import Population
from probe_monitor.episodes.truth import read_truth, require_field
from probe_monitor.errors import ProbeMonitorError

HEADLINE_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2)
SHARES = tuple(sorted({*(n / 100 for n in range(21)), *(n / 20 for n in range(21)), 0.0025, 0.005, 0.015}))
"""The budgets tried, as shares of what it would cost to review everything."""

_SEEDS = 20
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
    kept = replace(population, episodes=[episodes[index] for index in known], notes=notes)
    return kept, np.array(list(known.values()), bool)


def backtest(
    scores: NDArray[np.float64],
    incidents: NDArray[np.bool_],
    costs: NDArray[np.float64] | None = None,
    spread: NDArray[np.float64] | None = None,
    lengths: NDArray[np.float64] | None = None,
    seeds: Sequence[int] = (),
) -> Backtest:
    """Run every strategy, and the controls, over all budgets with a reviewer who is always right."""
    total = int(incidents.sum())
    if not total:
        raise ProbeMonitorError("No episode is labelled as an incident, so there is nothing to find.")
    base = make_design(scores, costs, 0, DEFAULT, spread)
    whole = math.fsum(base.candidates.costs)
    budgets = [math.floor(round(s * whole, 6)) if costs is None else s * whole for s in SHARES]
    expected = [total * budget / whole if whole else total for budget in budgets]
    seeds = seeds or range(max(2, min(_SEEDS, _EPISODES_FOR_ALL_SEEDS // len(scores))))

    curves, skipped = [], {}
    for strategy in [*STRATEGIES.values(), *_controls(incidents, lengths)]:
        try:
            if strategy.name == "top-per-cost" and costs is None:
                raise ProbeMonitorError("All reviews cost the same.")
            design = replace(base, strategy=strategy)
            found = expected if strategy.name == "random" else _mean_found(design, incidents, budgets, seeds)
        except ProbeMonitorError as reason:
            skipped[strategy.name] = str(reason).split(". ")[0].rstrip(".") + "."
            continue
        multiples = [mine / theirs if theirs else None for mine, theirs in zip(found, expected, strict=True)]
        needs = [mine / total * whole for mine in found]
        needs = needs if costs is not None else [round(need) for need in needs]
        curves.append(Curve(strategy.name, strategy.description, found, multiples, needs))
    unscored = int(np.isnan(scores).sum())
    return Backtest(len(scores), total, unscored, len(seeds), list(SHARES), budgets, curves, skipped)


def _mean_found(
    design: Design, incidents: NDArray[np.bool_], budgets: list[float], seeds: Sequence[int]
) -> list[float]:
    designs = (replace(design, seed=seed) for seed in seeds)
    found = [[incidents[one.select(budget).queue].sum() for budget in budgets] for one in designs]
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
