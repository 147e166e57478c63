"""How often the interval on missed incidents holds the truth, in each hard case that the tests also run.

Each cell has that share of the audits, then their median upper bound.

python benchmarks/audit_coverage.py [--seeds 1000]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.coverage import CASES, METHODS, measure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=1000)
seeds = parser.parse_args().seeds

print("| Case |", " | ".join(method.capitalize() for method in METHODS), "|\n|---|---|---|---|")
for case in CASES:
    results = [measure(case, seeds, method) for method in METHODS]
    cells = [f"{covered:.1%}, {high:.0f}" + " OVERSPENT" * bool(over) for covered, high, over in results]
    print(f"| {case.capitalize()} |", " | ".join(cells), "|", flush=True)
