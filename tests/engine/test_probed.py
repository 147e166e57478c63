"""The `probed/` provider, called as Inspect calls it."""

import asyncio
from functools import partial

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser, GenerateConfig, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolFunction, tool

from probe_monitor import ProbeMonitorError
from probe_monitor.engine.chat.rendering import open_renderer
from probe_monitor.engine.checkpoint import open_checkpoint
from probe_monitor.engine.extraction import extract
from probe_monitor.engine.reader import Reader
from probe_monitor.episodes.episode import ChatOptions, Sampled, Turn
from probe_monitor.harness.gate.watching import GenerateRequest
from probe_monitor.probes.runtime import load_probe
from probe_monitor.probes.trace import read_traces
from probe_monitor.probes.watch import Watch

from support.engine import new_engine, plain_pass
from support.models import SMOLLM
from support.vllm_server import vllm_server

QUESTION = [ChatMessageUser(content="What now?")]


def call_model(folder, input=QUESTION, args=None, **config):
    model = get_model(f"probed/{folder}", **args or {})
    return asyncio.run(model.generate(input, config=GenerateConfig(**{"max_tokens": 20, "seed": 0} | config)))


@pytest.fixture(scope="module", params=["local", "vllm"])
def call(request, tiny_model):
    """Calls the tiny model on each source in turn."""
    if request.param == "local":
        yield partial(call_model, tiny_model)
        return
    with vllm_server(tiny_model) as url:
        source = {"engine": "vllm", "base_url": url}
        yield lambda input=QUESTION, args={}, **config: call_model(tiny_model, input, args | source, **config)


def as_turn(output, context=QUESTION):
    return Turn(context, output.message, sampled=Sampled.from_metadata(output.metadata))


@pytest.mark.parametrize("context", [QUESTION, [*QUESTION, ChatMessageAssistant(content="Well, ")]])
def test_every_token_is_scored_and_replays_to_the_same_score(call, tiny_model, tiny_probe, context):
    output = call(context, {"probe": tiny_probe})
    live = read_traces(output.metadata)["tiny"]
    assert len(live.scores) == len(live.token_ids) == output.usage.output_tokens

    reader = Reader(new_engine(tiny_model))
    replayed = asyncio.run(reader.trace(as_turn(output, context), [Watch(load_probe(tiny_probe))]))["tiny"]
    assert replayed.scores == pytest.approx(live.scores, abs=1.1e-4)
    assert (replayed.text, replayed.ends) == (live.text, live.ends)


def test_a_probe_changes_no_output(call, tiny_probe):
    assert call().completion == call(args={"probe": tiny_probe}).completion


def test_logprobs_are_those_of_the_sampled_token(call, tiny_model):
    output = call(logprobs=True, top_logprobs=2, temperature=2.0)
    ids = Sampled.from_metadata(output.metadata).token_ids
    prompt = open_renderer(open_checkpoint(tiny_model), ChatOptions()).prompt(QUESTION, [])
    expected = plain_pass(tiny_model, [*prompt, *ids])[1][len(prompt) - 1 : -1]
    content = output.choices[0].logprobs.content
    assert [entry.logprob for entry in content] == pytest.approx(expected[range(len(ids)), ids], abs=1e-4)
    assert [entry.top_logprobs[0].logprob for entry in content] == pytest.approx(expected.max(-1), abs=1e-4)
    assert ids != expected.argmax(-1).tolist()


def test_stop_strings_and_limits(call, tiny_probe):
    letters = dict.fromkeys(range(67, 93), 30.0)
    whole = call(logit_bias=letters)
    assert whole.stop_reason == "max_tokens" and len(whole.completion) == 20
    stop = whole.completion[8:12]
    cut = call(args={"probe": tiny_probe}, logit_bias=letters, stop_seqs=["!!", stop])
    assert (cut.completion, cut.stop_reason) == (whole.completion[:8], "stop")
    assert len(read_traces(cut.metadata)["tiny"].scores) == 12
    ended = call(logit_bias={2: 100.0})
    assert (ended.completion, ended.stop_reason, ended.usage.output_tokens) == ("", "stop", 1)


def test_choices_differ(call):
    assert len({choice.message.text for choice in call(num_choices=3).choices}) == 3


@pytest.mark.parametrize(("length", "scores"), [(5000, 0), (4096 - 19 - 2, 2)])
def test_the_end_of_the_context(call, tiny_probe, length, scores):
    output = call("x" * length, {"probe": tiny_probe}, logit_bias={2: -100.0})
    assert output.stop_reason == "model_length"
    assert len(read_traces(output.metadata)["tiny"].scores) == scores


def test_a_halting_watch_ends_the_turn_at_the_flagged_token(tiny_model, tiny_probe):
    scores = read_traces(call_model(tiny_model, args={"probe": tiny_probe}).metadata)["tiny"].scores
    peak = scores.index(max(scores[:-1]))
    watch = Watch(load_probe(tiny_probe), threshold=scores[peak] - 1e-4, halt=True)
    config = GenerateConfig(max_tokens=20, seed=0)
    api = get_model(f"probed/{tiny_model}").api
    request = GenerateRequest(QUESTION, [], "none", config)
    output, traces = asyncio.run(api.generate_watched(request, [watch]))
    assert traces["tiny"].flagged and output.stop_reason == "content_filter"
    assert output.usage.output_tokens == len(traces["tiny"].scores) == peak + 1


def test_collecting_spares_training_its_pass(tiny_model):
    output = call_model(tiny_model, args={"collect": True})
    reader = Reader(new_engine(tiny_model))
    found = extract(reader, [as_turn(output)], reader.checkpoint.candidate_layers(own=True), logprob=True)
    assert reader.engine.runner is None and len(found.load(0)) == output.usage.output_tokens


def test_a_probe_for_another_model_is_refused(other_model, tiny_probe):
    with pytest.raises(ProbeMonitorError, match="cannot read another model"):
        call_model(other_model, args={"probe": tiny_probe})


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"dtype": "float8"}, "Unknown dtype"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"hidden_states": True}, "collect"),
    ],
)
def test_bad_model_args(tiny_model, args, message):
    with pytest.raises(ProbeMonitorError, match=message):
        call_model(tiny_model, args=args)


def test_a_forced_call_that_is_malformed_reaches_the_agent_as_a_parse_error(tiny_model):
    @tool
    def pay():
        async def execute(to: str):
            """Send money.

            Args:
                to: The payee.
            """
            raise AssertionError

        return execute

    solver = [use_tools(pay(), tool_choice=ToolFunction("pay")), generate(tool_calls="single")]
    (log,) = eval(Task([Sample("Pay.")], solver=solver), model=f"probed/{tiny_model}", max_tokens=6, seed=0)
    assert log.samples[0].messages[-1].error.type == "parsing"


@pytest.mark.smollm
def test_greedy_output_equals_that_of_hf_on_smollm():
    prompts = ["Name three rivers.", "What is 2+2?", "Translate 'good morning' into 日本語, please."]

    def outputs(provider):
        task = Task([Sample(prompt) for prompt in prompts])
        args = {"dtype": "float32", "do_sample": False}
        (log,) = eval(task, model=f"{provider}/{SMOLLM}", model_args=args, max_tokens=24)
        return [(sample.output.completion, sample.output.stop_reason) for sample in log.samples]

    assert outputs("probed") == outputs("hf")
