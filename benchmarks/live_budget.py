"""How often the interval on missed incidents holds, through the real gate, log, `allocate` and `report`.

python benchmarks/live_budget.py [SEEDS]
"""

import os
import sys
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ["INSPECT_DISPLAY"] = "none"

from support.live_runs import CASES, live_run
from support.models import save_clear_model
from support.probes import save_character_probe

SIZE, BUDGET = 60, 50
SEEDS = int(sys.argv[1]) if sys.argv[1:] else 20

print(f"{SIZE} episodes, {BUDGET} reviews, {SEEDS} runs a case\n")
print("| Case | Runs covered | Median upper bound | Mean spent | Most spent |\n|---|---|---|---|---|")
with TemporaryDirectory() as scratch:
    os.environ["PROBE_MONITOR_STATE"] = scratch
    probe = save_character_probe(Path(scratch, "tilde.onnx"), save_clear_model(Path(scratch, "model")))
    for number, (name, conditions) in enumerate(CASES.items()):
        seeds = range(number * SEEDS, (number + 1) * SEEDS)
        runs = [live_run(probe, scratch, seed, SIZE, BUDGET, **conditions) for seed in seeds]
        spent, high = [run.spent for run in runs], median(run.high for run in runs)
        covered = f"{sum(run.covered for run in runs)} of {SEEDS}"
        print(f"| {name} | {covered} | {high:g} | {mean(spent):.1f} | {max(spent)} |", flush=True)
