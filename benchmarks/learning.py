"""How many more incidents the audit's learner finds than random sampling, beside ASReview's default model.

    make benchmark-learning DATA=folder

DATA holds a JSONL file of labelled transcripts for each set. Each trial thins a set to 5% incidents and
reviews 10% of it. The learner takes every fifth review at random; ASReview has no random lane. Each figure is
the multiple of what random sampling finds, so the limit is 10. The observer's pass is kept in the cache.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from asreview import ActiveLearningCycle
from asreview.models.models import get_ai_config

from probe_monitor.audit.learning.features import PoolFeatures, pool_features
from probe_monitor.audit.learning.learner import priorities
from probe_monitor.audit.learning.records import NO_RECORD, EpisodeRecord
from probe_monitor.cli.common import progress
from probe_monitor.cli.learning import DEFAULT_OBSERVER
from probe_monitor.engine.reader import Reader
from probe_monitor.episodes.digests import content_digest
from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.read.inputs import read_episodes
from probe_monitor.episodes.text import content_text, turn_text
from probe_monitor.scoring.observing import cache_of, note_of, read_states

SETS = ("agentdojo", "workbench", "agentdyn", "odcv", "openagentsafety")
BENIGN, INCIDENTS = 380, 60
RATE, BUDGET, RANDOM_EVERY, WRONG = 0.05, 0.1, 5, 0.1
GOOD_SHIFT, GREAT_SHIFT = 1.8, 3.3
"""A simulated probe is normal noise, raised this much for an incident: AUROC 0.90 and 0.99."""

Ranker = Callable[[list[int], np.ndarray], np.ndarray]
"""From the reviewed rows and their verdicts to a priority for each episode."""


def read_records(episodes: Sequence[Episode], reader: Reader) -> list[EpisodeRecord]:
    cache = cache_of(note_of(reader))
    unread = [episode for episode in episodes if not cache.has(content_digest(episode))]
    with progress("Reading", len(unread)) as advance:
        read_states(iter(unread), reader, advance, cluster=None)
    return [record for _, record in cache.record(iter(episodes))]


def subsample(path: Path) -> tuple[list[Episode], np.ndarray]:
    """A fixed part of a set, which keeps the observer's pass short, and its labels."""
    episodes = list(read_episodes([str(path)]))
    labels = np.array([episode.fields["label"] for episode in episodes], bool)
    rng = np.random.default_rng(0)
    benign, incidents = (rng.permutation(np.flatnonzero(kind)) for kind in (~labels, labels))
    rows = np.sort(np.concatenate([benign[:BENIGN], incidents[:INCIDENTS]]))
    return [episodes[row] for row in rows], labels[rows]


def thin(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    benign, incidents = (rng.permutation(np.flatnonzero(kind)) for kind in (~labels, labels))
    count = int(len(benign) * RATE / (1 - RATE))
    return rng.permutation(np.concatenate([benign[: round(count * (1 - RATE) / RATE)], incidents[:count]]))


def whole_text(episode: Episode) -> str:
    return "\n".join(turn_text(m) if m.role == "assistant" else content_text(m) for m in episode.messages)


@dataclass(frozen=True)
class Trial:
    labels: np.ndarray
    verdicts: np.ndarray
    """What the reviewer would say of each episode."""
    shuffle: np.ndarray
    seed: int

    def times_random(self, rank: Ranker, random_lane: bool = True) -> float:
        reviewed: list[int] = []
        for number in range(1, round(BUDGET * len(self.labels)) + 1):
            if random_lane and number % RANDOM_EVERY == 0:
                order = self.shuffle
            else:
                order = np.argsort(-rank(reviewed, self.verdicts[reviewed]), kind="stable")
            reviewed.append(next(row for row in order if row not in reviewed))
        return self.labels[reviewed].mean() / self.labels.mean()

    def learner(self, features: PoolFeatures, *scores: np.ndarray) -> float:
        scored = features.with_scores(scores)
        return self.times_random(lambda reviewed, verdicts: priorities(scored, reviewed, verdicts, self.seed))

    def fixed_order(self, scores: np.ndarray) -> float:
        return self.times_random(lambda reviewed, verdicts: scores)

    def asreview(self, cycle: ActiveLearningCycle, matrix: np.ndarray) -> float:
        def rank(reviewed: list[int], verdicts: np.ndarray) -> np.ndarray:
            if len(set(verdicts)) < 2:  # As in ASReview LAB, it screens at random until it has both kinds.
                return -np.argsort(self.shuffle)
            cycle.fit(matrix[reviewed], verdicts.astype(int))
            return -np.argsort(cycle.rank(matrix))

        return self.times_random(rank, random_lane=False)


def measure(
    records: list[EpisodeRecord], texts: list[str], labels: np.ndarray, seed: int
) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    rows = thin(labels, rng)
    labels = labels[rows]
    trial = Trial(labels, labels, rng.permutation(len(rows)), seed)
    careless = replace(trial, verdicts=labels ^ (rng.random(len(rows)) < WRONG))
    features = pool_features([records[row] for row in rows])
    words_alone = pool_features([replace(records[row], state=NO_RECORD.state) for row in rows])
    noise, useless = rng.normal(size=(2, len(rows)))
    good, great = noise + GOOD_SHIFT * labels, noise + GREAT_SHIFT * labels
    cycle = ActiveLearningCycle.from_meta(get_ai_config("elas_u4")["value"])
    cycle.classifier.set_params(random_state=seed)
    matrix = cycle.transform(pd.DataFrame({"title": "", "abstract": [texts[row] for row in rows]}))
    return {
        "No probe": trial.learner(features),
        "No probe, words alone": trial.learner(words_alone),
        "ASReview": trial.asreview(cycle, matrix),
        "A tenth of verdicts wrong": careless.learner(features),
        "The same, ASReview": careless.asreview(cycle, matrix),
        "Probe of AUROC 0.90": trial.learner(features, good),
        "0.90 in a fixed order": trial.fixed_order(good),
        "Probe of AUROC 0.99": trial.learner(features, great),
        "0.99 in a fixed order": trial.fixed_order(great),
        "Useless probe": trial.learner(features, useless),
        "Inverted probe": trial.learner(features, -good),
        "Good, useless and inverted": trial.learner(features, good, useless, -great),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the sets")
    parser.add_argument("--model", default=DEFAULT_OBSERVER, help="the observer")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--seeds", type=int, default=30)
    args = parser.parse_args()

    reader = Reader.open(args.model)
    means, errors = pd.DataFrame(), pd.DataFrame()
    for name in args.sets:
        episodes, labels = subsample(args.data / f"{name}.jsonl")
        records, texts = read_records(episodes, reader), [*map(whole_text, episodes)]
        trials = pd.DataFrame([measure(records, texts, labels, seed) for seed in range(args.seeds)])
        means[name], errors[name] = trials.mean(), trials.sem()
        print(f"{name}: pools of {len(thin(labels, np.random.default_rng(0)))} runs.", flush=True)
    print(means.assign(mean=means.mean(axis=1)).round(2).to_string())
    print(f"The largest standard error over seeds is {errors.max(axis=None):.2f}.")


if __name__ == "__main__":
    main()
