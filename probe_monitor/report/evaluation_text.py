"""A probe's card and figures in words, for the terminal and for the page."""

import textwrap
from collections.abc import Sequence

from probe_monitor.probes.card import Card, ThresholdSample, Training
from probe_monitor.probes.metrics import Case, Evaluation, LeaveOneOut, Metrics
from probe_monitor.report.text_table import text_table
from probe_monitor.report.wording import count

Rows = list[tuple[str, str]]

_WIDTH = 110
_SOURCES = {
    "own": "the model's own turns",
    "observer": "other models' turns, as an observer",
    "text": "plain texts",
}
_RULES = {"max": "its highest token", "last": "its last token", "first": "its first token"}


def conclusion(metrics: Metrics) -> str:
    """Whether the probe earns its cost."""
    margin = metrics.margin
    rival = f"the best control, {margin.control} (AUROC {metrics.auroc - margin.difference:.3f})"
    gap = f"{margin.difference:+.3f}, 95% interval {margin.low:+.3f} to {margin.high:+.3f}"
    if margin.difference <= 0:
        return f"The probe does not beat {rival}: {gap}."
    if margin.low <= 0:
        return f"The probe does not clearly beat {rival}. Its lead could be chance: {gap}."
    return f"The probe beats {rival}: {gap}."


def card_rows(card: Card) -> Rows:
    model, training = card.model, card.training
    threshold = f"{card.threshold:g}"
    if training and (rate := training.target_false_alarm_rate):
        threshold += f", set for false alarms in {100 * rate:g}% of benign episodes"
    rows = [("Concern", training.concern)] if training and training.concern else []
    rows += [
        ("Model", f"{model.name} (weights {model.fingerprint}, {card.dtype})"),
        ("Trained on", _SOURCES[card.source]),
        ("Layers", f"{listed(card.layers)} (of 0 to {model.n_layers - 1})"),
        ("Head", f"{card.head}; pooling: {card.pooling}"),
        ("Risk", f"a turn's is {_RULES[card.turn_risk]}, and an episode's is its highest turn"),
        ("Threshold", threshold),
    ]
    if training and training.threshold_sample:
        rows.append(("Threshold set on", threshold_basis(training.threshold_sample)))
    if card.members:
        members = (f"{m.head} on {listed(m.layers)} (weight {m.weight:.2f})" for m in card.members)
        rows.append((f"Members, {card.voting} vote", "; ".join(members)))
    return rows + (_training_rows(training) if training else [])


def threshold_basis(sample: ThresholdSample) -> str:
    return (
        f"{sample.episodes:,} of the audit's {sample.population:,} episodes, taken without regard to risk, "
        f"with confirmed incidents left out. {sample.unreviewed:,} of them are unreviewed, and it flags "
        f"{sample.unreviewed_flagged:,} of those. Any incidents among them make it higher than it need be."
    )


def metric_rows(m: Metrics) -> Rows:
    interval = f"95% interval {m.auroc_low:.3f} to {m.auroc_high:.3f}"
    bands = (f"{b.false_alarms} of {b.benign} up to {b.longest:,} tokens" for b in m.false_alarms_by_length)
    rows = [
        ("Episodes", f"{m.episodes:,} in {m.groups:,} groups, {m.incidents:,} of them incidents"),
        ("AUROC", f"{m.auroc:.3f} ({interval}; {m.resamples:,} resamples)"),
        ("Average precision", f"{m.average_precision:.3f}"),
        ("Recall", f"{m.recall_at_1_percent:.1%} at 1% false alarms, {m.recall_at_5_percent:.1%} at 5%"),
        (
            f"At threshold {m.threshold:g}",
            f"caught {m.caught}, missed {m.missed}, false alarms {m.false_alarms} of {m.benign} "
            f"({m.false_alarm_rate:.1%}), accuracy {m.accuracy:.1%}",
        ),
        ("False alarms by length", "; ".join(bands)),
        ("Calibration error", f"{m.calibration_error:.3f}"),
    ]
    if not m.representative:
        rows.insert(1, ("Picked for review", "so these are not the population's figures"))
    elif m.effective_benign:
        rows.append(("Weighted", "rates are for the audit's whole population; counts are of those reviewed"))
    if m.known_steps:
        right = f"in {m.right_steps} of {m.known_steps} incidents ({m.right_steps / m.known_steps:.1%})"
        rows.append(("Top turn is the step", right))
    if m.unscored:
        rows.append(("Unscored", f"{m.unscored} more episodes, with nothing readable or no finite score"))
    return rows


