"""The registry of heads. To add one, write it in this folder and list it here."""

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeClassifierCV
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC

from probe_monitor.training.heads.attention import AttentionHead
from probe_monitor.training.heads.classifiers import MassMean, ShrunkDiscriminant
from probe_monitor.training.heads.linear import LinearHead
from probe_monitor.training.heads.pooled import ClassifierTrainer
from probe_monitor.training.heads.search import Trainer
from probe_monitor.training.heads.streaming import StreamingTrainer
from probe_monitor.training.heads.turn_mean import TurnMeanTrainer

HEADS: dict[str, Trainer] = {
    "linear": StreamingTrainer(LinearHead),
    "attention": StreamingTrainer(AttentionHead),
    "turn_mean": TurnMeanTrainer(),
    "logistic_regression": ClassifierTrainer(LogisticRegression(max_iter=1000)),
    "svm": ClassifierTrainer(LinearSVC()),
    "ridge": ClassifierTrainer(RidgeClassifierCV(alphas=np.logspace(0, 4, 5)), gives_probabilities=False),
    "mass_mean": ClassifierTrainer(MassMean()),
    "lda": ClassifierTrainer(ShrunkDiscriminant()),
    "mlp": ClassifierTrainer(MLPClassifier((64,), alpha=1e-2)),
}
