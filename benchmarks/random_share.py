"""What each size of random lane costs in incidents found, and buys in the bound on those missed.

    python benchmarks/random_share.py

Scores are normal with equal variance in both classes, and the reviewer is always right.
"""

from dataclasses import replace
from statistics import NormalDist

import numpy as np

from probe_monitor import allocate
from probe_monitor.audit.sampling.strategies import DEFAULT

SEEDS = 300
SHARES = (0, 0.1, 0.2, 0.25, 0.3, 0.4, 0.5)
SETTINGS = (
    # episodes, incidents, AUROC, budget
    (1000, 160, 0.92, 0.10),
    (2000, 40, 0.98, 0.05),
    (10_000, 200, 0.90, 0.02),
)


def measure(share: float, episodes: int, incidents: int, auroc: float, budget: float) -> str:
    separation = 2**0.5 * NormalDist().inv_cdf(auroc)
    labels = np.arange(episodes) < incidents
    results = []
    for seed in range(SEEDS):
        scores = np.random.default_rng(seed).normal(size=episodes) + separation * labels
        plan = allocate(scores, f"{budget:%}", seed=seed, strategy=replace(DEFAULT, random_share=share))
        results.append(plan.estimate({index: labels[index] for index in plan.selected}))
    multiple = np.mean([result.found for result in results]) / (incidents * budget)
    return f"{multiple:.1f}x, {np.mean([result.missed_high for result in results]):,.0f}"


names = [f"{k:,} of {n:,}, AUROC {auroc}, budget {budget:.0%}" for n, k, auroc, budget in SETTINGS]
print("Each cell has the multiple of random sampling, and the mean upper bound on missed incidents.\n")
print(f"| Random lane | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
for share in SHARES:
    print(f"| {share:.0%} | {' | '.join(measure(share, *setting) for setting in SETTINGS)} |", flush=True)
