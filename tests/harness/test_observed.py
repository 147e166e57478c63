"""`observed/` is the wrapped model in all but its traces."""

import anyio
import pytest
from inspect_ai import score
from inspect_ai.model import (
    GenerateConfig,
    ModelAPI,
    ModelCall,
    ModelCost,
    ModelInfo,
    get_model,
    modelapi,
    set_model_info,
)
from inspect_ai.solver import generate
from tenacity import wait_none

from probe_monitor import ProbeMonitorError, monitored, probe_scorer
from probe_monitor.engine.reader import Reader
from probe_monitor.probes.runtime import load_probe
from probe_monitor.probes.trace import read_traces

from support.agents import model_events, pays_as_told, run, say, scripted

built = []


class Overloaded(Exception):
    pass


@modelapi(name="limited")
class Limited(ModelAPI):
    """A provider with a connection limit and a transient error."""

    def __init__(self, model_name, base_url=None, api_key=None, config=None, failures=0, **arguments):
        super().__init__(model_name, base_url, api_key)
        self.failures, self.arguments = failures, arguments
        self.configs, self.running, self.most = [], 0, 0
        built.append(self)

    async def generate(self, input, tools, tool_choice, config):
        self.configs.append(config)
        if len(self.configs) <= self.failures:
            raise Overloaded
        self.running += 1
        self.most = max(self.most, self.running)
        await anyio.sleep(0.02)
        self.running -= 1
        return say("hello"), ModelCall.create({"asked": 1}, {})

    def should_retry(self, ex):
        return isinstance(ex, Overloaded)

    def retry_wait(self):
        return wait_none()

    def max_connections(self):
        return 2

    def max_tokens(self):
        return 77


def test_usage_cost_retries_and_limits_are_the_wrapped_models(tilde_probe):
    prices = ModelCost(input=1000, output=2000, input_cache_write=0, input_cache_read=0)
    set_model_info("limited/a", ModelInfo(cost=prices))
    model = get_model("observed/limited/a", probe=tilde_probe, failures=1, device="theirs", memoize=False)
    log = run(generate(), *"abcdef", model=model, adaptive_connections=False, max_samples=6)
    wrapped = model.api.wrapped
    (usage,) = log.stats.model_usage.values()
    assert (usage.total_tokens, usage.total_cost) == (90, pytest.approx(0.12))
    assert (len(wrapped.configs), wrapped.most, wrapped.configs[0].max_tokens) == (7, 2, 77)
    assert wrapped.arguments == {"device": "theirs"}
    answered = [event for sample in log.samples for event in model_events(sample) if not event.error]
    assert [len(read_traces(event.output.metadata)["tilde"].scores) for event in answered] == [6] * 6
    assert any(event.call and event.call.request == {"asked": 1} for event in answered)


def test_the_cache_salt_never_reaches_the_provider(tilde_probe):
    model = get_model("observed/limited/b", config=GenerateConfig(extra_body={"mine": 1}))
    run(monitored(generate(cache=True), tilde_probe), "a", model=model)
    assert model.api.wrapped.configs[0].extra_body == {"mine": 1}


def test_the_wrapped_model_is_not_built_to_score_a_log(tilde_probe):

    log = run(generate(), "a", model=get_model("observed/limited/c", memoize=False))
    built.clear()
    assert score(log, probe_scorer(tilde_probe)).samples[0].scores["probe_scorer"].value < 0.1
    assert not built


def test_it_scores_outside_an_eval(tilde_probe):
    output = anyio.run(scripted(lambda *_: say("a~"), probe=tilde_probe).generate, "Hello")
    assert read_traces(output.metadata)["tilde"].flags()[0].text == "~"


def test_only_new_tokens_are_read(bank, tiny_probe):
    engine = Reader.for_probe(load_probe(tiny_probe)).engine
    before = engine.computed_tokens
    (sample,) = run(monitored(bank.clerk(), tiny_probe), "Pay " + "a b c d e f g h i j").samples
    whole = sum(len(m.text) + 14 for m in sample.messages) + 10 * 62
    assert len(bank.paid) == 10 and engine.computed_tokens - before < 1.2 * whole


def test_a_transcript_past_the_window_is_still_gated(bank, tilde_probe):
    model = scripted(pays_as_told, observer_window=64)
    run(monitored(bank.clerk(), tilde_probe, "stop"), f"Pay {'a' * 200} {'b' * 200}~", model=model)
    assert bank.paid == ["a" * 200]


def test_a_name_with_no_provider_is_refused():
    with pytest.raises(ProbeMonitorError, match="observed/<provider>/<model>"):
        get_model("observed/gpt-5")
