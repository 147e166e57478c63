"""How often the interval on missed incidents holds the truth, in each hard case that the tests also run.

python benchmarks/audit_coverage.py [--seeds 1000]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.coverage import CASES, measure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=1000)
seeds = parser.parse_args().seeds

print("| Case | Coverage | Median width | Overspent |\n|---|---|---|---|")
for case in CASES:
    covered, width, overspent = measure(case, seeds)
    print(f"| {case.capitalize()} | {covered:.1%} | {width:.0f} | {overspent} |", flush=True)
