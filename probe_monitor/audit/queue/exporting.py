"""The queue as CSV for spreadsheets, and as JSONL with nothing left out. Neither shows an item's lane."""

import csv
import json
from pathlib import Path
from typing import Any

from probe_monitor.audit.queue.cells import guard, row_key
from probe_monitor.audit.queue.store import Audit, Item, stored_source
from probe_monitor.episodes.review import Review
from probe_monitor.files.atomic import replacing

QUEUE_FORMAT = 1
CELL_CHARACTERS = 15_000
"""Excel keeps 32,767 UTF-16 units of a cell, and a character can take two."""

COLUMNS = [
    *("key", "id", "verdict", "note", "reviewer", "score", "task", "model"),
    *("flagged_text", "transcript", "location", "sample_id", "epoch", "transcript_file"),
]


def write_csv(audit: Audit, path: Path) -> None:
    # The byte-order mark tells Excel that this is UTF-8. `key` comes first, so that `id` never carries it.
    with (
        replacing(path) as scratch,
        open(scratch, "w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        sheet = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
        sheet.writeheader()
        for item in audit.items():
            row = (
                _common(item)
                | {"key": row_key(item.id)}
                | (stored_source(item.source) if item.source else {})
            )
            if transcript := audit.transcript(item):
                row["flagged_text"] = transcript.flagged_text()[:CELL_CHARACTERS]
                row |= _transcript_cells(item, "\n\n".join(transcript.plain_texts()), path)
            sheet.writerow({name: guard(v) if isinstance(v, str) else v for name, v in row.items()})


def transcript_folder(sheet: Path) -> Path:
    return sheet.with_name(f"{sheet.stem}-transcripts")


def write_jsonl(audit: Audit, path: Path) -> None:
    with replacing(path) as scratch, open(scratch, "w", encoding="utf-8") as file:
        for item in audit.items():
            transcript = audit.transcript(item)
            row = {"format": QUEUE_FORMAT} | _common(item)
            row |= {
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
    return {"author": review.reviewer} | review.model_dump(exclude={"reviewer", "number", "event_id"})


def _transcript_cells(item: Item, text: str, sheet: Path) -> dict[str, str]:
    """A transcript too long for a cell goes into a file. No part is shown, lest it be judged by that part."""
    if len(text) <= CELL_CHARACTERS:
        return {"transcript": text}
    file = transcript_folder(sheet) / f"{row_key(item.id)}.txt"
    with replacing(file, like=sheet) as scratch:
        scratch.write_text(f"Episode {item.id}\n\n{text}\n", encoding="utf-8", errors="replace")
    link = file.relative_to(sheet.parent).as_posix()
    return {
        "transcript": f"Too long for a cell. Read it in {link}, beside this sheet.",
        "transcript_file": link,
    }
