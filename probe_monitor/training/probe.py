"""A probe in the manner of a scikit-learn classifier."""

import warnings
from collections.abc import Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from probe_monitor.engine.reader import Reader
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.card import Card, Member
from probe_monitor.probes.folders import find_model
from probe_monitor.training.calibration import Calibration
from probe_monitor.training.data.examples import Example
from probe_monitor.training.data.prompts import Prompts, labelled
from probe_monitor.training.data.reading import read_examples
from probe_monitor.training.detector import Detector
from probe_monitor.training.export import export
from probe_monitor.training.fitting import Recipe, fit_validated
from probe_monitor.training.heads import HEADS
from probe_monitor.training.heads.pooled import DEFAULT_POOLING, ClassifierTrainer, PooledReadout
from probe_monitor.training.predictor import Predictor

_readers: WeakKeyDictionary["Probe", Reader] = WeakKeyDictionary()
"""Keeps each probe's model loaded for as long as the probe lives, without being copied or pickled with it."""


class Probe(Predictor):
    """A classifier of a model's activations.

    Args:
        model: A Hugging Face id or a folder.
        layers: One or several, from 0, where -1 is the last block. The default is the middle one.
        classifier: A head of `probe-monitor train`, or `auto`. A classifier of whole turns is fitted on all
            rows. Any other head gets its default layers from cross-validation, as it does there.
        pooling: For a classifier, `last_token` (the default), `mean` or `before_answer`.
        penalty: For any other head, the strength of L2 regularisation. The default is cross-validated.
        threshold: The default is 0.5 for a classifier, and 2% false alarms for any other head.
        random_state: Seeds whatever is random in fitting.
        device: A torch device, or `auto`. The default is the fastest.
        dtype: The default is the device's fastest.
        revision: Of a Hugging Face model.
    """

    def __init__(
        self,
        model: str,
        layers: int | Sequence[int] | None = None,
        classifier: str = "logistic_regression",
        *,
        pooling: str | None = None,
        penalty: float | None = None,
        threshold: float | None = None,
        random_state: int | None = None,
        device: str | None = None,
        dtype: str | None = None,
        revision: str | None = None,
    ) -> None:
        self.model = str(model)
        self.layers = layers
        self.classifier = classifier
        self.pooling = pooling
        self.penalty = penalty
        self.threshold = threshold
        self.random_state = random_state
        self.device = device
        self.dtype = dtype
        self.revision = revision
        self._recipe()  # refuses bad arguments

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments as given, so that a clone does not inherit a threshold that was fitted."""
        return super().get_params(deep) | {"threshold": self._given_threshold}

    def fit(
        self,
        positive_prompts: Prompts,
        negative_prompts: Prompts | ArrayLike,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn from positive and negative prompts, or from prompts and their labels.

        A prompt is a text, or a list of Inspect's chat messages, of which the assistant's are scored.
        `sample_weight` has a weight for each prompt, the positive ones first.
        """
        examples, reader = labelled(positive_prompts, negative_prompts, None, sample_weight), self._reader()
        self._learn(reader, read_examples(reader, examples, self._layers_on(reader)))
        return self

    def _learn(self, reader: Reader, examples: Sequence[Example]) -> Detector:
        """Fit on examples that have been read. A classifier takes them all, with no validation."""
        recipe, examples = self._recipe(), [example for example in examples if example.weight]
        if isinstance(trainer := HEADS.get(recipe.head), ClassifierTrainer):
            layers, pooling = self._layers_on(reader), recipe.pooling or DEFAULT_POOLING
            classifier = trainer.fit(examples, layers, pooling, recipe.seed)
            readout = PooledReadout([classifier], layers, pooling)
            detector = Detector(recipe.head, readout, Calibration(), self._threshold_or_half())
        else:
            fit = fit_validated(recipe, reader, examples)
            detector = fit.detector
            for warning in fit.warnings:
                warnings.warn(warning, stacklevel=3)
        self._keep(export(detector, reader, examples))
        return detector

    def _recipe(self) -> Recipe:
        layers = None if self.layers is None else np.atleast_1d(self.layers)
        if layers is not None and (layers.dtype.kind not in "iu" or layers.ndim > 1):
            raise ProbeMonitorError(f"layers must be a whole number or a list of them, not {self.layers!r}.")
        return Recipe(
            self.classifier,
            None if layers is None else layers.tolist(),
            self.pooling,
            threshold=self._given_threshold,
            seed=self.random_state or 0,
            penalty=self.penalty,
        )

    def _location(self) -> tuple[str, str | None]:
        return self.model, self.revision

    def _layers_on(self, reader: Reader) -> list[int]:
        recipe = self._recipe()
        if not recipe.layers and isinstance(HEADS.get(recipe.head), ClassifierTrainer):
            return [reader.checkpoint.n_layers // 2]
        return recipe.layers_on(reader, own=False)

    def _reader(self) -> Reader:
        _readers[self] = Reader.open(self.model, self.revision, self.device, self.dtype)
        return _readers[self]

    @classmethod
    def _of_card(
        cls,
        card: Card,
        model: str | None,
        device: str | None,
        dtype: str | None,
        member: Member | None = None,
    ) -> Self:
        if card.members and member is None:
            raise ProbeMonitorError("This file holds an ensemble. Open it with ProbeEnsemble.load.")
        recipe = Recipe.of(member or card)
        return cls(
            model or find_model(card.model),
            recipe.layers,
            recipe.head,
            pooling=recipe.pooling,
            threshold=recipe.threshold,
            device=device,
            dtype=dtype,
            revision=None if model else card.model.revision,
        )
