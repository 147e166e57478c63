"""An audit's verdicts, written into copies of the Inspect logs that it was made from."""

from collections import defaultdict
from datetime import datetime
from pathlib import Path, PurePosixPath

from inspect_ai.log import ProvenanceData, edit_score, read_eval_log, write_eval_log
from inspect_ai.scorer import ScoreEdit

from probe_monitor.audit.queue.store import Audit, Item
from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.read.logs import open_log
from probe_monitor.episodes.truth import AUDIT_SCORER
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.atomic import replacing
from probe_monitor.files.locations import is_missing
from probe_monitor.files.outputs import check_output


def write_reviewed_logs(audit: Audit, folder: Path) -> tuple[list[str], int]:
    """Copy each log that has verdicts into `folder`, with each verdict as the sample's score `audit`.

    Returns:
        The copies, and how many verdicts they hold.
    """
    by_log: dict[str, list[Item]] = defaultdict(list)
    for item in audit.items():
        if not item.is_open and item.source and item.source.is_log:
            by_log[audit.locate(item.source.location)].append(item)
    if not by_log:
        raise ProbeMonitorError(f"{audit.path} holds no verdict on an episode from an Inspect log.")
    copies = {location: folder / PurePosixPath(location).name for location in by_log}
    if len(set(copies.values())) < len(copies):
        raise ProbeMonitorError("Two of the logs have one file name, so their copies cannot share a folder.")
    sources = audit.sources()
    for location, copy in copies.items():
        if is_missing(location):
            raise ProbeMonitorError(
                f"The log {location} is not there. Put it back where it was beside the audit."
            )
        check_output(copy, sources)
        open_log(location)
    for location, copy in copies.items():
        _write_copy(audit, location, copy, by_log[location])
    return [str(copy) for copy in copies.values()], sum(map(len, by_log.values()))


def _write_copy(audit: Audit, location: str, copy: Path, items: list[Item]) -> None:
    log, concern = read_eval_log(location), audit.settings().concern_text
    for item in items:
        source, given = item.source, item.standing
        assert source and source.sample_id is not None and given
        provenance = ProvenanceData(
            author=given.reviewer,
            timestamp=datetime.fromisoformat(given.time),
            reason=given.note or "Reviewed in a probe-monitor audit.",
            metadata={"via": given.via},
        )
        metadata: dict[str, object] = {"concern": concern}
        if (step := _sample_step(audit, item, location)) is not None:
            metadata["incident_step"] = step
        edit = ScoreEdit(
            value=given.verdict, explanation=given.note or None, metadata=metadata, provenance=provenance
        )
        edit_score(log, source.sample_id, AUDIT_SCORER, edit, recompute_metrics=False, epoch=source.epoch)
    with replacing(copy) as scratch:
        write_eval_log(log, str(scratch), format="json" if copy.suffix == ".json" else "eval")


def _sample_step(audit: Audit, item: Item, location: str) -> int | None:
    """The marked turn's index in the sample's own messages, which lack those of sub-agents."""
    if item.step is None or (transcript := audit.transcript(item)) is None:
        return None
    log = open_log(location)
    (sample,) = log.samples_of([Episode(item.id, origin=item.source)])
    steps = {turn.event_id: turn.step for turn in log.episode(sample).turns}
    event_id = transcript.event_id(item.step)
    return steps.get(event_id) if event_id else None
