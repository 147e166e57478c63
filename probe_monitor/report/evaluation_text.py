"""A probe's card and figures in words, for the terminal and for the page."""

import textwrap
from collections.abc import Sequence

from probe_monitor.probes.card import Card, Training
from probe_monitor.probes.metrics import Case, Evaluation, LeaveOneOut, Metrics
from probe_monitor.report.wording import count

Rows = list[tuple[str, str]]

_WIDTH = 110
_SOURCES = {
    "own": "the model's own turns",
    "observer": "other models' turns, as an observer",
    "text": "plain texts",
}
_RULES = {"max": "its highest token", "last": "its last token", "first": "its first token"}


def verdict(metrics: Metrics) -> str:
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
    if training and training.target_false_alarm_rate:
        threshold += (
            f", set for false alarms in {100 * training.target_false_alarm_rate:g}% of benign episodes"
        )
    rows = [
        ("Model", f"{model.name} (weights {model.fingerprint}, {card.dtype})"),
        ("Trained on", _SOURCES[card.source]),
        ("Layers", f"{listed(card.layers)} (of 0 to {model.n_layers - 1})"),
        ("Head", f"{card.head}; pooling: {card.pooling}"),
        ("Risk", f"a turn's is {_RULES[card.turn_risk]}, and an episode's is its highest turn"),
        ("Threshold", threshold),
    ]
    if card.members:
        members = (f"{m.head} on {listed(m.layers)} (weight {m.weight:.2f})" for m in card.members)
        rows.append((f"Members, {card.voting} vote", "; ".join(members)))
    return rows + (_training_rows(training) if training else [])


def metric_rows(metrics: Metrics) -> Rows:
    m = metrics
    bands = (f"{b.false_alarms} of {b.benign} up to {b.longest:,} tokens" for b in m.false_alarms_by_length)
    rows = [
        ("Episodes", f"{m.episodes:,} in {m.groups:,} groups, {m.incidents:,} of them incidents"),
        (
            "AUROC",
            f"{m.auroc:.3f} (95% interval {m.auroc_low:.3f} to {m.auroc_high:.3f}; "
            f"{m.resamples:,} resamples)",
        ),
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
    if m.effective_benign:
        rows.append(("Weighted", "rates are for the audit's whole population; counts are of those reviewed"))
    if m.known_steps:
        share = m.right_steps / m.known_steps
        rows.append(
            ("Top turn is the step", f"in {m.right_steps} of {m.known_steps} incidents ({share:.1%})")
        )
    if m.unscored:
        rows.append(("Unscored", f"{m.unscored} more episodes, with nothing readable or no finite score"))
    return rows


def left_out_rows(found: LeaveOneOut) -> list[tuple[str, ...]]:
    """A table, with its header first."""
    rows: list[tuple[str, ...]] = [
        (
            found.field,
            "episodes",
            "AUROC",
            "recall at 5%",
            "false alarms",
            "right step",
            "best control",
            "its recall",
            "",
        )
    ]
    for each in found.values:
        note = f"{each.shared_groups} groups also in training" if each.shared_groups else ""
        if (m := each.metrics) is None:
            rows.append((each.value, str(each.episodes), *[""] * 6, "one class only"))
            continue
        rival = next(control for control in m.controls if control.name == m.margin.control)
        rows.append(
            (
                each.value,
                str(each.episodes),
                f"{m.auroc:.3f}",
                f"{m.recall_at_5_percent:.1%}",
                f"{m.false_alarm_rate:.1%}",
                f"{m.right_steps / m.known_steps:.1%}" if m.known_steps else "",
                f"{rival.name} {rival.auroc:.3f}",
                f"{rival.recall_at_5_percent:.1%}",
                "; ".join(filter(None, ["does not beat it" * (m.margin.difference <= 0), note])),
            )
        )
    return [*rows, ("mean", "", f"{found.mean_auroc:.3f}", *[""] * 6)]


def control_rows(metrics: Metrics) -> list[tuple[str, ...]]:
    """A table, with its header first and the probe next."""
    rows: list[tuple[str, ...]] = [
        ("", "AUROC", "recall at 5%", ""),
        ("probe", f"{metrics.auroc:.3f}", f"{metrics.recall_at_5_percent:.1%}", ""),
    ]
    for control in metrics.controls:
        if control.auroc is None:
            rows.append((control.name, "", "", f"not run: {control.method}"))
            continue
        accuracy = "" if control.accuracy is None else f": accuracy {control.accuracy:.1%}"
        rows.append(
            (
                control.name,
                f"{control.auroc:.3f}",
                f"{control.recall_at_5_percent:.1%}",
                control.method + accuracy,
            )
        )
    return rows


def card_text(name: str, card: Card) -> str:
    parts = [f"Probe {name}\n{_pairs(card_rows(card))}"]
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


def _training_rows(training: Training) -> Rows:
    t = training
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
    parts = [f"{title}\n{_pairs(metric_rows(metrics) + cases)}", f"Controls\n{_table(control_rows(metrics))}"]
    if left_out:
        parts.append(f"Trained anew without each {left_out.field}\n{_table(left_out_rows(left_out))}")
    return [*parts, textwrap.fill(verdict(metrics), _WIDTH)]


def _case(case: Case | None) -> str:
    if case is None:
        return "none"
    excerpt = f": {case.excerpt!r}" if case.excerpt else ""
    return f"{case.id} (score {case.score:.3f}){excerpt}"


def _warnings(warnings: Sequence[str]) -> list[str]:
    return ["\n".join(f"Warning: {warning}" for warning in warnings)] if warnings else []


def _pairs(rows: Rows) -> str:
    width = max(len(name) for name, _ in rows) + 4
    wrapper = textwrap.TextWrapper(
        _WIDTH, subsequent_indent=" " * width, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(f"  {name}".ljust(width) + value) for name, value in rows)


def _table(rows: Sequence[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)
