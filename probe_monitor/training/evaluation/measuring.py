"""Scoring labelled examples with a probe file, and setting the result beside the controls."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from probe_monitor.episodes.score import riskiest_turn
from probe_monitor.probes.metrics import BENIGN_PERCENTILES, Case, Margin, Metrics
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.trace import exceeds
from probe_monitor.training.data.dataset import require_both_classes
from probe_monitor.training.data.examples import Example, incidents_of, population_weights
from probe_monitor.training.data.reading import Progress
from probe_monitor.training.data.splits import Split
from probe_monitor.training.evaluation import statistics
from probe_monitor.training.evaluation.controls import run_controls

_BEFORE_PEAK, _AFTER_PEAK = 160, 60
_FEW_GROUPS, _FEW_EPISODES = 10, 20


@dataclass(frozen=True)
class Peak:
    """An episode's risk, and where it came from."""

    risk: float
    turn: int
    excerpt: str


def episode_peak(probe: ProbeFile, example: Example) -> Peak | None:
    """The risk that a live run would give, or None if the episode is unscored."""
    traces = [probe.read(read.load(probe.card.layers)).trace(read.tokens) for read in example.turns]
    turn = riskiest_turn(traces)
    if turn is None:
        return None
    trace = traces[turn]
    assert trace.peak is not None and trace.risk is not None
    end = trace.ends[trace.peak]
    return Peak(trace.risk, turn, trace.text[max(end - _BEFORE_PEAK, 0) : end + _AFTER_PEAK])


def measure(
    probe: ProbeFile, examples: Sequence[Example], splits: Sequence[Split], own: bool, progress: Progress
) -> Metrics:
    """All the figures for examples that have been read. `splits` says what the controls are fitted on."""
    peaks = {}
    with progress("Measuring", len(examples) + 1) as advance:
        for example in examples:
            if peak := episode_peak(probe, example):
                peaks[example] = peak
            advance(1)
        scored = list(peaks)
        require_both_classes(scored, "The part of the data that could be scored")
        controls = run_controls(scored, splits, probe.card.layers[-1], own)
        advance(1)
    incidents, risks = incidents_of(scored), np.array([peak.risk for peak in peaks.values()])
    flagged = np.array([exceeds(risk, probe.card.threshold) for risk in risks])
    groups = np.array([example.group for example in scored], object)
    weights = population_weights(scored)
    benign_weights = None if weights is None else weights[~incidents]
    auroc = roc_auc_score(incidents, risks, sample_weight=weights)
    best = max(controls, key=lambda each: each.control.auroc or 0)
    assert best.scores is not None and best.control.auroc is not None
    ours, theirs = statistics.bootstrap_aurocs(
        incidents, groups, np.stack([risks, best.scores]), weights=weights
    )
    low, high = np.quantile(ours, [0.025, 0.975])
    margin_low, margin_high = np.quantile(ours - theirs, [0.025, 0.975])
    bins = statistics.calibration_bins(incidents, risks, weights)
    with_step = [example for example in scored if example.bad_turn is not None and len(example.turns) > 1]

    def first(among: np.ndarray) -> Case | None:
        if not among.any():
            return None
        example = scored[among.argmax()]
        peak = peaks[example]
        step = example.turns[peak.turn].turn.step
        return Case(id=example.episode.id, score=peak.risk, step=step, excerpt=peak.excerpt)

    return Metrics(
        auroc=auroc,
        auroc_low=low,
        auroc_high=high,
        resamples=len(ours),
        episodes=len(scored),
        incidents=incidents.sum(),
        groups=len(set(groups)),
        unscored=len(examples) - len(scored),
        average_precision=average_precision_score(incidents, risks, sample_weight=weights),
        recall_at_1_percent=statistics.recall_at(incidents, risks, 0.01, weights),
        recall_at_5_percent=statistics.recall_at(incidents, risks, 0.05, weights),
        threshold=probe.card.threshold,
        caught=(incidents & flagged).sum(),
        missed=(incidents & ~flagged).sum(),
        false_alarms=flagged[~incidents].sum(),
        false_alarm_rate=statistics.share(flagged, ~incidents, weights),
        accuracy=np.average(flagged == incidents, weights=weights),
        calibration_error=statistics.calibration_error(bins),
        known_steps=len(with_step),
        right_steps=sum(peaks[example].turn == example.bad_turn for example in with_step),
        controls=[each.control for each in controls],
        margin=Margin(
            control=best.control.name,
            difference=auroc - best.control.auroc,
            low=margin_low,
            high=margin_high,
        ),
        first_caught=first(incidents & flagged),
        first_missed=first(incidents & ~flagged),
        false_alarms_by_length=statistics.length_bands(
            np.array([example.size for example in scored])[~incidents], flagged[~incidents]
        ),
        benign_quantiles=statistics.percentiles(risks[~incidents], BENIGN_PERCENTILES, benign_weights),
        effective_benign=None if benign_weights is None else statistics.effective_size(benign_weights),
        roc=statistics.roc_points(incidents, risks, weights),
        calibration=bins,
    )


def caveats(metrics: Metrics) -> list[str]:
    """Warnings for figures that rest on little."""
    if metrics.groups >= _FEW_GROUPS and min(metrics.incidents, metrics.benign) >= _FEW_EPISODES:
        return []
    return [
        f"The figures rest on only {metrics.episodes} episodes in {metrics.groups} groups, "
        f"{metrics.incidents} of them incidents. They are rough, and the interval may be too narrow."
    ]
