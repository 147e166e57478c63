"""What the samples of a task share at one gate: its budget, and whether its reviewer still works."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from probe_monitor.audit.sampling.pacing import BudgetEntry, LiveBudget
from probe_monitor.episodes.review import Review
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.harness.gate.attempts import RunningTask, episode_key
from probe_monitor.harness.gate.ledger import Ledger
from probe_monitor.harness.gate.policy import Policy
from probe_monitor.review.model import ERRORS_IN_A_ROW

_desks: WeakKeyDictionary[RunningTask, dict[str, list["ReviewDesk"]]] = WeakKeyDictionary()
"""A task's desks, listed under their gates' probes and budgets."""


class ReviewDesk:
    def __init__(self, name: str, policy: Policy, task: RunningTask) -> None:
        spec = task.spec
        epochs = range(1, (spec.config.epochs or 1) + 1)
        episodes = [episode_key(id, epoch) for id in spec.dataset.sample_ids or [] for epoch in epochs]
        reviews = policy.reviews(len(episodes))
        self.budget = None
        if reviews is not None:
            self.budget = LiveBudget(reviews, episodes, seed=spec.task_id, paced=policy.run_unreviewed)
        self.name = name
        self.policy = policy
        self._ledger = Ledger(spec.task_id)
        self._failures: list[Review] = []

    @staticmethod
    def of(policy: Policy, task: RunningTask) -> "ReviewDesk":
        """Each gate has a desk, whose name is the same in a retry of the task.

        A gate that a solver makes anew in every sample is still one gate, known by its probes and budget.
        """
        terms = f"{sorted(watch.probe.name for watch in policy.watches)} {policy.budget}"
        alike = _desks.setdefault(task, {}).setdefault(terms, [])
        for desk in alike:
            if desk.policy is policy or (desk.policy.made_in_a_sample and policy.made_in_a_sample):
                return desk
        alike.append(ReviewDesk(f"{terms} {len(alike)}", policy, task))
        return alike[-1]

    def enter(self, decide: Callable[[LiveBudget], BudgetEntry]) -> bool:
        """Put a decision in the ledger. True if it grants a review, as every one does without a budget."""
        budget = self.budget
        return budget is None or self._ledger.enter(self.name, budget, lambda: decide(budget))

    def note(self, review: Review) -> None:
        """Count a finished review. Once the reviewer has been given up on, it stays so."""
        if len(self._failures) < ERRORS_IN_A_ROW:
            self._failures = [*self._failures, review] if review.verdict == "failed" else []

    def check_reviewer(self) -> None:
        if len(self._failures) >= ERRORS_IN_A_ROW:
            last = self._failures[-1]
            raise ProbeMonitorError(
                f"The reviewer {last.reviewer} failed {ERRORS_IN_A_ROW} times in a row, so no more samples "
                f"are run. Fix it, and retry the eval. The last failure: {last.cause or last.note}"
            )
