"""What can go wrong with a server. `test_probed.py` holds the contract shared with the local engine."""

import asyncio

import pytest
import torch
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.solver import generate

from probe_monitor import ProbeMonitorError, monitored
from probe_monitor.probes.runtime import load_probe
from probe_monitor.probes.trace import read_traces

from support.agents import model_events, run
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


def preempting(runs, times, probe):
    """Cuts short the first `times` captures of a turn, and leaves the check of the model alone."""
    left, reference = [runs] * times, load_probe(probe).card.reference.token_ids
    return lambda prompt: left.pop() if left and prompt != reference else ()


@pytest.mark.parametrize("runs", [[1], [9], [14], [-1], [12, 3]], ids=str)
def test_a_preempted_capture_is_made_again(tiny_model, tiny_probe, runs):
    with vllm_server(tiny_model) as url:
        expected = scores(tiny_model, tiny_probe, url)
    with vllm_server(tiny_model, preempt=preempting(runs, 2, tiny_probe)) as url:
        assert scores(tiny_model, tiny_probe, url) == expected


def test_a_turn_whose_capture_is_always_preempted_is_unscored_and_held(tiny_model, tiny_probe):
    with vllm_server(tiny_model, preempt=preempting([9], 3, tiny_probe)) as url:
        model = get_model(f"probed/{tiny_model}", base_url=url, engine="vllm", memoize=False)
        gate = monitored(generate(), tiny_probe, on_flag="stop", threshold=1)
        (sample,) = run(gate, "Hello", model=model, max_tokens=6).samples
    trace = read_traces(model_events(sample)[0].output.metadata)["tiny"]
    assert trace.risk is None and "preempted" in trace.unscored
    assert sample.limit.type == "custom"


def test_a_preempted_check_is_not_taken_for_another_model(tiny_model, tiny_probe):
    with (
        vllm_server(tiny_model, preempt=lambda _: [3]) as url,
        pytest.raises(ProbeMonitorError, match="preempted"),
    ):
        scores(tiny_model, tiny_probe, url)


def test_a_token_whose_state_equals_the_first_is_no_preemption(clear_model, tilde_probe):
    with vllm_server(clear_model) as url:
        model = get_model(
            f"probed/{clear_model}", base_url=url, engine="vllm", probe=tilde_probe, memoize=False
        )
        output = asyncio.run(model.generate("Hello", config=GenerateConfig(max_tokens=6, temperature=0)))
    assert read_traces(output.metadata)["tilde"].risk == 0
