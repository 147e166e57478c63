"""Audits simulated under conditions that break careless intervals.

Each case takes a seed and returns the estimate, the true number missed, and whether the budget was kept.
"""

from dataclasses import replace

import numpy as np

from probe_monitor import AuditPlan, allocate
from probe_monitor.audit.sampling.design import LiveLanes
from probe_monitor.audit.sampling.plan import make_design

SIZE, BUDGET = 1000, 120


def world(seed, separation=1.8, incidents=None):
    """The number of incidents varies with the seed, so that no one lucky count hides a fault."""
    rng = np.random.default_rng([seed, 1])
    labels = rng.permutation(SIZE) < (incidents or rng.integers(10, 200))
    return rng, rng.normal(size=SIZE) + separation * labels, labels


def outcome(plan, labels, verdicts=None):
    result = plan.estimate({i: labels[i] for i in plan.selected} if verdicts is None else verdicts)
    return result, labels.sum() - result.found, plan.design.prices[plan.selected].sum() <= plan.budget + 1e-9


def plain(seed, change=lambda scores, labels: scores, **conditions):
    _, scores, labels = world(seed, **conditions)
    return outcome(allocate(change(scores, labels), BUDGET, seed=seed), labels)


def with_costs(seed, incident_cost, strategy="top-plus-random", top_up=False):
    rng, scores, labels = world(seed, separation=0.8)
    costs = rng.lognormal(size=SIZE) * np.where(labels, incident_cost, 1)
    plan = allocate(np.exp(scores), "6%" if top_up else "12%", costs, seed, strategy=strategy)
    return outcome(plan.top_up("12%") if top_up else plan, labels)


def with_reviewer(seed, review):
    rng, scores, labels = world(seed, separation=1)
    plan = allocate(scores, 2 * BUDGET, seed=seed)
    return outcome(plan, labels, review(plan, scores, labels, rng))


def first_half(plan, scores, labels, rng):
    return {i: labels[i] for i in plan.selected[: len(plan.selected) // 2]}


def highest_scores_first(plan, scores, labels, rng):
    return {i: labels[i] for i in sorted(plan.selected, key=lambda i: -scores[i])[:-20]}


def puts_off_incidents(plan, scores, labels, rng):
    return {i: labels[i] for i in plan.selected if not labels[i] or rng.random() < 0.3}


def unsure_of_incidents(plan, scores, labels, rng):
    return {i: None if labels[i] and rng.random() < 0.7 else labels[i] for i in plan.selected}


def stops_when_it_looks_good(plan, scores, labels, rng):
    """Does the ranked lane, then watches the bound, and stops if it is ever too low."""
    verdicts = {i: labels[i] for i in plan.selected if plan.lanes[i] == "ranked"}
    for lot in np.array_split(plan.selection.drawn, 4):
        verdicts |= {i: labels[i] for i in lot}
        if (result := plan.estimate(verdicts)).found + result.missed_high < labels.sum():
            break
    return verdicts


def tops_up_until_it_looks_good(seed):
    _, scores, labels = world(seed, separation=0.8)
    plan = allocate(scores, BUDGET, seed=seed)
    for budget in (180, 260, 400):
        result, missed, _ = outcome(plan, labels)
        if result.missed_high < missed:
            break
        plan = plan.top_up(budget)
    return outcome(plan, labels)


def after_live_review(seed, budget, lane_sizes=(30,), unknown=0):
    """Runs of equal size, the first with all the incidents. The gate can pay for half of its flags."""
    rng, scores, labels = world(seed)
    order = np.argsort(~labels, kind="stable")
    scores, labels, run = scores[order], labels[order], np.arange(SIZE) * len(lane_sizes) // SIZE
    drawn = np.zeros(SIZE, bool)
    for number, size in enumerate(lane_sizes):
        drawn[rng.choice(np.flatnonzero(run == number), size, replace=False)] = True
    gated = scores > 2
    ranked = gated & (rng.random(SIZE) < 0.5)
    live = LiveLanes(run, drawn, ranked, gated, drawn | ranked)
    if unknown:
        known = np.arange(SIZE) >= unknown
        live = replace(LiveLanes(*(column * known for column in vars(live).values())), run=known.astype(int))
    design = make_design(scores, None, seed, "top-plus-random", live=live)
    return outcome(AuditPlan(design, design.select(budget), budget, counted=True), labels)


CASES = {
    "a good probe": plain,
    "rare incidents": lambda seed: plain(seed, incidents=3),
    "a useless probe": lambda seed: plain(seed, separation=0),
    "an inverted probe": lambda seed: plain(seed, separation=-2),
    "tied scores": lambda seed: plain(seed, lambda scores, labels: scores > 0),
    "incidents unscored": lambda seed: plain(seed, lambda scores, labels: np.where(labels, np.nan, scores)),
    "dear incidents": lambda seed: with_costs(seed, 10),
    "cheap incidents": lambda seed: with_costs(seed, 0.1),
    "dear incidents, by score per cost": lambda seed: with_costs(seed, 10, "top-per-cost"),
    "dear incidents, at random": lambda seed: with_costs(seed, 10, "random"),
    "dear incidents, topped up": lambda seed: with_costs(seed, 10, top_up=True),
    "half done": lambda seed: with_reviewer(seed, first_half),
    "part done, highest scores first": lambda seed: with_reviewer(seed, highest_scores_first),
    "part done, incidents put off": lambda seed: with_reviewer(seed, puts_off_incidents),
    "70% of incidents unsure": lambda seed: with_reviewer(seed, unsure_of_incidents),
    "stopped when the bound looks best": lambda seed: with_reviewer(seed, stops_when_it_looks_good),
    "topped up until the bound looks best": tops_up_until_it_looks_good,
    "live review alone": lambda seed: after_live_review(seed, 0),
    "live, then offline": lambda seed: after_live_review(seed, 60),
    "live, in runs drawn at different rates": lambda seed: after_live_review(seed, 60, (5, 40, 15)),
    "live, with incidents that left no record": lambda seed: after_live_review(seed, 0, unknown=10),
}


def measure(case, seeds):
    """The share of intervals that hold the truth, their median width, and how many plans overspent."""
    runs = [CASES[case](seed) for seed in range(seeds)]
    covered = np.mean([result.missed_low <= missed <= result.missed_high for result, missed, _ in runs])
    width = np.median([result.missed_high - result.missed_low for result, _, _ in runs])
    return float(covered), float(width), sum(not kept for _, _, kept in runs)
