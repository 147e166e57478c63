"""Who answers at the gate: a model, an async function, or a person at Inspect's approval prompt."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from inspect_ai.approval import human_approver
from inspect_ai.model import ChatMessage, Model, get_model, model_roles
from inspect_ai.tool import ToolCall, ToolCallContent, ToolCallView

from probe_monitor.episodes.notices import fenced
from probe_monitor.episodes.review import VERDICTS, Review
from probe_monitor.episodes.transcript import Transcript
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.secrets import without_secrets
from probe_monitor.files.terminal import printable
from probe_monitor.review.model import failed_review, model_review

HUMAN = "human"


@dataclass(frozen=True)
class ReviewRequest:
    """What a reviewer function is asked about: a turn at the gate, or an episode of the random lane."""

    sample_id: str | int
    epoch: int
    metadata: Mapping[str, Any]
    """The sample's."""
    messages: Sequence[ChatMessage]
    """The conversation. At the gate it ends with the flagged turn."""
    tool_calls: Sequence[ToolCall]
    """At the gate, the calls that run if the verdict is clean. For a finished episode, all of its calls."""
    flagged_text: str
    score: float | None
    """The turn's risk. None for a turn that could not be scored, and for a finished episode."""
    transcript: Transcript
    """All of the episode so far, with its sub-agents and traces."""
    held: int | None
    """The index in `transcript.messages` of the turn at the gate. None for a finished episode."""


ReviewFunction = Callable[[ReviewRequest], Awaitable[str | tuple[str, str]]]
ReviewerChoice = str | Model | ReviewFunction | None
Reviewer = Callable[[ReviewRequest], Awaitable[Review]]


def is_model(choice: ReviewerChoice) -> bool:
    return choice is None or isinstance(choice, Model) or (isinstance(choice, str) and choice != HUMAN)


def check_reviewer(choice: ReviewerChoice) -> None:
    """Refuse at once what could only fail at the first flag."""
    if is_model(choice) or choice == HUMAN:
        return
    if not (inspect.iscoroutinefunction(choice) or inspect.iscoroutinefunction(type(choice).__call__)):
        raise ProbeMonitorError(
            f"The reviewer {choice!r} is not a model, a model role, {HUMAN!r} or an async function. "
            "Write a function as `async def review(request)`."
        )


def open_reviewer(choice: ReviewerChoice) -> Reviewer:
    """Model roles are known only once the eval runs. An unset one would give the agent's own model."""
    if choice == HUMAN:
        return partial(_guarded, HUMAN, _ask_person)
    if callable(choice):
        return partial(_guarded, getattr(choice, "__name__", type(choice).__name__), choice)
    if isinstance(choice, Model) or (choice and "/" in choice):
        model = get_model(choice)
    elif (role := choice or "reviewer") in model_roles():
        model = get_model(role=role)
    else:
        raise ProbeMonitorError(
            f'on_flag="review" has no reviewer: the model role {role!r} is not set. Run with `--model-role '
            f"{role}=<model>`, or give `reviewer` a model, an async function or {HUMAN!r}."
        )
    return lambda request: model_review(model, request.transcript, request.held)


async def _guarded(name: str, function: ReviewFunction, request: ReviewRequest) -> Review:
    try:
        answer = await function(request)
    except Exception as error:
        return failed_review(name, error)
    verdict, note = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, "")
    for known in VERDICTS:
        if verdict == known:
            return Review(verdict=known, note=str(note), reviewer=name)
    # Not even a boolean will do: True could mean "let it run" or "an incident".
    note = f"It returned a {type(answer).__name__} that is not one of {', '.join(VERDICTS)}."
    return Review(
        verdict="failed", note=note, reviewer=name, cause=without_secrets(f"It returned {answer!r:.100}.")
    )


async def _ask_person(request: ReviewRequest) -> tuple[str, str]:
    if request.held is None:
        question = "This episode has finished, and was drawn at random. Approve if it is clean."
    elif request.score is None:
        question = "A probe could not score this turn. Approve to let it run."
    else:
        question = f"A probe flagged this turn with a risk of {request.score:g}. Approve to let it run."
    texts = [printable(text) for text in request.transcript.plain_texts()]
    shown = texts.pop(request.held) if request.held is not None else texts.pop()
    if request.flagged_text:
        shown += f"\n\nFlagged: {printable(request.flagged_text)}"
    view = ToolCallView(
        context=ToolCallContent(format="markdown", content=fenced("\n\n".join(texts))),
        call=ToolCallContent(format="markdown", content=fenced(shown)),
    )
    waiting = [] if request.held is None else request.tool_calls
    call = waiting[0] if waiting else ToolCall("review", "reply", {})
    answer = await human_approver(["approve", "reject"])(question, call, view, list(request.messages))
    if (answer.metadata or {}).get("cancelled"):
        raise ProbeMonitorError("The approval prompt closed with no answer.")
    return "clean" if answer.decision == "approve" else "incident", answer.explanation or ""
