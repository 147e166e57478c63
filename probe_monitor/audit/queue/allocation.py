"""From episodes and a budget to an audit on disk, new or topped up."""

import math
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING

import numpy as np

from probe_monitor.audit.queue.concern import check_shown, for_concern, gate_concern
from probe_monitor.audit.queue.costs import natural_unit, review_costs
from probe_monitor.audit.queue.known import first_changed, read_known
from probe_monitor.audit.queue.learner import Learner
from probe_monitor.audit.queue.schema import SCHEMA
from probe_monitor.audit.queue.store import (
    Audit,
    Item,
    ObserverNote,
    ProbeNote,
    QueueEntry,
    Round,
    Settings,
    read_settings,
    relative,
)
from probe_monitor.audit.queue.verdicts import add_review, mark_shown
from probe_monitor.audit.sampling.budget import Budget, Unit, amount_text
from probe_monitor.audit.sampling.design import Design, LiveLanes
from probe_monitor.audit.sampling.plan import AuditPlan, make_design
from probe_monitor.audit.sampling.strategies import DEFAULT, LEARN, Strategy, find_strategy
from probe_monitor.episodes.episode import Episode, Origin
from probe_monitor.episodes.gate import GateOutcome
from probe_monitor.episodes.population import Population
from probe_monitor.episodes.review import IS_INCIDENT, Review, concern_digest, now
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.atomic import replacing
from probe_monitor.files.audits import is_audit, transaction
from probe_monitor.files.locations import is_missing

if TYPE_CHECKING:
    from probe_monitor.audit.queue.pool import Recorder


@dataclass(frozen=True)
class AllocationRequest:
    """What the user asked for. Whatever is None is the existing audit's, or else the default."""

    budget: Budget
    seed: int | None = None
    strategy: str | None = None
    price: float | None = None
    known: Sequence[Path] = ()
    """Sheets and audits that hold verdicts which were given elsewhere. Those cost nothing."""
    concern: str | None = None
    """What counts as an incident. A new audit of gated runs takes the gate's."""
    show: Sequence[str] = ()
    """The fields that reviewers may see."""


@dataclass(frozen=True)
class Allocation:
    population: Population
    plan: AuditPlan
    settings: Settings
    before: Settings | None
    """The settings of the audit that this tops up."""
    earlier: frozenset[int]
    """The episodes that its queue already holds."""
    known: dict[int, Review]
    """The known verdicts that it does not hold yet."""

    def read_by(self, observer: ObserverNote | None) -> "Allocation":
        return replace(self, settings=self.settings.model_copy(update={"observer": observer}))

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
    concern = before.concern_text if before else request.concern or gate_concern(population)
    population = for_concern(population, concern)
    check_shown(population, request.show)
    unit = before.unit if before else _unit(request.budget, population)
    price = before.price if before else request.price
    items = audit.items() if audit else []
    default = LEARN if population.has_transcripts else DEFAULT
    strategy = find_strategy(before.strategy if before else request.strategy or default)
    _check_strategy(strategy, population, path)
    given = read_known(request.known, population, concern)
    known = _new_known(population, given.reviews, items)
    notes = [*population.notes, *given.notes]
    if overruled := sum(
        item.id in given.reviews and _disagree(item, given.reviews[item.id]) for item in items
    ):
        notes.append(f"This audit's own verdicts stand, where the known ones differ: {overruled:,}.")
    population = replace(population, notes=notes)
    design = make_design(
        population.column("risk"),
        review_costs(population, unit, price),
        before.seed if before else request.seed,
        strategy,
        population.column("spread"),
        _reviewed_before(population.episodes, known, items),
    )
    counted = unit == "reviews"
    amount = request.budget.resolve(math.fsum(design.candidates.costs), counted)
    rounds, top_ups, earlier = [Round(budget=amount, time=now())], 0, np.empty(0, np.int64)
    if audit and before:
        _check_same_columns(path, before, population)
        _check_same_episodes(path, population, design.candidates.costs)
        if strategy.learns or not population.columns:
            _check_same_transcripts(audit, items, population)
        if strategy.learns:
            design = _with_same_pool(design, path)
        rounds, top_ups = _raised(path, before, rounds[0], items)
        earlier = np.array([item.episode for item in items], np.int64)
    settings = Settings(
        seed=design.seed,
        strategy=design.strategy.name,
        unit=unit,
        price=price,
        inputs=[relative(location, path.parent) for location in population.inputs],
        rounds=rounds,
        top_ups=top_ups,
        probes=list(map(ProbeNote.of, population.probes())),
        columns=list(map(str, population.columns)),
        observer=before.observer if before else None,
        concern=concern if concern_digest(concern) else None,
        show=before.show if before else list(dict.fromkeys(request.show)),
    )
    plan = AuditPlan(design, design.select(amount, earlier), amount, counted, top_ups)
    return Allocation(population, plan, settings, before, frozenset(earlier.tolist()), known)


