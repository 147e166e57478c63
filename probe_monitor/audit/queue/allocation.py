"""From scored episodes and a budget to an audit on disk, new or topped up."""

import json
import math
import os
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from probe_monitor.audit.queue.costs import natural_unit, review_costs
from probe_monitor.audit.queue.schema import SCHEMA
from probe_monitor.audit.queue.store import (
    Audit,
    Item,
    ProbeNote,
    Round,
    Settings,
    read_settings,
    stored_source,
)
from probe_monitor.audit.queue.verdicts import add_review
from probe_monitor.audit.sampling.budget import Budget, Unit, amount_text
from probe_monitor.audit.sampling.design import LiveLanes
from probe_monitor.audit.sampling.plan import AuditPlan, make_design
from probe_monitor.audit.sampling.strategies import DEFAULT
from probe_monitor.episodes.episode import Episode, Origin
from probe_monitor.episodes.gate import GateOutcome
from probe_monitor.episodes.population import Population
from probe_monitor.episodes.review import now
from probe_monitor.episodes.transcript import Transcript
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.atomic import replacing
from probe_monitor.files.audits import is_audit, transaction
from probe_monitor.files.locations import is_missing, is_url


@dataclass(frozen=True)
class AllocationRequest:
    """What the user asked for. Whatever is None is the existing audit's, or else the default."""

    budget: Budget
    seed: int | None = None
    strategy: str | None = None
    price: float | None = None


@dataclass(frozen=True)
class Allocation:
    population: Population
    plan: AuditPlan
    settings: Settings
    before: Settings | None
    """The settings of the audit that this tops up."""
    earlier: frozenset[int]
    """The episodes that its queue already holds."""

    @property
    def added(self) -> list[int]:
        return [index for index in self.plan.selected if index not in self.earlier]


@dataclass(frozen=True)
class Saved:
    mended: int
    """Items of an earlier round that gained their transcript."""
    without_transcript: int
    missing_files: list[str]
    """The files that should have held those transcripts, and are not there."""


def prepare(population: Population, request: AllocationRequest, path: Path) -> Allocation:
    """Plan a new audit, or a top-up of the one at `path`. Nothing is written."""
    exists = _is_taken(path)
    if exists and not is_audit(path):
        raise ProbeMonitorError(f"{path} exists, and is not an audit. Choose another --out.")
    audit = Audit(path) if exists else None
    before = audit.settings() if audit else None
    if before:
        _check_same_terms(path, before, request)
    unit = before.unit if before else _unit(request.budget, population)
    price = before.price if before else request.price
    design = make_design(
        population.column("risk"),
        review_costs(population, unit, price),
        before.seed if before else request.seed,
        before.strategy if before else request.strategy or DEFAULT.name,
        population.column("spread"),
        _live_lanes(population.episodes),
    )
    counted = unit == "reviews"
    amount = request.budget.resolve(math.fsum(design.candidates.costs), counted)
    rounds, top_ups, earlier = [Round(budget=amount, time=now())], 0, np.empty(0, np.int64)
    if audit and before:
        _check_same_episodes(path, population, design.candidates.costs)
        items = audit.items()
        rounds, top_ups = _raised(path, before, rounds[0], items)
        earlier = np.array([item.episode for item in items], np.int64)
    settings = Settings(
        seed=design.seed,
        strategy=design.strategy.name,
        unit=unit,
        price=price,
        inputs=[_relative(location, path.parent) for location in population.inputs],
        rounds=rounds,
        top_ups=top_ups,
        probes=list(map(ProbeNote.of, population.probes())),
    )
    plan = AuditPlan(design, design.select(amount, earlier), amount, counted, top_ups)
    return Allocation(population, plan, settings, before, frozenset(earlier.tolist()))


def save(allocation: Allocation, path: Path) -> Saved:
    """Write an allocation whole or not at all, with every transcript that its queue still lacks."""
    episodes = allocation.population.episodes
    held = Audit(path).with_transcript() if allocation.before else set()
    numbers = {episodes[index].id: index for index in allocation.plan.selected if index not in held}
    # Read first, so that reviewers at work on the audit wait only for the write.
    transcripts = {
        numbers[found.id]: (found.group, json.dumps(Transcript.of(found).model_dump(exclude_defaults=True)))
        for found in allocation.population.fetch([episodes[index] for index in numbers.values()])
    }
    overtaken = ProbeMonitorError(f"Another `allocate` has just written {path}. Run this one again.")
    if allocation.before is None:
        with replacing(path) as scratch:
            with transaction(scratch, write=True, schema=SCHEMA) as db:
                _write(db, allocation, transcripts, path.parent)
            if _is_taken(path):
                raise overtaken
    else:
        with transaction(path, write=True) as db:
            if read_settings(db) != allocation.before:
                raise overtaken
            _write(db, allocation, transcripts, path.parent)
    lacking = [episodes[index] for index in numbers.values() if index not in transcripts]
    files = {episode.origin.location for episode in lacking if episode.origin}
    return Saved(
        len(allocation.earlier & transcripts.keys()), len(lacking), sorted(filter(is_missing, files))
    )


