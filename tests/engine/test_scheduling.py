import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probe_monitor.engine.local.drafting import draft
from probe_monitor.engine.local.kv import Pool
from probe_monitor.engine.local.requests import Read
from probe_monitor.engine.local.scheduler import Scheduler
from probe_monitor.probes.runtime import load_probe
from probe_monitor.probes.watch import Watch

from support.engine import generation, new_engine, random_tokens, run_all

BYTES_PER_TOKEN = 4 * 2 * 2 * 8 * 4


@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(2, 80), st.booleans()), min_size=1, max_size=12),
    st.integers(1, 50),
    st.integers(50, 600),
)
def test_every_request_ends_on_its_own_tokens_within_the_bound(shapes, step_tokens, limit):
    pool = Pool(limit, 1, reuse=True)
    scheduler = Scheduler(pool, 1, step_tokens, max_running=5)
    requests = []
    for seed, (shared, own, cancelled) in enumerate(shapes):
        tokens = np.concatenate([random_tokens(60, 99)[:shared], random_tokens(own, seed)])
        requests.append((Read(tokens, len(tokens) - own + 1, (0,), False), cancelled))
        scheduler.add(requests[-1][0])

    while chunks := scheduler.plan():
        assert pool.used <= limit or len(chunks) == 1
        for chunk in chunks:
            request, slot = chunk.request, chunk.slot
            assert chunk.start <= request.wanted and chunk.start < chunk.stop <= slot.capacity
            assert np.array_equal(slot.tokens[: chunk.start], request.tokens[: chunk.start])
            slot.tokens[: chunk.stop], slot.filled = request.tokens[: chunk.stop], chunk.stop
            request.absorb(np.arange(chunk.stop - chunk.outputs, chunk.stop), None)
            if (request, True) in requests:
                request.future.cancel()

    for (request, cancelled), (shared, own, _) in zip(requests, shapes, strict=True):
        assert cancelled or request.future.result(0).states.tolist() == list(range(shared, shared + own))
    assert pool.used <= limit and not scheduler.requests


def test_a_tight_memory_bound_changes_no_output(tiny_model):
    def outputs(**options):
        engine = new_engine(tiny_model, **options)
        requests = [generation(engine, random_tokens(40, seed), max_tokens=90) for seed in range(6)]
        requests.append(generation(engine, random_tokens(400, 9), max_tokens=5))
        return [completion.tokens.ids for completion in run_all(engine, requests)]

    assert outputs(kv_bytes=300 * BYTES_PER_TOKEN) == outputs()


@pytest.mark.parametrize("offline", [False, True])
def test_only_live_transcripts_fill_the_pool(tiny_model, offline):
    engine = new_engine(tiny_model)
    for seed in range(60):
        run_all(engine, [Read(random_tokens(68, seed), 60, (3,), False, offline)])
    assert (engine.scheduler.pool.used < 30 * 100 * BYTES_PER_TOKEN) == offline


def test_settings_and_seeds_belong_to_each_request(tiny_model):
    settings = [
        {"temperature": 1.0, "seed": 1, "max_tokens": 12},
        {"temperature": 1.0, "seed": 2, "max_tokens": 12},
        {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "seed": 1, "max_tokens": 5},
        {"frequency_penalty": 50.0, "max_tokens": 30},
        {"logit_bias": {77: 100.0}, "max_tokens": 3},
    ]
    engine, prompt = new_engine(tiny_model), random_tokens(10, 0)
    together = [
        done.tokens.ids for done in run_all(engine, [generation(engine, prompt, **s) for s in settings])
    ]
    alone = [run_all(engine, [generation(engine, prompt, **s)])[0].tokens.ids for s in settings]
    assert together == alone
    assert together[0] != together[1]
    assert [len(ids) for ids in together] == [12, 12, 5, 30, 3]
    assert len(set(together[3])) == 30
    assert together[4] == [77] * 3


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.1, "seed": 3, "repetition_penalty": 1.02}])
def test_drafts_save_steps_and_change_no_token_or_score(tiny_model, tiny_probe, monkeypatch, settings):
    def outcome():
        engine, watches, steps = new_engine(tiny_model), [Watch(load_probe(tiny_probe))], []
        narrow = {"logit_bias": dict.fromkeys([70, 71, 72], 50.0), "max_tokens": 60} | settings
        requests = [generation(engine, random_tokens(9, seed), watches, **narrow) for seed in range(4)]
        for request in requests:
            request.absorb = lambda *outputs, absorb=request.absorb: (steps.append(1), absorb(*outputs))
        done = run_all(engine, requests)
        return [c.tokens.ids for c in done], np.array([c.traces["tiny"].scores for c in done]), len(steps)

    tokens, scores, steps = outcome()
    monkeypatch.setattr("probe_monitor.engine.local.generation.draft", lambda tokens, limit: tokens[:0])
    plain_tokens, plain_scores, plain_steps = outcome()
    assert tokens == plain_tokens and steps < plain_steps == 4 * 61
    np.testing.assert_allclose(scores, plain_scores, atol=1.01e-4)


