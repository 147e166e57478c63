"""Setting a threshold on an audit's whole population, where a learner chose what was reviewed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from probe_monitor.audit.population_sample import sample_population
from probe_monitor.audit.queue.store import Audit
from probe_monitor.engine.reader import Reader
from probe_monitor.probes.card import ThresholdSample
from probe_monitor.probes.metrics import BENIGN_PERCENTILES
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.trace import exceeds
from probe_monitor.training.calibration import benign_needed, conformal_threshold
from probe_monitor.training.data.dataset import Dataset, example_of
from probe_monitor.training.data.examples import Example, identity_of, population_weights
from probe_monitor.training.data.reading import Progress, read_examples, source_of
from probe_monitor.training.evaluation.measuring import episode_peak
from probe_monitor.training.evaluation.statistics import effective_size, percentiles
from probe_monitor.training.fitting import Recipe

SAMPLE_SIZE = 1000
"""How many episodes of a larger population are scored."""
_FALSE_ALARMS_SEEN = 20
"""For a low rate the sample grows, so that about this many of its episodes lie above the threshold."""


@dataclass(frozen=True)
class PopulationThreshold:
    threshold: float
    sample: ThresholdSample | None
    """None if the episodes were too few to show the rate."""
    benign_quantiles: list[float]
    warnings: list[str]


@dataclass(frozen=True)
class _Sample:
    """The sampled episodes that are not known to be incidents."""

    examples: list[Example]
    labelled: dict[Example, Example]
    """For those that have a label, the example of the dataset that gives it."""
    population: int
    without_pool: list[Audit]


def population_threshold(
    dataset: Dataset,
    probe: ProbeFile,
    out_of_fold: Mapping[Example, float],
    reader: Reader,
    recipe: Recipe,
    progress: Progress,
) -> PopulationThreshold:
    """The conformal threshold on a random sample of the population, less its confirmed incidents.

    An episode that the probe was fitted on counts at its `out_of_fold` risk. Leaving it out would set the
    threshold too low, since a learner picks the benign episodes that look most like incidents.
    """
    rate = recipe.false_alarm_rate
    sample = _benign_sample(dataset, max(SAMPLE_SIZE, math.ceil(_FALSE_ALARMS_SEEN / rate)), recipe.seed)
    fitted = {example.digest: risk for example, risk in out_of_fold.items()}
    risks = {e: fitted[match.digest] for e, match in sample.labelled.items() if match.digest in fitted}
    risks |= _risks(probe, reader, [e for e in sample.examples if e not in risks], progress)
    values, weights = np.array(list(risks.values())), population_weights(list(risks)) if risks else None
    threshold = conformal_threshold(values, rate, weights) if risks else 0.0
    worth = len(risks) if weights is None else effective_size(weights)
    if worth < benign_needed(rate):
        return PopulationThreshold(
            max(threshold, probe.card.threshold), None, [], [_too_few(worth, rate, sample.without_pool)]
        )
    unreviewed = [risk for example, risk in risks.items() if example not in sample.labelled]
    basis = ThresholdSample(
        population=sample.population,
        episodes=len(risks),
        unreviewed=len(unreviewed),
        unreviewed_flagged=sum(exceeds(risk, threshold) for risk in unreviewed),
    )
    return PopulationThreshold(threshold, basis, percentiles(values, BENIGN_PERCENTILES, weights), [])


def _benign_sample(dataset: Dataset, size: int, seed: int) -> _Sample:
    by_identity = {identity_of(example.episode): example for example in dataset.examples}
    by_wording = {example.digest: example for example in dataset.examples}
    samples = [sample_population(audit, size, seed) for audit in dataset.learned_audits]
    drawn = {
        identity_of(episode): replace(example_of(episode, incident=False), stands_for=weight)
        for sample in samples
        for episode, weight in zip(sample.episodes, sample.weights, strict=True)
    }
    examples, labelled = [], {}
    for identity, example in drawn.items():
        match = by_identity.get(identity) or by_wording.get(example.digest)
        if match and match.incident:
            continue
        examples.append(example)
        if match:
            labelled[example] = match
    bare = [audit for audit, each in zip(dataset.learned_audits, samples, strict=True) if not each.has_pool]
    return _Sample(examples, labelled, sum(sample.population for sample in samples), bare)


def _risks(
    probe: ProbeFile, reader: Reader, examples: Sequence[Example], progress: Progress
) -> dict[Example, float]:
    """The risk of each example that the probe can score."""
    if probe.card.source == "own":
        examples = [example for example in examples if source_of(reader, [example]) == "own"]
    read = read_examples(reader, examples, probe.card.layers, probe.reads_logprob, progress)
    risks = {}
    with progress("Setting the threshold", len(examples)) as advance:
        for example, with_turns in zip(examples, read, strict=True):
            if peak := episode_peak(probe, with_turns):
                risks[example] = peak.risk
            advance(1)
    return risks


def _too_few(count: int, rate: float, without_pool: Sequence[Audit]) -> str:
    fix = "Audit more episodes, or ask for a higher rate."
    if without_pool:
        fix = (
            f"Only the random lane could be used, since {without_pool[0].path.name}.pool is missing. "
            "Put it back, or run the same `allocate` again to write it, and then train again."
        )
    return (
        f"The false-alarm rate is not known. A rate of {100 * rate:g}% needs {benign_needed(rate)} benign "
        f"episodes drawn at random, and there are {count}. The threshold is set at their highest risk or "
        f"above. {fix}"
    )
