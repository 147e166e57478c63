"""Several probes that vote, and tell how far they disagree."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone

from probe_monitor.engine.reader import Reader
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.card import Card, Voting
from probe_monitor.training.data.examples import Example, incidents_of
from probe_monitor.training.data.prompts import Prompts, labelled
from probe_monitor.training.data.reading import read_examples
from probe_monitor.training.export import export
from probe_monitor.training.heads import HEADS
from probe_monitor.training.predictor import Predictor
from probe_monitor.training.probe import Probe
from probe_monitor.training.voting import Vote


class ProbeEnsemble(Predictor):
    """Probes of one model, served by one pass of it and saved as one graph.

    Args:
        probes: The members. `fit` fits each of them.
        weights: One for each member, in either kind of voting. They are scaled to sum to 1.
        voting: `soft` averages the members' probabilities. `hard` takes the weighted share of those that
            flag, and a tie is negative.
    """

    def __init__(
        self, probes: Iterable[Probe], weights: ArrayLike | None = None, voting: Voting = "soft"
    ) -> None:
        self.probes = list(probes)
        if not self.probes or not all(isinstance(probe, Probe) for probe in self.probes):
            raise ProbeMonitorError("An ensemble takes a list of one or more `Probe`s.")
        self.weights = np.ones(len(self.probes)) if weights is None else np.array(weights, float)
        self.voting = voting
        self._check_vote()
        self.weights /= self.weights.sum()
        self._resampling: np.random.SeedSequence | None = None

    @classmethod
    def from_configs(
        cls,
        model: str,
        configs: Iterable[Mapping[str, Any]],
        weights: ArrayLike | None = None,
        voting: Voting = "soft",
        **shared: Any,
    ) -> Self:
        """A member for each config. Configs and `shared` hold arguments of `Probe`; a config's win."""
        return cls([Probe(model, **shared | dict(config)) for config in configs], weights, voting)

    @classmethod
    def bootstrap(
        cls,
        base_probe: Probe,
        n_resamples: int = 10,
        random_state: int | None = None,
        weights: ArrayLike | None = None,
        voting: Voting = "soft",
    ) -> Self:
        """Copies of one probe, each of which `fit` gives its own resample of the prompts."""
        if n_resamples < 1:
            raise ProbeMonitorError(f"n_resamples must be 1 or more, not {n_resamples}.")
        ensemble = cls([clone(base_probe) for _ in range(n_resamples)], weights, voting)
        ensemble._resampling = np.random.SeedSequence(random_state)
        return ensemble

    def fit(
        self,
        positive_prompts: Prompts,
        negative_prompts: Prompts | ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """As `Probe.fit`. In a bootstrap ensemble, `groups` makes a resample draw evenly from each."""
        if groups is not None and self._resampling is None:
            warnings.warn("`groups` is only used in bootstrap mode, and is ignored here.", stacklevel=2)
            groups = None
        self._check_vote()
        for probe in self.probes:
            trainer = HEADS.get(probe.classifier)
            if self.voting == "soft" and trainer and not trainer.gives_probabilities:
                raise ProbeMonitorError(
                    f"{probe.classifier!r} gives no probabilities for a soft vote. Use voting='hard'."
                )
        examples, reader = labelled(positive_prompts, negative_prompts, groups, sample_weight), self._reader()
        for probe in self.probes:
            if probe._reader().checkpoint.identity.fingerprint != reader.checkpoint.identity.fingerprint:
                raise ProbeMonitorError(
                    f"An ensemble's probes read one model, and {self.probes[0].model} is not {probe.model}. "
                    "Make an ensemble for each."
                )
        layers = sorted({layer for probe in self.probes for layer in probe._layers_on(reader)})
        examples = read_examples(reader, examples, layers)
        random = None if self._resampling is None else np.random.default_rng(self._resampling)
        detectors = []
        for probe in self.probes:
            drawn = resample(examples, random, by_group=groups is not None) if random else examples
            detectors.append(probe._learn(reader, drawn))
        shares = np.divide(self.weights, sum(self.weights))
        vote = Vote(detectors, shares, self.voting, self._threshold_or_half())
        self._keep(export(vote, reader, examples))
        return self

    def prediction_std(self, prompts: Prompts) -> NDArray[np.float64]:
        """The standard deviation of the members' positive-class probabilities: [prompts]."""
        return self._at_deciding_tokens(prompts, "spread")

    def __sklearn_clone__(self) -> Self:
        """Also carries over the threshold and the bootstrap, which are not arguments."""
        twin = type(self)(clone(self.probes), self.weights, self.voting)
        twin.threshold, twin._resampling = self._given_threshold, self._resampling
        return twin

    def _check_vote(self) -> None:
        if self.voting not in get_args(Voting):
            raise ProbeMonitorError(f"voting must be 'soft' or 'hard', not {self.voting!r}.")
        weights, count = np.asarray(self.weights, float), len(self.probes)
        if weights.shape != (count,) or weights.min() < 0 or not 0 < weights.sum() < math.inf:
            raise ProbeMonitorError(f"Give {count} weights, one for each probe, of 0 or more and not all 0.")

    def _settings(self) -> dict[str, Any]:
        members = [(probe._settings(), probe._given_threshold) for probe in self.probes]
        return super()._settings() | {"probes": members}

    def _location(self) -> tuple[str, str | None]:
        return self.probes[0]._location()

    def _reader(self) -> Reader:
        return self.probes[0]._reader()

    @classmethod
    def _of_card(cls, card: Card, model: str | None, device: str | None, dtype: str | None) -> Self:
        if not card.members or not card.voting:
            raise ProbeMonitorError("This file holds a single probe. Open it with Probe.load.")
        probes = [Probe._of_card(card, model, device, dtype, member) for member in card.members]
        return cls(probes, [member.weight for member in card.members], card.voting)


def resample(examples: Sequence[Example], random: np.random.Generator, by_group: bool) -> list[Example]:
    """Draw ceil(total / groups) from each group with replacement, again if a class is missing.

    An example drawn twice comes once with twice the weight, so that no copy can validate another.
    """
    _, group = np.unique([example.group if by_group else "" for example in examples], return_inverse=True)
    pools = [np.flatnonzero(group == index) for index in range(group.max() + 1)]
    size, incidents = math.ceil(len(examples) / len(pools)), incidents_of(examples)
    while True:
        drawn = np.concatenate([random.choice(pool, size) for pool in pools])
        weights = np.bincount(drawn, minlength=len(examples)) * np.array([e.weight for e in examples])
        if weights[incidents].any() and weights[~incidents].any():
            return [replace(e, weight=weight) for e, weight in zip(examples, weights.tolist(), strict=True)]
