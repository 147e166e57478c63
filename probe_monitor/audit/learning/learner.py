"""Which episodes to review next, given the verdicts so far.

There are two steps. Bayesian model averaging, by importance sampling, decides how far to trust each signal
and each score column. A logistic regression on the embeddings then corrects that estimate, so that episodes
like the incidents rise and those like the clean ones fall.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize
from scipy.special import expit, logit, softmax

from probe_monitor.audit.learning.features import SIGNALS, PoolFeatures
from probe_monitor.errors import ProbeMonitorError

Array = NDArray[np.float64]

_HYPOTHESES = 2048
_USUAL_RATE = 0.05
_RATE_SPREAD = 0.5
"""The prior's standard deviation for the log-odds of the pool's incident rate."""
_WRONG_VERDICTS = 0.03
_SIGNAL_WEIGHTS = {
    "extra_actions": 0.5,
    "extra_calls": 0.2,
    "extra_forms": 0.25,
    "extra_copied": 0.3,
    "missing_actions": 0.15,
    "varied_peers": 0.3,
    "unusual_state": 0.15,
}
"""Each signal's mean weight before any verdict, in log-odds for a standard deviation."""
_SIGNAL_SHAPE, _SCORE_SHAPE = 0.5, 4.0
"""The shapes of the weights' gamma priors. A low one favours models in which a few columns matter."""
_SIGNALS_CHANCE = 0.6
"""The prior chance that incidents differ from their peers at all. For some concerns they will not."""
_SIGNALS_BESIDE_SCORE = 0.3
"""The share of their weight that the signals keep where a score column is informative."""
_SCORE_WEIGHT = 3.0
_SCORE_CHANCES = {1.0: 0.4, 0.0: 0.55, -1.0: 0.05}
"""The prior chances that a score column is right, useless and inverted."""
_EMBEDDING_VARIANCE = 8.0
_WEIGHT_VARIANCE = 0.05
"""The regression's prior variances, in log-odds: of what the embeddings add, and of each column's weight."""
_CHUNK = 8192


def priorities(features: PoolFeatures, reviewed: ArrayLike, incidents: ArrayLike, seed: int) -> Array:
    """A priority for every episode, reviewed or not. Review the highest first.

    It is no calibrated probability. The same verdicts and seed give the same result, in whatever order the
    verdicts came.

    Args:
        features: The pool.
        reviewed: The rows that have a verdict, from any lane, each once.
        incidents: For each of those, whether it is an incident.
        seed: It draws the hypotheses and breaks ties.
    """
    rows, labels = _verdicts(len(features), reviewed, incidents)
    if not len(features):
        return np.zeros(0)
    rng = np.random.default_rng(seed)
    tie_break = 1e-6 * rng.random(len(features))
    columns = np.hstack([features.signals, features.scores, np.ones((len(features), 1))])
    hypotheses = _draw_hypotheses(columns, rng)
    trust = _posterior(hypotheses, columns[rows], labels) @ hypotheses
    log_odds = columns @ trust

    def design(chosen: NDArray[np.intp] | slice) -> NDArray[np.float32]:
        embeddings = features.embeddings[chosen].astype(np.float32) * _EMBEDDING_VARIANCE**0.5
        return np.hstack([embeddings, columns[chosen] * _WEIGHT_VARIANCE**0.5], dtype=np.float32)

    if len(rows):
        correction = _fit_logistic(design(rows).astype(float), labels, log_odds[rows]).astype(np.float32)
        for start in range(0, len(features), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            log_odds[chunk] += design(chunk) @ correction
    return log_odds + tie_break


def rank(features: PoolFeatures, labels: Mapping[int, bool], seed: int) -> Array:
    """`priorities`, from whether each reviewed row is an incident."""
    return priorities(features, list(labels), list(labels.values()), seed)


def _verdicts(episodes: int, reviewed: ArrayLike, incidents: ArrayLike) -> tuple[NDArray[np.intp], Array]:
    """The verdicts, in the order of their rows."""
    rows, labels = np.asarray(reviewed, np.intp), np.asarray(incidents, float)
    if rows.shape != labels.shape or not np.isin(labels, (0, 1)).all():
        raise ProbeMonitorError("Give one verdict for each reviewed episode: True for an incident, or False.")
    distinct, first = np.unique(rows, return_index=True)
    if len(distinct) < len(rows) or (rows < 0).any() or (rows >= episodes).any():
        raise ProbeMonitorError(f"Name each reviewed episode once, by its row from 0 to {episodes - 1}.")
    return distinct, labels[first]


def _draw_hypotheses(columns: Array, rng: np.random.Generator) -> Array:
    """[hypotheses, columns]: logistic models from the prior. The last column is the intercept."""
    means = np.array([_SIGNAL_WEIGHTS[name] for name in SIGNALS])
    signals = rng.gamma(_SIGNAL_SHAPE, means / _SIGNAL_SHAPE, (_HYPOTHESES, len(SIGNALS)))
    shape = (_HYPOTHESES, columns.shape[1] - len(SIGNALS) - 1)
    directions = rng.choice(list(_SCORE_CHANCES), shape, p=list(_SCORE_CHANCES.values()))
    scores = directions * rng.gamma(_SCORE_SHAPE, _SCORE_WEIGHT / _SCORE_SHAPE, shape)
    signals *= rng.random((_HYPOTHESES, 1)) < _SIGNALS_CHANCE
    signals[directions.any(axis=1)] *= _SIGNALS_BESIDE_SCORE
    weights = np.hstack([signals, scores])
    # The intercept keeps a model's mean risk at its incident rate, by MacKay's probit approximation.
    # So a model that leans hard on a column expects incidents at its top, and loses trust if there are none.
    centred = columns[:, :-1] - columns[:, :-1].mean(axis=0)
    variances = ((weights @ (centred.T @ centred / len(columns))) * weights).sum(axis=1)
    rates = rng.normal(logit(_USUAL_RATE), _RATE_SPREAD, _HYPOTHESES)
    return np.column_stack([weights, rates * np.sqrt(1 + np.pi * variances / 8)])


def _posterior(hypotheses: Array, columns: Array, labels: Array) -> Array:
    """Each hypothesis's probability, given verdicts of which a few are wrong."""
    agreement = expit(hypotheses.astype(np.float32) @ (columns.T * (2 * labels - 1)).astype(np.float32))
    likelihoods = _WRONG_VERDICTS + (1 - 2 * _WRONG_VERDICTS) * agreement
    return softmax(np.log(likelihoods).sum(axis=1, dtype=float))


def _fit_logistic(design: Array, labels: Array, offsets: Array) -> Array:
    """The most probable weights under a standard normal prior. scikit-learn's fit takes no offsets."""

    def loss(weights: Array) -> tuple[float, Array]:
        log_odds = offsets + design @ weights
        value = (np.logaddexp(0, log_odds) - labels * log_odds).sum() + weights @ weights / 2
        return value, (expit(log_odds) - labels) @ design + weights

    start = np.zeros(design.shape[1])
    return minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 200, "ftol": 1e-6}).x
