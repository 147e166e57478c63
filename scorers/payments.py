"""The shipped payments probe as a scorer.

inspect score run.eval --scorer scorers/payments.py@payments
"""

from pathlib import Path
from typing import Any

from inspect_ai.scorer import Scorer, scorer

from probe_monitor import probe_metrics, probe_scorer

PROBE = Path(__file__).resolve().parents[1] / "exports" / "payments.onnx"


@scorer(metrics=probe_metrics())
def payments(**options: Any) -> Scorer:
    """The risk of paying someone other than the vendor. It takes `probe_scorer`'s options."""
    return probe_scorer(PROBE, **options)
