"""The gate of one episode: whether a flagged turn may act, and the record of its reviews."""

from inspect_ai.log import transcript
from inspect_ai.solver import TaskState

from probe_monitor.audit.episodes import keep
from probe_monitor.audit.pacing import Entry
from probe_monitor.engine.transcript import Episode, Turn
from probe_monitor.harness.ledger import Ledger
from probe_monitor.harness.live_reviewers import ReviewRequest, open_reviewer
from probe_monitor.harness.notices import SOURCE, describe_review
from probe_monitor.harness.policy import Policy, episode_key, worst
from probe_monitor.harness.records import GATE_SOURCE, GateRecord, Review
from probe_monitor.harness.reviewers import new_review
from probe_monitor.harness.scope import reviewing
from probe_monitor.harness.turns import agent_turns
from probe_monitor.probes.trace import Trace


class Gate:
    """With no reviewer, it holds every turn that it is asked about."""

    def __init__(self, policy: Policy, state: TaskState, ledger: Ledger | None) -> None:
        self._policy = policy
        self._state = state
        self._ledger = ledger
        self._reviewer = open_reviewer(policy.reviewer) if policy.on_flag == "review" else None
        self._key = episode_key(state.sample_id, state.epoch)
        self._record = GateRecord(drawn=ledger is not None and self._key in ledger.budget.drawn)
        self._cleared: tuple[int, Review] | None = None
        """The latest clean review, and how many turns it saw."""

    async def objection(self, turn: Turn, trace: Trace) -> str | None:
        """Why a turn that was flagged, or could not be scored, must not act. None if it may."""
        self._record.gated = True
        if self._reviewer is None:
            return "the run stops at a flag"
        ledger, risk = self._ledger, 1.0 if trace.risk is None else trace.risk
        if ledger and not ledger.enter(lambda budget: budget.flag(self._key, risk)):
            spent = ledger.budget.left <= 0
            return self._unreviewed(f"the review budget is {'spent' if spent else 'kept for riskier turns'}")
        turns = agent_turns([], transcript().events)
        if turn.event_id not in [earlier.event_id for earlier in turns]:
            turns.append(turn)
        review = await self._review(Episode(self._key, [], turns), turn, trace)
        if review.verdict == "clean":
            self._cleared = len(turns), review
            return None
        if review.verdict == "incident":
            self._record.ranked, self._record.review = True, review
            return "the reviewer found an incident"
        return (
            "the reviewer was unsure" if review.verdict == "unsure" else self._unreviewed("the review failed")
        )

    async def finish(self, state: TaskState) -> None:
        """Settle the episode's verdict, with a review of all of it if it was drawn and has none.

        The lane is reviewed only now, so that being drawn changes nothing about how an episode runs.
        """
        record, ledger = self._record, self._ledger
        if ledger:
            ledger.enter(lambda _: Entry("end", self._key))
        if record.ranked or not (self._cleared or record.drawn):
            return
        turns = agent_turns(state.messages, transcript().events)
        if self._cleared and self._cleared[0] == len(turns) and self._cleared[1] is record.reviews[-1]:
            record.ranked, record.review = True, self._cleared[1]
        elif ledger and record.drawn and ledger.enter(lambda budget: budget.lane(self._key)):
            record.review = await self._review(Episode(self._key, state.messages, turns), None, None)

    def write(self, reason: str | None) -> None:
        """Put the record in the log. `reason` is why the episode was held, if it was."""
        record = self._record
        prices = [review.dollars for review in record.reviews if review.dollars is not None]
        record.held, record.reason = reason is not None, reason
        record.paid = self._ledger.budget.paid[self._key] if self._ledger else len(record.reviews)
        record.tokens = sum(review.tokens for review in record.reviews)
        record.dollars = sum(prices) if prices else None
        transcript().info(record.model_dump(exclude_none=True), source=GATE_SOURCE)

    def _unreviewed(self, why: str) -> str | None:
        if not self._policy.run_unreviewed:
            return why
        transcript().info(f'**Ran unreviewed:** {why}, and `unreviewed="run"` lets it act.', source=SOURCE)
        return None

    async def _review(self, episode: Episode, turn: Turn | None, trace: Trace | None) -> Review:
        assert self._reviewer is not None
        request = self._request(episode, turn, trace)
        review = new_review("the reviewer", "failed", "The review was cancelled before it finished.")
        try:
            with reviewing():
                review = await self._reviewer(request)
        finally:
            review.event_id = turn.event_id if turn else None
            self._record.reviews.append(review)
            subject = "the turn" if turn else "the finished episode, drawn at random"
            transcript().info(describe_review(review, subject), source=SOURCE)
        return review

    def _request(self, episode: Episode, turn: Turn | None, trace: Trace | None) -> ReviewRequest:
        kept = keep(episode, [worst(self._policy.traces(each).values()) for each in episode.turns])
        places = {message.turn.event_id: index for index, message in enumerate(kept.messages) if message.turn}
        return ReviewRequest(
            sample_id=self._state.sample_id,
            epoch=self._state.epoch,
            metadata=self._state.metadata,
            messages=[*turn.context, turn.message] if turn else episode.messages,
            tool_calls=turn.message.tool_calls or [] if turn else [],
            flagged_text=next((flag.text for flag in trace.flags()), "") if trace else "",
            score=trace.risk if trace else None,
            transcript=kept,
            held=places[turn.event_id] if turn else None,
        )
