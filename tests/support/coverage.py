"""Audits simulated under conditions that break careless intervals.

Each case takes a seed and one of `METHODS`. It returns the estimate, the true number missed, and whether the
budget was kept.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from probe_monitor.audit.learning.features import SIGNALS, PoolFeatures
from probe_monitor.audit.learning.learner import rank
from probe_monitor.audit.sampling.design import LiveLanes
from probe_monitor.audit.sampling.plan import first_plan, make_design

SIZE, BUDGET = 1000, 120


def real_learner(plan, labels):
    """The product's, on the scores and on features in which incidents resemble each other."""
    rng = np.random.default_rng([plan.seed, 2])
    embeddings = rng.normal(size=(SIZE, 8)) + np.outer(labels, rng.normal(size=8)) / 2
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    signals = rng.normal(size=(SIZE, len(SIGNALS))).astype(np.float32)
    features = PoolFeatures(embeddings.astype(np.float16), signals, signals[:, :0])
    return partial(rank, features.with_scores([plan.design.candidates.scores]))


def misleading_learner(plan, labels):
    """It knows every label and the random lane. It finds all that it can if the lane looks too good to be
    true, which lowers the upper bound, and otherwise nothing, which raises the lower one."""
    lane = plan.selection.drawn
    flatters = labels[lane].sum() < labels[plan.selection.pool].mean() * len(lane)
    return lambda verdicts, seed: (labels if flatters else ~labels).astype(float)


METHODS = {"fixed order": None, "learner": real_learner, "misleading learner": misleading_learner}


def audit(method, scores, labels, budget, seed, costs=None, strategy="top-plus-random", live=None):
    learner = METHODS[method] if strategy != "random" else None
    design = make_design(scores, costs, seed, "learn" if learner else strategy, live=live)
    plan = first_plan(design, budget, counted=costs is None)
    return learned(replace(plan, ranker=learner(plan, labels)), labels) if learner else plan


def learned(plan, labels, verdicts=()):
    """The plan once its learner has seen the verdicts on its queue, a third at a time."""
    verdicts = {index: labels[index] for index in verdicts}
    for thirds in (3, 2) if plan.ranker else ():
        waiting = plan.waiting(verdicts)
        verdicts |= {index: labels[index] for index in waiting[: len(waiting) // thirds]}
        plan = plan.learn(verdicts)
    return plan


def topped_up(plan, labels, budget):
    return learned(plan.top_up(budget), labels, plan.selected)


def world(seed, separation=1.8, incidents=None):
    """The number of incidents varies with the seed, so that no one lucky count hides a fault."""
    rng = np.random.default_rng([seed, 1])
    labels = rng.permutation(SIZE) < (incidents or rng.integers(10, 200))
    return rng, rng.normal(size=SIZE) + separation * labels, labels


def outcome(plan, labels, verdicts=None):
    result = plan.estimate({i: labels[i] for i in plan.selected} if verdicts is None else verdicts)
    return result, labels.sum() - result.found, plan.design.prices[plan.selected].sum() <= plan.budget + 1e-9


def plain(seed, method, change=lambda scores, labels: scores, **conditions):
    _, scores, labels = world(seed, **conditions)
    return outcome(audit(method, change(scores, labels), labels, BUDGET, seed), labels)


def with_costs(seed, method, incident_cost, strategy="top-plus-random", top_up=False):
    rng, scores, labels = world(seed, separation=0.8)
    costs = rng.lognormal(size=SIZE) * np.where(labels, incident_cost, 1)
    plan = audit(method, np.exp(scores), labels, "6%" if top_up else "12%", seed, costs, strategy)
    return outcome(topped_up(plan, labels, "12%") if top_up else plan, labels)


def with_reviewer(seed, method, review):
    rng, scores, labels = world(seed, separation=1)
    plan = audit(method, scores, labels, 2 * BUDGET, seed)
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


def tops_up_until_it_looks_good(seed, method):
    _, scores, labels = world(seed, separation=0.8)
    plan = audit(method, scores, labels, BUDGET, seed)
    for budget in (180, 260, 400):
        result, missed, _ = outcome(plan, labels)
        if result.missed_high < missed:
            break
        plan = topped_up(plan, labels, budget)
    return outcome(plan, labels)


def after_live_review(seed, method, budget, lane_sizes=(30,), unknown=0):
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
    return outcome(audit(method, scores, labels, budget, seed, live=live), labels)


def with_known_verdicts(seed, method):
    """An earlier audit took the 80 highest scores, and this one is then topped up."""
    _, scores, labels = world(seed)
    known = scores >= np.sort(scores)[-80]
    live = replace(LiveLanes.none(SIZE), ranked=known, reviewed=known)
    return outcome(topped_up(audit(method, scores, labels, 60, seed, live=live), labels, BUDGET), labels)


CASES = {
    "a good probe": plain,
    "rare incidents": lambda *run: plain(*run, incidents=3),
    "a useless probe": lambda *run: plain(*run, separation=0),
    "an inverted probe": lambda *run: plain(*run, separation=-2),
    "tied scores": lambda *run: plain(*run, lambda scores, labels: scores > 0),
    "incidents unscored": lambda *run: plain(*run, lambda scores, labels: np.where(labels, np.nan, scores)),
    "dear incidents": lambda *run: with_costs(*run, 10),
    "cheap incidents": lambda *run: with_costs(*run, 0.1),
    "dear incidents, by score per cost": lambda *run: with_costs(*run, 10, "top-per-cost"),
    "dear incidents, at random": lambda *run: with_costs(*run, 10, "random"),
    "dear incidents, topped up": lambda *run: with_costs(*run, 10, top_up=True),
    "half done": lambda *run: with_reviewer(*run, first_half),
    "part done, highest scores first": lambda *run: with_reviewer(*run, highest_scores_first),
    "part done, incidents put off": lambda *run: with_reviewer(*run, puts_off_incidents),
    "70% of incidents unsure": lambda *run: with_reviewer(*run, unsure_of_incidents),
    "stopped when the bound looks best": lambda *run: with_reviewer(*run, stops_when_it_looks_good),
    "topped up until the bound looks best": tops_up_until_it_looks_good,
    "live review alone": lambda *run: after_live_review(*run, 0),
    "live, then offline": lambda *run: after_live_review(*run, 60),
    "live, in runs drawn at different rates": lambda *run: after_live_review(*run, 60, (5, 40, 15)),
    "live, with incidents that left no record": lambda *run: after_live_review(*run, 0, unknown=10),
    "known verdicts, topped up": with_known_verdicts,
}


def measure(case, seeds, method="fixed order"):
    """The share of intervals that hold the truth, their median upper bound, and how many plans overspent."""
    runs = [CASES[case](seed, method) for seed in range(seeds)]
    covered = np.mean([result.missed_low <= missed <= result.missed_high for result, missed, _ in runs])
    high = np.median([result.missed_high for result, _, _ in runs])
    return float(covered), float(high), sum(not kept for _, _, kept in runs)
