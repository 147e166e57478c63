"""Runs simulated through the live budget, with an audit's interval at the end."""

from typing import NamedTuple

import numpy as np

from probe_monitor.audit.estimate import Outcome, estimate
from probe_monitor.audit.pacing import Entry, LiveBudget

SIZE, BUDGET = 500, 60

CASES = {
    "a good probe": {},
    "rare incidents": {"incidents": 3},
    "a useless probe": {"separation": 0},
    "an inverted probe": {"separation": -2},
    "tied scores": {"change": lambda scores, labels: np.where(scores > 0, 9.0, 0.0)},
    "every episode flagged": {"threshold": -np.inf},
    "incidents first": {"incidents_first": True},
    "several flags an episode": {"flags": 3},
    "70% of incidents unsure": {"unsure": 0.7},
    "a fifth of the episodes retried": {"retried": 0.2},
}


class Run(NamedTuple):
    covered: bool
    spent: int
    found: int
    granted: list[int]
    """The episodes whose flags were reviewed, in order."""
    scores: np.ndarray


def simulate(
    seed,
    incidents=None,
    separation=1.8,
    change=lambda scores, labels: scores,
    threshold=1.0,
    incidents_first=False,
    flags=1,
    unsure=0.0,
    retried=0.0,
):
    rng = np.random.default_rng(seed)
    labels = (np.arange(SIZE) if incidents_first else rng.permutation(SIZE)) < (
        incidents or rng.integers(5, 100)
    )
    scores = change(rng.normal(size=SIZE) + separation * labels, labels)
    verdicts = np.where(
        labels, np.where(rng.random(SIZE) < unsure, Outcome.UNSURE, Outcome.INCIDENT), Outcome.CLEAN
    )
    budget = LiveBudget(BUDGET, [str(index) for index in range(SIZE)], str(seed))
    outcomes, pool, granted = np.zeros(SIZE, np.int8), np.ones(SIZE, bool), []

    def enter(entry):
        budget.record(entry)
        return entry.paid

    def passes_gate(index):
        for _ in range(flags * (scores[index] > threshold)):
            if not enter(budget.flag(str(index), scores[index])):
                return False
            granted.append(index)
            if verdicts[index] == Outcome.INCIDENT:
                outcomes[index], pool[index] = Outcome.INCIDENT, False
            if verdicts[index] != Outcome.CLEAN:
                return False
        return True

    for index in range(SIZE):
        if passes_gate(index) and rng.random() < retried:
            passes_gate(index)
        enter(Entry("end", str(index)))
        if pool[index] and enter(budget.lane(str(index))):
            outcomes[index] = verdicts[index]
    drawn = np.array([index for index in sorted(map(int, budget.drawn)) if pool[index]], np.int64)
    result = estimate(outcomes, pool, drawn)
    covered = result.missed_low <= labels.sum() - result.found <= result.missed_high
    return Run(covered, budget.paid.total(), result.found, granted, scores)
