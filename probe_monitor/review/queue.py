"""A model or a function working through an audit's queue, under its budget."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count, takewhile
from pathlib import Path

import anyio
import structlog
from dotenv import find_dotenv, load_dotenv
from filelock import FileLock, Timeout
from inspect_ai.model import GenerateConfig, Model, get_model

from probe_monitor.audit.queue.learner import Learner
from probe_monitor.audit.queue.store import Audit, Item, Settings, read_items
from probe_monitor.audit.queue.verdicts import add_review, claim, mark_shown, settle_review, untried
from probe_monitor.concurrency import work_through
from probe_monitor.episodes.read.audits import chat_message
from probe_monitor.episodes.review import VERDICTS, Review, Via
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.audits import transaction
from probe_monitor.review.functions import (
    ReviewFunction,
    ReviewRequest,
    function_name,
    function_review,
    is_async,
)
from probe_monitor.review.model import ERRORS_IN_A_ROW, Question, cost_ceiling, model_review

UNFINISHED = "The review did not finish. It is counted at the most that it could have cost."
MODEL_CONNECTIONS = 10


@dataclass(frozen=True)
class Reviewed:
    """What one run of a model or a function did."""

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

    def check(self, reviewer: str) -> None:
        if self.error:
            raise ProbeMonitorError(
                f"{reviewer} is failing: {self.error}. Fix that, and run this again to resume."
            )

    def text(self) -> str:
        lines = [
            f"Verdicts: {self.incident:,} incident, {self.clean:,} clean, {self.unsure:,} unsure and "
            f"{self.failed:,} failed, for {self.tokens:,} tokens. Items still to review: {self.open:,}."
        ]
        if self.over_budget:
            lines.append(f"{self.over_budget:,} could have cost more than the budget has left.")
        if self.open and not self.error:
            lines.append("Review those on the page. --retry-failed pays again for answers with no verdict.")
        return "\n".join(lines)


def review_queue(
    audit: str | Path,
    reviewer: str | Model | ReviewFunction,
    max_connections: int | None = None,
    retry_failed: bool = False,
) -> Reviewed:
    """Have a model or a function give verdicts on an audit's queue, as `probe-monitor review` does.

    Each verdict is saved as it comes, and the audit learns from it. Call this again to resume.

    Args:
        audit: The file that `probe-monitor allocate` wrote.
        reviewer: A model or its name, or an async function such as `monitored` takes.
        max_connections: How many reviews run at once. By default 10 for a model, and 1 for a function.
        retry_failed: Pay again where a model's answer was no verdict.

    Raises:
        ProbeMonitorError: If five reviews in a row fail. The verdicts so far are kept.
    """
    with opening_review(Audit(audit), reviewer, max_connections, retry_failed) as review:
        result = review.run(lambda _: None)
    result.check(review.name)
    return result


@contextmanager
def opening_review(
    audit: Audit, reviewer: str | Model | ReviewFunction, connections: int | None, retry_failed: bool
) -> Iterator["QueueReview"]:
    """One review runs on an audit at a time, so that each knows all that the budget has paid for."""
    if connections is not None and connections < 1:
        raise ProbeMonitorError(f"max_connections is {connections}. Give 1 or more.")
    load_dotenv(find_dotenv(usecwd=True))  # Where Inspect's users keep their keys.
    asked: _ByModel | _ByFunction
    if isinstance(reviewer, str | Model):
        asked = _ByModel(reviewer, connections or MODEL_CONNECTIONS)
    else:
        asked = _ByFunction(reviewer, connections or 1)
    file = audit.path.resolve()
    lock = FileLock(file.with_name(f".{file.name}.lock"))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        structlog.get_logger().warning("Another run is reviewing this audit. Waiting for it to finish.")
        held = lock.acquire()
    with held:
        yield QueueReview(audit, asked, retry_failed)


class _ByModel:
    via: Via = "model"

    def __init__(self, model: str | Model, connections: int) -> None:
        try:
            self._model = get_model(model, config=GenerateConfig(max_connections=connections))
        except Exception as error:  # Inspect's error for a missing key or package is private.
            raise ProbeMonitorError(f"Cannot use the model {model}: {error}") from error
        self.name, self.connections = str(self._model), connections

    def ceiling(self, question: Question) -> tuple[int, float | None]:
        return cost_ceiling(self._model, question)

    async def ask(self, item: Item, question: Question) -> Review:
        return await model_review(self._model, question)


class _ByFunction:
    """What a function spends cannot be metered, so its review costs what was planned, as a person's does."""

    via: Via = "function"

    def __init__(self, function: ReviewFunction, connections: int) -> None:
        if not is_async(function):
            raise ProbeMonitorError(
                f"The reviewer {function!r} is not a model or an async function. "
                "Write a function as `async def review(request)`."
            )
        self._function, self.name, self.connections = function, function_name(function), connections

    def ceiling(self, question: Question) -> tuple[int, float | None]:
        return 0, None

    async def ask(self, item: Item, question: Question) -> Review:
        transcript, source = question.transcript, item.source
        messages, last = list(map(chat_message, transcript.messages)), len(transcript.messages) - 1
        turns = [messages[step] for step in transcript.steps]
        request = ReviewRequest(
            sample_id=item.id if source is None or source.sample_id is None else source.sample_id,
            epoch=source.epoch if source and source.epoch else 1,
            metadata=question.fields,
            messages=[messages[index] for index in (*transcript.ancestors(last), last)] if messages else [],
            tool_calls=[call for turn in turns if turn.role == "assistant" for call in turn.tool_calls or []],
            flagged_text=transcript.flagged_text(),
            score=None,
            transcript=transcript,
            held=None,
            concern=question.concern,
        )
        return await function_review(self.name, self._function, request)


