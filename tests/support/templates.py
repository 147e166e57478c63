"""Small chat templates that write tool calls as each family does, with that family's restrictions."""


def _template(call, result="{{ m.content }}", tools="{{ tools | tojson }}", check="", prompt=""):
    return (
        "{% if tools %}" + tools + "{% endif %}{% for m in messages %}" + check + "<|im_start|>{{ m.role }}:"
        "{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content }}{% endif %}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}<|im_end|>"
        "{% endfor %}<|im_start|>assistant:" + prompt
    )


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_HERMES = "<tool_call>\n" + _JSON + "\n</tool_call>"
_NINE = _refuse("m.role == 'tool' and m.tool_call_id | length != 9")


def _gemma(start, quote, end):
    value = "{% if v is string %}" + quote + "{{ v }}" + quote + "{% else %}{{ v | tojson }}{% endif %}"
    fields = (
        "{% for k, v in f.arguments.items() %}{{ k }}:" + value + "{{ '' if loop.last else ',' }}{% endfor %}"
    )
    return _template(start + "call:{{ f.name }}{{ '{' }}" + fields + "}" + end)


NATIVE = {
    "qwen": _template(_HERMES),
    "qwen-xml": _template(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
        "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "llama": _template(
        _JSON.replace('"arguments"', '"parameters"'), check=_refuse("(m.tool_calls or []) | length > 1")
    ),
    "mistral": _template("[TOOL_CALLS] [" + _JSON + "]", check=_NINE),
    "mistral-args": _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", check=_NINE),
    "gemma4": _gemma("<|tool_call>", '<|"|>', "<tool_call|>"),
    "functiongemma": _gemma("<start_function_call>", "<escape>", "<end_function_call>"),
}
THINKING = _template(
    _HERMES, check="{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}", prompt="<think>\n"
)
STRICT = _template("", tools="", check=_refuse("m.role != ['user', 'assistant'][loop.index0 % 2]"))
"""As in Gemma 2 and 3: no tools, and users and assistants must alternate."""
