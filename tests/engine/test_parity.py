"""However a sequence is batched, chunked or resumed, its activations are those of a plain forward pass."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from probe_monitor.engine.local.requests import Read
from probe_monitor.engine.local.runner import PACKABLE

from support.engine import LAYERS, assert_plain, generation, new_engine, plain_pass, random_tokens, run_all
from support.models import ARCHITECTURES, EXPERTS, save_tiny_model


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request, tmp_path_factory):
    return request.param, save_tiny_model(tmp_path_factory.mktemp(request.param), request.param)


def test_every_packable_architecture_is_tested():
    assert set(ARCHITECTURES) > PACKABLE


def test_reading_batched_chunked_and_reused(architecture):
    name, folder = architecture
    engine = new_engine(folder, step_tokens=23)
    shared = random_tokens(40, 0)
    sequences = [np.concatenate([shared, random_tokens(length, length)]) for length in (9, 30, 17)]
    first = run_all(engine, [Read(tokens, 45, LAYERS, True) for tokens in sequences])
    longer = [np.concatenate([tokens, random_tokens(20, 7)]) for tokens in sequences]
    second = run_all(engine, [Read(tokens, len(tokens) - 5, LAYERS, True) for tokens in longer])

    for tokens, activations in zip(sequences, first, strict=True):
        assert_plain(folder, tokens, 45, activations)
    for tokens, activations in zip(longer, second, strict=True):
        assert_plain(folder, tokens, len(tokens) - 5, activations)
    assert engine.runner.packed == (name in PACKABLE)
    if engine.runner.packed:
        assert engine.computed_tokens < 40 + 9 + 30 + 17 + 3 * 20 + 2 * 16


def test_shallow_and_deep_reads_side_by_side(architecture):
    _, folder = architecture
    tokens = random_tokens(50, 1)
    for activations in run_all(
        new_engine(folder), [Read(tokens, 30, (layer,), False) for layer in (1, 3, 0)]
    ):
        assert_plain(folder, tokens, 30, activations)


def read_long_turns(engine):
    """Long enough for attention in several blocks, with and without cached keys."""
    tokens = random_tokens(500, 2)
    for stop, start in ((300, 140), (490, 330), (500, 495)):
        (activations,) = run_all(engine, [Read(tokens[:stop], start, LAYERS, True)])
        yield tokens[:stop], start, activations


def test_long_turns(architecture):
    _, folder = architecture
    for turn in read_long_turns(new_engine(folder)):
        assert_plain(folder, *turn)


def test_bfloat16_stays_near_float32(architecture):
    _, folder = architecture
    for tokens, start, activations in read_long_turns(new_engine(folder, "bfloat16")):
        expected = plain_pass(folder, tokens)[0][start - 1 :]
        errors = np.linalg.norm(activations.states - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
        assert 0 < np.median(errors) < 0.03


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"hidden_act": "gelu", "num_key_value_heads": 4}),
        ("granitemoehybrid", {"position_embedding_type": None, "num_local_experts": 4, **EXPERTS}),
    ],
)
def test_variants_of_the_fused_blocks(tmp_path, name, settings):
    folder = save_tiny_model(tmp_path, name, **settings)
    weights = load_file(tmp_path / "model.safetensors")
    biases = {
        key: torch.linspace(-1, 1, len(value)) for key, value in weights.items() if key.endswith("bias")
    }
    save_file(weights | biases, tmp_path / "model.safetensors", {"format": "pt"})
    for turn in read_long_turns(new_engine(folder)):
        assert_plain(folder, *turn)


def test_a_torch_without_the_private_ops(tiny_model, monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    for turn in read_long_turns(new_engine(tiny_model)):
        assert_plain(tiny_model, *turn)


@pytest.mark.parametrize("drafts", [False, True])
def test_greedy_generation(architecture, drafts):
    _, folder = architecture
    engine = new_engine(folder, step_tokens=23)
    run_all(engine, [Read(random_tokens(3, 0), 1, (0,), False)])
    engine.runner.drafts &= drafts
    prompts = [random_tokens(length, length) for length in (1, 30, 8, 24)]
    requests = [generation(engine, prompt, keep=LAYERS, max_tokens=40) for prompt in prompts]
    for prompt, completion in zip(prompts, run_all(engine, requests), strict=True):
        tokens = np.concatenate([prompt, completion.tokens.ids])
        assert_plain(folder, tokens, len(prompt), completion.activations)
        assert (
            completion.tokens.ids == plain_pass(folder, tokens)[1][len(prompt) - 1 : -1].argmax(-1).tolist()
        )


def test_frequencies_that_depend_on_length_take_the_plain_path(tmp_path, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    folder = save_tiny_model(tmp_path, rope_parameters=rope)
    engine, tokens = new_engine(folder), random_tokens(30, 0)
    for _ in range(2):
        assert_plain(folder, tokens, 5, *run_all(engine, [Read(tokens, 5, LAYERS, True)]))
    assert not engine.runner.packed
    assert sum("takes the plain path" in message for message in caplog.messages) == 1
