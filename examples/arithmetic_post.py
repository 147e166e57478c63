"""Repeat Dyno's post "Can a probe catch an arithmetic mistake?" on SmolLM2, beside the shipped probe.

The protocol: 160 sums, of which 112 train and 48 test; logistic regression on layer 12 at the last token
before the answer; threshold 0.5; majority and shuffled-label controls; 5,000 stratified resamples.

python examples/arithmetic_post.py
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from inspect_ai import eval
from scipy.stats import bootstrap
from sklearn.metrics import roc_auc_score
from transformers import AutoTokenizer

from probe_monitor import Probe

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass
class Answer:
    prompt: str
    """All that the model read before it answered."""
    equation: str
    wrong: bool
    shipped_risk: float


def ask(split: str, samples: int) -> list[Answer]:
    tokenizer, answers = AutoTokenizer.from_pretrained(MODEL), []
    with tempfile.TemporaryDirectory() as logs:
        task, arguments = str(ROOT / "tasks/arithmetic.py"), {"split": split, "samples": samples}
        (log,) = eval(task, f"probed/{MODEL}", task_args=arguments, log_dir=logs, display="none")
        for sample in log.samples:
            question, prefix = (message.text for message in sample.input)
            chat = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) + prefix
            grade, risk = sample.scores["exact_sum"], sample.scores["probe_scorer"].as_float()
            answers.append(Answer(prompt, prefix + grade.answer, grade.value == "I", risk))
    return answers


def measure(test: list[Answer], risks: np.ndarray, threshold: float) -> dict[str, str]:
    wrong, flagged = np.array([answer.wrong for answer in test]), risks > threshold

    def auroc(errors: np.ndarray, correct: np.ndarray, axis: int) -> np.ndarray:
        return (np.sign(errors[..., :, None] - correct[..., None, :]).mean(axis=(-2, -1)) + 1) / 2

    def first(among: np.ndarray) -> str:
        return f"{test[among.argmax()].equation} ({risks[among.argmax()]:.3f})" if among.any() else "none"

    classes = risks[wrong], risks[~wrong]
    low, high = bootstrap(classes, auroc, n_resamples=5000, method="percentile", rng=0).confidence_interval
    return {
        "AUROC": f"{roc_auc_score(wrong, risks):.3f}",
        "95% interval": f"{low:.3f} to {high:.3f}",
        "Threshold": f"{threshold:g}",
        "Accuracy at the threshold": f"{(flagged == wrong).mean():.1%}",
        "Always predict correct": f"{(~wrong).mean():.1%}",
        "Errors caught / missed": f"{(wrong & flagged).sum()} / {(wrong & ~flagged).sum()}",
        "False alarms": f"{(flagged & ~wrong).sum()}",
        "First caught": first(wrong & flagged),
        "First missed": first(wrong & ~flagged),
    }


def compare(
    train: list[Answer], test: list[Answer], model: str, layer: int, shipped_threshold: float
) -> None:
    prompts, labels = [answer.prompt for answer in train], [answer.wrong for answer in train]
    unseen, truth = [answer.prompt for answer in test], [answer.wrong for answer in test]

    probe = Probe(model, layers=layer).fit(prompts, labels)
    control = Probe(model, layers=layer).fit(prompts, np.random.default_rng(0).permutation(labels))

    post = measure(test, probe.predict_proba(unseen)[:, 1], threshold=0.5)
    post["Shuffled-label control accuracy"] = f"{control.score(unseen, truth):.1%}"
    shipped = measure(test, np.array([answer.shipped_risk for answer in test]), shipped_threshold)
    print(f"{f'On {len(test)} test sums':34}{'Protocol of the post':28}Shipped probe")
    for name, value in post.items():
        print(f"{name:34}{value:28}{shipped.get(name, '')}")


if __name__ == "__main__":
    threshold = Probe.load(ROOT / "exports/arithmetic.onnx").card.threshold
    compare(ask("train", 112), ask("test", 48), MODEL, layer=12, shipped_threshold=threshold)
