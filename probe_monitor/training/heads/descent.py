"""Fitting streaming heads for the rule that they are read by: the highest score of a turn."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from probe_monitor.training.data.examples import Example
from probe_monitor.training.heads import Head
from probe_monitor.training.heads.features import FeatureFile

EPOCHS = 6
MIN_STEPS = 150
TEMPERATURE = 0.5
"""Of the soft maximum through which tokens near the highest also learn."""

_BATCH_TOKENS = 32_768
"""A batch ends early at this many tokens, which bounds memory."""


@dataclass(frozen=True)
class Bank:
    """A head's members, each with its regularisation and the fold that it must not learn from."""

    head: Head
    penalties: Tensor
    folds: Tensor


class Descent:
    """Every bank's members in one stream of minibatches."""

    def __init__(self, examples: Sequence[Example], folds: np.ndarray, file: FeatureFile, seed: int) -> None:
        self._examples, self._folds, self._file = examples, folds, file
        self._bags = [example.bags() for example in examples]
        self._labelled = [sum(bag.size for bag in bags) for bags in self._bags]
        totals = np.zeros(2)
        for example, bags in zip(examples, self._bags, strict=True):
            for bag in bags:
                totals[int(bag.incident)] += example.weight
        self._batch_size = int(np.clip(len(examples) // 64, 16, 128))
        self._class_weights = len(examples) / self._batch_size / (2 * totals)
        random = np.random.default_rng(seed)
        epochs = max(EPOCHS, math.ceil(MIN_STEPS / math.ceil(len(examples) / self._batch_size)))
        self._schedule = [
            batch
            for _ in range(epochs)
            for batch in self._batches(random.permutation(len(examples)).tolist())
        ]

    @property
    def steps(self) -> int:
        return len(self._schedule)

    def fit(self, banks: Sequence[Bank], advance: Callable[[int], None]) -> None:
        groups = [{"params": bank.head.parameters(), "lr": bank.head.LEARNING_RATE} for bank in banks]
        optimiser = torch.optim.Adam(groups, fused=True)
        rates = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min((step + 1) / 10, 1 - step / self.steps)
        )
        penalties, folds = torch.cat([b.penalties for b in banks]), torch.cat([b.folds for b in banks])
        for batch in self._schedule:
            features, position = self._read(batch, [self._labelled[index] for index in batch])
            logits = torch.cat([bank.head(features, position) for bank in banks], dim=1)
            norms = torch.cat([bank.head.squared_norm() for bank in banks])
            (self._loss(batch, logits, folds) + penalties @ norms).backward()
            optimiser.step()
            optimiser.zero_grad()
            rates.step()
            advance(1)

    @torch.no_grad()
    def unseen_logits(self, banks: Sequence[Bank]) -> Iterator[np.ndarray]:
        """For each example, its tokens' logits from the members that left its fold out: [tokens, recipes]."""
        folds = torch.cat([bank.folds for bank in banks])
        for batch in self._batches(range(len(self._examples))):
            sizes = [self._examples[index].size for index in batch]
            features, position = self._read(batch, sizes)
            logits = torch.cat([bank.head.eval()(features, position) for bank in banks], dim=1)
            for index, part in zip(batch, logits.split(sizes), strict=True):
                yield part[:, folds == self._folds[index]].numpy()

    def _loss(self, batch: list[int], logits: Tensor, folds: Tensor) -> Tensor:
        """Cross-entropy on each bag's soft maximum, with balanced classes, summed over members."""
        bags = [(index, bag) for index in batch for bag in self._bags[index]]
        owner = torch.repeat_interleave(torch.tensor([bag.size for _, bag in bags]))
        empty = logits.new_zeros(len(bags), logits.shape[1])
        with torch.no_grad():
            peaks = torch.stack([part.amax(0) for part in logits.split([bag.size for _, bag in bags])])
            shares = ((logits - peaks[owner]) / TEMPERATURE).clamp_(min=-30).exp_()
            shares /= empty.index_add(0, owner, shares)[owner]
        risks = empty.index_add(0, owner, shares * logits)
        signs = torch.tensor([-1.0 if bag.incident else 1.0 for _, bag in bags])
        weights = [
            self._examples[index].weight * self._class_weights[int(bag.incident)] for index, bag in bags
        ]
        learns = torch.tensor([self._folds[index] for index, _ in bags])[:, None] != folds
        return (
            torch.tensor(weights, dtype=risks.dtype) @ (functional.softplus(signs[:, None] * risks) * learns)
        ).sum()

    def _read(self, batch: list[int], sizes: list[int]) -> tuple[Tensor, Tensor]:
        positions = [
            np.concatenate([np.arange(len(read)) for read in self._examples[index].turns])[:size]
            for index, size in zip(batch, sizes, strict=True)
        ]
        return self._file.read(batch, sizes), torch.from_numpy(np.concatenate(positions))

    def _batches(self, order: Sequence[int]) -> Iterator[list[int]]:
        batch: list[int] = []
        tokens = 0
        for index in order:
            batch.append(index)
            tokens += self._examples[index].size
            if len(batch) == self._batch_size or tokens >= _BATCH_TOKENS:
                yield batch
                batch, tokens = [], 0
        if batch:
            yield batch
