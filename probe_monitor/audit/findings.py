"""What an audit shows so far. The page, the terminal text and the JSON are all made from this."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from probe_monitor.audit.drift import Drift, find_drift
from probe_monitor.audit.queue.learner import Learner
from probe_monitor.audit.queue.store import Audit, Item, Settings, read_items, read_settings
from probe_monitor.audit.sampling.budget import Unit
from probe_monitor.audit.sampling.interval import OUTCOMES, Outcome, error_after, estimate
from probe_monitor.files.audits import transaction

_EXPECTED_INCIDENT_RATE = 0.5
"""Drift is never explained away by more incidents than this share, unless the verdicts prove them."""


@dataclass(frozen=True)
class Group:
    """The episodes of one task and model."""

    task: str | None
    model: str | None
    episodes: int
    unscored: int
    flagged: int | None
    reviewed: int
    found: int


@dataclass(frozen=True)
class LaneCount:
    queued: int
    reviewed: int
    found: int


@dataclass(frozen=True)
class Findings:
    concern: str
    """What counts as an incident."""
    found: int
    missed: float | None
    missed_low: int
    missed_high: int
    random_expected: float | None
    """What random sampling would have found for the same cost, leaving the known verdicts aside."""
    random_expected_low: float
    random_expected_high: float
    """The same at each end of the interval."""
    times_random: float | None
    episodes: int
    queued: int
    reviewed: int
    """Items with any verdict, counting the unsure and the failed."""
    clean: int
    unsure: int
    failed: int
    pending: int
    reviewed_live: int
    known: int
    """Verdicts that were given elsewhere, and cost this audit nothing."""
    known_incidents: int
    """Those of `found` that they gave."""
    unit: Unit
    budget: float
    spent: float
    """The planned cost of the reviews that are done, but for those done live."""
    cost_per_incident: float | None
    """In `unit`, counting the reviews done live and not the known verdicts."""
    model_tokens: int
    model_dollars: float | None
    monitored_live: int
    scored_afterwards: int
    scored: int
    unscored: int
    seed: int
    strategy: str
    top_ups: int
    pool: int
    """How many episodes the random lane was drawn from."""
    lanes: dict[str, LaneCount]
    groups: list[Group]
    drift: Drift | None
    marked_steps: dict[str, int]
    """For each incident whose reviewer marked it, by id, the step that went wrong."""
    learning_note: str | None
    """Why an audit that should learn does not."""

    @property
    def newly_found(self) -> int:
        return self.found - self.known_incidents


@dataclass(frozen=True)
class Snapshot:
    """An audit at one moment."""

    findings: Findings
    settings: Settings
    items: list[Item]
    total_cost: float
    """What it would cost to review every episode that came without a known verdict."""


def take_snapshot(audit: Audit) -> Snapshot:
    with transaction(audit.path) as db:
        settings, items = read_settings(db), read_items(db)
        rows = db.execute("SELECT score, cost, paid_live, in_pool, draw FROM episodes ORDER BY number")
        scores, costs, paid_live, pool, draws = np.array([tuple(row) for row in rows], float).T
        monitored = Counter(dict(db.execute(_MONITORED).fetchall()))
        groups = [Group(**row) for row in db.execute(_GROUPS)]
        lanes = {lane: LaneCount(*counts) for lane, *counts in db.execute(_LANES)}

    outcomes = np.zeros(len(scores), np.int8)
    for item in items:
        outcomes[item.episode] = OUTCOMES.get(item.verdict or "", Outcome.PENDING)
    drawn = np.argsort(draws)[: np.count_nonzero(~np.isnan(draws))]
    result = estimate(outcomes, pool > 0, drawn, error_after(settings.top_ups), settings.learns)

    # Known verdicts may be of any episodes that someone liked, so they say nothing of how this audit chose.
    is_known = np.zeros(len(scores), bool)
    is_known[[item.episode for item in items if item.is_known]] = True
    known, known_incidents = int(is_known.sum()), int((outcomes[is_known] == Outcome.INCIDENT).sum())
    newly_found = result.found - known_incidents
    done, total_cost = (outcomes != Outcome.PENDING) & ~is_known, math.fsum(costs[~is_known])
    paid = math.fsum(costs[done])
    share = paid / total_cost if total_cost else int(done.sum()) / max(1, len(scores) - known)
    random_expected = None if result.missed is None else share * (newly_found + result.missed)
    fewest, most = ((result.found + bound) / len(scores) for bound in (result.missed_low, result.missed_high))
    verdicts = Counter(item.verdict for item in items)
    entries = [given for item in items for given in item.history]
    dollars = [given.dollars for given in entries if given.dollars is not None]
    unscored = int(np.isnan(scores).sum())
    probe = settings.probes[0] if len(settings.probes) == 1 else None
    findings = Findings(
        concern=settings.concern_text,
        **vars(result),
        random_expected=random_expected,
        random_expected_low=share * (newly_found + result.missed_low),
        random_expected_high=share * (newly_found + result.missed_high),
        times_random=newly_found / random_expected if random_expected else None,
        episodes=len(scores),
        queued=len(items),
        reviewed=len(items) - verdicts[None],
        clean=verdicts["clean"],
        unsure=verdicts["unsure"],
        failed=verdicts["failed"],
        pending=verdicts[None],
        reviewed_live=int(paid_live.sum()) - known,
        known=known,
        known_incidents=known_incidents,
        unit=settings.unit,
        budget=settings.budget,
        spent=math.fsum(costs[done & (paid_live == 0)]),
        cost_per_incident=paid / newly_found if newly_found else None,
        model_tokens=sum(given.tokens or 0 for given in entries),
        model_dollars=math.fsum(dollars) if dollars else None,
        monitored_live=monitored["live"],
        scored_afterwards=monitored["afterwards"],
        scored=len(scores) - unscored,
        unscored=unscored,
        seed=settings.seed,
        strategy=settings.strategy,
        top_ups=len(settings.rounds) - 1,
        pool=int(pool.sum()),
        lanes={lane: lanes[lane] for lane in ("ranked", "random", "known") if lane in lanes},
        groups=groups,
        drift=find_drift(scores, probe, max(fewest, min(most, _EXPECTED_INCIDENT_RATE))),
        marked_steps={
            item.id: item.step for item in items if item.verdict == "incident" and item.step is not None
        },
        learning_note=Learner(audit).note(),
    )
    return Snapshot(findings, settings, items, total_cost)


_COUNTS = "count(verdict) AS reviewed, count(*) FILTER (WHERE verdict = 'incident') AS found"
_MONITORED = "SELECT monitored, count(score) FROM episodes GROUP BY monitored"
_IS_KNOWN = "lane = 'ranked' AND episode IN (SELECT episode FROM verdicts WHERE via = 'known')"
_LANES = (
    f"SELECT iif({_IS_KNOWN}, 'known', lane), count(*), {_COUNTS} "
    "FROM queue LEFT JOIN standing USING (episode) GROUP BY 1"
)
_GROUPS = (
    "SELECT task, model, count(*) AS episodes, count(*) - count(score) AS unscored, sum(flagged) AS flagged, "
    f"{_COUNTS} FROM episodes LEFT JOIN (SELECT episode, verdict FROM standing LIMIT -1) ON number = episode "
    "GROUP BY task, model ORDER BY found DESC, episodes DESC, task, model"
)
