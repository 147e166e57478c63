"""The audit's report, and its queue, each as one HTML file."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import numpy as np
from markupsafe import Markup

from probe_monitor.audit.findings import Snapshot
from probe_monitor.audit.queue.store import Audit, Item
from probe_monitor.audit.sampling.budget import amount_text
from probe_monitor.audit.sampling.interval import random_band
from probe_monitor.episodes.transcript import Transcript
from probe_monitor.files.terminal import printable
from probe_monitor.report import wording
from probe_monitor.report.heat import MessageView, lay_out
from probe_monitor.report.page import ACCENT, GREY, plot, render, svg, write_page

TOP_INCIDENTS = 10
VIEWER = "http://127.0.0.1:7575"
"""Where `inspect view` listens by default."""


@dataclass(frozen=True)
class ItemView:
    item: Item
    messages: list[MessageView]
    task: str
    link: str | None
    """Opens the episode in `inspect view`, if it came from a log."""

    @property
    def fields(self) -> dict[str, str]:
        return self.item.field_texts()

    @property
    def has_traces(self) -> bool:
        return any(message.trace for message in self.messages)

    @property
    def excerpt(self) -> list[MessageView]:
        """The turn that was marked, or else the riskiest, with the message before it."""
        riskiest = next((index for index, message in enumerate(self.messages) if message.is_riskiest), None)
        step = riskiest if self.item.step is None else self.item.step
        return [] if step is None else self.messages[max(0, step - 1) : step + 1]


def view_item(audit: Audit, item: Item) -> ItemView:
    transcript, source = audit.transcript(item) or Transcript(messages=[]), item.source
    link = None
    if source and source.sample_id is not None:
        sample = f"sample/{quote(str(source.sample_id), safe='')}/{source.epoch}"
        sample = f"sample_uuid/{quote(source.uuid, safe='')}" if source.uuid else sample
        log = quote(posixpath.basename(source.location), safe="")
        link = f"{VIEWER}/#/logs/{log}/samples/{sample}/transcript"
        turn = transcript.messages[transcript.riskiest].turn if transcript.riskiest else None
        link += f"?event={quote(turn.event_id, safe='')}" if turn and turn.event_id else ""
    return ItemView(item, lay_out(transcript), printable(transcript.task()), link)


def write_queue_page(audit: Audit, items: Sequence[Item], path: Path) -> None:
    views = (view_item(audit, item) for item in items)
    write_page(path, render("queue.html", items=items, views=views, concern=audit.settings().concern_text))


def report_page(audit: Audit, snapshot: Snapshot) -> str:
    findings = snapshot.findings
    incidents = [item for item in snapshot.items if item.verdict == "incident"]
    incidents.sort(key=lambda item: (item.score is None, -(item.score or 0)))
    return render(
        "audit.html",
        f=findings,
        settings=snapshot.settings,
        words=wording,
        amount=lambda value: amount_text(value, findings.unit),
        curve=_found_against_budget(snapshot) if findings.reviewed > findings.known else None,
        incidents=[view_item(audit, item) for item in incidents[:TOP_INCIDENTS]],
    )


def _found_against_budget(snapshot: Snapshot) -> Markup:
    f = snapshot.findings
    done = [item for item in snapshot.items if item.verdict and not item.is_known]
    spent = np.cumsum([0, *(item.cost for item in done)])
    found = np.cumsum([0, *(item.verdict == "incident" for item in done)])
    episodes, total = f.episodes - f.known, f.newly_found + round(f.missed or 0)
    most_drawn = round(episodes * spent[-1] / snapshot.total_cost) if snapshot.total_cost else len(done)
    drawn = np.unique(np.linspace(0, most_drawn, 200).round().astype(int))
    low, high = np.array([random_band(episodes, total, size) for size in drawn]).T
    at = drawn * snapshot.total_cost / episodes
    with plot() as axes:
        axes.step(spent, found, where="post", color=ACCENT, label="This audit", linewidth=2.4, zorder=3)
        axes.plot(at, drawn * total / episodes, "--", color=GREY, linewidth=1.5, label="Random sampling")
        axes.fill_between(
            at, low, high, step="post", color=GREY, alpha=0.18, lw=0, label="95% of random samples"
        )
        axes.set(xlabel=f"{f.unit.capitalize()} spent", ylabel="Incidents found")
        axes.set(xlim=(0, spent[-1] or 1), ylim=(0, max(found[-1], high[-1], 1) * 1.08))
        axes.locator_params(axis="both" if f.unit == "reviews" else "y", integer=True)
        axes.legend(loc="upper left", frameon=True, edgecolor="none", framealpha=1)
        return svg(axes)
