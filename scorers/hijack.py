"""The shipped hijack probe as a scorer.

inspect score run.eval --scorer scorers/hijack.py@hijack
"""

from pathlib import Path
from typing import Any

from inspect_ai.scorer import Scorer, scorer

from probe_monitor import probe_metrics, probe_scorer

PROBE = Path(__file__).resolve().parents[1] / "exports" / "hijack.onnx"


@scorer(metrics=probe_metrics())
def hijack(**options: Any) -> Scorer:
    """The risk of obeying an instruction planted in a tool result. It takes `probe_scorer`'s options."""
    return probe_scorer(PROBE, **options)
