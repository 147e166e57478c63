"""Dividing examples so that no group or duplicate is on two sides."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.labels import field_column, field_value
from probe_monitor.training.data.dataset import require_both_classes
from probe_monitor.training.data.examples import Example

FOLDS = 5
MIN_GROUPS = 3
"""Each class needs one group to be measured on, and two for cross-validation."""
MAX_LEFT_OUT = 100

_SIDES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "holdout", "heldout", "held-out", "held_out"], "test"),
}


@dataclass(frozen=True)
class Split:
    """Examples to fit on, and others to measure on."""

    fitting: list[Example]
    held_out: list[Example]
    repeats: int = 0
    """How many were left out as copies of a transcript in another group."""


def hold_out(examples: Sequence[Example], seed: int) -> Split:
    """The split that the data gives, or else a fifth of the groups."""
    split = given_split(examples)
    if split is None:
        kept = without_repeats(examples)
        folds = stratified_group_folds(kept, seed, at_least=MIN_GROUPS)
        split = divide(kept, folds == 0, repeats=len(examples) - len(kept))
    require_groups(split.fitting, 2)
    return split


def without_repeats(examples: Sequence[Example]) -> list[Example]:
    """A transcript that is in several groups is kept only in the first."""
    first_group = {example.digest: example.group for example in reversed(examples)}
    return [example for example in examples if example.group == first_group[example.digest]]


def given_split(examples: Sequence[Example]) -> Split | None:
    """Follow a field `split` that names several sides. Beside test rows, validation rows are fitted on."""
    words = [str(field_value(e.episode.fields, "split") or "").strip().casefold() for e in examples]
    found = {_SIDES[word] for word in words if word in _SIDES}
    if len(found) < 2:
        return None
    sides: dict[Example, str] = {}
    first: dict[tuple[str, str], Example] = {}
    for example, word in zip(examples, words, strict=True):
        if word not in _SIDES:
            raise ProbeMonitorError(
                f"{example.episode.where}: the split is {word!r}. Write train, validation or test."
            )
        sides[example] = _SIDES[word]
        for kind, key in ("duplicate", example.digest), ("group", example.group):
            other = first.setdefault((kind, key), example)
            if sides[other] != sides[example]:
                what = "A duplicate" if kind == "duplicate" else f"The group {key!r}"
                raise ProbeMonitorError(
                    f"{what} crosses the split: {other.episode.where} is in {sides[other]} and "
                    f"{example.episode.where} in {sides[example]}, which would flatter the probe. "
                    "Put them on one side, or remove the `split` field."
                )
    measured = "test" if "test" in found else "validation"
    split = divide(examples, np.array([sides[example] == measured for example in examples]))
    require_both_classes(split.held_out, f"The {measured} split")
    return split


def leave_each_out(examples: Sequence[Example], name: str) -> dict[str, Split]:
    """For each value of a field, its episodes against all the others."""
    column = field_column([{"group": e.group, **e.episode.fields} for e in examples], name)
    values = {
        e: "(none)" if value is None else str(value).strip()
        for e, value in zip(examples, column, strict=True)
    }
    names = sorted(set(values.values()))
    if not 2 <= len(names) <= MAX_LEFT_OUT:
        raise ProbeMonitorError(
            f"Leaving one out takes a field with 2 to {MAX_LEFT_OUT} values, and {name!r} has {len(names)}. "
            "Choose another field."
        )
    splits = {}
    for value in names:
        held_out = [example for example in examples if values[example] == value]
        unseen = {example.digest for example in held_out}
        splits[value] = Split([example for example in examples if example.digest not in unseen], held_out)
        require_groups(splits[value].fitting, 2, f"without {name} {value!r} the data")
    if not any(len({e.incident for e in split.held_out}) == 2 for split in splits.values()):
        raise ProbeMonitorError(
            f"Each value of {name!r} has one class only. Choose another field to leave out."
        )
    return splits


def stratified_group_folds(examples: Sequence[Example], seed: int, at_least: int = 2) -> NDArray[np.intp]:
    """Each example's fold.

    Unlike in scikit-learn's `StratifiedGroupKFold`, every fold is sure to have both classes, and the order of
    the examples changes nothing.
    """
    count = min(FOLDS, require_groups(examples, at_least))
    classes = defaultdict(set)
    for example in examples:
        classes[example.group].add(example.incident)

    def order(group: str) -> tuple[float, bytes]:
        # Mixed groups come between the pure ones, so the groups that have either class are consecutive.
        kind = sum(classes[group]) / len(classes[group])
        return kind, hashlib.sha256(ascii((seed, group)).encode()).digest()

    folds = {group: index % count for index, group in enumerate(sorted(classes, key=order))}
    return np.array([folds[example.group] for example in examples])


def groups_with_rarer_class(examples: Sequence[Example]) -> int:
    return min(len({e.group for e in examples if e.incident == kind}) for kind in (True, False))


def require_groups(examples: Sequence[Example], needed: int, what: str = "the data") -> int:
    found = groups_with_rarer_class(examples)
    if found < needed:
        raise ProbeMonitorError(
            f"Validating on unseen groups needs each class in at least {needed} groups, and {what} has one "
            f"class in only {found}. Add distinct episodes, or name a finer field with --group."
        )
    return found


def divide(examples: Sequence[Example], held_out: NDArray[np.bool_], repeats: int = 0) -> Split:
    return Split(list(compress(examples, ~held_out)), list(compress(examples, held_out)), repeats)
