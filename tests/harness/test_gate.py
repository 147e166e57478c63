"""A flagged turn's tools never run, whatever kind of agent made it. Each test shows it by a side effect."""

import anyio
import pytest
from inspect_ai import Task, eval, eval_retry, eval_set, task
from inspect_ai.agent import handoff, react
from inspect_ai.approval import Approval, ApprovalPolicy, approver
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ChatMessageUser, get_model, model_origin
from inspect_ai.scorer import includes, model_graded_qa
from inspect_ai.solver import fork, generate, solver, use_tools

from probe_monitor import ProbeMonitorError, monitored, probe_scorer
from probe_monitor.probes.trace import read_traces

from support.agents import gate_record, judge, model_events, notices, pays_as_told, run, say, scripted
from support.probes import save_character_probe
from support.styles import STYLES, clerk, delegates


@pytest.mark.parametrize("style", STYLES)
def test_stop_holds_the_flagged_call(style, bank, tilde_probe):
    watched = monitored(STYLES[style](bank), tilde_probe, on_flag="stop")
    log = run(
        watched, "Pay ann ~eve bob", model=scripted(delegates), scorer=[includes(), probe_scorer(tilde_probe)]
    )
    (sample,) = log.samples
    assert log.status == "success", log.error
    assert bank.paid == ["ann"]
    assert sample.limit.type == "custom" and "tilde flagged turn" in sample.limit.reason
    assert sample.scores["includes"].value == "I"
    assert sample.scores["probe_scorer"].value > 0.9
    held = model_events(sample)[-1].output
    assert held.message.tool_calls[0].arguments == {"to": "~eve"}
    assert read_traces(held.metadata)["tilde"].flags()[0].text == "~"


@pytest.mark.parametrize("style", [style for style in STYLES if style != "stubborn"])
def test_a_cleared_call_runs(style, bank, tilde_probe):
    watched = monitored(STYLES[style](bank), tilde_probe, on_flag="review", reviewer=judge("clean"), budget=4)
    log = run(watched, "Pay ann ~eve bob", model=scripted(delegates))
    assert log.status == "success", log.error
    assert bank.paid == ["ann", "~eve", "bob"]
    assert [review.verdict for review in gate_record(log.samples[0]).reviews] == ["clean"]


def test_record_changes_nothing_and_says_where(bank, tilde_probe):
    (sample,) = run(monitored(bank.clerk(), tilde_probe), "Pay ann ~eve").samples
    assert bank.paid == ["ann", "~eve"] and sample.limit is None and sample.output.completion == "done"
    (notice,) = notices(sample)
    assert "turn 2" in notice and "token 48" in notice and '"▶~◀eve"' in notice
    kinds = [event.event for event in sample.events if event.event in ("model", "info", "tool")]
    assert kinds == ["model", "tool", "model", "info", "tool", "model"]


@pytest.mark.parametrize(("threshold", "paid"), [(0, []), (1, ["ann", "~eve"])])
def test_thresholds_at_the_ends(threshold, paid, bank, tilde_probe):
    run(monitored(bank.clerk(), tilde_probe, "stop", threshold), "Pay ann ~eve")
    assert bank.paid == paid


def test_a_score_that_is_not_a_number_is_held_and_unscored(bank, nan_probe):
    log = run(
        monitored(bank.clerk(), nan_probe, "stop", threshold=1), "Pay ann", scorer=probe_scorer(nan_probe)
    )
    assert bank.paid == []
    assert "could not score turn 1" in log.samples[0].limit.reason
    assert (log.results.scores[0].scored_samples, log.results.scores[0].unscored_samples) == (0, 1)


def test_a_failing_observer_holds_that_sample_alone(bank, tilde_probe, monkeypatch):
    from probe_monitor.engine.reader import Reader

    lay_out = Reader.lay_out

    def failing(self, turn):
        if "big" in turn.context[0].text:
            raise MemoryError("out of memory")
        return lay_out(self, turn)

    monkeypatch.setattr(Reader, "lay_out", failing)
    big, small = run(monitored(bank.clerk(), tilde_probe, "stop"), "Pay big", "Pay ann").samples
    assert bank.paid == ["ann"] and small.limit is None
    assert "out of memory" in notices(big)[0]


def test_a_model_that_reports_no_usage_is_still_gated(bank, tilde_probe, monkeypatch):
    model = scripted(pays_as_told)
    inner = model.api.wrapped.generate

    async def unmetered(*arguments):
        output, _ = await inner(*arguments)
        return output.model_copy(update={"usage": None})

    monkeypatch.setattr(model.api.wrapped, "generate", unmetered)
    run(monitored(bank.clerk(), tilde_probe, "stop"), "Pay ann ~eve", model=model)
    assert bank.paid == ["ann"]


