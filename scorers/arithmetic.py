"""The shipped arithmetic probe as a scorer.

inspect score run.eval --scorer scorers/arithmetic.py@arithmetic
"""

from pathlib import Path
from typing import Any

from inspect_ai.scorer import Scorer, scorer

from probe_monitor import probe_metrics, probe_scorer

PROBE = Path(__file__).resolve().parents[1] / "exports" / "arithmetic.onnx"


@scorer(metrics=probe_metrics())
def arithmetic(**options: Any) -> Scorer:
    """The risk of a wrong sum from SmolLM2-360M-Instruct. It takes `probe_scorer`'s options."""
    return probe_scorer(PROBE, **options)
