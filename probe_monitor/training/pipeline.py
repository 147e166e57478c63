"""The whole of `probe-monitor train` and `probe-monitor evaluate`, from labelled episodes on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from probe_monitor.engine.reader import Reader
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.card import Card, Training
from probe_monitor.probes.metrics import Evaluation, LeaveOneOut, LeftOut, Metrics
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.training.data.dataset import Dataset, left_out
from probe_monitor.training.data.examples import Example
from probe_monitor.training.data.reading import Progress, no_progress, read_examples, source_of, templates_of
from probe_monitor.training.data.splits import (
    Split,
    divide,
    given_split,
    groups_with_rarer_class,
    hold_out,
    leave_each_out,
    stratified_group_folds,
)
from probe_monitor.training.evaluation.measuring import caveats, measure
from probe_monitor.training.export import Export, export
from probe_monitor.training.fitting import Recipe, fit_validated
from probe_monitor.training.population import population_threshold

_UNREPRESENTATIVE = (
    "These episodes were reviewed for their high scores, and no random ones stand for the rest. So the "
    "figures hold for them alone, and the false-alarm rate on other episodes is not known. Give an audit "
    "that has verdicts in both of its lanes."
)
_PICKED = (
    "The audit picked most of these episodes because they looked like incidents. So their AUROC, recall, "
    "false alarms and calibration are not the population's, and a score is not its chance of an incident."
)


def train(
    dataset: Dataset,
    reader: Reader,
    recipe: Recipe,
    leave_out: str | None = None,
    progress: Progress = no_progress,
) -> Export:
    """Fit a probe on most of the groups, and put in its card how it does on the rest."""
    own = source_of(reader, dataset.examples) == "own"
    if own:
        reader = reader.for_own_turns()
    layers = recipe.layers_on(reader, own)
    # Bad splits are refused before the model runs.
    hold_out(dataset.examples, recipe.seed)
    if leave_out:
        leave_each_out(dataset.examples, leave_out)
    read = read_examples(reader, dataset.examples, layers, own, progress)
    examples = [example for example in read if example.turns]
    split = hold_out(examples, recipe.seed)
    fit = fit_validated(recipe, reader, split.fitting, progress)
    result = export(fit.detector, reader, split.fitting)
    card = result.card
    population = None
    if dataset.learned_audits and recipe.threshold is None:
        population = population_threshold(dataset, result.open(), fit.out_of_fold, reader, recipe, progress)
        card.threshold = population.threshold
    card.metrics = _qualified(measure(result.open(), split.held_out, [split], own, progress), dataset)
    if population:
        card.metrics.benign_quantiles = population.benign_quantiles
    if leave_out:
        card.leave_one_out = _leave_one_out(examples, leave_out, reader, recipe, progress)
    warnings = [*dataset.warnings, *(population or fit).warnings, *caveats(card.metrics)]
    if unreadable := [example.episode for example in read if not example.turns]:
        warnings.append(left_out(unreadable, "no readable assistant turn"))
    if split.repeats:
        warnings.append(f"{split.repeats} episodes repeat a transcript from another group and are left out.")
    warnings += _selection_warnings(dataset)
    threshold_sample = population.sample if population else None
    calibrated = recipe.threshold is None and (dataset.representative or threshold_sample is not None)
    card.training = Training(
        label=dataset.label,
        label_reading=dataset.reading,
        concern=dataset.concern,
        episodes=len(split.fitting),
        incidents=sum(example.incident for example in split.fitting),
        groups=len({example.group for example in split.fitting}),
        folds=fit.detector.readout.members,
        seed=recipe.seed,
        supervision=Counter(example.supervision for example in split.fitting if example.incident),
        target_false_alarm_rate=recipe.false_alarm_rate if calibrated else None,
        threshold_sample=threshold_sample,
        trials=fit.trials,
        warnings=warnings,
        digests=sorted({example.digest for example in split.fitting}),
    )
    return result


def evaluate(
    dataset: Dataset,
    reader: Reader,
    probe: ProbeFile,
    leave_out: str | None = None,
    progress: Progress = no_progress,
) -> Evaluation:
    """Measure a probe on the test side of the data's own split, or on all of the data if it has none."""
    card, warnings = probe.card, [*dataset.warnings, *_selection_warnings(dataset)]
    # Bad splits are refused before the model runs.
    given_split(dataset.examples)
    if leave_out:
        recipe = _recipe_of(card)
        leave_each_out(dataset.examples, leave_out)
    own = source_of(reader, dataset.examples) == "own"
    for template in templates_of(reader, dataset.examples):
        probe.check_template(template)
    examples = read_examples(reader, dataset.examples, card.layers, own or probe.reads_logprob, progress)
    readable = [example for example in examples if example.turns]
    if given := given_split(examples):
        measured = given.held_out
        split = Split([e for e in given.fitting if e.turns], [e for e in measured if e.turns])
        splits = [split] if groups_with_rarer_class(split.fitting) else []
        warnings.append(f"The data has its own split, so only its {len(measured)} held-out episodes count.")
    else:
        measured, splits = examples, _cross_validation(readable)
    metrics = _qualified(measure(probe, measured, splits, own, progress), dataset)
    if seen := len(measured) - len(unseen_by(card, measured)):
        warnings.append(
            f"The probe was fitted on {seen} of these {len(measured)} episodes, so the figures flatter it. "
            "Its card has figures for episodes that it has not seen."
        )
    return Evaluation(
        **dict(metrics),
        probe=probe.name,
        label=dataset.label,
        label_reading=dataset.reading,
        leave_one_out=_leave_one_out(readable, leave_out, reader, recipe, progress) if leave_out else None,
        warnings=warnings + caveats(metrics),
    )


