"""Fitting streaming heads for the rule that they are read by: the highest score of a turn."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from probe_monitor.training.heads.base import Head
from probe_monitor.training.heads.search import Search

EPOCHS = 6
MIN_STEPS = 150
TEMPERATURE = 0.5
"""Of the soft maximum through which tokens near the highest also learn."""

_WARM_UP_STEPS = 10
_BATCH_TOKENS = 32_768
"""A batch ends early at this many tokens, which bounds memory."""


class GradientDescent:
    """Trains every member of some heads on one stream of minibatches.

    `penalties` has an entry for each setting. Across the heads, each setting has a member for every fold in
    turn, which does not learn from that fold.
    """

    def __init__(self, search: Search, heads: Sequence[Head], penalties: Sequence[float]) -> None:
        self._search, self._heads = search, heads
        self._examples, self._file = search.examples, search.feature_file
        self._penalties = torch.tensor(penalties).repeat_interleave(search.n_folds)
        self._member_folds = torch.arange(search.n_folds).repeat(len(penalties))
        self._bags = [example.bags() for example in self._examples]
        self._batch_size = int(np.clip(len(self._examples) // 64, 16, 128))
        class_totals = np.zeros(2)
        for example, bags in zip(self._examples, self._bags, strict=True):
            for bag in bags:
                class_totals[int(bag.incident)] += example.weight
        self._class_weights = len(self._examples) / self._batch_size / (2 * class_totals)

    @torch.enable_grad()
    def fit(self) -> None:
        schedule = self._schedule()
        groups = [{"params": head.parameters(), "lr": head.LEARNING_RATE} for head in self._heads]
        optimiser = torch.optim.Adam(groups, fused=True)
        rates = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min((step + 1) / _WARM_UP_STEPS, 1 - step / len(schedule))
        )
        with self._search.progress("Fitting", len(schedule)) as advance:
            for batch in schedule:
                labelled_tokens = [sum(bag.size for bag in self._bags[index]) for index in batch]
                loss = self._loss(batch, self._logits(batch, labelled_tokens))
                norms = torch.cat([head.squared_norm() for head in self._heads])
                (loss + self._penalties @ norms).backward()
                optimiser.step()
                optimiser.zero_grad()
                rates.step()
                advance(1)

    @torch.no_grad()
    def out_of_fold_logits(self) -> Iterator[np.ndarray]:
        """For each example, the logits from the members that left its fold out: [tokens, settings]."""
        for head in self._heads:
            head.eval()
        for batch in self._batches(range(len(self._examples))):
            sizes = [self._examples[index].size for index in batch]
            for index, logits in zip(batch, self._logits(batch, sizes).split(sizes), strict=True):
                yield logits[:, self._member_folds == self._search.folds[index]].numpy()

    def _loss(self, batch: list[int], logits: Tensor) -> Tensor:
        """Cross-entropy on each bag's soft maximum, with balanced classes, summed over members."""
        indices, bags = zip(*((index, bag) for index in batch for bag in self._bags[index]), strict=True)
        risks = _soft_maximum(logits, [bag.size for bag in bags])
        signs = torch.tensor([-1.0 if bag.incident else 1.0 for bag in bags])
        losses = functional.softplus(signs[:, None] * risks)
        weights = [
            self._examples[index].weight * self._class_weights[int(bag.incident)]
            for index, bag in zip(indices, bags, strict=True)
        ]
        learns = torch.tensor(self._search.folds[list(indices)])[:, None] != self._member_folds
        return (torch.tensor(weights, dtype=risks.dtype) @ (losses * learns)).sum()

    def _logits(self, batch: list[int], sizes: list[int]) -> Tensor:
        """[tokens, members], for the first `sizes` tokens of each example."""
        positions = [
            np.concatenate([np.arange(len(turn)) for turn in self._examples[index].turns])[:size]
            for index, size in zip(batch, sizes, strict=True)
        ]
        features, position = self._file.read(batch, sizes), torch.from_numpy(np.concatenate(positions))
        return torch.cat([head(features, position) for head in self._heads], dim=1)

    def _schedule(self) -> list[list[int]]:
        count, random = len(self._examples), np.random.default_rng(self._search.seed)
        steps_per_epoch = math.ceil(count / self._batch_size)
        epochs = max(EPOCHS, math.ceil(MIN_STEPS / steps_per_epoch))
        return [batch for _ in range(epochs) for batch in self._batches(random.permutation(count).tolist())]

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


def _soft_maximum(logits: Tensor, sizes: list[int]) -> Tensor:
    """[bags, members]: the softmax-weighted mean of each bag's logits. The weights get no gradient."""
    bag_of_token = torch.repeat_interleave(torch.tensor(sizes))
    zeros = logits.new_zeros(len(sizes), logits.shape[1])
    with torch.no_grad():
        peaks = torch.stack([part.amax(0) for part in logits.split(sizes)])
        weights = ((logits - peaks[bag_of_token]) / TEMPERATURE).clamp_(min=-30).exp_()
        weights /= zeros.index_add(0, bag_of_token, weights)[bag_of_token]
    return zeros.index_add(0, bag_of_token, weights * logits)
