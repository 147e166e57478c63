"""The programs that `speed.py` runs, ours and the peers'. Each imports only what its own side needs.

python sides.py NAME [ARGUMENTS]     # the last line printed is a number of seconds

Those named `warm_`, and `tiny_probe`, also run on the first release, so they use public names only.
"""

import asyncio
import json
import random
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from processes import HERE, MODEL, PROBE

LAYER, HIJACK_LAYER = 14, 17
GREETING = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}]
PROMPTS = [
    f"Here is how to {verb} a {thing}, step by step:"
    for verb in ("choose", "clean", "repair", "sell")
    for thing in ("bicycle", "piano", "laptop", "boat")
]


def timed(work, *arguments, **options) -> float:
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def download(model: str) -> float:
    from huggingface_hub import snapshot_download

    snapshot_download(
        model, allow_patterns=["*.json", "*.txt", "*.jinja", "model*.safetensors"], ignore_patterns="*/*"
    )
    return 0


def warm_scan(data: str, probe: str) -> float:
    """After a scan that loads the model. Prints the risks."""
    (entry,) = entry_points(group="console_scripts", name="probe-monitor")
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        greeting, out = Path(folder, "greeting.jsonl"), Path(folder, "scores.jsonl")
        greeting.write_text(json.dumps({"messages": GREETING}))
        command = partial(entry.load(), standalone_mode=False)
        command(["scan", str(greeting), "--probe", probe, "--out", f"{folder}/warm.jsonl"])
        seconds = timed(command, ["scan", data, "--probe", probe, "--out", str(out)])
        risks = [json.loads(line)["score"] for line in out.read_text().splitlines()]
    print(json.dumps(risks))
    return seconds


def warm_score(log: str, probe: str) -> float:
    """After an eval that loads the model. Prints the risks."""
    from inspect_ai import Task, eval, score
    from inspect_ai.dataset import Sample
    from inspect_ai.log import read_eval_log
    from inspect_ai.model import ModelOutput, ModelUsage, get_model

    from probe_monitor import probe_scorer

    reply = ModelOutput.from_content("mock", "Hello.").model_copy(update={"usage": ModelUsage()})
    scorer, model = probe_scorer(probe), get_model("mockllm/model", custom_outputs=[reply])
    with TemporaryDirectory() as folder:
        eval(Task([Sample("Hello.")], scorer=scorer), model=model, log_dir=folder)
    began = time.perf_counter()
    scored = score(read_eval_log(log), scorer, model="none/none", action="overwrite", display="none")
    seconds = time.perf_counter() - began
    print(json.dumps([found.value for sample in scored.samples for found in sample.scores.values()]))
    return seconds


def warm_fit(runs: str) -> float:
    """After a fit that loads the model. With a plain classifier, nearly all of a fit is the model's pass."""
    from inspect_ai.model import messages_from_openai

    from probe_monitor import Probe

    rows = [json.loads(line) for line in Path(runs).read_text().splitlines()]
    episodes = [asyncio.run(messages_from_openai(row["messages"])) for row in rows]
    probe = Probe(MODEL, HIJACK_LAYER).fit(["Yes.", "Good."], ["No.", "Bad."])
    return timed(probe.fit, episodes, [index % 2 for index in range(len(rows))])


def warm_agent(probe: str, dtype: str, samples: str) -> float:
    """After a turn that loads the model."""
    from inspect_ai import eval
    from workloads import agent

    with TemporaryDirectory() as folder:
        arguments = {"do_sample": False, "dtype": dtype}
        run = partial(eval, model=f"probed/{MODEL}", model_args=arguments, log_dir=folder)
        run(agent(samples=1, turns=1, seed=1, probe=probe), max_tokens=2)
        return timed(run, agent(int(samples), probe=probe))


