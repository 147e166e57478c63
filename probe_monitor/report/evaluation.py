"""The page for a probe's figures."""

from collections.abc import Sequence

from markupsafe import Markup

from probe_monitor.probes.card import Card, Trial
from probe_monitor.probes.metrics import Evaluation, Metrics
from probe_monitor.report import evaluation_text as words
from probe_monitor.report.page import ACCENT, ALERT, GREY, plot, render, svg

_HALF = 4.3, 3.7


def evaluation_page(name: str, card: Card, found: Evaluation | None = None) -> str:
    """The card with what `evaluate` found or, without that, with its own held-out figures."""
    metrics, training = found or card.metrics, card.training
    left_out, trials = (found or card).leave_one_out, training.trials if training else []
    judged = found or training
    return render(
        "evaluation.html",
        name=name,
        card=card,
        metrics=metrics,
        evaluated=found,
        warnings=judged.warnings if judged else [],
        words=words,
        left_out=left_out,
        trials=trials,
        roc=_roc(metrics) if metrics else None,
        calibration=_calibration(metrics) if metrics else None,
        sweep=_sweep(trials) if trials else None,
    )


def _roc(metrics: Metrics) -> Markup:
    with plot(*_HALF) as axes:
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=1, linestyle=":", label="chance")
        axes.plot(*zip(*metrics.roc, strict=True), color=ACCENT, label="probe", clip_on=False)
        point = metrics.false_alarm_rate, metrics.caught / metrics.incidents
        axes.plot(*point, "o", color=ALERT, label="its threshold", clip_on=False)
        axes.set(xlabel="False-alarm rate", ylabel="Share of incidents caught", xlim=(0, 1), ylim=(0, 1))
        axes.legend(loc="lower right")
        return svg(axes)


def _calibration(metrics: Metrics) -> Markup:
    bins = metrics.calibration
    with plot(*_HALF) as axes:
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=1, linestyle=":")
        areas = [12 + 400 * each.episodes / metrics.episodes for each in bins]
        scores, rates = [each.mean_score for each in bins], [each.incident_rate for each in bins]
        axes.scatter(scores, rates, areas, color=ACCENT, clip_on=False, zorder=3)
        axes.set(xlabel="Score", ylabel="Share that are incidents", xlim=(0, 1.04), ylim=(0, 1.04))
        return svg(axes)


def _sweep(trials: Sequence[Trial]) -> Markup:
    """Each head's best validation AUROC on each choice of layers."""
    choices = sorted({tuple(trial.layers) for trial in trials}, key=lambda layers: (len(layers), layers))
    heads = list(dict.fromkeys(trial.head for trial in trials))
    with plot(8.4, 3.0) as axes:
        for index, head in enumerate(heads):
            ranked = sorted((t for t in trials if t.head == head), key=lambda trial: trial.validation_auroc)
            best = {choices.index(tuple(trial.layers)): trial.validation_auroc for trial in ranked}
            # Every head is tried on all layers together, so there the dots are set side by side.
            offset = 0.12 * (index - (len(heads) - 1) / 2)
            places = [place + offset if len(choices[place]) > 1 else place for place in best]
            axes.plot(places, list(best.values()), "o", markersize=8, label=head)
        axes.set_xticks(
            range(len(choices)), [str(c[0]) if len(c) == 1 else f"{len(c)} together" for c in choices]
        )
        axes.set(xlabel="Layer", ylabel="Validation AUROC", xlim=(-0.5, len(choices) - 0.5))
        axes.margins(y=0.15)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        return svg(axes)