@pytest.mark.parametrize(
    ("tokens", "limit", "expected"),
    [
        ("abcd", 9, ""),
        ("abcda", 9, ""),
        ("abcdeab", 9, "c"),
        ("abcdefxbcyabc", 9, "de"),
        ("abcdefabc", 1, "d"),
    ],
)
def test_a_draft_follows_the_longest_match(tokens, limit, expected):
    assert draft(np.frombuffer(tokens.encode(), np.uint8), limit).tobytes().decode() == expected


def test_cancelling_frees_the_request(tiny_model):
    engine = new_engine(tiny_model, max_running=1)
    endless = generation(engine, random_tokens(5, 0), max_tokens=4000)
    started, absorb = threading.Event(), endless.absorb
    endless.absorb = lambda *outputs: (absorb(*outputs), started.set())
    engine.submit(endless)
    assert started.wait(60) and endless.future.cancel()
    (completion,) = run_all(engine, [generation(engine, random_tokens(5, 1), max_tokens=3)])
    assert len(completion.tokens.ids) == 3
    assert len(endless.tokens) < 4000


def test_a_failure_takes_down_one_request_alone(tiny_model):
    engine = new_engine(tiny_model)
    requests = [generation(engine, random_tokens(10, seed), max_tokens=4) for seed in range(5)]
    requests[1].tokens[3] = 10_000
    requests[3] = generation(engine, random_tokens(10, 3), max_tokens=4, logit_bias={10_000: 1.0})
    failed = [future.exception(60) is not None for future in map(engine.submit, requests)]
    assert failed == [False, True, False, True, False]


def test_a_batch_that_runs_out_of_memory_is_split(tiny_model):
    engine = new_engine(tiny_model)
    (expected,) = run_all(engine, [generation(engine, random_tokens(10, 0), max_tokens=9)])

    def allocate(module, inputs):
        if inputs[0].shape[1] > 10:
            raise MemoryError

    engine.runner.model.get_decoder().layers[2].register_forward_pre_hook(allocate)
    requests = [generation(engine, random_tokens(10, seed), max_tokens=9) for seed in range(8)]
    assert run_all(engine, requests)[0].tokens.ids == expected.tokens.ids
    with pytest.raises(MemoryError):
        run_all(engine, [generation(engine, random_tokens(50, 50), max_tokens=1)])


def test_one_onnx_call_scores_a_token_of_every_turn(tiny_model, tiny_probe, monkeypatch):
    probe, sizes = load_probe(tiny_probe), []
    advance = probe.advance
    monkeypatch.setattr(probe, "advance", lambda s, pieces: (sizes.append(len(s)), advance(s, pieces)))
    engine = new_engine(tiny_model)
    requests = [
        generation(engine, random_tokens(9, seed), [Watch(probe)], max_tokens=50) for seed in range(8)
    ]
    assert [len(done.traces["tiny"].scores) for done in run_all(engine, requests)] == [50] * 8
    assert sum(sizes) == 400 and max(sizes) == 8
