"""How many episodes of an audit's population each reviewed one stands for."""

from collections.abc import Collection

from probe_monitor.audit.queue.store import Audit
from probe_monitor.files.audits import transaction


def sampling_weights(audit: Audit, labelled: Collection[str]) -> dict[str, float] | None:
    """Inverse-probability weights (Horvitz and Thompson 1952), at the rates that were really reviewed.

    A labelled episode stands for itself. The rest of the ranked lane is shared among that lane's labelled
    episodes, and the rest of the population among those drawn at random. A learner's picks have no known
    chance of selection, so they are never weighted.

    Args:
        audit: It knows the population and the lanes.
        labelled: The ids of the episodes that have a label, from a verdict or from elsewhere.

    Returns:
        Weights by id, where they may differ from 1. None if no labelled episode can stand for the rest.
    """
    with transaction(audit.path) as db:
        rows = db.execute("SELECT id, in_pool, draw FROM episodes").fetchall()
    if audit.settings().learns:
        return {} if all(row["id"] in labelled for row in rows) else None
    ranked = [row["id"] for row in rows if not row["in_pool"]]
    pool = [row["id"] for row in rows if row["in_pool"]]
    drawn = [row["id"] for row in rows if row["draw"] is not None]
    weights: dict[str, float] = {}
    for stratum, sample in (ranked, ranked), (pool, drawn):
        unknown = sum(id not in labelled for id in stratum)
        known = [id for id in sample if id in labelled]
        if unknown and not known:
            return None
        weights |= {id: 1 + unknown / len(known) for id in known}
    return weights