class QueueReview:
    """Each call is entered beforehand at the most that it can cost, so no crash can hide a payment."""

    def __init__(self, audit: Audit, reviewer: _ByModel | _ByFunction, retry_failed: bool) -> None:
        self._audit, self._reviewer, self._settings = audit, reviewer, audit.settings()
        self.name = reviewer.name
        self._learner = Learner(audit)
        if note := self._learner.note():
            structlog.get_logger().warning(note)
        self._learner.update()
        items = audit.items()
        takes_failed = retry_failed or reviewer.via == "function"
        waiting = [item for item in items if item.is_open and (takes_failed or not _was_paid_for(item))]
        audit.require_transcripts(waiting)
        self.total = len(waiting)
        self._failed_before = [item.episode for item in waiting if item.standing]
        self._taken: set[int] = set()
        self._left = self._settings.budget - math.fsum(_spent(item, self._settings) for item in items)
        self._counts: Counter[str] = Counter()
        self._errors: list[str] = []
        self._running = 0
        self._is_done = False

    def run(self, advance: Callable[[int], None]) -> Reviewed:
        if _loop_is_running():
            with ThreadPoolExecutor(1) as thread:
                try:
                    thread.submit(anyio.run, self._review_all, advance).result()
                finally:
                    self._is_done = True  # An interrupt does not reach the thread.
        else:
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

        async def review(_: int) -> None:
            if (item := self._take_next()) is None:
                self._is_done = True
                return
            if (transcript := self._audit.transcript(item)) is None:
                return
            question = Question(transcript, self._settings.concern_text, fields=item.fields)
            ceiling = self._reviewer.ceiling(question)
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
            await self._review(entry, item, question, reserved)
            advance(1)
            await anyio.to_thread.run_sync(self._learner.after_verdict)
            async with finished:
                self._running -= 1
                finished.notify_all()

        turns = takewhile(lambda _: not self._is_done and len(self._errors) < ERRORS_IN_A_ROW, count())
        await work_through(turns, review, self._reviewer.connections)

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
            review = Review(
                verdict="failed", note=UNFINISHED, reviewer=self.name, tokens=tokens, dollars=dollars
            )
            return add_review(db, item.episode, review, self._reviewer.via)

    async def _review(self, entry: int, item: Item, question: Question, reserved: float) -> None:
        review = await self._reviewer.ask(item, question)
        review.tokens = review.tokens or 0
        with transaction(self._audit.path, write=True) as db:
            settle_review(db, entry, review)
        self._left += reserved - _charge(review.tokens, review.dollars, self._settings)
        self._counts.update({review.verdict: 1, "tokens": review.tokens})
        is_error = review.verdict == "failed" and not review.tokens
        self._errors = [*self._errors, review.cause or review.note] if is_error else []


def _loop_is_running() -> bool:
    """As one is in a notebook, where a second loop needs a thread of its own."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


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
    """What a model's calls really cost, or else the review as planned."""
    calls = [_charge(v.tokens or 0, v.dollars, settings) for v in item.history if v.via == "model"]
    by_person = item.standing and not calls and not any(v.via in ("live", "known") for v in item.history)
    return item.cost if by_person else sum(calls)
