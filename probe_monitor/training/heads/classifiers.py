"""Classifiers in scikit-learn's form, for one vector a turn."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import StratifiedKFold
from sklearn.neural_network import MLPClassifier

from probe_monitor.training.calibration import Calibration


class MassMean(ClassifierMixin, BaseEstimator):
    """The direction between the class means, cut halfway."""

    def fit(self, rows: np.ndarray, labels: NDArray[np.bool_], sample_weight: np.ndarray) -> Self:
        means = np.stack([np.average(rows, 0, sample_weight * (labels == kind)) for kind in (False, True)])
        residuals = (rows - means[labels.astype(int)]) * np.sqrt(sample_weight / sample_weight.sum())[:, None]
        self.coef_ = self._direction(means[1] - means[0], residuals)
        self.intercept_ = -self.coef_ @ means.mean(axis=0)
        return self

    def decision_function(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self.coef_ + self.intercept_

    def _direction(self, difference: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        return difference


class ShrunkDiscriminant(MassMean):
    """Linear discriminant analysis, shrunk more for fewer rows. Unlike scikit-learn's, it takes weights."""

    def _direction(self, difference: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        rows, width = residuals.shape
        shrinkage = width / (width + rows)
        _, singular, axes = np.linalg.svd(residuals, full_matrices=False)
        variances = (1 - shrinkage) * singular**2
        return difference - axes.T @ (axes @ difference * variances / (variances + shrinkage))


@dataclass(frozen=True)
class Standardiser:
    """Gives each feature a mean of 0 and a deviation of 1."""

    mean: np.ndarray
    scale: np.ndarray

    @staticmethod
    def fit(rows: np.ndarray) -> "Standardiser":
        mean, deviation = rows.mean(axis=0, dtype=np.float64), rows.std(axis=0, dtype=np.float64)
        # A feature that is constant but for rounding must not have its rounding blown up.
        floor = 1e-2 * np.median(np.hypot(mean, deviation)) + 1e-12
        return Standardiser(mean.astype(np.float32), np.maximum(deviation, floor).astype(np.float32))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.mean) / self.scale


@dataclass(frozen=True)
class Classifier:
    """A fitted estimator, with what comes before and after it."""

    standardiser: Standardiser
    estimator: Any
    slope: float
    """Turns its margin into a logit."""

    @staticmethod
    def fit(estimator: Any, rows: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> "Classifier":
        standardiser = Standardiser.fit(rows)
        rows = standardiser(rows.astype(np.float64))
        estimator = _fitted(estimator, rows, labels, weights)
        if hasattr(estimator, "predict_proba"):
            return Classifier(standardiser, estimator, 1.0)
        # Margins on rows that were fitted are too confident, so the slope is set on cross-validated ones.
        margins = estimator.decision_function(rows)
        if (folds := min(5, *np.bincount(labels))) > 1:
            for train, test in StratifiedKFold(folds).split(rows, labels):
                part = _fitted(estimator, rows[train], labels[train], weights[train])
                margins[test] = part.decision_function(rows[test])
        return Classifier(standardiser, estimator, Calibration.fit(margins, labels, keep_boundary=True).slope)

    def logits(self, rows: np.ndarray) -> np.ndarray:
        rows = self.standardiser(rows.astype(np.float64))
        if hasattr(self.estimator, "decision_function"):
            return self.slope * self.estimator.decision_function(rows)
        return logit(self.estimator.predict_proba(rows)[:, 1].clip(1e-300, 1 - 1e-16))

    def dense_layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """`logits` of rows less their mean, as weights and biases with a ReLU between each two."""
        estimator = self.estimator
        if isinstance(estimator, MLPClassifier):
            (weight, bias), *rest = zip(estimator.coefs_, estimator.intercepts_, strict=True)
        else:
            weight, bias = self.slope * estimator.coef_.reshape(-1, 1), self.slope * estimator.intercept_
            rest = []
        return [(weight / self.standardiser.scale[:, None], bias), *rest]


def _fitted(estimator: Any, rows: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Any:
    with warnings.catch_warnings():
        # A probe's rows often separate, and then the loss keeps falling long after the answer is settled.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return clone(estimator).fit(rows, labels, sample_weight=weights)
