"""Choosing, fitting and calibrating a probe: the part that `Probe` and `probe-monitor train` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from probe_monitor.engine.reader import Reader
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.card import Card, Member, Trial
from probe_monitor.training.calibration import Calibration, benign_needed, conformal_threshold
from probe_monitor.training.data.examples import Example, incidents_of, population_weights
from probe_monitor.training.data.reading import Progress, no_progress, source_of
from probe_monitor.training.data.splits import deal
from probe_monitor.training.detector import Detector
from probe_monitor.training.evaluation.statistics import effective_size
from probe_monitor.training.heads import HEADS
from probe_monitor.training.heads.candidates import Candidate, layer_choices
from probe_monitor.training.heads.classifiers import CLASSIFIERS
from probe_monitor.training.heads.pooled import POOLINGS, PooledReadout, PooledTurns
from probe_monitor.training.heads.streaming import streaming_candidates
from probe_monitor.training.heads.turn_mean import TURN_MEAN, suits_turn_mean


@dataclass(frozen=True)
class Recipe:
    """What is fixed about a probe. Validation chooses the rest."""

    head: str = "auto"
    """`auto`, `TURN_MEAN`, one of `HEADS` or one of `CLASSIFIERS`."""
    layers: Sequence[int] | None = None
    pooling: str | None = None
    """For a classifier, one of `POOLINGS`."""
    false_alarm_rate: float = 0.02
    threshold: float | None = None
    """Used in place of one set for `false_alarm_rate`."""
    seed: int = 0
    penalty: float | None = None
    """The strength of L2 regularisation, for one of `HEADS` or `TURN_MEAN`."""

    def __post_init__(self) -> None:
        if self.head not in (names := ["auto", *HEADS, TURN_MEAN, *CLASSIFIERS]):
            raise ProbeMonitorError(f"There is no head {self.head!r}. Choose from: {', '.join(names)}.")
        if self.pooling is not None and self.streams:
            raise ProbeMonitorError(
                f"The head {self.head!r} does its own pooling. Leave it out, or choose a classifier: "
                f"{', '.join(CLASSIFIERS)}."
            )
        if self.pooling not in (None, *POOLINGS):
            raise ProbeMonitorError(
                f"There is no pooling {self.pooling!r}. Choose from: {', '.join(POOLINGS)}."
            )
        if self.penalty is not None and self.head not in (penalised := [*HEADS, TURN_MEAN]):
            raise ProbeMonitorError(
                f"Each head has its own scale of penalties, so name one of: {', '.join(penalised)}."
            )
        if self.penalty is not None and not 0 < self.penalty < np.inf:
            raise ProbeMonitorError(f"A penalty is a number above 0, such as 0.04, not {self.penalty}.")
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise ProbeMonitorError(f"A threshold is from 0 to 1, not {self.threshold}.")

    @staticmethod
    def of(card: Card | Member) -> "Recipe":
        """The recipe that fits a probe like this one."""
        if card.head in CLASSIFIERS:
            return Recipe(card.head, card.layers, card.pooling, threshold=card.threshold)
        return Recipe(card.head if card.head in (*HEADS, TURN_MEAN) else "auto", card.layers)

    @property
    def streams(self) -> bool:
        return self.head not in CLASSIFIERS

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


def fit_validated(
    recipe: Recipe, reader: Reader, examples: Sequence[Example], progress: Progress = no_progress
) -> Fit:
    """Choose by grouped cross-validation. The detector is the mean of the chosen recipe's fold members.

    Calibration and threshold come from each episode's risk under the member that never saw its group.
    """
    own = source_of(reader, examples) == "own"
    layers, folds = recipe.layers_on(reader, own), deal(examples, recipe.seed)
    if recipe.streams:
        names = [recipe.head]
        if recipe.head == "auto":
            names = [*HEADS, TURN_MEAN] if not own and suits_turn_mean(examples) else [*HEADS]
        penalties = [recipe.penalty] if recipe.penalty else []
        candidates = streaming_candidates(
            names, examples, folds, layers, penalties, own, recipe.seed, progress
        )
    else:
        candidates = _pooled_candidates(recipe, examples, folds, layers, progress)
    allowed = [c for c in candidates if not recipe.layers or list(c.readout.layers) == layers]
    best = min(allowed, key=lambda candidate: candidate.loss)
    weights, benign = population_weights(examples), ~best.incidents
    calibration = Calibration.fit(best.risks, best.incidents, weights=weights)
    threshold, rate, warnings = recipe.threshold, recipe.false_alarm_rate, []
    if threshold is None:
        benign_weights = population_weights(list(compress(examples, benign)))
        threshold = conformal_threshold(calibration.probabilities(best.risks[benign]), rate, benign_weights)
        warnings = _too_few_benign(int(benign.sum()), benign_weights, rate)
    detector = Detector(best.head, best.readout, calibration, threshold)
    return Fit(detector, [candidate.trial(candidate is best) for candidate in candidates], warnings)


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


def fit_plainly(
    recipe: Recipe, examples: Sequence[Example], layers: Sequence[int], turns: PooledTurns
) -> Detector:
    """One classifier on all the examples, with nothing chosen."""
    pooling = recipe.pooling or POOLINGS[0]
    readout = PooledReadout([turns.fit(recipe.head, examples, layers, pooling, recipe.seed)], layers, pooling)
    return Detector(
        recipe.head, readout, Calibration(), 0.5 if recipe.threshold is None else recipe.threshold
    )


def _pooled_candidates(
    recipe: Recipe, examples: Sequence[Example], folds: np.ndarray, layers: Sequence[int], progress: Progress
) -> list[Candidate]:
    turns, pooling, count = PooledTurns(), recipe.pooling or POOLINGS[0], int(folds.max()) + 1
    choices, candidates = layer_choices(layers), []
    with progress("Fitting", len(choices) * count) as advance:
        for choice in choices:
            members = []
            for fold in range(count):
                others = list(compress(examples, folds != fold))
                members.append(turns.fit(recipe.head, others, choice, pooling, recipe.seed))
                advance(1)
            risks = [
                members[fold].logits(turns.rows(example, example.turns, choice, pooling)).max()
                for example, fold in zip(examples, folds, strict=True)
            ]
            readout = PooledReadout(members, choice, pooling)
            candidates.append(Candidate(recipe.head, None, readout, np.array(risks), incidents_of(examples)))
    return candidates
