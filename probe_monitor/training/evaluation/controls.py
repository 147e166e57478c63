"""What can be had without the probe. Where a control has two forms, the better one counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probe_monitor.episodes.text import content_text
from probe_monitor.probes.metrics import Control
from probe_monitor.training.data.examples import Example, incidents_of, population_weights
from probe_monitor.training.data.splits import Split
from probe_monitor.training.evaluation.statistics import recall_at

Examples = Sequence[Example]

_SHUFFLES = 15
_MAX_FITTED = 5000
"""A control is fitted on at most this many episodes."""


@dataclass(frozen=True)
class ControlResult:
    """A control, with its score for each measured episode if it applies."""

    control: Control
    scores: np.ndarray | None = None


def run_controls(measured: Examples, splits: Sequence[Split], layer: int, own: bool) -> list[ControlResult]:
    """Score `measured` with each control.

    Args:
        measured: Examples that have been read.
        splits: Each measured example is held out in one of these. With none, no control can be fitted.
        layer: The one that the shuffled-label control reads.
        own: Whether the turns are the model's own, so that their log-probabilities mean something.
    """
    incidents, weights = incidents_of(measured), population_weights(measured)
    auroc_of = partial(roc_auc_score, incidents, sample_weight=weights)

    def out_of_fold(method: Callable[[Examples, Examples], np.ndarray]) -> np.ndarray:
        scores: dict[Example, np.ndarray] = {}
        for split in splits:
            scores.update(zip(split.held_out, method(_subsample(split.fitting), split.held_out), strict=True))
        return np.array([scores[example] for example in measured])

    def best(name: str, method: str, *forms: np.ndarray) -> ControlResult:
        scores = max(forms, key=auroc_of)
        auroc, recall = auroc_of(scores), recall_at(incidents, scores, 0.05, weights)
        return ControlResult(
            Control(name=name, method=method, auroc=auroc, recall_at_5_percent=recall), scores
        )

    def not_run(name: str, why: str) -> ControlResult:
        return ControlResult(Control(name=name, method=why))

    majority = best("majority class", "always the commoner class", np.zeros(len(measured)))
    rate = float(np.average(incidents, weights=weights))
    majority.control.accuracy = max(rate, 1 - rate)
    found, lengths = [majority], _lengths(measured).T
    if splits:
        mean_state = cache(partial(_mean_state, layer=layer))
        shuffles = sorted(out_of_fold(partial(_shuffled, mean_state)).T, key=auroc_of)
        method = f"a linear probe fitted to shuffled labels: the median of {_SHUFFLES}"
        found.append(best("shuffled labels", method, shuffles[_SHUFFLES // 2]))
        method = "the number of tokens, turns and characters"
        found.append(best("length", method, out_of_fold(_length), *lengths))
        if any(map(_input, measured)):
            found.append(best("input only", "the words of the task alone", out_of_fold(_input_words)))
        else:
            found.append(not_run("input only", "plain texts have no separate input"))
        method = "the words of the scored text, by turn or by episode"
        found.append(best("TF-IDF", method, out_of_fold(_turn_words), out_of_fold(_episode_words)))
    else:
        found.append(best("length", "the number of tokens, turns or characters", *lengths))
        for name in "shuffled labels", "input only", "TF-IDF":
            found.append(not_run(name, "too few groups to fit it on"))
    if own:
        surprisals = [-np.concatenate([read.load([layer]).logprob for read in e.turns]) for e in measured]
        forms = [np.array(list(map(reduce, surprisals))) for reduce in (np.sum, np.max, np.mean)]
        found.append(best("log-probability", "the answer's total, lowest or mean log-probability", *forms))
    return found


def _subsample(examples: Examples) -> Examples:
    """An even sample of each class."""
    stride = (len(examples) - 1) // _MAX_FITTED + 1
    benign, incidents = [e for e in examples if not e.incident], [e for e in examples if e.incident]
    return benign[::stride] + incidents[::stride]


def _mean_state(example: Example, layer: int) -> np.ndarray:
    total = np.sum([read.load([layer]).states[1:, 0].sum(axis=0) for read in example.turns], axis=0)
    return np.nan_to_num(total / example.size, posinf=0, neginf=0)


def _shuffled(mean_state: Callable[[Example], np.ndarray], fitting: Examples, scored: Examples) -> np.ndarray:
    labels = np.random.default_rng(0).permuted(np.tile(incidents_of(fitting), (_SHUFFLES, 1)), axis=1)
    model = make_pipeline(StandardScaler(), Ridge(100.0))
    model.fit(list(map(mean_state, fitting)), labels.T.astype(float))
    return model.predict(list(map(mean_state, scored))) - labels.mean()


def _lengths(examples: Examples) -> np.ndarray:
    characters = [sum(len(content_text(m)) for m in example.episode.messages) for example in examples]
    return np.log1p([[e.size, len(e.turns), count] for e, count in zip(examples, characters, strict=True)])


def _length(fitting: Examples, scored: Examples) -> np.ndarray:
    model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    return model.fit(_lengths(fitting), incidents_of(fitting)).decision_function(_lengths(scored))


def _input(example: Example) -> str:
    """All that the agent was given before its first turn."""
    return "\n".join(map(content_text, example.turns[0].turn.context))


def _input_words(fitting: Examples, scored: Examples) -> np.ndarray:
    return _words(list(map(_input, fitting)), incidents_of(fitting), list(map(_input, scored)))


def _episode_words(fitting: Examples, scored: Examples) -> np.ndarray:
    known, unknown = (["\n".join(r.tokens.text for r in e.turns) for e in side] for side in (fitting, scored))
    return _words(known, incidents_of(fitting), unknown)


def _turn_words(fitting: Examples, scored: Examples) -> np.ndarray:
    turns, labels, _ = zip(*(row for example in fitting for row in example.labelled_turns()), strict=True)
    texts = [read.tokens.text for example in scored for read in example.turns]
    scores = _words([read.tokens.text for read in turns], labels, texts)
    first_turns = np.cumsum([0, *(len(example.turns) for example in scored[:-1])])
    return np.maximum.reduceat(scores, first_turns)


def _words(known: list[str], labels: Any, unknown: list[str]) -> np.ndarray:
    if not any(map(str.strip, known)):
        return np.zeros(len(unknown))
    model = make_pipeline(
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]+", ngram_range=(1, 2), sublinear_tf=True),
        LogisticRegression(C=10, class_weight="balanced", solver="liblinear", random_state=0),
    )
    return model.fit(known, labels).decision_function(unknown)