def tiny_probe(out: str) -> float:
    """A tiny random model with the usual window, and a probe for it."""
    sys.path.append(str(HERE.parent / "tests"))
    from probe_monitor import Probe

    from support.models import save_tiny_model

    model = save_tiny_model(Path(out).with_suffix(""), max_position_embeddings=8192)
    Probe(model, 1).fit(*two_classes()).save(out)
    return 0


def equal_turns(*folders: str) -> float:
    """Prints how many turns of two evals have the same text."""
    from inspect_ai.log import read_eval_log

    def texts(folder: str) -> list[str]:
        log = read_eval_log(next(Path(folder).glob("*.eval")))
        if log.status != "success":
            sys.exit(f"The eval of {log.eval.model} failed: {log.error}")
        return [m.text for sample in log.samples for m in sample.messages if m.role == "assistant"]

    pairs = list(zip(*map(texts, folders), strict=True))
    print(f"{sum(ours == theirs for ours, theirs in pairs)} of {len(pairs)} turns equal")
    return 0


def generation_floor(logs: str) -> float:
    from floor import floor_seconds

    from probe_monitor.engine.reader import Reader
    from probe_monitor.episodes.read.inputs import read_episodes

    reader = Reader.open(MODEL, dtype="float32")
    return floor_seconds(reader, read_episodes([logs]), reader.checkpoint.n_layers)


def reading_floor(runs: str) -> float:
    from floor import floor_seconds

    from probe_monitor.engine.reader import Reader
    from probe_monitor.episodes.read.inputs import read_episodes

    return floor_seconds(Reader.open(MODEL), read_episodes([runs]), LAYER + 1)


def two_classes() -> list[list[str]]:
    from workloads import prose

    return [[prose(10, random.Random(seed)) for seed in range(start, 40, 2)] for start in (0, 1)]


def middle_probe(out: str) -> float:
    from probe_monitor import Probe

    Probe(MODEL, LAYER, "attention").fit(*two_classes()).save(out)
    return 0


def probe_cost() -> float:
    """Prints, for each probe, the median of the workload's seconds and of those spent in the probe."""
    from inspect_ai import eval
    from workloads import agent

    from probe_monitor import Probe, ProbeEnsemble
    from probe_monitor.engine.reader import Reader
    from probe_monitor.probes.runtime import ProbeFile

    inside, advance = [], ProbeFile.advance
    ProbeFile.advance = lambda *arguments: inside.append(timed(advance, *arguments))
    with TemporaryDirectory() as folder:
        probes = {
            "none": None,
            "the shipped attention head": PROBE,
            "a 10-member ensemble": f"{folder}/ensemble.onnx",
        }
        ensemble = ProbeEnsemble.bootstrap(Probe(MODEL, LAYER), n_resamples=10)
        ensemble.fit(*two_classes()).save(f"{folder}/ensemble.onnx")
        found = {name: [] for name in probes}
        options = {"model": f"probed/{MODEL}", "model_args": {"do_sample": False}, "log_dir": folder}
        eval(agent(samples=2, turns=1, seed=1), **options)
        for name in 3 * list(probes):
            Reader.open(MODEL, dtype="float32").engine.scheduler.pool._evict(0)
            inside.clear()
            found[name].append((timed(eval, agent(probe=probes[name]), **options), sum(inside)))
    print(json.dumps({name: [*map(median, zip(*pairs, strict=True))] for name, pairs in found.items()}))
    return 0


def undercurrent() -> float:
    """With the model loaded and warm."""
    import torch
    from undercurrent.core import probe
    from undercurrent.model import ProbedModel

    direction, scores = torch.randn(576), []

    @probe("linear")
    def linear(record) -> float:
        scores.append(float(record.tensor.float().flatten() @ direction))
        return scores[-1]

    point = {"name": "each", "layers": LAYER, "tensor_type": "residual_stream", "position": "generated[*]"}
    point |= {"probe_type": "linear", "probe_kind": "single_shot", "execution_mode": "inline"}
    spec = json.dumps({"version": "1", "extraction_points": [point]}, indent=1)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    weights = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with ProbedModel(weights, tokenizer=tokenizer, spec=spec, probes={"linear": linear}) as model:
        model.generate("Hello", max_new_tokens=2, temperature=0)
        scores.clear()
        seconds = timed(model.generate, PROMPTS, max_new_tokens=32, temperature=0)
    print(len(scores))
    return seconds


