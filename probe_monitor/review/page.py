"""What the review page can do to an audit, and what it is shown in return."""

import posixpath
import shlex
import sqlite3
from typing import Any

from pydantic import BaseModel, Field

from probe_monitor.audit.queue.learner import Learner
from probe_monitor.audit.queue.store import Audit, read_items, read_settings, read_steps
from probe_monitor.audit.queue.verdicts import add_review, claim, next_open, withdraw_last
from probe_monitor.episodes.review import VERDICTS, Review, Verdict
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.audits import transaction
from probe_monitor.report.audit_page import view_item
from probe_monitor.report.page import render

MAX_NOTE = 10_000
_LISTED = 150
"""How many items the side list shows on either side of the open one."""


class Visit(BaseModel):
    reviewer: str = Field(min_length=1, max_length=200)
    tab: str = Field(min_length=1, max_length=200)
    """Tells apart the pages that are open, even those of one reviewer."""
    position: int | None = Field(None, ge=0, lt=2**62)


class Judgement(Visit):
    episode: int = Field(ge=0, lt=2**62)
    verdict: Verdict
    note: str = Field("", max_length=MAX_NOTE)
    step: int | None = None
    seen: int | None
    """The number of the verdict that the page was showing, if any."""


class Desk:
    """Each action is on disk before its answer is given. The answer is the page's whole new state."""

    def __init__(self, audit: Audit) -> None:
        self.audit = audit
        self._learner = Learner(audit)
        self._learner.update()

    def note(self) -> str | None:
        return self._learner.note()

    def open(self, visit: Visit) -> dict[str, Any]:
        """Go to a position, or else to the first item that needs a verdict."""
        with transaction(self.audit.path, write=True) as db:
            row = db.execute("SELECT episode FROM queue WHERE position = ?", [visit.position]).fetchone()
            state = _state(db, visit, row["episode"] if row else next_open(db, visit.tab))
        return self._shown(state)

    def judge(self, given: Judgement) -> dict[str, Any]:
        """Record a verdict and move on, unless someone else's has come in since the page showed the item."""
        with transaction(self.audit.path, write=True) as db:
            item = next(iter(read_items(db, given.episode)), None)
            if item is None:
                raise ProbeMonitorError("That episode is not in the queue. Reload the page.")
            if given.step is not None and given.step not in read_steps(db, item.episode):
                raise ProbeMonitorError(
                    "The marked message is not one of the agent's turns. Reload the page."
                )
            held = None if item.is_open else item.standing
            if held and held.number != given.seen and held.verdict != given.verdict:
                notice = (
                    f"Not saved: {held.reviewer} has just marked this {held.verdict}. "
                    "Choose again to overrule."
                )
                refused = _state(db, given, item.episode) | {
                    "notice": notice,
                    "note": given.note,
                    "step": given.step,
                }
            else:
                refused = None
                step = None if given.verdict == "clean" else given.step
                review = Review(verdict=given.verdict, note=given.note, reviewer=given.reviewer, step=step)
                add_review(db, item.episode, review, "page")
        if refused:
            return self._shown(refused)
        self._learner.after_verdict()
        with transaction(self.audit.path, write=True) as db:
            state = _state(db, given, next_open(db, given.tab, item.position))
        return self._shown(state | {"status": f"Saved item {item.position + 1:,} as {given.verdict}."})

    def undo(self, visit: Visit) -> dict[str, Any]:
        with transaction(self.audit.path, write=True) as db:
            undone = withdraw_last(db, visit.reviewer)
            state = _state(db, visit, undone["episode"]) if undone else None
        if state is None or undone is None:
            return self.open(visit) | {"status": "You have no verdict to undo."}
        return self._shown(state | {"status": "Undone.", "note": undone["note"], "step": undone["step"]})

    def _shown(self, state: dict[str, Any]) -> dict[str, Any]:
        item = state.pop("item")
        view = view_item(self.audit, item) if item else None
        folder = (
            posixpath.dirname(self.audit.locate(item.source.location)) or "."
            if item and item.source
            else None
        )
        html = render(
            "review_item.html", view=view, log_folder=folder and shlex.quote(folder), counts=state["counts"]
        )
        return state | {"html": html}


def _state(db: sqlite3.Connection, visit: Visit, episode: int | None) -> dict[str, Any]:
    item = None if episode is None else read_items(db, episode)[0]
    shared = item is not None and not claim(db, item.episode, visit.tab) and item.is_open
    held = item.standing if item and not item.is_open else None
    joined = "FROM queue LEFT JOIN (SELECT episode, verdict FROM standing LIMIT -1) USING (episode)"
    counts = dict.fromkeys([*VERDICTS, "failed", "pending"], 0)
    counts |= dict(
        db.execute(f"SELECT coalesce(verdict, 'pending'), count(*) {joined} GROUP BY 1").fetchall()
    )
    # Where a learner replaces items, those that never change would show as the random lane.
    listed = db.execute(
        f"SELECT position, verdict, iif(:blind AND shown IS NULL AND verdict IS NULL, '', id) AS id {joined} "
        "JOIN episodes ON number = episode "
        "WHERE abs(position - :position) <= :listed ORDER BY position",
        {"blind": read_settings(db).learns, "position": item.position if item else 0, "listed": _LISTED},
    )
    return {
        "item": item,
        "episode": item.episode if item else None,
        "position": item.position if item else None,
        "seen": held.number if held else None,
        "verdict": held.verdict if held else None,
        "note": held.note if held and held.reviewer == visit.reviewer else "",
        "step": held.step if held else None,
        "notice": "Another reviewer has this item open." if shared else "",
        "status": "",
        "counts": counts,
        "list": [dict(row) for row in listed],
    }
