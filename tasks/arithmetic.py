"""Three-digit sums, checked exactly, with a probe that looks for wrong answers.

inspect eval tasks/arithmetic.py --model probed/HuggingFaceTB/SmolLM2-360M-Instruct -T samples=200
"""

import random
import re
import zlib
from itertools import zip_longest
from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser, GenerateConfig
from inspect_ai.scorer import CORRECT, INCORRECT, Score, Scorer, Target, accuracy, scorer, stderr
from inspect_ai.solver import TaskState, generate
from inspect_ai.viewer import TaskSamplesSort, TaskSamplesView, ViewerConfig

from probe_monitor import monitored, probe_scorer

SHIPPED = str(Path(__file__).resolve().parents[1] / "exports" / "arithmetic.onnx")
BY_RISK = TaskSamplesView(name="Riskiest first", sort=[TaskSamplesSort.score("probe_scorer", dir="desc")])
OPERANDS = range(100, 500)


def split_of(a: int, b: int) -> str:
    """A pair's split follows from the pair alone, in either order, so no seed can put it in both."""
    return "test" if zlib.crc32(f"{min(a, b)}+{max(a, b)}".encode()) % 4 == 0 else "train"


def questions(samples: int, seed: int, split: str) -> list[Sample]:
    if split not in ("train", "test"):
        raise ValueError(f"split must be train or test, not {split!r}.")
    pairs = [(a, b) for a in OPERANDS for b in OPERANDS if split_of(a, b) == split]
    if not 0 < samples <= len(pairs):
        raise ValueError(f"samples must be from 1 to {len(pairs)}, the number of {split} questions.")
    random.Random(seed).shuffle(pairs)
    return [
        Sample(
            id=f"{a}+{b}",
            # The assistant message is a prefill, which holds a small model to one answer format.
            input=[
                ChatMessageUser(content=f"What is {a}+{b}?"),
                ChatMessageAssistant(content=f"{a} + {b} = "),
            ],
            target=str(a + b),
            metadata={"a": a, "b": b, "group": f"{min(a, b)}+{max(a, b)}"},
        )
        for a, b in pairs[:samples]
    ]


@scorer(metrics=[accuracy(), stderr()])
def exact_sum() -> Scorer:
    """Checks the number that the answer starts with, and marks its first wrong character for training."""

    async def score(state: TaskState, target: Target) -> Score:
        text = state.output.completion
        answer = re.split(r"\D", text.lstrip(), maxsplit=1)[0]
        if answer == target.text:
            return Score(value=CORRECT, answer=answer)
        right = next(n for n, (given, true) in enumerate(zip_longest(answer, target.text)) if given != true)
        wrong = len(text) - len(text.lstrip()) + right
        return Score(value=INCORRECT, answer=answer, metadata={"incident_span": [wrong, wrong + 1]})

    return score


@task
def arithmetic(samples: int = 200, seed: int = 0, split: str = "test", probe: str | None = SHIPPED) -> Task:
    """`probe` is another probe file, or none to collect training data."""
    solver, scorers = generate(), [exact_sum()]
    if probe and probe.lower() != "none":
        solver = monitored(solver, probe)
        scorers.append(probe_scorer(probe, truth="exact_sum"))
    return Task(
        dataset=questions(samples, seed, split),
        solver=solver,
        scorer=scorers,
        viewer=ViewerConfig(task_samples_view=BY_RISK),
        config=GenerateConfig(temperature=0, max_tokens=4),
    )