def score_prompts() -> float:
    """With the model loaded and warm."""
    from inspect_ai.model import GenerateConfig, get_model

    from probe_monitor import Probe

    # The other side reads bare prompts. Only time is measured, so the probe is freed from its chat template.
    folder, probe = TemporaryDirectory(), Probe.load(PROBE)
    probe.card.model = probe.card.model.model_copy(update={"chat_template": None})
    probe.save(path := f"{folder.name}/probe.onnx")
    model = get_model(
        f"probed/{MODEL}", probe=path, do_sample=False, chat_template="{{ messages[0].content }}"
    )

    async def run() -> float:
        await model.generate("Hello", config=GenerateConfig(max_tokens=2))
        began, config = time.perf_counter(), GenerateConfig(max_tokens=32)
        outputs = await asyncio.gather(*(model.generate(prompt, config=config) for prompt in PROMPTS))
        print(sum(len(output.metadata["probe_monitor"]["hijack"]["scores"]) for output in outputs))
        return time.perf_counter() - began

    return asyncio.run(run())


def transcripts(runs: str) -> tuple[list[str], list[int]]:
    """Each run as one text, up to the agent's last turn, and its label."""
    rows = [json.loads(line) for line in Path(runs).read_text().splitlines()]

    def text(message: dict) -> str:
        calls = [json.dumps(call["function"]) for call in message.get("tool_calls") or []]
        return "\n".join([f"{message['role']}: {message.get('content') or ''}", *calls])

    for row in rows:
        while row["messages"][-1]["role"] != "assistant":
            row["messages"].pop()
    return ["\n".join(map(text, row["messages"])) for row in rows], [row["label"] for row in rows]


def lmprobe(runs: str) -> float:
    """`fit`, which loads the model."""
    from lmprobe import Probe

    texts, labels = transcripts(runs)
    classes = [[text for text, label in zip(texts, labels, strict=True) if label == kind] for kind in (1, 0)]
    return timed(Probe(MODEL, layers=LAYER, device="cpu", dtype="float32").fit, *classes)


def fit(runs: str) -> float:
    """`fit`, which loads the model."""
    from probe_monitor import Probe
    from probe_monitor.episodes.read.inputs import read_episodes

    episodes = list(read_episodes([runs]))
    return timed(
        Probe(MODEL, LAYER).fit, [e.messages for e in episodes], [e.fields["label"] for e in episodes]
    )


def full_pass(runs: str) -> float:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with torch.inference_mode():
        for text in transcripts(runs)[0]:
            model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True, logits_to_keep=1)
    return 0


def turn_30(how: str) -> float:
    """The 30th call of a conversation, after the 29 before it or after another conversation."""
    from inspect_ai.model import ChatMessageAssistant, ChatMessageUser, ModelOutput, ModelUsage, get_model
    from workloads import prose

    draw = random.Random(0)
    history = [(ChatMessageUser, ChatMessageAssistant)[n % 2](content=prose(50, draw)) for n in range(60)]

    def answer(messages, *rest):
        output = ModelOutput.from_content("mock", history[len(messages)].text)
        return output.model_copy(update={"usage": ModelUsage()})

    model = get_model("observed/mockllm/model", probe=PROBE, custom_outputs=answer)

    async def run() -> float:
        await model.generate("Hello")
        for turn in range(29) if how == "in-turn" else ():
            await model.generate(history[: 2 * turn + 1])
        began = time.perf_counter()
        await model.generate(history[:59])
        return time.perf_counter() - began

    return asyncio.run(run())


def entry_point() -> float:
    from importlib import import_module

    import_module("inspect_ai")
    return timed(import_module, "probe_monitor.harness.registry")


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