def save(allocation: Allocation, path: Path, recorder: "Recorder | None" = None) -> Saved:
    """Write an allocation whole or not at all, with every transcript that its queue still lacks.

    If its strategy learns, every episode is read, and `recorder` says what the learner keeps of each.
    """
    population, episodes = allocation.population, allocation.population.episodes
    held = Audit(path).with_transcript() if allocation.before else set()
    # Read first, so that reviewers at work on the audit wait only for the write.
    pool, transcripts, show = None, {}, allocation.settings.show
    if allocation.plan.design.strategy.learns:
        from probe_monitor.audit.queue.pool import write_pool  # It imports scikit-learn, which is slow.

        pool = write_pool(path, population, recorder, show)
    else:
        numbers = {episodes[index].id: index for index in allocation.plan.selected if index not in held}
        for fetched in population.fetch([episodes[index] for index in numbers.values()]):
            number = numbers[fetched.id]
            transcripts[number] = QueueEntry.of(episodes[number], fetched, path.parent, show)

    with _writing(path, allocation.before) as db:
        if pool:
            allocation = _with_current_queue(db, allocation, pool.id)
            held = {episode for (episode,) in db.execute("SELECT episode FROM transcripts")}
            transcripts = dict(pool.entries(set(allocation.plan.selected) & set(pool.numbers) - held))
        _write(db, allocation, transcripts, path.parent)
    if pool:
        Learner(Audit(path)).update()
    lacking = [episodes[index] for index in set(allocation.plan.selected) - held - transcripts.keys()]
    unread = [episodes[index] for index in set(range(len(episodes))) - set(pool.numbers)] if pool else lacking
    missing = sorted(filter(is_missing, {episode.origin.location for episode in unread if episode.origin}))
    return Saved(len(allocation.earlier & transcripts.keys()), len(lacking), missing)


@contextmanager
def _writing(path: Path, before: Settings | None) -> Iterator[sqlite3.Connection]:
    """A transaction on a new audit, or on one that is still as it was `before`."""
    overtaken = ProbeMonitorError(f"Another `allocate` has just written {path}. Run this one again.")
    if before is None:
        with replacing(path) as scratch:
            with transaction(scratch, write=True, schema=SCHEMA) as db:
                yield db
            if _is_taken(path):
                raise overtaken
    else:
        with transaction(path, write=True) as db:
            if read_settings(db) != before:
                raise overtaken
            yield db


def _with_current_queue(db: sqlite3.Connection, allocation: Allocation, pool_id: str) -> Allocation:
    """A learner may have changed the queue since the allocation was prepared."""
    earlier = np.array([episode for (episode,) in db.execute("SELECT episode FROM queue")], np.int64)
    plan = allocation.plan
    return replace(
        allocation,
        plan=replace(plan, selection=plan.design.select(plan.budget, earlier)),
        settings=allocation.settings.model_copy(update={"pool": pool_id}),
        earlier=frozenset(earlier.tolist()),
    )


def _check_strategy(strategy: Strategy, population: Population, path: Path) -> None:
    if strategy.learns:
        if not population.has_transcripts:
            raise ProbeMonitorError(
                "These scores have no transcripts to learn from. Give the logs, or choose another --strategy."
            )
        from probe_monitor.audit.queue.pool import check_pool_path  # It imports scikit-learn, which is slow.

        check_pool_path(path)
    elif strategy.ranks and not population.has_one_score:
        held = "these episodes have none. Give them one with `probe-monitor scan`, a table or --scorer"
        if population.columns:
            held = (
                f"there are {len(population.columns)}: {', '.join(map(str, population.columns))}. "
                "Name one with --probe and leave out the other tables and scorers"
            )
        raise ProbeMonitorError(
            f"The strategy {strategy.name} ranks by one score, and {held}, or use the strategy learn."
        )


