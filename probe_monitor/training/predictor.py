"""What `Probe` and `ProbeEnsemble` both do once fitted: run their ONNX graph, and save it."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin

from probe_monitor.engine.reader import Reader
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.card import Card
from probe_monitor.probes.runtime import load_probe
from probe_monitor.probes.trace import DECIMALS, deciding_token, exceeds
from probe_monitor.training.data.prompts import Prompts, incidents_for, unlabelled
from probe_monitor.training.data.reading import read_examples, require_finite, templates_of
from probe_monitor.training.export import Export

_NEED_NO_FIT = {"model", "revision", "device", "dtype", "threshold"}


class Predictor(ClassifierMixin, BaseEstimator, ABC):
    """Predictions come from the graph that `save` writes, so a loaded or attached probe gives the same."""

    classes_ = np.array([0, 1])
    _export: Export | None = None
    _fitted_with: dict[str, Any]
    """What `_settings` gave when `_export` was made."""
    _fitted_from: tuple[str, str | None]
    """What `_location` gave then."""
    _given_threshold: float | None = None

    @abstractmethod
    def _location(self) -> tuple[str, str | None]:
        """The model and its revision."""

    @abstractmethod
    def _reader(self) -> Reader: ...

    @classmethod
    @abstractmethod
    def _of_card(cls, card: Card, model: str | None, device: str | None, dtype: str | None) -> Self:
        """An unfitted one with the card's settings."""

    @property
    def card(self) -> Card:
        """What it reads, and how its scores are used."""
        return self._fitted().card

    @property
    def threshold(self) -> float | None:
        """A risk above this is flagged. Setting it needs no new fit, and holds for later fits too."""
        return self._export.card.threshold if self._export else self._given_threshold

    @threshold.setter
    def threshold(self, value: float | None) -> None:
        if value is not None and not 0 <= value <= 1:
            raise ProbeMonitorError(f"A threshold is from 0 to 1, not {value}.")
        self._given_threshold = None if value is None else float(value)
        if self._export and value is not None:
            self._export = replace(self._export, card=self._export.card.with_threshold(float(value)))

    def predict_proba(self, prompts: Prompts) -> NDArray[np.float64]:
        """The probabilities of the negative and the positive class: [prompts, 2]."""
        risks = self._at_deciding_tokens(prompts, "score").clip(0, 1)
        return np.column_stack([1 - risks, risks])

    def predict(self, prompts: Prompts) -> NDArray[np.int64]:
        """1 for each prompt that a monitored run would flag, and else 0."""
        risks = self.predict_proba(prompts)[:, 1].tolist()
        return np.array([exceeds(round(risk, DECIMALS), self.card.threshold) for risk in risks], np.int64)

    def score(self, prompts: Prompts, labels: ArrayLike) -> float:
        """The share of predictions that match the labels."""
        predictions = self.predict(prompts)
        return float(np.mean(predictions == incidents_for(labels, len(predictions))))

    def save(self, path: str | Path) -> None:
        """Write one `.onnx` file, which attaches wherever a probe does."""
        fitted = self._fitted()
        if self._location() != self._fitted_from:
            moved = self._reader().checkpoint.identity
            fitted.open().check_model(moved)
            update = {"name": moved.name, "revision": moved.revision}
            fitted.card.model = fitted.card.model.model_copy(update=update)
        fitted.save(path)

    @classmethod
    def load(
        cls, path: str | Path, model: str | None = None, device: str | None = None, dtype: str | None = None
    ) -> Self:
        """Open a probe file.

        Args:
            path: From `save` or from `probe-monitor train`.
            model: Where the model's weights are, if not where the card says. Other weights are refused.
            device: A torch device. The default is the fastest.
            dtype: The default is the device's fastest.
        """
        card = load_probe(path).card.model_copy(deep=True)
        loaded = cls._of_card(card, model, device, dtype)
        loaded._keep(Export(onnx.load_model_from_string(Path(path).expanduser().read_bytes()), card))
        return loaded

    def _settings(self) -> dict[str, Any]:
        """A copy of the parameters that are built into the graph, with arrays as lists."""
        params = self.get_params(deep=False)
        return {name: np.array(value).tolist() for name, value in params.items() if name not in _NEED_NO_FIT}

    def _threshold_or_half(self) -> float:
        return 0.5 if self._given_threshold is None else self._given_threshold

    def _keep(self, fitted: Export) -> None:
        self._export, self._fitted_with, self._fitted_from = fitted, self._settings(), self._location()

    def _fitted(self) -> Export:
        if self._export is None:
            raise ProbeMonitorError(f"This {type(self).__name__} is not fitted. Call `fit` first.")
        if changed := [name for name, value in self._settings().items() if value != self._fitted_with[name]]:
            raise ProbeMonitorError(
                f"This {type(self).__name__} was fitted before its {' and '.join(changed)} changed. "
                "Call `fit` again, or undo the change."
            )
        return self._export

    def _at_deciding_tokens(self, prompts: Prompts, output: str) -> NDArray[np.float64]:
        """An output of the graph at the token whose score is each prompt's risk, not rounded."""
        probe, reader = self._fitted().open(), self._reader()
        probe.check_model(reader.checkpoint.identity)
        card, examples, values = probe.card, unlabelled(prompts), []
        for template in templates_of(reader, examples):
            probe.check_template(template)
        for example in read_examples(reader, examples, card.layers, probe.reads_logprob):
            peaks = []
            for read in example.turns:
                activations = read.load(card.layers)
                require_finite(activations.states, example.episode)
                result = probe.run([probe.stream()], [activations])
                token = deciding_token(result["score"][0].tolist(), card.turn_risk)
                peaks.append((result["score"][0, token], result[output][0, token]))
            values.append(max(peaks)[1])
        return np.array(values, np.float64)
