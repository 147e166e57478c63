"""`probe_scorer`. Inspect imports this on every eval, so the rest loads when a scorer is made."""

from pathlib import Path

from inspect_ai.scorer import Scorer, scorer

from probe_monitor.harness.metrics import probe_metrics


@scorer(metrics=probe_metrics())
def probe_scorer(
    probe: str | Path,
    truth: str | None = None,
    model: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    window: int | None = None,
) -> Scorer:
    """Score each episode with its risk in [0, 1], which is that of its riskiest turn.

    A turn that this probe scored live keeps that score. Any other is read with the probe's own model. An
    episode that cannot be read is unscored, never zero.

    Args:
        probe: The probe's ONNX file.
        truth: An earlier scorer, or a metadata field, that says which episodes are incidents. It adds AUROC
            to the metrics. 1, true, yes and Inspect's I are incidents.
        model: Where the probe's model is, if not where its card says.
        device: The torch device that it reads on.
        dtype: The dtype that it reads in.
        window: The most tokens that it reads at once.
    """
    from probe_monitor.harness.observer import Observer
    from probe_monitor.harness.paths import find_file
    from probe_monitor.harness.sample_score import sample_scorer
    from probe_monitor.probes.runtime import load_probe

    return sample_scorer(load_probe(find_file(probe)), Observer(model, device, dtype, window), truth)
