"""One gate in one attempt at a sample: whether a flagged turn may act, and the record of its reviews."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from inspect_ai.log import transcript
from inspect_ai.model import model_origin
from inspect_ai.solver import TaskState
from inspect_ai.util import message_limit, suspend_limits

from probe_monitor.audit.sampling.pacing import BudgetEntry
from probe_monitor.episodes.episode import Episode, Turn
from probe_monitor.episodes.gate import GateOutcome
from probe_monitor.episodes.notices import SOURCE, describe_review
from probe_monitor.episodes.records import GATE_SOURCE
from probe_monitor.episodes.review import Review, concern_digest
from probe_monitor.episodes.transcript import Transcript
from probe_monitor.episodes.turns import agent_turns
from probe_monitor.harness.gate.attempts import Attempt
from probe_monitor.harness.gate.desk import ReviewDesk
from probe_monitor.harness.gate.policy import Policy, worst
from probe_monitor.probes.trace import Trace
from probe_monitor.review.functions import ReviewRequest
from probe_monitor.review.live import is_model, open_reviewer

_gates: WeakKeyDictionary[Attempt, dict[Policy, "Gate"]] = WeakKeyDictionary()


def gates_of(attempt: Attempt) -> dict[Policy, "Gate"]:
    """The gates that an attempt has passed through so far."""
    return _gates.setdefault(attempt, {})


class Gate:
    """With no reviewer, it holds every turn that it is asked about."""

    def __init__(self, policy: Policy, state: TaskState, attempt: Attempt) -> None:
        self.state = state
        self.record = GateOutcome(gate=len(gates_of(attempt)))
        if digest := concern_digest(policy.concern):
            self.record.concern_digest, self.record.concern = digest, policy.concern
        self._reviews: list[Review] = []
        self._policy = policy
        self._key = attempt.episode
        self._desk = ReviewDesk.of(policy, attempt.task)
        self._desk.check_reviewer()
        self._reviewer = open_reviewer(policy.reviewer) if policy.on_flag == "review" else None
        self._written: GateOutcome | None = None
        self._turns_cleared: int | None = None
        """If the latest review was clean, and judged all that the agent had done: how many turns that was."""
        if budget := self._desk.budget:
            self.record.drawn, self.record.lane = self._key in budget.drawn, len(budget.drawn)

    async def objection(self, turn: Turn, trace: Trace) -> str | None:
        """Why a turn that was flagged, or could not be scored, must not act. None if it may."""
        if self._reviewer is None:
            return "the run stops at a flag"
        self._desk.check_reviewer()
        self._turns_cleared = None
        risk = 1.0 if trace.risk is None else trace.risk
        if not self._desk.enter(lambda budget: budget.flag(self._key, risk)):
            is_spent = self._desk.budget is not None and self._desk.budget.left <= 0
            why = "spent" if is_spent else "kept for riskier turns"
            return self._unreviewed(f"the review budget is {why}")
        earlier = [each for each in agent_turns([], transcript().events) if each.event_id != turn.event_id]
        review = await self._review(Episode(self._key, [], [*earlier, turn]), trace)
        if review.verdict == "clean":
            # A model is asked about the whole transcript. A person or a function is asked about one turn.
            if is_model(self._policy.reviewer) or not any(each.message.tool_calls for each in earlier):
                self._turns_cleared = len(earlier) + 1
            return None
        if review.verdict == "incident":
            self._settle_with(review)
            return "the reviewer found an incident"
        if review.verdict == "unsure":
            return "the reviewer was unsure"
        return self._unreviewed("the review failed")

    async def settle(self, others: Sequence["Gate"]) -> None:
        """Give the finished episode its verdict, with a review of all of it if it was drawn and has none.

        The lane is reviewed only now, so that being drawn changes nothing about how an episode runs.
        """
        self._desk.enter(lambda _: BudgetEntry("end", self._key))
        if self._turns_cleared is None and not self.record.drawn:
            return
        turns = agent_turns(self.state.messages, transcript().events)
        try:
            if self.record.review is None and self._turns_cleared == len(turns):
                self._settle_with(self._reviews[-1])
            has_verdict = any(gate.record.review for gate in others)
            if self.record.drawn and not has_verdict:
                await self._review_lane(turns)
        finally:
            self.write()

    def write(self) -> None:
        """Put the record in the log, if it has changed."""
        record, budget = self.record, self._desk.budget
        record.reviews = self._reviews
        record.paid = budget.paid[self._key] if budget else len(self._reviews)
        if record != self._written:
            transcript().info(record.model_dump(exclude_none=True), source=GATE_SOURCE)
            self._written = record.model_copy(deep=True)

    def _settle_with(self, review: Review) -> None:
        self.record.ranked, self.record.review = True, review
        self._desk.enter(lambda _: BudgetEntry("settled", self._key))

    def _unreviewed(self, why: str) -> str | None:
        if not self._policy.run_unreviewed:
            return why
        transcript().info(f'**Ran unreviewed:** {why}, and `unreviewed="run"` lets it act.', source=SOURCE)
        return None

    async def _review_lane(self, turns: list[Turn]) -> None:
        self._desk.check_reviewer()
        if self._desk.enter(lambda budget: budget.lane(self._key)):
            self.record.review = await self._review(Episode(self._key, self.state.messages, turns), None)

    async def _review(self, episode: Episode, trace: Trace | None) -> Review:
        """With a trace, the episode's last turn waits at the gate. Without one, the episode has finished."""
        assert self._reviewer is not None
        request = self._request(episode, trace)
        review = Review(
            verdict="failed", note="The review was cancelled before it finished.", reviewer="the reviewer"
        )
        try:
            # The reviewer's calls are not the agent's, and are not charged to its limits.
            with model_origin("helper"), suspend_limits(), message_limit(None):
                review = await self._reviewer(request)
        finally:
            review.event_id = episode.turns[-1].event_id if trace else None
            self._reviews.append(review)
            self.record.add_cost([review])
            subject = "the turn" if trace else "the finished episode, drawn at random"
            transcript().info(describe_review(review, subject), source=SOURCE)
        self._desk.note(review)
        if review.verdict == "failed":
            self._desk.check_reviewer()
        return review

    def _request(self, episode: Episode, trace: Trace | None) -> ReviewRequest:
        turns = episode.turns
        traces = [worst(self._policy.traces(turn).values()) for turn in turns]
        kept = Transcript.of(episode.with_traces(traces))
        places = {message.turn.event_id: index for index, message in enumerate(kept.messages) if message.turn}
        # The gate's own state lacks the last turn if that is held, or if a later solver replaced the state.
        is_current = not turns or turns[-1].step is not None
        judged = turns[-1:] if trace else turns
        return ReviewRequest(
            sample_id=self.state.sample_id,
            epoch=self.state.epoch,
            metadata=self.state.metadata,
            messages=episode.messages if is_current else [*turns[-1].context, turns[-1].message],
            tool_calls=[call for turn in judged for call in turn.message.tool_calls or []],
            flagged_text=next((flag.text for flag in trace.flags()), "") if trace else "",
            score=trace.risk if trace else None,
            transcript=kept,
            held=places[turns[-1].event_id] if trace else None,
            concern=self._policy.concern,
        )