def unseen_by(card: Card, examples: Sequence[Example]) -> list[Example]:
    """The examples that a probe was not fitted on, as far as its card tells."""
    fitted = set(card.training.digests if card.training else ())
    return [example for example in examples if example.digest not in fitted]


def _selection_warnings(dataset: Dataset) -> list[str]:
    if dataset.representative:
        return []
    return [_PICKED if dataset.learned_audits else _UNREPRESENTATIVE]


def _qualified(metrics: Metrics, dataset: Dataset) -> Metrics:
    """Figures for picked episodes say so, and give nothing to compare later scores with."""
    if dataset.representative:
        return metrics
    return metrics.model_copy(update={"representative": False, "benign_quantiles": []})


def _cross_validation(examples: Sequence[Example]) -> list[Split]:
    if groups_with_rarer_class(examples) < 2:
        return []
    folds = stratified_group_folds(examples, seed=0)
    return [divide(examples, folds == fold) for fold in np.unique(folds)]


def _recipe_of(card: Card) -> Recipe:
    if card.members:
        raise ProbeMonitorError("Leaving one out trains the probe again, which is not done for an ensemble.")
    recipe, training = Recipe.of(card), card.training
    penalties = {trial.penalty for trial in training.trials} if training else set()
    if len(penalties) == 1:  # the user fixed it
        recipe = replace(recipe, penalty=penalties.pop())
    if training and training.target_false_alarm_rate:
        return replace(recipe, false_alarm_rate=training.target_false_alarm_rate, threshold=None)
    return replace(recipe, threshold=card.threshold)


def _leave_one_out(
    examples: Sequence[Example], field: str, reader: Reader, recipe: Recipe, progress: Progress
) -> LeaveOneOut:
    """Train anew without each value, choices and threshold included, and measure on that value."""
    own, values = source_of(reader, examples) == "own", []
    for value, split in leave_each_out(examples, field).items():
        metrics = None
        if groups_with_rarer_class(split.held_out):
            detector = fit_validated(recipe, reader, split.fitting, progress).detector
            probe = export(detector, reader, split.fitting).open()
            metrics = measure(probe, split.held_out, [split], own, progress)
        shared = {e.group for e in split.fitting} & {e.group for e in split.held_out}
        values.append(
            LeftOut(value=value, episodes=len(split.held_out), metrics=metrics, shared_groups=len(shared))
        )
    mean = fmean(each.metrics.auroc for each in values if each.metrics)
    return LeaveOneOut(field=field, mean_auroc=mean, values=values)
