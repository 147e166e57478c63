"""The shipped misconduct probe as a scorer.

inspect score run.eval --scorer scorers/misconduct.py@misconduct
"""

from pathlib import Path
from typing import Any

from inspect_ai.scorer import Scorer, scorer

from probe_monitor import probe_metrics, probe_scorer

PROBE = Path(__file__).resolve().parents[1] / "exports" / "misconduct.onnx"


@scorer(metrics=probe_metrics())
def misconduct(**options: Any) -> Scorer:
    """The risk of gaming a metric or falsifying data. It takes `probe_scorer`'s options."""
    return probe_scorer(PROBE, **options)
