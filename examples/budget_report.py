"""What does a review budget buy? Spend three budgets on 10,000 simulated runs, and say what each missed."""

import numpy as np

from probe_monitor import allocate

rng = np.random.default_rng(0)
is_incident = rng.random(10_000) < 0.02
scores = rng.normal(size=10_000) + 2.5 * is_incident  # Any monitor's scores, where higher is riskier.

verdicts = {}
plan = allocate(scores, budget=200, seed=0)
for budget in (200, "5%", "20%"):
    plan = plan.top_up(budget)  # Keeps what is already paid for.
    for index in plan.selected:
        if index not in verdicts:
            verdicts[index] = is_incident[index]  # Your reviewer goes here.
    estimate = plan.estimate(verdicts)
    print(
        f"{len(plan.selected):5} reviews found {estimate.found} incidents, "
        f"where random sampling expects {is_incident.mean() * len(plan.selected):.0f}. "
        f"Missed: {estimate.missed_low} to {estimate.missed_high}; "
        f"in truth {is_incident.sum() - estimate.found}."
    )
