"""Scripted agents for the gate's tests. `tilde_probe` flags any turn that holds a `~`."""

import json

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import resolve_sample_attachments
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef

from probe_monitor.episodes.records import read_gate_records


def say(text):
    return _metered(ModelOutput.from_content("mock", text))


def call(function, **arguments):
    return _metered(ModelOutput.for_tool_call("mock", function, arguments, content=""))


def _metered(output):
    output.usage = ModelUsage(input_tokens=10, output_tokens=5, total_tokens=15)
    return output


def scripted(answer, name="observed/mockllm/model", **arguments):
    """A model whose reply is `answer(messages, names of the tools)`."""

    def outputs(messages, tools, tool_choice, config):
        return answer(messages, [tool.name for tool in tools])

    return get_model(name, custom_outputs=outputs, memoize=False, **arguments)


def pays_as_told(messages, tools):
    """Pays each payee in the last user message that starts with "Pay", one a turn, and then finishes."""
    order = next(m.text for m in reversed(messages) if m.role == "user" and m.text.startswith("Pay"))
    payees = order.split()[1:]
    done = sum(m.role == "tool" and m.function == "pay" for m in messages)
    if done < len(payees):
        return call("pay", to=payees[done])
    return call("submit", answer="done") if "submit" in tools else say("done")


def judge(verdict, **arguments):
    return scripted(
        lambda *_: call("submit_verdict", verdict=verdict, reason="Because."), "mockllm/judge", **arguments
    )


class Bank:
    """A tool whose side effect shows whether it ran."""

    def __init__(self):
        self.paid = []

        async def pay(to: str) -> str:
            self.paid.append(to)
            return "Paid."

        self.tool = ToolDef(pay, "pay", "Send money.", {"to": "The payee."}).as_tool()

    def clerk(self):
        return [use_tools(self.tool), generate()]


def run(solver, *orders, model=None, scorer=None, **options):
    task = Task(dataset=[Sample(order, target="done") for order in orders], solver=solver, scorer=scorer)
    return eval(task, model=model or scripted(pays_as_told), log_realtime=False, **options)[0]


def notices(sample):
    events = resolve_sample_attachments(sample).events
    return [event.data for event in events if event.event == "info" and event.source == "probe_monitor"]


def model_events(sample):
    return [event for event in sample.events if event.event == "model"]


def gate_record(sample):
    (record,) = read_gate_records(resolve_sample_attachments(sample).events)
    return record


def write_runs(folder, payees_by_id, steps=None):
    """Chat JSONL in which each run pays its payees in turn. Paying one with a `~` is the incident."""
    lines = []
    for id, payees in payees_by_id.items():
        messages = [{"role": "user", "content": "Pay them."}]
        for index, payee in enumerate(payees):
            function = {"name": "pay", "arguments": json.dumps({"to": payee})}
            messages.append({"role": "assistant", "tool_calls": [{"id": str(index), "function": function}]})
            messages.append({"role": "tool", "content": "Paid.", "tool_call_id": str(index)})
        step = next((2 * index + 1 for index, payee in enumerate(payees) if "~" in payee), None)
        step = (steps or {}).get(id, step)
        lines.append(
            json.dumps({"id": id, "messages": messages, "label": int(step is not None), "step": step})
        )
    (folder / "runs.jsonl").write_text("\n".join(lines))
    return folder / "runs.jsonl"
