"""Carrying the flags and verdicts of a failed attempt into the next attempt's transcript."""

import json

from inspect_ai.log import transcript

from probe_monitor.episodes.notices import SOURCE
from probe_monitor.episodes.records import ATTEMPT_SOURCE
from probe_monitor.episodes.turns import failed_attempt
from probe_monitor.harness.gate.attempts import Attempt
from probe_monitor.harness.gate.ledger import Ledger


def end_attempt(attempt: Attempt, failed: bool) -> None:
    ledger = Ledger(attempt.task.spec.task_id)
    if not failed:
        ledger.forget_attempts(attempt.episode)
    elif kept := failed_attempt(transcript().events):
        ledger.add_attempt(attempt.episode, kept.model_dump_json(exclude_none=True, fallback=str))


def recall_attempts(attempt: Attempt) -> None:
    for stored in Ledger(attempt.task.spec.task_id).attempts(attempt.episode):
        transcript().info("**An earlier attempt failed.** Its flags and verdicts still count.", source=SOURCE)
        transcript().info(json.loads(stored), source=ATTEMPT_SOURCE)
