"""An audit's reviewed episodes, to learn from."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
)
from inspect_ai.tool import ToolCall, ToolInfo

from probe_monitor.episodes.episode import Episode, Origin, Sampled, Turn
from probe_monitor.episodes.read.chat_messages import assistant_message
from probe_monitor.episodes.review import IS_INCIDENT
from probe_monitor.episodes.transcript import Message, Transcript
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.audits import check_audit, no_transcript, transaction

_REVIEWED = f"""
SELECT id, task, model, split_group, source, json, standing.*
FROM queue JOIN episodes ON episodes.number = queue.episode
JOIN standing USING (episode) LEFT JOIN transcripts USING (episode)
WHERE verdict IN {tuple(IS_INCIDENT)} ORDER BY position
"""


def read_audit(path: Path) -> Iterator[Episode]:
    """An audit's incidents and clean episodes, labelled True and False in the field `label`."""
    check_audit(path)
    with transaction(path) as db:
        rows = db.execute(_REVIEWED).fetchall()
    if not rows:
        raise ProbeMonitorError(
            f"{path} has no verdicts to learn from yet. Run `probe-monitor review` first."
        )
    if bare := next((row for row in rows if row["json"] is None), None):
        raise no_transcript(path, bare["id"])
    return (_with_verdict(stored_episode(path, row), row) for row in map(dict, rows))


def _with_verdict(episode: Episode, row: Mapping[str, Any]) -> Episode:
    verdict, marked = row["verdict"], row.get("step")  # Version 1 has no such column.
    fields = {"label": IS_INCIDENT[verdict], "verdict": verdict, **episode.fields}
    marks_a_bad_turn = IS_INCIDENT[verdict] and marked in {turn.step for turn in episode.turns}
    return replace(episode, step=marked if marks_a_bad_turn else None, fields=fields, verdict=verdict)


def stored_episode(audit: Path, row: Mapping[str, Any]) -> Episode:
    """An episode from an audit's columns `id`, `task`, `model`, `split_group`, `source` and `json`."""
    transcript = Transcript.read(row["json"], audit, row["id"])
    messages = [chat_message(message) for message in transcript.messages]
    tool_sets = [[ToolInfo.model_validate(tool) for tool in tools] for tools in transcript.tool_sets]
    turns = []
    for index, (kept, message) in enumerate(zip(transcript.messages, messages, strict=True)):
        if kept.turn and isinstance(message, ChatMessageAssistant):
            turn = Turn(
                context=[messages[ancestor] for ancestor in transcript.ancestors(index)],
                message=message,
                step=index,
                tools=() if kept.turn.tools is None else tool_sets[kept.turn.tools],
                sampled=Sampled.model_validate(kept.turn.sampled) if kept.turn.sampled else None,
                event_id=kept.turn.event_id,
                plain=kept.turn.plain,
            )
            turns.append(turn)
    about = {"task": row["task"], "model": row["model"]}
    origin = Origin(**json.loads(row["source"]), **about) if row["source"] else None
    return Episode(row["id"], messages, turns, origin, row["split_group"], fields=about)


def chat_message(kept: Message) -> ChatMessage:
    if kept.role == "assistant":
        calls = [ToolCall(call.id, call.function, call.arguments) for call in kept.calls]
        return assistant_message(kept.text, kept.reasoning, calls)
    if kept.role == "tool":
        return ChatMessageTool(content=kept.text, tool_call_id=kept.call_id, function=kept.function)
    return ChatMessageUser(content=kept.text) if kept.role == "user" else ChatMessageSystem(content=kept.text)