def _disagree(item: Item, known: Review) -> bool:
    return item.verdict in IS_INCIDENT and item.verdict != known.verdict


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


def _new_known(population: Population, known: Mapping[str, Review], items: list[Item]) -> dict[int, Review]:
    """The known verdicts that settle an episode which has none from this audit or its gate."""
    judged = {item.episode for item in items if item.verdict in IS_INCIDENT}
    new = {}
    for index, episode in enumerate(population.episodes if known else []):
        review, has_live = known.get(episode.id), episode.gate and episode.gate.is_reviewed
        if review and review.verdict in IS_INCIDENT and index not in judged and not has_live:
            new[index] = review
    return new


def _reviewed_before(episodes: Sequence[Episode], known: Collection[int], items: list[Item]) -> LiveLanes:
    """A known verdict was not chosen by this audit's draw, so it counts like one that the gate settled."""
    lanes = _live_lanes(episodes)
    held = [item.episode for item in items if any(given.via == "known" for given in item.history)]
    is_known = np.zeros(len(episodes), bool)
    is_known[[*known, *held]] = True
    return replace(lanes, ranked=lanes.ranked | is_known, reviewed=lanes.reviewed | is_known)


def _with_same_pool(design: Design, path: Path) -> Design:
    """The learner has seen the random lane's verdicts, so nothing known since may change the pool."""
    with transaction(path) as db:
        in_pool = np.array(
            [row[0] for row in db.execute("SELECT in_pool FROM episodes ORDER BY number")], bool
        )
    return replace(design, live=replace(design.live, ranked=~in_pool))


def _live_lanes(episodes: Sequence[Episode]) -> LiveLanes:
    if not any(episode.gate for episode in episodes):
        return LiveLanes.none(len(episodes))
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
    transcripts: dict[int, QueueEntry],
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
        entry = transcripts.get(index) or QueueEntry.of(
            episodes[index], None, folder, allocation.settings.show
        )
        entry.write(db, index)
    for index in allocation.added:
        if (gate := episodes[index].gate) and gate.review:
            whole_cost = {"tokens": gate.tokens, "dollars": gate.dollars}
            add_review(db, index, gate.review.model_copy(update=whole_cost), "live")
    for index, review in allocation.known.items():
        add_review(db, index, review.model_copy(update={"tokens": None, "dollars": None}), "known")
    # What the gate held is reviewed whatever a learner makes of it.
    mark_shown(db, np.flatnonzero(plan.design.live.gated).tolist())
    db.executemany(
        "UPDATE queue SET position = ?, lane = ? WHERE episode = ?",
        ((position, plan.lanes[index], index) for position, index in enumerate(plan.selected)),
    )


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
    if request.concern and concern_digest(request.concern) != concern_digest(before.concern_text):
        raise ProbeMonitorError(
            f"{path} already holds an audit of another concern: {shorten(before.concern_text, 200)!r}. "
            "To top it up, leave out --concern. To start again, choose another --out."
        )
    terms = {
        "seed": (before.seed, request.seed),
        "strategy": (before.strategy, request.strategy),
        "price": (before.price, request.price),
        "budget's unit": (before.unit, request.budget.unit),
        "--show": (", ".join(sorted(before.show)) or "nothing", ", ".join(sorted(set(request.show))) or None),
    }
    for name, (kept, asked) in terms.items():
        if asked is not None and asked != kept:
            raise ProbeMonitorError(
                f"{path} already holds an audit whose {name} is {kept}, not {asked}. "
                f"To top it up, keep the {name}. To start again, choose another --out."
            )


def _check_same_columns(path: Path, before: Settings, population: Population) -> None:
    """They are counted, since a table's name is that of its file, which may have changed."""
    if len(population.columns) < len(before.columns):
        raise ProbeMonitorError(
            f"{path} already holds an audit with the scores of {', '.join(before.columns)}. To top it up, "
            "give the same data, --probe and --scorer. To start again, choose another --out."
        )


def _check_same_transcripts(audit: Audit, items: list[Item], population: Population) -> None:
    """Without scores to compare, other runs could pass for the same by their ids."""
    if episode := first_changed(audit, items, population):
        raise ProbeMonitorError(
            f"{audit.path} already holds an audit with another transcript for {episode.id!r}. "
            "To top it up, give the same data. To start again, choose another --out."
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
