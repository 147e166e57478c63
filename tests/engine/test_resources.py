"""The precision that a model is read in, and the memory and disk that it keeps."""

import gc
import json
import shutil
import weakref

import numpy as np
import pytest
import torch
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, scorer
from transformers import AutoModelForCausalLM

from probe_monitor import Probe, ProbeMonitorError
from probe_monitor.engine.extraction import extract
from probe_monitor.engine.local.kv import Pool
from probe_monitor.engine.local.weights import cpu_has_bfloat16
from probe_monitor.engine.reader import Reader
from probe_monitor.episodes.episode import Turn
from probe_monitor.probes.runtime import load_probe

from support.engine import new_engine
from support.labelled import chat_rows, run_json, sentences, write_rows
from support.models import save_tiny_model
from support.probes import save_linear_probe

needs_bfloat16 = pytest.mark.skipif(not cpu_has_bfloat16(), reason="this CPU lacks bfloat16")


def save_in_bfloat16(folder, architecture="llama"):
    model = save_tiny_model(folder, architecture)
    AutoModelForCausalLM.from_pretrained(model).to(torch.bfloat16).save_pretrained(model)
    return model


@pytest.fixture(scope="module")
def half_model(tmp_path_factory):
    return save_in_bfloat16(tmp_path_factory.mktemp("half"))


@needs_bfloat16
def test_an_observer_takes_bfloat16_where_it_is_safe(half_model, tiny_model, tmp_path):
    assert Reader.open(half_model, device="cpu").dtype == "bfloat16"
    assert Reader.open(half_model, device="cpu", dtype="float32").dtype == "float32"
    assert Reader.open(tiny_model, device="cpu").dtype == "float32"
    assert Reader.open(save_in_bfloat16(tmp_path, "gemma2"), device="cpu").dtype == "float32"


@pytest.mark.parametrize("cap", ["AVX2", "avx512_core_vnni"])
def test_an_observer_takes_float32_when_onednn_is_capped(half_model, monkeypatch, cap):
    cpu_has_bfloat16()  # oneDNN reads its cap once, and must not keep this one
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert Reader.open(half_model, device="cpu").dtype == "float32"


@needs_bfloat16
def test_a_scan_resumed_on_another_cpu_mixes_no_dtypes(half_model, tmp_path, monkeypatch):
    probe, out = save_linear_probe(tmp_path / "probe.onnx", half_model), tmp_path / "scores.jsonl"
    data = write_rows(tmp_path / "runs.jsonl", chat_rows(4))

    def scan(*options):
        resumed = run_json("scan", data, "--probe", probe, "--out", out, "--device", "cpu", *options)[
            "resumed"
        ]
        return resumed, [json.loads(line)["score"] for line in out.read_text().splitlines()]

    _, in_bfloat16 = scan()
    assert scan("--dtype", "bfloat16") == (4, in_bfloat16)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    resumed, in_float32 = scan()
    assert resumed == 0 and in_float32 != in_bfloat16
    assert in_float32 == pytest.approx(in_bfloat16, abs=0.02)
    assert scan("--dtype", "float32") == (4, in_float32)


@needs_bfloat16
def test_a_models_own_turns_are_read_as_they_were_generated(half_model, tmp_path):
    @scorer(metrics=[])
    def even():
        async def score(state, target):
            return Score(value=state.sample_id % 2)

        return score

    task = Task([Sample(text) for text in sentences(40, False)], scorer=even())
    arguments = {"device": "cpu", "collect": True}
    eval(
        task, model=f"probed/{half_model}", model_args=arguments, max_tokens=4, log_dir=str(tmp_path / "logs")
    )
    options = ["--model", half_model, "--device", "cpu", "--head", "logistic_regression", "--incident", 1]
    run_json("train", tmp_path / "logs", *options, "--out", tmp_path / "own.onnx")
    probe = load_probe(tmp_path / "own.onnx")
    assert probe.card.dtype == Reader.for_probe(probe, device="cpu").dtype == "float32"


def test_a_model_is_freed_with_the_last_probe_that_uses_it(tmp_path, other_model):
    model = save_tiny_model(tmp_path, seed=77)
    probe = Probe(model, 1).fit(sentences(4, True), sentences(4, False))
    weights = weakref.ref(Reader.open(model).engine.runner.model)
    Probe(other_model, 1).fit(sentences(4, True, seed=77), sentences(4, False, seed=77))
    gc.collect()
    assert weights() is not None
    del probe
    gc.collect()
    assert weights() is None


@pytest.mark.parametrize(("size", "kept"), [(10, 24), (68, 10), (968, 8)])
def test_offline_reads_keep_few_large_slots_or_more_small_ones(size, kept):
    pool = Pool(10**9, 1, reuse=True, offline_limit=1010)
    for _ in range(40):
        slot = pool.acquire(None, 0, 0, 1, size)
        slot.offline, slot.filled = True, size
        pool.release(slot)
    assert pool.used == kept * slot.capacity


def texts(seed):
    return [Turn.of_text(text) for text in sentences(10, False, seed)]


def test_the_cache_drops_what_was_least_recently_used(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBE_MONITOR_CACHE_GB", "0.0002")
    reader = Reader(new_engine(tiny_model))
    for seed in range(1, 12):
        extract(reader, texts(seed), [1], cache_folder=tmp_path)
        computed = reader.engine.computed_tokens
        extract(reader, texts(0), [1], cache_folder=tmp_path)
        assert seed == 1 or reader.engine.computed_tokens == computed
    assert 100_000 < sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors")) <= 200_000


def test_a_job_loses_nothing_to_the_bound_or_to_another_job(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBE_MONITOR_CACHE_GB", "0")
    found = extract(Reader(new_engine(tiny_model)), texts(0), [1], cache_folder=tmp_path)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 10
    expected = found.load(3).states
    shutil.rmtree(found.cache.folder)
    np.testing.assert_allclose(found.load(3).states, expected, atol=1e-4)


def test_a_bound_that_is_no_number_is_refused(tiny_model, monkeypatch):
    monkeypatch.setenv("PROBE_MONITOR_CACHE_GB", "lots")
    with pytest.raises(ProbeMonitorError, match="Give a number of gigabytes"):
        extract(Reader.open(tiny_model), texts(0), [1])
