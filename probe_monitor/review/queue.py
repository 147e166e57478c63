"""A model working through an audit's queue, under its budget."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, count, takewhile

import anyio
from dotenv import find_dotenv, load_dotenv
from inspect_ai.model import GenerateConfig, get_model

from probe_monitor.audit.queue.learner import Learner
from probe_monitor.audit.queue.store import Audit, Item, Settings, read_items
from probe_monitor.audit.queue.verdicts import add_review, claim, mark_shown, settle_review, untried
from probe_monitor.concurrency import work_through
from probe_monitor.episodes.review import VERDICTS, Review
from probe_monitor.episodes.transcript import Transcript
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.audits import transaction
from probe_monitor.review.model import ERRORS_IN_A_ROW, cost_ceiling, model_review

UNFINISHED = "The review did not finish. It is counted at the most that it could have cost."


@dataclass(frozen=True)
class Reviewed:
    """What one run of a model reviewer did."""

    incident: int
    clean: int
    unsure: int
    failed: int
    over_budget: int
    """Items left because their review could have passed the budget."""
    open: int
    """Items of the queue that still need a verdict."""
    tokens: int
    error: str | None
    """Why the run gave up, if it did."""

    def text(self) -> str:
        lines = [
            f"Verdicts: {self.incident:,} incident, {self.clean:,} clean, {self.unsure:,} unsure and "
            f"{self.failed:,} failed, for {self.tokens:,} tokens. Items still to review: {self.open:,}."
        ]
        if self.over_budget:
            lines.append(f"{self.over_budget:,} could have cost more than the budget has left.")
        if self.open and not self.error:
            lines.append(
                "Review those without --model. --retry-failed pays again for answers with no verdict."
            )
        return "\n".join(lines)


class ModelReview:
    """Each call is entered beforehand at the most that it can cost, so no crash can hide a payment."""

    def __init__(self, audit: Audit, model: str, connections: int, retry_failed: bool) -> None:
        self._audit, self._connections, self._settings = audit, connections, audit.settings()
        self._learner = Learner(audit)
        self._learner.update()
        items = audit.items()
        waiting = [item for item in items if item.is_open and (retry_failed or not _was_paid_for(item))]
        audit.require_transcripts(waiting)
        self.total = len(waiting)
        self._failed_before = [item.episode for item in waiting if item.standing]
        self._taken: set[int] = set()
        load_dotenv(find_dotenv(usecwd=True))  # Where Inspect's users keep their keys.
        try:
            self._model = get_model(model, config=GenerateConfig(max_connections=connections))
        except Exception as error:  # Inspect's error for a missing key or package is private.
            raise ProbeMonitorError(f"Cannot use the model {model}: {error}") from error
        self._left = self._settings.budget - math.fsum(_spent(item, self._settings) for item in items)
        self._counts: Counter[str] = Counter()
        self._errors: list[str] = []
        self._running = 0

    def run(self, advance: Callable[[int], None]) -> Reviewed:
        anyio.run(self._review_all, advance)
        counts = {name: self._counts[name] for name in (*VERDICTS, "failed", "over_budget")}
        has_given_up = len(self._errors) >= min(ERRORS_IN_A_ROW, self.total)
        return Reviewed(
            **counts,
            open=sum(item.is_open for item in self._audit.items()),
            tokens=self._counts["tokens"],
            error=self._errors[-1] if self._errors and has_given_up else None,
        )

    async def _review_all(self, advance: Callable[[int], None]) -> None:
        in_turn, finished = anyio.Lock(), anyio.Condition()
        is_done = False

        async def review(_: int) -> None:
            nonlocal is_done
            if (item := self._take_next()) is None:
                is_done = True
                return
            if (transcript := self._audit.transcript(item)) is None:
                return
            ceiling = cost_ceiling(self._model, transcript)
            reserved = _charge(*ceiling, self._settings)
            async with in_turn, finished:
                # A review that is running will give back what it reserved and did not use.
                await finished.wait_for(lambda: not self._running or reserved <= self._left)
                if reserved and reserved > self._left:
                    self._counts["over_budget"] += 1
                    return
                if len(self._errors) >= ERRORS_IN_A_ROW or (entry := self._enter(item, *ceiling)) is None:
                    return
                self._left -= reserved
                self._running += 1
            await self._review(entry, transcript, reserved)
            advance(1)
            await anyio.to_thread.run_sync(self._learner.after_verdict)
            async with finished:
                self._running -= 1
                finished.notify_all()

        turns = takewhile(lambda _: not is_done and len(self._errors) < ERRORS_IN_A_ROW, count())
        await work_through(turns, review, self._connections)

    def _take_next(self) -> Item | None:
        """In the queue's order as it stands now, but with those that failed before at the end."""
        with transaction(self._audit.path, write=True) as db:
            episodes = chain(untried(db), self._failed_before)
            episode = next((episode for episode in episodes if episode not in self._taken), None)
            if episode is None:
                return None
            self._taken.add(episode)
            mark_shown(db, [episode])
            return read_items(db, episode)[0]

    def _enter(self, item: Item, tokens: int, dollars: float | None) -> int | None:
        """None if a person has reviewed the item meanwhile, or has it open."""
        with transaction(self._audit.path, write=True) as db:
            is_open = read_items(db, item.episode)[0].is_open
            if not (is_open and claim(db, item.episode, f"model {item.episode}")):
                return None
            name = str(self._model)
            review = Review(verdict="failed", note=UNFINISHED, reviewer=name, tokens=tokens, dollars=dollars)
            return add_review(db, item.episode, review, "model")

    async def _review(self, entry: int, transcript: Transcript, reserved: float) -> None:
        review = await model_review(self._model, transcript)
        review.tokens = review.tokens or 0
        with transaction(self._audit.path, write=True) as db:
            settle_review(db, entry, review)
        self._left += reserved - _charge(review.tokens, review.dollars, self._settings)
        self._counts.update({review.verdict: 1, "tokens": review.tokens})
        is_error = review.verdict == "failed" and not review.tokens
        self._errors = [*self._errors, review.cause or review.note] if is_error else []


def _was_paid_for(item: Item) -> bool:
    return any(v.via == "model" and v.tokens and v.note != UNFINISHED for v in item.history)


def _charge(tokens: int, dollars: float | None, settings: Settings) -> float:
    """A call's cost in the budget's unit. 0 where that cannot be metered: the queue is then the cap."""
    if settings.unit == "tokens":
        return tokens
    if settings.unit == "dollars":
        return tokens * (settings.price or 0) / 1e6 if dollars is None else dollars
    return 0


def _spent(item: Item, settings: Settings) -> float:
    """What a model's calls really cost, or else a person's review as planned."""
    calls = [_charge(v.tokens or 0, v.dollars, settings) for v in item.history if v.via == "model"]
    by_person = item.standing and not calls and not any(v.via in ("live", "known") for v in item.history)
    return item.cost if by_person else sum(calls)