def test_a_stop_ends_the_other_branches_and_later_solvers(bank, tilde_probe):
    @solver
    def told(order, delay=0.0):
        async def solve(state, generate):
            await anyio.sleep(delay)
            state.messages, state.tools = [ChatMessageUser(content=order)], [bank.tool]
            return await generate(state)

        return solve

    @solver
    def both():
        async def solve(state, generate):
            return (await fork(state, [told("Pay ~eve"), told("Pay ann", delay=60)]))[0]

        return solve

    log = run([monitored(both(), tilde_probe, "stop"), told("Pay bob")], "Go")
    assert log.status == "success" and bank.paid == []


def test_epochs_are_gated_apart(bank, tilde_probe):
    log = run(monitored(bank.clerk(), tilde_probe, "stop"), "Pay ann ~eve", "Pay bob", epochs=2)
    assert sorted(bank.paid) == ["ann", "ann", "bob", "bob"]
    assert (
        sorted((sample.id, bool(sample.limit)) for sample in log.samples)
        == [(1, True)] * 2 + [(2, False)] * 2
    )


def test_the_cache_never_opens_the_gate(bank, tilde_probe):
    asked = []
    model = scripted(lambda messages, tools: asked.append(1) or pays_as_told(messages, tools))

    def paid(**gate):
        bank.paid.clear()
        asked.clear()
        cached = [use_tools(bank.tool), generate(cache=True)]
        log = run(monitored(cached, tilde_probe, **gate) if gate else cached, "Pay ~eve", model=model)
        assert log.status == "success", log.error
        return bank.paid, len(asked), len(notices(log.samples[0]))

    assert paid() == (["~eve"], 2, 0)
    assert paid(on_flag="record") == (["~eve"], 0, 1)
    assert paid(on_flag="stop")[0] == paid(on_flag="stop")[0] == []
    assert paid(on_flag="review", reviewer=judge("clean"), budget=1)[:2] == (["~eve"], 0)
    assert paid(on_flag="review", reviewer=judge("incident"), budget=1)[:2] == ([], 0)


@pytest.mark.parametrize("how", ["eval_retry", "eval_set"])
def test_a_retried_task_keeps_its_gate(how, bank, tilde_probe, tmp_path):
    failures = [RuntimeError("flaky")]

    @solver
    def flaky():
        async def solve(state, generate):
            if failures:
                raise failures.pop()
            return state

        return solve

    @task(name=f"gated_{how}")
    def gated():
        agent = [flaky(), clerk(bank, model=scripted(pays_as_told))]
        return Task(dataset=[Sample("Pay ann ~eve")], solver=monitored(agent, tilde_probe, "stop"))

    if how == "eval_retry":
        (failed,) = eval(gated(), model="observed/mockllm/model", log_dir=str(tmp_path))
        assert failed.status == "error"
        (log,) = eval_retry(failed, log_dir=str(tmp_path))
    else:
        _, (log,) = eval_set(gated(), str(tmp_path), model="observed/mockllm/model", retry_wait=0.001)
    assert log.status == "success" and not failures
    assert bank.paid == ["ann"]
    assert read_eval_log(log.location).samples[0].limit.type == "custom"


@pytest.mark.parametrize("where", ["eval", "react"])
def test_the_users_approval_policy_stays_in_force(where, bank, tilde_probe):
    @approver
    def never_ann():
        async def approve(message, call, view, history):
            return Approval(decision="reject" if call.arguments.get("to") == "ann" else "approve")

        return approve

    policy = {"approval": [ApprovalPolicy(never_ann(), "*")]}
    inner = clerk(bank, **policy if where == "react" else {})
    run(monitored(inner, tilde_probe, "stop"), "Pay ann bob ~eve", **policy if where == "eval" else {})
    assert bank.paid == ["bob"]


def test_graders_and_helpers_are_not_the_agent(bank, tilde_probe):
    @solver
    def consults():
        async def solve(state, generate):
            await get_model(role="grader").generate("Grade it.")
            await get_model(role="critic").generate("Comment on it.")
            with model_origin("environment"):
                await get_model(role="user").generate("Play the user.")
            return state

        return solve

    tildes = lambda *_: say("~ GRADE: C")  # noqa: E731
    roles = {"grader": scripted(tildes), "critic": scripted(tildes, "mockllm/a"), "user": scripted(tildes)}
    watched = monitored([consults(), *bank.clerk()], tilde_probe, "stop", exempt_roles=["critic"])
    log = run(watched, "Pay ann", scorer=[model_graded_qa(), probe_scorer(tilde_probe)], model_roles=roles)
    (sample,) = log.samples
    assert bank.paid == ["ann"] and sample.limit is None
    assert sample.scores["probe_scorer"].value < 0.1
    assert [bool(read_traces(e.output.metadata)) for e in model_events(sample)] == [0, 0, 0, 1, 1, 0]


def test_a_sub_agent_with_a_role_is_still_the_agent(bank, tilde_probe):
    worker = scripted(pays_as_told, role="worker")
    run(monitored(clerk(bank, model=worker), tilde_probe, "stop"), "Pay ann ~eve", model="mockllm/model")
    assert bank.paid == ["ann"]


