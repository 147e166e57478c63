"""Telling the owner of an audit that it has too few verdicts to train on, and how to get more."""

import shlex
from collections.abc import Sequence

from probe_monitor.audit.queue.store import Audit
from probe_monitor.audit.sampling.budget import amount_text
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.audits import transaction
from probe_monitor.training.data.examples import Example
from probe_monitor.training.data.splits import MIN_GROUPS, given_split, without_repeats


def require_enough_verdicts(audit: Audit, examples: Sequence[Example]) -> None:
    """Each class must be in enough groups to fit, to validate and to measure on different ones."""
    if given_split(examples):
        return
    distinct = without_repeats(examples)
    for incident, noun in (True, "incidents"), (False, "clean episodes"):
        found = sum(example.incident == incident for example in examples)
        groups = len({example.group for example in distinct if example.incident == incident})
        if groups >= MIN_GROUPS:
            continue
        has = f"{found}"
        if groups < found:
            has += f", in only {groups} (copies and runs of one task are one group; see --group)"
        raise ProbeMonitorError(
            f"A probe needs at least {MIN_GROUPS} {noun} in different groups, and {audit.path} has {has}. "
            f"So it needs {MIN_GROUPS - groups} more. {_how_to_get_more(audit)}"
        )


def _how_to_get_more(audit: Audit) -> str:
    settings, path = audit.settings(), str(audit.path)
    review = shlex.join(["probe-monitor", "review", path])
    if waiting := sum(item.is_open for item in audit.items()):
        return f"Its queue has {waiting:,} left to review:\n  {review}"
    with transaction(audit.path) as db:
        unqueued, their_cost = db.execute(
            "SELECT count(*), sum(cost) FROM episodes WHERE number NOT IN (SELECT episode FROM queue)"
        ).fetchone()
    if not unqueued:
        return "All of its episodes have been reviewed. Audit more runs, and give `train` both audits."
    budget = settings.budget + min(settings.budget, their_cost) if settings.budget else their_cost
    inputs = map(audit.locate, settings.inputs)
    options = "--budget", amount_text(budget, settings.unit), "--out", path
    top_up = shlex.join(["probe-monitor", "allocate", *inputs, *options])
    return f"Top it up, and review the new items:\n  {top_up}\n  {review}"
