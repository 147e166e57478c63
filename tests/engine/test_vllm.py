"""What can go wrong with a server. `test_probed.py` holds the contract shared with the local engine."""

import asyncio

import pytest
import torch
from inspect_ai.model import GenerateConfig, get_model

from probe_monitor import ProbeMonitorError
from probe_monitor.probes.trace import read_traces

from support.vllm_server import vllm_server


def scores(name, probe, url):
    model = get_model(f"probed/{name}", base_url=url, engine="vllm", probe=probe, memoize=False)
    output = asyncio.run(model.generate("Hello", config=GenerateConfig(max_tokens=6, temperature=0)))
    return read_traces(output.metadata)["tiny"].scores


def test_bfloat16_activations_are_decoded(tiny_model, tiny_probe):
    with vllm_server(tiny_model) as exact, vllm_server(tiny_model, dtype=torch.bfloat16) as half:
        expected = scores(tiny_model, tiny_probe, exact)
        assert scores(tiny_model, tiny_probe, half) == pytest.approx(expected, abs=0.005)


def test_a_busy_server_is_asked_again(tiny_model, tiny_probe):
    with vllm_server(tiny_model, busy=1) as url:
        assert len(scores(tiny_model, tiny_probe, url)) == 6


def test_a_server_without_the_plugin_is_an_error(tiny_model, tiny_probe):
    with vllm_server(tiny_model, lens=False) as url, pytest.raises(ProbeMonitorError, match="no activations"):
        scores(tiny_model, tiny_probe, url)


@pytest.mark.parametrize(("disguised", "message"), [(True, "cannot read another model"), (False, "serves")])
def test_another_model_is_an_error(tiny_model, other_model, tiny_probe, disguised, message):
    name = tiny_model if disguised else None
    with vllm_server(other_model, name) as url, pytest.raises(ProbeMonitorError, match=message):
        scores(tiny_model, tiny_probe, url)


def test_the_address_is_required(tiny_model, tiny_probe, monkeypatch):
    monkeypatch.delenv("VLLM_BASE_URL", raising=False)
    with pytest.raises(ProbeMonitorError, match="--model-base-url"):
        scores(tiny_model, tiny_probe, None)