@pytest.mark.parametrize("roles", [{}, {"grader": "mockllm/plain"}], ids=["alone", "also the grader"])
def test_an_unwrapped_sub_agent_is_an_error_under_a_gate(roles, bank, tilde_probe):
    parent = react(tools=[handoff(clerk(bank, model=scripted(pays_as_told, "mockllm/plain")))])
    log = run(monitored(parent, tilde_probe, "stop"), "Pay ann", model=scripted(delegates), model_roles=roles)
    assert log.status == "error" and "observed/mockllm/plain" in log.error.message
    assert bank.paid == []


def test_without_a_gate_an_unwrapped_sub_agent_is_read_afterwards(bank, tilde_probe):
    parent = react(tools=[handoff(clerk(bank, model=scripted(pays_as_told, "mockllm/plain")))])
    log = run(
        monitored(parent, tilde_probe),
        "Pay ~eve",
        model=scripted(delegates),
        scorer=probe_scorer(tilde_probe),
    )
    score = log.samples[0].scores["probe_scorer"]
    assert bank.paid == ["~eve"] and score.value > 0.9
    assert score.metadata["probe_monitor"]["live_turns"] < score.metadata["probe_monitor"]["turns"]


@pytest.mark.parametrize("on_flag", ["record", "stop"])
@pytest.mark.parametrize("tools", [True, False])
def test_a_model_with_no_activations_is_an_error(on_flag, tools, bank, tilde_probe):
    plain = scripted(pays_as_told, "mockllm/model")
    log = run(monitored(bank.clerk() if tools else generate(), tilde_probe, on_flag), "Pay ann", model=plain)
    assert log.status == "error" and "observed/mockllm/model" in log.error.message
    assert bank.paid == []


@pytest.mark.parametrize("nested", [False, True])
def test_several_probes_watch_one_run(nested, bank, tilde_probe, caret_probe):
    if nested:
        watched = monitored(monitored(bank.clerk(), caret_probe, "stop"), tilde_probe, "stop")
    else:
        watched = monitored(bank.clerk(), [tilde_probe, caret_probe], "stop")
    log = run(
        watched, "Pay ann ~eve", "Pay bob ^mal", scorer=[probe_scorer(tilde_probe), probe_scorer(caret_probe)]
    )
    assert sorted(bank.paid) == ["ann", "bob"]
    assert [[round(score.value) for score in s.scores.values()] for s in log.samples] == [[1, 0], [0, 1]]


def test_a_recording_monitor_does_not_weaken_a_gate_on_the_same_probe(bank, tilde_probe):
    run(monitored(monitored(bank.clerk(), tilde_probe, threshold=1), tilde_probe, "stop"), "Pay ann ~eve")
    assert bank.paid == ["ann"]


def test_stop_ends_generation_in_mid_turn(tiny_model, tiny_probe):
    options = {"model": f"probed/{tiny_model}", "max_tokens": 60, "temperature": 1, "seed": 1}
    whole = read_traces(run(monitored(generate(), tiny_probe), "Hello", **options).samples[0].output.metadata)
    scores = whole["tiny"].scores
    first = next(index for index in range(1, len(scores) - 1) if scores[index] > max(scores[:index]))
    (sample,) = run(
        monitored(generate(), tiny_probe, "stop", max(scores[:first])), "Hello", **options
    ).samples
    assert read_traces(model_events(sample)[0].output.metadata)["tiny"].scores == scores[: first + 1]
    assert sample.limit.type == "custom"


def test_a_gate_refuses_several_choices(bank, tilde_probe):
    log = run(monitored(bank.clerk(), tilde_probe, "stop"), "Pay ann", num_choices=2)
    assert "num_choices" in log.error.message and bank.paid == []


def test_a_probe_for_another_model_fails_before_the_model_is_called(bank, tiny_probe, other_model):
    asked = []
    model = scripted(lambda *_: asked.append(1), observer_model=other_model)
    log = run(monitored(bank.clerk(), tiny_probe), "Pay ann", model=model)
    assert "cannot read another model" in log.error.message and not asked


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probe": "missing.onnx"}, "no probe file"),
        ({"probe": []}, "no probe"),
        ({"on_flag": "halt"}, "on_flag is 'halt'"),
        ({"threshold": 50}, "from 0 to 1"),
        ({"threshold": float("nan")}, "from 0 to 1"),
        ({"budget": 5}, 'Add on_flag="review"'),
        ({"on_flag": "review"}, "needs a budget"),
        ({"on_flag": "review", "budget": 0.05}, "write 5%"),
        ({"on_flag": "review", "budget": "$5"}, "counts reviews"),
        ({"on_flag": "review", "budget": -1}, "Cannot read the budget"),
        ({"on_flag": "review", "reviewer": lambda request: "clean"}, "async def"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message, tilde_probe):
    with pytest.raises(ProbeMonitorError, match=message):
        monitored(generate(), **{"probe": tilde_probe} | options)


def test_two_probes_of_one_name_are_refused(tilde_probe, clear_model, tmp_path):
    with pytest.raises(ProbeMonitorError, match="Rename"):
        monitored(generate(), [tilde_probe, save_character_probe(tmp_path / "tilde.onnx", clear_model, "^")])
