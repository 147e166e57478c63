"""The queue as CSV for spreadsheets, and as JSONL with nothing left out. Neither shows an item's lane."""

import csv
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from probe_monitor.audit.cells import guard, row_key
from probe_monitor.audit.store import Audit, Item
from probe_monitor.audit.transcript import Transcript
from probe_monitor.files.atomic import replacing

QUEUE_FORMAT = 1
CELL_CHARACTERS = 15_000
"""Excel keeps 32,767 UTF-16 units of a cell, and a character can take two."""

_COLUMNS = [
    *("key", "id", "verdict", "note", "reviewer", "score", "task", "model"),
    *("flagged_text", "transcript", "location", "sample_id", "epoch"),
]


def write_csv(audit: Audit, path: Path) -> None:
    # The byte-order mark tells Excel that this is UTF-8. `key` comes first, so that `id` never carries it.
    with (
        replacing(path) as scratch,
        open(scratch, "w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        sheet = csv.DictWriter(file, _COLUMNS, extrasaction="ignore")
        sheet.writeheader()
        for item in audit.items():
            row = _common(item) | {"key": row_key(item.id)} | (asdict(item.source) if item.source else {})
            if transcript := audit.transcript(item):
                row["flagged_text"] = transcript.flagged_text()[:CELL_CHARACTERS]
                row["transcript"] = _one_cell(transcript)
            sheet.writerow({name: guard(v) if isinstance(v, str) else v for name, v in row.items()})


def write_jsonl(audit: Audit, path: Path) -> None:
    with replacing(path) as scratch, open(scratch, "w", encoding="utf-8") as file:
        for item in audit.items():
            transcript = audit.transcript(item)
            row = {"format": QUEUE_FORMAT} | _common(item)
            row |= {
                "cost": item.cost,
                "group": item.group,
                "source": item.source and asdict(item.source),
                "history": [
                    {
                        name: value
                        for name, value in asdict(given).items()
                        if name not in ("number", "episode")
                    }
                    for given in item.history
                ],
                "transcript": transcript and transcript.model_dump(),
            }
            file.write(json.dumps(row) + "\n")


def _common(item: Item) -> dict[str, Any]:
    given = None if item.is_open else item.standing
    return {
        "id": item.id,
        "verdict": given and given.verdict,
        "note": given and given.note,
        "reviewer": given and given.author,
        "score": item.score,
        "task": item.task,
        "model": item.model,
    }


def _one_cell(transcript: Transcript) -> str:
    """The transcript, or if it is too long, its start and the part around its riskiest turn."""
    texts = list(transcript.plain_texts())
    whole = "\n\n".join(texts)
    if len(whole) <= CELL_CHARACTERS:
        return whole
    head, room = CELL_CHARACTERS // 5, CELL_CHARACTERS * 4 // 5
    riskiest = transcript.riskiest
    middle = len(whole) if riskiest is None else len("\n\n".join(texts[:riskiest]))
    start = max(head, min(middle - room // 2, len(whole) - room))
    gap = "\n\n[Cut to fit a cell. The review page and the HTML export show everything.]\n\n"
    return (
        whole[:head] + gap * (start > head) + whole[start : start + room] + gap * (start + room < len(whole))
    )
