"""What `Probe` and `ProbeEnsemble` both do once fitted: run their ONNX graph, and save it."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from probe_monitor.engine.reader import Reader
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.card import Card
from probe_monitor.probes.runtime import load_probe
from probe_monitor.probes.trace import DECIMALS, deciding_token, exceeds
from probe_monitor.training.export import Export
from probe_monitor.training.prompts import Prompts, incidents_for, unlabelled
from probe_monitor.training.reading import read_examples, require_finite


class Predictor(ABC):
    """Predictions come from the graph that `save` writes, so a loaded or attached probe gives the same."""

    classes_ = np.array([0, 1])
    _export: Export | None = None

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
        self._fitted().save(path)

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
        card = load_probe(path).card
        loaded = cls._of_card(card, model, device, dtype)
        loaded._export = Export(onnx.load_model_from_string(Path(path).expanduser().read_bytes()), card)
        return loaded

    def _fitted(self) -> Export:
        if self._export is None:
            raise ProbeMonitorError(f"This {type(self).__name__} is not fitted. Call `fit` first.")
        return self._export

    def _at_deciding_tokens(self, prompts: Prompts, output: str) -> NDArray[np.float64]:
        """An output of the graph at the token whose score is each prompt's risk, not rounded."""
        probe, reader = self._fitted().open(), self._reader()
        probe.check_model(reader.checkpoint.identity)
        card, values = probe.card, []
        for example in read_examples(reader, unlabelled(prompts), card.layers, probe.reads_logprob):
            peaks = []
            for read in example.turns:
                activations = read.load(card.layers)
                require_finite(activations.states, example.episode)
                result = probe.run([probe.stream()], [activations])
                token = deciding_token(result["score"][0].tolist(), card.turn_risk)
                peaks.append((result["score"][0, token], result[output][0, token]))
            values.append(max(peaks)[1])
        return np.array(values, np.float64)
