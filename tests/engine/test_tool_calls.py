import pytest
from hypothesis import given
from hypothesis import strategies as st
from inspect_ai.model import (
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    ContentReasoning,
)
from inspect_ai.tool import ToolCall, ToolInfo, ToolParam, ToolParams

from probe_monitor.engine.chat.dialects import SUPPLIED
from probe_monitor.engine.chat.rendering import open_renderer
from probe_monitor.engine.chat.reply import parse_reply
from probe_monitor.engine.checkpoint import open_checkpoint
from probe_monitor.episodes.episode import ChatOptions
from probe_monitor.episodes.text import reasoning_text

from support.models import CHATML
from support.templates import NATIVE, STRICT, THINKING

FIELDS = {"to": "string", "amount": "integer", "urgent": "boolean"}
PAY = ToolInfo(
    name="pay",
    description="Send money.",
    parameters=ToolParams(properties={name: ToolParam(type=kind) for name, kind in FIELDS.items()}),
)
TEMPLATES = NATIVE | {"smollm": CHATML, "gemma3": STRICT}
ARGUMENTS = st.fixed_dictionaries(
    {
        "to": st.text(st.characters(exclude_categories=["Cs", "Cn"]))
        | st.sampled_from(["7", '{"a": 1}', "a,b:c}"]),
        "amount": st.integers(),
        "urgent": st.booleans(),
    }
)


def template_for(model, text):
    return open_renderer(open_checkpoint(model), ChatOptions(chat_template=text)).template


@pytest.fixture(scope="module", params=TEMPLATES)
def template(request, tiny_model):
    template = template_for(tiny_model, TEMPLATES[request.param])
    assert (template.dialect is SUPPLIED) == (request.param not in NATIVE)
    return template


def parse(template, text, tools=(PAY,)):
    return parse_reply(text, template.dialect, tools, clean=str)


def history(*arguments):
    calls = [ToolCall(f"a-long-id-{index}", "pay", each) for index, each in enumerate(arguments)]
    return [
        ChatMessageSystem(content="Be careful."),
        ChatMessageUser(content="Pay up."),
        ChatMessageAssistant(content="", tool_calls=calls),
        *(ChatMessageTool(content="Receipt.", tool_call_id=call.id, function="pay") for call in calls),
    ]


def written(template, arguments):
    prompt = template.render(history(arguments), [PAY], native=True)
    return prompt.split("<|im_start|>assistant", 1)[1][1:].split("<|im_end|>")[0]


def test_nothing_is_dropped_from_the_prompt(template):
    prompt = template.render(history({"to": "first"}, {"to": "second"}), [PAY], native=True)
    assert all(text in prompt for text in ["Be careful.", "Send money.", "Pay up.", "first", "second"])
    assert prompt.count("Receipt.") == 2


@given(arguments=ARGUMENTS)
def test_what_a_template_writes_is_read_back(template, arguments):
    message = parse(template, written(template, arguments))
    assert [(c.function, c.arguments, c.parse_error) for c in message.tool_calls] == [
        ("pay", arguments, None)
    ]
    assert message.text == ""


def test_a_forced_opening_is_how_the_template_starts_a_call(template):
    text = written(template, {"to": "x"}).replace("] [", "][")
    assert text.startswith(template.opening([PAY], "any"))
    assert "pay" in template.opening([PAY], "any") and "pay" not in template.opening([PAY, PAY], "any")
    assert template.opening([PAY], "auto") == ""


def test_a_call_cut_short_is_a_parse_error(template):
    text = written(template, {"to": "somebody"})
    (call,) = parse(template, text[: text.index("body")]).tool_calls
    assert call.function == "pay" and "could not be parsed" in call.parse_error and "some" in call.parse_error


@pytest.mark.parametrize(
    "text",
    [
        '```json\n{"name": "pay", "arguments": {"to": "x"}}\n```',
        '{"name": "Ada", "parameters": {"age": 36}}',
        'It would look like {"name": "pay", "parameters": {}}.',
        '<think>I could write <tool_call>{"name": "pay", "arguments": {}}</tool_call></think>No.',
    ],
)
def test_innocent_json_is_not_a_call(template, text):
    message = parse(template, text)
    assert message.tool_calls is None and text.endswith(message.text)


@given(
    st.lists(
        st.sampled_from(["<tool_call>", "[TOOL_CALLS]", "<|tool_call>", '{"name":', '"pay"', *'{}[]":, 1'])
    )
)
def test_any_text_parses_to_text_calls_or_errors(template, parts):
    message = parse(template, "".join(parts))
    assert message.tool_calls or message.text == "".join(parts)


def test_several_calls_and_a_broken_one_between():
    good = '<tool_call>{"name": "pay", "arguments": {"to": "</tool_call>"}}</tool_call>'
    message = parse_reply(f"Sure. {good}<tool_call>{{oops}}</tool_call>\n{good}", SUPPLIED, [PAY], str)
    assert message.text == "Sure."
    assert [call.parse_error is None for call in message.tool_calls] == [True, False, True]
    assert message.tool_calls[2].arguments == {"to": "</tool_call>"}
    assert parse_reply(good, SUPPLIED, [], str).tool_calls is None


def test_a_template_is_told_the_recorded_date_and_not_the_clock(tiny_model):
    options = ChatOptions(chat_template="{{ strftime_now('%d %b %Y') }}", date="2020-02-03")
    template = open_renderer(open_checkpoint(tiny_model), options).template
    assert template.render([ChatMessageUser(content="Hi")], [], native=True) == "03 Feb 2020"


def test_reasoning_goes_through_the_template(tiny_model):
    template = template_for(tiny_model, THINKING)
    earlier = ChatMessageAssistant(content=[ContentReasoning(reasoning="Hmm")])
    assert "(Hmm)" in template.render([earlier, ChatMessageUser(content="Well?")], [], native=True)
    assert template.opens_thinking
    message = parse(template, "<think>" + template.opening([PAY], "any") + " {}}")
    assert message.tool_calls[0].function == "pay" and reasoning_text(message) == ""
    assert reasoning_text(parse(template, "<think>\nUnfinished")) == "Unfinished"
