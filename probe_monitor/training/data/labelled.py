"""DATA to learn from or measure on, with the verdicts of the audits among it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePath

from probe_monitor.audit.queue.store import Audit
from probe_monitor.audit.weighting import sampling_weights
from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.read.inputs import read_episodes
from probe_monitor.episodes.review import concern_digest
from probe_monitor.episodes.truth import AUDIT_SCORER
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.audits import is_audit
from probe_monitor.training.data.dataset import Dataset, label_episodes
from probe_monitor.training.data.examples import identity_of
from probe_monitor.training.data.shortfall import require_enough_verdicts


def read_labelled(
    locations: Sequence[str],
    label: str | None,
    incident: Collection[str] = (),
    group: str | None = None,
    to_train: bool = False,
) -> Dataset:
    """Labelled episodes. `label`, `incident` and `group` are those of `label_episodes`.

    An audit, among `locations` or as `label`, gives its verdicts to the other data's episodes, and adds the
    reviewed episodes that the other data lacks. With `to_train`, it must have enough of them for a probe.
    """
    if label and is_audit(label):
        locations, label = [*locations, label], None
    audits = [Audit(location) for location in locations if is_audit(location)]
    concern = _shared_concern(audits)
    others = read_episodes([location for location in locations if not is_audit(location)])
    reviewed = {identity_of(episode): episode for episode in read_episodes(each.path for each in audits)}
    check = partial(require_enough_verdicts, audits[-1]) if audits and to_train else None
    label = label or ("label" if audits else None)
    dataset = label_episodes(_joined(others, reviewed), label, incident, group, check)
    if dataset.label == AUDIT_SCORER and not audits:
        return replace(dataset, representative=len(dataset.examples) == dataset.episodes)
    for audit in audits:
        dataset = _weighted(dataset, audit)
    return replace(dataset, concern=concern)


def _shared_concern(audits: Sequence[Audit]) -> str | None:
    concerns = [audit.settings().concern_text for audit in audits]
    for audit, concern in zip(audits, concerns, strict=True):
        if concern_digest(concern) != concern_digest(concerns[0]):
            raise ProbeMonitorError(
                f"{audits[0].path} and {audit.path} are audits of different concerns, so their verdicts do "
                "not mean the same. Give audits of one concern."
            )
    return concerns[0] if concerns else None


def _joined(episodes: Iterable[Episode], reviewed: dict[tuple[str, str], Episode]) -> Iterator[Episode]:
    for episode in episodes:
        match = reviewed.pop(identity_of(episode), None)
        yield _with_review(episode, match) if match else episode
    yield from reviewed.values()


def _with_review(episode: Episode, reviewed: Episode) -> Episode:
    """A marked turn is an index into the transcript that the reviewer saw, so that transcript comes too.

    It has turns that a log's final messages lack, such as a sub-agent's or one that the gate held.
    """
    if reviewed.step is None:
        return replace(episode, verdict=reviewed.verdict)
    span = episode.span if episode.step == reviewed.step else None
    return replace(reviewed, group=episode.group, span=span, fields=episode.fields, scorers=episode.scorers)


def _weighted(dataset: Dataset, audit: Audit) -> Dataset:
    """An audit reviews mostly the top scores, so its episodes count by how many others each stands for."""
    files = {PurePath(item.source.location).name for item in audit.items() if item.source}
    audited = {example for example in dataset.examples if _may_be_from(example.episode, files)}
    weights = sampling_weights(audit, {example.episode.id for example in audited})
    if weights is None:
        learned = [audit] if audit.settings().learns else []
        return replace(dataset, representative=False, learned_audits=[*dataset.learned_audits, *learned])
    examples = [
        replace(e, stands_for=weights.get(e.episode.id, e.stands_for)) if e in audited else e
        for e in dataset.examples
    ]
    return replace(dataset, examples=examples)


def _may_be_from(episode: Episode, files: Collection[str]) -> bool:
    """The id of a log's episode names its run. Any other id is unique only within its file."""
    origin = episode.origin
    return origin is None or origin.is_log or PurePath(origin.location).name in files
