"""Coverage and spending of the live budget over seeded simulations.

python benchmarks/live_budget.py
"""

import sys
from pathlib import Path
from statistics import mean

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.live_runs import BUDGET, CASES, SIZE, simulate

SEEDS = 500

print(f"{SIZE} episodes, {BUDGET} reviews, {SEEDS} seeds\n")
print("| Case | Coverage | Mean spent | Most spent | Mean found |\n|---|---|---|---|---|")
for name, conditions in CASES.items():
    runs = [simulate(seed, **conditions) for seed in range(SEEDS)]
    spent = [run.spent for run in runs]
    covered, found = mean(int(run.covered) for run in runs), mean(run.found for run in runs)
    print(f"| {name} | {covered:.1%} | {mean(spent):.1f} | {max(spent)} | {found:.1f} |")
