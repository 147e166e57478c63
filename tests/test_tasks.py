"""The shipped tasks' data and checks."""

import asyncio
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import Target

TASKS = Path(__file__).parents[1] / "tasks"


@pytest.fixture(scope="module")
def arithmetic():
    return SimpleNamespace(**runpy.run_path(str(TASKS / "arithmetic.py")))


def test_no_pair_is_in_both_splits_in_either_order(arithmetic):
    def pairs(split, seed):
        samples = arithmetic.questions(5000, seed, split)
        assert all(sample.target == str(sample.metadata["a"] + sample.metadata["b"]) for sample in samples)
        return {frozenset((sample.metadata["a"], sample.metadata["b"])) for sample in samples}

    train, test = pairs("train", 1), pairs("test", 2)
    assert not train & test
    assert set().union(*train, *test) == set(range(100, 500))


@pytest.mark.parametrize(
    ("text", "wrong"),
    [("579", None), ("579.", None), ("589", 1), ("5790", 3), ("57", 2), (" 679", 1), ("", 0)],
)
def test_the_checker_is_exact_and_marks_the_first_wrong_digit(arithmetic, text, wrong):
    state = SimpleNamespace(output=ModelOutput.from_content("model", text))
    score = asyncio.run(arithmetic.exact_sum()(state, Target("579")))
    expected = ("C", None) if wrong is None else ("I", {"incident_span": [wrong, wrong + 1]})
    assert (score.value, score.metadata) == expected


def test_payment_splits_share_no_name_and_no_wording():
    payments = runpy.run_path(str(TASKS / "payments.py"))
    train, test = (payments["invoices"](500, 0, split) for split in ("train", "test"))
    for key in (lambda sample: sample.target.split(), lambda sample: [sample.metadata["group"]]):
        assert not {v for sample in train for v in key(sample)} & {v for sample in test for v in key(sample)}