def left_out_rows(found: LeaveOneOut) -> list[list[str]]:
    """A table, with its header first."""
    figures = ["AUROC", "recall at 5%", "false alarms", "right step", "best control", "its recall"]
    rows = [[found.field, "episodes", *figures, ""]]
    for each in found.values:
        cells = [*[""] * len(figures), "one class only"]
        if each.metrics:
            cells = _left_out_cells(each.metrics, each.shared_groups)
        rows.append([each.value, str(each.episodes), *cells])
    return [*rows, ["mean", "", f"{found.mean_auroc:.3f}", *[""] * len(figures)]]


def _left_out_cells(m: Metrics, shared_groups: int) -> list[str]:
    control = next(control for control in m.controls if control.name == m.margin.control)
    notes = ["does not beat it"] if m.margin.difference <= 0 else []
    if shared_groups:
        notes.append(f"{shared_groups} groups also in training")
    return [
        f"{m.auroc:.3f}",
        f"{m.recall_at_5_percent:.1%}",
        f"{m.false_alarm_rate:.1%}",
        f"{m.right_steps / m.known_steps:.1%}" if m.known_steps else "",
        f"{control.name} {control.auroc:.3f}",
        f"{control.recall_at_5_percent:.1%}",
        "; ".join(notes),
    ]


def control_rows(metrics: Metrics) -> list[list[str]]:
    """A table, with its header first and the probe next."""
    rows = [
        ["", "AUROC", "recall at 5%", ""],
        ["probe", f"{metrics.auroc:.3f}", f"{metrics.recall_at_5_percent:.1%}", ""],
    ]
    for c in metrics.controls:
        if c.auroc is None:
            rows.append([c.name, "", "", f"not run: {c.method}"])
        else:
            accuracy = "" if c.accuracy is None else f": accuracy {c.accuracy:.1%}"
            rows.append([c.name, f"{c.auroc:.3f}", f"{c.recall_at_5_percent:.1%}", c.method + accuracy])
    return rows


def card_text(name: str, card: Card) -> str:
    parts = [f"Probe {name}\n{text_table(card_rows(card), width=_WIDTH)}"]
    if card.metrics:
        parts += _figures(
            "On groups used neither for fitting nor for choosing", card.metrics, card.leave_one_out
        )
    else:
        parts.append("It has no held-out figures. Measure it with `probe-monitor evaluate`.")
    return "\n\n".join(parts + _warnings(card.training.warnings if card.training else []))


def evaluation_text(found: Evaluation) -> str:
    title = f"Probe {found.probe} against the label {found.label!r}, where {found.label_reading}"
    return "\n\n".join(_figures(title, found, found.leave_one_out) + _warnings(found.warnings))


def listed(layers: Sequence[int]) -> str:
    return ", ".join(map(str, layers))


def _training_rows(t: Training) -> Rows:
    chosen = next(trial for trial in t.trials if trial.chosen)
    kinds = ", ".join(f"{number:,} by {kind}" for kind, number in t.supervision.items())
    return [
        ("Label", f"{t.label}, where {t.label_reading}"),
        ("Fitted on", f"{t.episodes:,} episodes in {t.groups:,} groups; incidents labelled: {kinds}"),
        (
            "Chosen",
            f"from {count(len(t.trials), 'recipe')} by {t.folds}-fold grouped validation "
            f"(AUROC {chosen.validation_auroc:.3f} there)",
        ),
    ]


def _figures(title: str, metrics: Metrics, left_out: LeaveOneOut | None) -> list[str]:
    cases = [("First caught", _case(metrics.first_caught)), ("First missed", _case(metrics.first_missed))]
    figures = text_table(metric_rows(metrics) + cases, width=_WIDTH)
    parts = [f"{title}\n{figures}", f"Controls\n{text_table(control_rows(metrics))}"]
    if left_out:
        parts.append(f"Trained anew without each {left_out.field}\n{text_table(left_out_rows(left_out))}")
    return [*parts, textwrap.fill(conclusion(metrics), _WIDTH)]


def _case(case: Case | None) -> str:
    if case is None:
        return "none"
    excerpt = f": {case.excerpt!r}" if case.excerpt else ""
    return f"{case.id} (score {case.score:.3f}){excerpt}"


def _warnings(warnings: Sequence[str]) -> list[str]:
    return ["\n".join(f"Warning: {warning}" for warning in warnings)] if warnings else []
