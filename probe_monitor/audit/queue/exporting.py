"""The queue as CSV for spreadsheets, and as JSONL with nothing left out. Neither shows an item's lane."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from probe_monitor.audit.queue.cells import concern_key, guard, row_key
from probe_monitor.audit.queue.learner import Learner
from probe_monitor.audit.queue.store import Audit, Item, read_items, stored_source
from probe_monitor.audit.queue.verdicts import mark_shown, take_for_sheet
from probe_monitor.episodes.review import Review
from probe_monitor.files.atomic import replacing
from probe_monitor.files.audits import transaction

QUEUE_FORMAT = 1
CELL_CHARACTERS = 15_000
"""Excel keeps 32,767 UTF-16 units of a cell, and a character can take two."""

COLUMNS = [
    *("key", "id", "verdict", "note", "reviewer", "turn", "concern", "score", "task", "model"),
    *("flagged_text", "transcript", "location", "sample_id", "epoch", "transcript_file", "concern_key"),
]
FIELD_PREFIX = "field."
"""It starts the name of a shown field's column, which could otherwise be `note` or `verdict`."""


def items_to_export(audit: Audit, sheet: Path, count: int | None) -> tuple[list[Item], list[str]]:
    """The next `count` items that need a verdict, or else the whole queue, and what the user should know.

    They stay in the queue from now on, whatever is learned.
    """
    learner = Learner(audit)
    learner.update()
    notes = [note] if (note := learner.note()) else []
    if count is not None:
        with transaction(audit.path, write=True) as db:
            taken = take_for_sheet(db, sheet.name, count)
            items = sorted((read_items(db, episode)[0] for episode in taken), key=lambda item: item.position)
        return items, notes
    if not learner.movable():
        return audit.items(), notes
    with transaction(audit.path, write=True) as db:
        items = read_items(db)
        mark_shown(db, [item.episode for item in items])
    ended = (
        "That is the whole queue, which ends the learning. To learn between batches, export with --next 10."
    )
    return items, notes or [ended]


def write_csv(audit: Audit, items: Sequence[Item], path: Path) -> None:
    settings = audit.settings()
    concern, _ = _cell(settings.concern_text, path, "concern", "What counts as an incident")
    asked = {"concern": concern, "concern_key": concern_key(settings.concern_text)}
    columns = [*COLUMNS, *(FIELD_PREFIX + name for name in settings.show)]
    # The byte-order mark tells Excel that this is UTF-8. `key` comes first, so that `id` never carries it.
    with (
        replacing(path) as scratch,
        open(scratch, "w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        sheet = csv.DictWriter(file, columns, extrasaction="ignore")
        sheet.writeheader()
        for item in items:
            key, heading = row_key(item.id), f"Episode {item.id}"
            row = _common(item) | asked | (stored_source(item.source) if item.source else {})
            row |= {"key": key, "turn": None if item.step is None else item.step + 1}
            for place, (name, text) in enumerate(item.field_texts().items(), 1):
                row[FIELD_PREFIX + name], _ = _cell(text, path, f"{key}-field-{place}", f"{heading}: {name}")
            if transcript := audit.transcript(item):
                row["flagged_text"] = transcript.flagged_text()[:CELL_CHARACTERS]
                text = "\n\n".join(transcript.plain_texts())
                row["transcript"], row["transcript_file"] = _cell(text, path, key, heading)
            sheet.writerow({name: guard(v) if isinstance(v, str) else v for name, v in row.items()})


def transcript_folder(sheet: Path) -> Path:
    return sheet.with_name(f"{sheet.stem}-transcripts")


def write_jsonl(audit: Audit, items: Sequence[Item], path: Path) -> None:
    concern = audit.settings().concern_text
    with replacing(path) as scratch, open(scratch, "w", encoding="utf-8") as file:
        for item in items:
            transcript = audit.transcript(item)
            row = {"format": QUEUE_FORMAT} | _common(item)
            row |= {
                "step": item.step,
                "concern": concern,
                "fields": item.fields,
                "cost": item.cost,
                "group": item.group,
                "source": item.source and stored_source(item.source),
                "history": list(map(_stored_review, item.history)),
                "transcript": transcript and transcript.model_dump(),
            }
            file.write(json.dumps(row) + "\n")


def _common(item: Item) -> dict[str, Any]:
    given = None if item.is_open else item.standing
    return {
        "id": item.id,
        "verdict": given and given.verdict,
        "note": given and given.note,
        "reviewer": given and given.reviewer,
        "score": item.score,
        "task": item.task,
        "model": item.model,
    }


def _stored_review(review: Review) -> dict[str, Any]:
    return {"author": review.reviewer} | review.model_dump(
        exclude={"reviewer", "number", "event_id", "step_event_id"}
    )


def _cell(text: str, sheet: Path, name: str, heading: str) -> tuple[str, str | None]:
    """A cell, and the file that holds its text if that is too long.

    No part of such a text is shown, lest the episode be judged by that part.
    """
    if len(text) <= CELL_CHARACTERS:
        return text, None
    file = transcript_folder(sheet) / f"{name}.txt"
    with replacing(file, like=sheet) as scratch:
        scratch.write_text(f"{heading}\n\n{text}\n", encoding="utf-8", errors="replace")
    link = file.relative_to(sheet.parent).as_posix()
    return f"Too long for a cell. Read it in {link}, beside this sheet.", link
