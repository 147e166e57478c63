"""However a sequence is batched, chunked or resumed, its activations are those of a plain forward pass."""

import numpy as np
import pytest

from probe_monitor.engine.local.requests import Read
from probe_monitor.engine.local.runner import PACKABLE

from support.engine import LAYERS, assert_plain, generation, new_engine, plain_pass, random_tokens, run_all
from support.models import ARCHITECTURES, save_tiny_model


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


def test_frequencies_that_depend_on_length_take_the_plain_path(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    folder = save_tiny_model(tmp_path, rope_parameters=rope)
    engine, tokens = new_engine(folder), random_tokens(30, 0)
    assert_plain(folder, tokens, 5, *run_all(engine, [Read(tokens, 5, LAYERS, True)]))
    assert not engine.runner.packed
