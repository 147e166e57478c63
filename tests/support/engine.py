"""Driving the engine directly, and the plain forward pass that it must agree with."""

from functools import cache

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from probe_monitor.engine.chat.detokenize import Detokenizer
from probe_monitor.engine.chat.rendering import open_renderer
from probe_monitor.engine.checkpoint import open_checkpoint
from probe_monitor.engine.local.engine import Engine, EngineOptions
from probe_monitor.engine.local.generation import Generation
from probe_monitor.engine.local.sampling import Sampling
from probe_monitor.engine.local.weights import Placement
from probe_monitor.episodes.episode import ChatOptions

LAYERS = (0, 1, 2, 3)


def new_engine(folder, dtype="float32", **options):
    return Engine(open_checkpoint(folder), EngineOptions(Placement.choose("cpu", dtype), **options))


def random_tokens(length, seed):
    return np.random.default_rng(seed).integers(3, 259, length).astype(np.int32)


def generation(engine, prompt, watches=(), keep=(), **settings):
    """A request that ignores the end token, so that its length is known."""
    backend = open_renderer(engine.checkpoint, ChatOptions()).tokenizer.backend_tokenizer
    return Generation(prompt, Sampling(**settings), frozenset(), Detokenizer(backend, []), watches, keep)


def run_all(engine, requests):
    return [future.result(timeout=120) for future in [engine.submit(request) for request in requests]]


@cache
def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def plain_pass(folder, tokens):
    """Every block's output [tokens, layers, width], and the log-probabilities, from transformers alone."""
    model = plain_model(folder)
    decoder = model.get_decoder()
    # transformers norms the last hidden state, so take the last block's output from the norm's input.
    norm = next(
        getattr(decoder, name) for name in ("norm", "ln_f", "embedding_norm") if hasattr(decoder, name)
    )
    last = []
    with torch.no_grad(), norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        output = model(torch.tensor(np.array(tokens)).long()[None], output_hidden_states=True)
    states = torch.stack([*output.hidden_states[1:-1], last[0]], dim=2)[0]
    return states.numpy(), output.logits[0].log_softmax(-1).numpy()


def assert_plain(folder, tokens, start, activations):
    states, logprobs = plain_pass(folder, tokens)
    expected = states[start - 1 :, list(activations.layers)]
    np.testing.assert_allclose(activations.states, expected, atol=2e-4 * np.abs(expected).max())
    if activations.logprob is not None:
        chosen = logprobs[np.arange(start - 1, len(tokens) - 1), tokens[start:]]
        np.testing.assert_allclose(activations.logprob, chosen, atol=1e-3)
