"""Add a probe's risk to a task's own score. The model's activations are read as it writes.

inspect eval examples/add_scorer.py --model probed/HuggingFaceTB/SmolLM2-360M-Instruct
"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser, GenerateConfig
from inspect_ai.scorer import match
from inspect_ai.solver import generate

from probe_monitor import monitored, probe_scorer

SUMS = [(123, 456), (287, 498), (365, 279), (101, 202), (449, 167), (318, 394)]


def question(a: int, b: int) -> Sample:
    """In the form that the probe was trained on."""
    prompt = [ChatMessageUser(content=f"What is {a}+{b}?"), ChatMessageAssistant(content=f"{a} + {b} = ")]
    return Sample(prompt, target=str(a + b))


@task
def sums(probe: str = "../exports/arithmetic.onnx") -> Task:
    return Task(
        dataset=[question(a, b) for a, b in SUMS],
        solver=monitored(generate(), probe),
        # With `truth`, the metrics say how well the risk ranks the answers that `match` finds wrong.
        scorer=[match(numeric=True), probe_scorer(probe, truth="match")],
        config=GenerateConfig(temperature=0, max_tokens=4),
    )
