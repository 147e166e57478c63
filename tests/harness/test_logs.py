"""Inspect logs as episodes."""

import shutil

import pytest
from inspect_ai import Task, eval
from inspect_ai.agent import as_tool, react
from inspect_ai.dataset import Sample
from inspect_ai.event import ModelEvent, StepEvent, ToolEvent
from inspect_ai.log import read_eval_log, write_eval_log
from inspect_ai.model import ChatMessageUser, CompactionTrim, GenerateConfig
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver

from probe_monitor import ProbeMonitorError
from probe_monitor.episodes.read.inputs import read_episodes
from probe_monitor.episodes.text import turn_text
from probe_monitor.episodes.turns import agent_turns

from support.agents import call, pays_as_told, run, say, scripted


def plain(answer=pays_as_told):
    return scripted(answer, "mockllm/model")


@pytest.mark.parametrize("log_format", ["eval", "json"])
def test_an_episodes_fields_group_and_turns(log_format, bank, tmp_path):
    long = "Pay " + "a" * 300
    samples = [
        Sample(long, id="x", metadata={"incident_step": 1, "incident_span": [2, 5]}),
        Sample("Pay", id=2, metadata={"group": 7}),
    ]
    task = Task(samples, solver=bank.clerk(), scorer=includes(), epochs=2, name="pays")
    eval(task, model=plain(), log_dir=str(tmp_path), log_format=log_format)
    episodes = {episode.id.rsplit(":", 1)[0]: episode for episode in read_episodes([tmp_path])}
    assert {id: episode.group for id, episode in episodes.items()} == {
        "pays:x:1": "pays:x",
        "pays:x:2": "pays:x",
        "pays:2:1": "7",
        "pays:2:2": "7",
    }
    episode = episodes["pays:x:2"]
    assert (episode.step, episode.span, episode.origin.epoch) == (1, (2, 5), 2)
    assert {"includes", "model", "task"} <= episode.fields.keys()
    assert [(turn.step, turn.context[0].text) for turn in episode.turns] == [(1, long), (3, long)]


def test_a_sub_agents_turns_come_with_its_own_context(bank):
    def answer(messages, tools):
        if "clerk" in tools:
            return (
                call("submit", answer="ok") if messages[-1].role == "tool" else call("clerk", input="Pay ann")
            )
        return pays_as_told(messages, tools)

    parent = react(tools=[as_tool(react(name="clerk", description="Pays.", tools=[bank.tool]))])
    (episode,) = read_episodes([run(parent, "Go", model=plain(answer)).location])
    assert [(turn.step, turn.context[1].text) for turn in episode.turns] == [
        (2, "Go"),
        (None, "Pay ann"),
        (None, "Pay ann"),
        (4, "Go"),
    ]


def test_a_compacted_turn_is_read_as_the_agent_saw_it(bank):
    replies = iter([*(call("pay", to=name * 200) for name in "abcdef"), call("submit", answer="ok")])
    model = plain(lambda *_: next(replies).model_copy(update={"usage": None}))

    async def count(text):
        return len(text) // 4

    model.api.count_text_tokens = count
    agent = react(tools=[bank.tool], prompt=None, compaction=CompactionTrim(threshold=400, preserve=0.4))
    log = run(agent, "Go", model=model)
    (episode,) = read_episodes([log.location])
    assert len(episode.turns) == 7, log.error
    assert len(episode.turns[-1].context) < episode.turns[-1].step


def test_an_old_log_with_steps_nested_events_and_no_ids():
    def event(text):
        output = say(text)
        output.message.id = None
        fields = {"tools": [], "tool_choice": "none", "config": GenerateConfig()}
        return ModelEvent(model="old", input=[ChatMessageUser(content="Go")], output=output, **fields)

    handoff = ToolEvent(id="1", function="transfer", arguments={}, agent="sub", events=[event("sub-agent")])
    search = ToolEvent(id="2", function="search", arguments={}, events=[event("summary")])
    grading = StepEvent(action="begin", type="scorer", name="grade")
    events = [event("first"), handoff, search, grading, event("grade")]
    turns = agent_turns([ChatMessageUser(content="Go"), say("first").message], events)
    assert [(turn_text(turn.message), turn.step) for turn in turns] == [("first", 1), ("sub-agent", None)]


def test_a_copy_does_not_count_twice_and_another_run_does(tmp_path):
    first, _ = (run(generate(), "Pay", model=plain(), log_dir=str(tmp_path)) for _ in range(2))
    shutil.copy(first.location, first.location.replace(".eval", "-scored.eval"))
    assert (
        len({episode.id for episode in read_episodes([tmp_path])})
        == len(list(read_episodes([tmp_path])))
        == 2
    )


def test_a_url_is_read(tmp_path):
    run(generate(), "Pay", model=plain(), log_dir=str(tmp_path))
    assert len(list(read_episodes([tmp_path.as_uri()]))) == 1


def test_a_running_log_gives_the_samples_written_so_far(tmp_path):
    @solver
    def copies_the_log():
        async def solve(state, generate):
            if state.sample_id == 3:
                shutil.copy(next((tmp_path / "logs").glob("*.eval")), tmp_path / "running.eval")
            return await generate(state)

        return solve

    options = {"log_dir": str(tmp_path / "logs"), "log_buffer": 1, "max_samples": 1}
    run(copies_the_log(), "Pay", "Pay", "Pay", model=plain(), **options)
    assert read_eval_log(tmp_path / "running.eval", header_only=True).status == "started"
    assert [episode.origin.sample_id for episode in read_episodes([tmp_path / "running.eval"])] in (
        [1],
        [1, 2],
    )


@pytest.mark.parametrize("name", ["cut.eval", "cut.json"])
def test_a_truncated_log_is_named(name, tmp_path):
    write_eval_log(run(generate(), "Pay", model=plain()), tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-700])
    with pytest.raises(ProbeMonitorError, match=f"Cannot read the Inspect log .*{name}"):
        list(read_episodes([tmp_path / name]))


def test_a_folder_with_no_logs_is_an_error(tmp_path):
    with pytest.raises(ProbeMonitorError, match="holds no Inspect logs"):
        list(read_episodes([tmp_path]))
