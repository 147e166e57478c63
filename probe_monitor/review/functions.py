"""A reviewer function: what it is asked, and what its answer means. It is the same live and in an audit."""

import importlib.util
import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inspect_ai.model import ChatMessage
from inspect_ai.tool import ToolCall

from probe_monitor.episodes.review import DEFAULT_CONCERN, VERDICTS, Review
from probe_monitor.episodes.transcript import Transcript
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.secrets import without_secrets
from probe_monitor.review.model import failed_review


@dataclass(frozen=True)
class ReviewRequest:
    """What a reviewer function is asked about: a turn at the gate, or a finished episode."""

    sample_id: str | int
    """For an audit's episode that is not from an Inspect log, its id."""
    epoch: int
    metadata: Mapping[str, Any]
    """The sample's. In an audit, the fields that `--show` named."""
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
    concern: str = DEFAULT_CONCERN
    """What counts as an incident."""


ReviewFunction = Callable[[ReviewRequest], Awaitable[str | tuple[str, str] | tuple[str, str, int | None]]]
"""It gives a verdict, then a note, then the index in `transcript.messages` of the turn that went wrong."""


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def function_name(function: ReviewFunction) -> str:
    return getattr(function, "__name__", type(function).__name__)


async def function_review(name: str, function: ReviewFunction, request: ReviewRequest) -> Review:
    """An error, or any answer but a verdict, is `failed`."""
    try:
        answer: Any = await function(request)
    except Exception as error:
        return failed_review(name, error)
    match answer:
        case (verdict, note, step):
            pass
        case (verdict, note):
            step = None
        case _:
            verdict, note, step = answer, "", None
    for known in VERDICTS:
        if verdict == known:
            return request.transcript.marked(Review(verdict=known, note=str(note), reviewer=name), step)
    # Not even a boolean will do: True could mean "let it run" or "an incident".
    note = f"It returned a {type(answer).__name__} that is not one of {', '.join(VERDICTS)}."
    return Review(
        verdict="failed", note=note, reviewer=name, cause=without_secrets(f"It returned {answer!r:.100}.")
    )


def load_function(reference: str) -> ReviewFunction:
    """The function that `file.py@name` names. The file may import those beside it, as a script may."""
    file, _, name = reference.rpartition("@")
    path = Path(file).expanduser()
    spec = importlib.util.spec_from_file_location(f"reviewer_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ProbeMonitorError(f"{reference!r} does not name a function. Write it as file.py@name.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ProbeMonitorError(f"Cannot load {file}: {type(error).__name__}: {error}") from error
    functions = {key: value for key, value in vars(module).items() if is_async(value)}
    if name not in functions:
        fix = f"Choose from: {', '.join(functions)}." if functions else f"Write `async def {name}(request)`."
        raise ProbeMonitorError(f"{file} has no async function {name!r}. {fix}")
    return functions[name]
