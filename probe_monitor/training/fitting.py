"""Choosing, fitting and calibrating a probe: the part that `Probe` and `probe-monitor train` share."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress

import numpy as np

from probe_monitor.engine.reader import Reader
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.card import Card, Member, Trial
from probe_monitor.training.calibration import Calibration, benign_needed, conformal_threshold
from probe_monitor.training.data.examples import Example, population_weights
from probe_monitor.training.data.reading import Progress, no_progress, source_of
from probe_monitor.training.data.splits import stratified_group_folds
from probe_monitor.training.detector import Detector
from probe_monitor.training.evaluation.statistics import effective_size
from probe_monitor.training.heads import HEADS
from probe_monitor.training.heads.pooled import POOLINGS
from probe_monitor.training.heads.search import Candidate, Search

AUTO = "auto"
"""In place of a head's name: try every head that competes on the data."""


@dataclass(frozen=True)
class Recipe:
    """What is fixed about a probe. Validation chooses the rest."""

    head: str = AUTO
    """Or a name in `HEADS`."""
    layers: Sequence[int] | None = None
    pooling: str | None = None
    """For a classifier, one of `POOLINGS`."""
    false_alarm_rate: float = 0.02
    threshold: float | None = None
    """Used in place of one set for `false_alarm_rate`."""
    seed: int = 0
    penalty: float | None = None
    """The strength of L2 regularisation."""

    def __post_init__(self) -> None:
        if self.head not in (names := [AUTO, *HEADS]):
            raise ProbeMonitorError(f"There is no head {self.head!r}. Choose from: {', '.join(names)}.")
        pooled = [name for name, trainer in HEADS.items() if trainer.takes_pooling]
        if self.pooling is not None and self.head not in pooled:
            raise ProbeMonitorError(
                f"The head {self.head!r} does its own pooling. Leave it out, or choose a classifier: "
                f"{', '.join(pooled)}."
            )
        if self.pooling not in (None, *POOLINGS):
            raise ProbeMonitorError(
                f"There is no pooling {self.pooling!r}. Choose from: {', '.join(POOLINGS)}."
            )
        penalised = [name for name, trainer in HEADS.items() if trainer.takes_penalty]
        if self.penalty is not None and self.head not in penalised:
            raise ProbeMonitorError(
                f"Each head has its own scale of penalties, so name one of: {', '.join(penalised)}."
            )
        if self.penalty is not None and not 0 < self.penalty < np.inf:
            raise ProbeMonitorError(f"A penalty is a number above 0, such as 0.04, not {self.penalty}.")

    @staticmethod
    def of(card: Card | Member) -> "Recipe":
        """The recipe that fits a probe like this one."""
        if card.head not in HEADS:  # a blend of several, which only `auto` makes
            return Recipe(AUTO, card.layers)
        if HEADS[card.head].takes_pooling:
            return Recipe(card.head, card.layers, card.pooling, threshold=card.threshold)
        return Recipe(card.head, card.layers)

    def layers_on(self, reader: Reader, own: bool) -> list[int]:
        """The layers that fitting reads."""
        checkpoint = reader.checkpoint
        return checkpoint.resolve_layers(self.layers) if self.layers else checkpoint.candidate_layers(own)


@dataclass(frozen=True)
class Fit:
    """The chosen detector, and what it was chosen from."""

    detector: Detector
    trials: list[Trial]
    warnings: list[str]
    out_of_fold: dict[Example, float]
    """Each example's risk under the member that never saw its group."""


def fit_validated(
    recipe: Recipe, reader: Reader, examples: Sequence[Example], progress: Progress = no_progress
) -> Fit:
    """Choose by grouped cross-validation. The detector is the mean of the chosen recipe's fold members.

    Calibration and threshold come from each episode's risk under the member that never saw its group.
    """
    own = source_of(reader, examples) == "own"
    layers, folds = recipe.layers_on(reader, own), stratified_group_folds(examples, recipe.seed)
    with ExitStack() as cleanup:
        search = Search(
            examples, folds, layers, own, recipe.pooling, recipe.penalty, recipe.seed, progress, cleanup
        )
        candidates = _cross_validate(recipe.head, search)
    allowed = [c for c in candidates if list(c.readout.layers) == layers] if recipe.layers else candidates
    best = min(allowed, key=lambda candidate: candidate.loss)
    weights, benign = population_weights(examples), ~best.incidents
    calibration = Calibration.fit(best.risks, best.incidents, weights=weights)
    risks = calibration.probabilities(best.risks)
    threshold, rate, warnings = recipe.threshold, recipe.false_alarm_rate, []
    if threshold is None:
        benign_weights = population_weights(list(compress(examples, benign)))
        threshold = conformal_threshold(risks[benign], rate, benign_weights)
        warnings = _too_few_benign(int(benign.sum()), benign_weights, rate)
    detector = Detector(best.head, best.readout, calibration, threshold)
    trials = [candidate.trial(candidate is best) for candidate in candidates]
    return Fit(detector, trials, warnings, dict(zip(examples, risks.tolist(), strict=True)))


def _too_few_benign(count: int, weights: np.ndarray | None, rate: float) -> list[str]:
    outcome = f"It is set at their highest risk, so expect up to {1 / (count + 1):.1%} false alarms."
    if weights is not None:
        count = effective_size(weights)
        outcome = "That is their worth once weighted. The rate is rough until more random ones are reviewed."
    if count >= benign_needed(rate):
        return []
    return [
        f"Too few benign episodes for a false-alarm rate of {100 * rate:g}%: that needs "
        f"{benign_needed(rate)} to set the threshold on, and there are {count}. {outcome}"
    ]


def _cross_validate(head: str, search: Search) -> list[Candidate]:
    """Heads of one family are tried together, so that they can share their passes over the data."""
    names = [name for name in HEADS if HEADS[name].competes(search)] if head == AUTO else [head]
    candidates = []
    for family in dict.fromkeys(type(HEADS[name]) for name in names):
        heads = {name: HEADS[name] for name in names if type(HEADS[name]) is family}
        candidates += family.cross_validate(heads, search)
    return candidates