def _unit(budget: Budget, population: Population) -> Unit:
    unit = budget.unit or natural_unit(population)
    could_be_reviews = not budget.is_percentage and budget.amount > 0 and budget.amount % 1 == 0
    if budget.unit is None and unit == "cost units" and could_be_reviews:
        amount = int(budget.amount)
        raise ProbeMonitorError(
            f"The scores have costs, so --budget {amount} could count reviews or those costs. Write "
            f"'{amount} reviews', or name the costs' unit: '${amount}', '{amount} tokens' "
            f"or '{amount} cost units'."
        )
    return unit


def _is_taken(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _live_lanes(episodes: Sequence[Episode]) -> LiveLanes | None:
    if not any(episode.gate for episode in episodes):
        return None
    ungated = GateOutcome()
    gates = [episode.gate or ungated for episode in episodes]
    # A lane is uniform among the episodes of one run, which ends their ids, that passed the same gates.
    strata = [f"{e.id.rpartition(':')[2]} {e.gate.lane}" if e.gate else "" for e in episodes]
    masks = np.array([[gate.drawn, gate.ranked, gate.gated, gate.is_reviewed] for gate in gates], bool)
    return LiveLanes(np.unique(strata, return_inverse=True)[1], *masks.T)


def _episode_row(episode: Episode) -> tuple[object, ...]:
    """Its id, score, task, model, whether it was flagged, and when a probe read it."""
    origin, score = episode.origin or Origin(""), episode.score
    flagged = monitored = None
    if score and score.probe_hash:
        flagged, monitored = score.flagged, "live" if score.live_turns >= score.turns else "afterwards"
    return episode.id, episode.risk, origin.task, origin.model, flagged, monitored


def _write(
    db: sqlite3.Connection,
    allocation: Allocation,
    transcripts: dict[int, tuple[str | None, str]],
    folder: Path,
) -> None:
    plan, episodes = allocation.plan, allocation.population.episodes
    draws = {index: place for place, index in enumerate(plan.selection.drawn.tolist())}
    columns = plan.design.candidates.costs, plan.design.live.reviewed, plan.selection.pool, plan.probabilities
    planned = zip(*(column.tolist() for column in columns), strict=True)
    db.execute("DELETE FROM settings")
    db.execute("INSERT INTO settings VALUES (?)", [allocation.settings.model_dump_json()])
    db.execute("DELETE FROM episodes")
    db.executemany(
        "INSERT INTO episodes (number, id, score, task, model, flagged, monitored, draw, "
        "cost, paid_live, in_pool, probability) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            (index, *_episode_row(episodes[index]), draws.get(index), *row)
            for index, row in enumerate(planned)
        ),
    )
    for index in {*allocation.added, *transcripts}:
        origin, (group, transcript) = episodes[index].origin, transcripts.get(index, (None, None))
        source = origin and json.dumps(
            stored_source(origin) | {"location": _relative(origin.location, folder)}
        )
        db.execute("INSERT OR REPLACE INTO queue VALUES (?, 0, '', ?, ?)", [index, group, source])
        if transcript:
            db.execute("INSERT OR REPLACE INTO transcripts VALUES (?, ?)", [index, transcript])
    for index in allocation.added:
        if (gate := episodes[index].gate) and gate.review:
            whole_cost = {"tokens": gate.tokens, "dollars": gate.dollars}
            add_review(db, index, gate.review.model_copy(update=whole_cost), "live")
    db.executemany(
        "UPDATE queue SET position = ?, lane = ? WHERE episode = ?",
        ((position, plan.lanes[index], index) for position, index in enumerate(plan.selected)),
    )


def _relative(location: str, folder: Path) -> str:
    """An audit is handed on, so it holds no absolute path."""
    local = location.removeprefix("file://")
    return location if is_url(local) else Path(os.path.relpath(local, folder)).as_posix()


def _raised(path: Path, before: Settings, latest: Round, items: list[Item]) -> tuple[list[Round], int]:
    """The rounds and the count of top-ups, after asking for a total."""
    if latest.budget < before.budget:
        raise ProbeMonitorError(
            f"{path} already holds an audit with a budget of {amount_text(before.budget, before.unit)}. "
            "To top it up, give the new total, which must be larger. To start again, choose another --out."
        )
    if latest.budget == before.budget:
        return before.rounds, before.top_ups
    return [*before.rounds, latest], before.top_ups + any(item.history for item in items)


def _check_same_terms(path: Path, before: Settings, request: AllocationRequest) -> None:
    terms = {
        "seed": (before.seed, request.seed),
        "strategy": (before.strategy, request.strategy),
        "price": (before.price, request.price),
        "budget's unit": (before.unit, request.budget.unit),
    }
    for name, (kept, asked) in terms.items():
        if asked is not None and asked != kept:
            raise ProbeMonitorError(
                f"{path} already holds an audit whose {name} is {kept}, not {asked}. "
                f"To top it up, keep the {name}. To start again, choose another --out."
            )


def _check_same_episodes(path: Path, population: Population, costs: np.ndarray) -> None:
    with transaction(path) as db:
        kept = [tuple(row) for row in db.execute("SELECT id, score, cost FROM episodes ORDER BY number")]
    given = [(e.id, e.risk, cost) for e, cost in zip(population.episodes, costs.tolist(), strict=True)]
    if kept != given:
        differing = min((row[0] for row in set(kept) ^ set(given)), default="")
        raise ProbeMonitorError(
            f"{path} already holds an audit of other episodes or scores: they differ at {differing!r}. "
            "To top it up, give the same scores. To start again, choose another --out."
        )
