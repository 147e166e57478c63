"""DATA to learn from or measure on, with the verdicts of the audits among it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from probe_monitor.audit.queue.store import Audit
from probe_monitor.audit.weighting import sampling_weights
from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.read.inputs import read_episodes
from probe_monitor.episodes.truth import AUDIT_SCORER
from probe_monitor.files.audits import is_audit
from probe_monitor.training.data.dataset import Dataset, label_episodes


def read_labelled(
    locations: Sequence[str], label: str | None, incident: Collection[str] = (), group: str | None = None
) -> Dataset:
    """Labelled episodes. The arguments after `locations` are those of `label_episodes`.

    An audit, among `locations` or as `label`, gives its verdicts to the other data's episodes, and adds the
    reviewed episodes that the other data lacks.
    """
    if label and is_audit(label):
        locations, label = [*locations, label], None
    audits = [location for location in locations if is_audit(location)]
    others = read_episodes([location for location in locations if location not in audits])
    reviewed = {_identity(episode): episode for episode in read_episodes(audits)}
    dataset = label_episodes(
        _joined(others, reviewed), label or ("label" if audits else None), incident, group
    )
    if dataset.label == AUDIT_SCORER and not audits:
        return replace(dataset, representative=len(dataset.examples) == dataset.episodes)
    for audit in audits:
        dataset = _weighted(dataset, Audit(audit))
    return dataset


def _joined(episodes: Iterable[Episode], reviewed: dict[tuple[str, str], Episode]) -> Iterator[Episode]:
    for episode in episodes:
        match = reviewed.pop(_identity(episode), None)
        yield replace(episode, verdict=match.verdict) if match else episode
    yield from reviewed.values()


def _weighted(dataset: Dataset, audit: Audit) -> Dataset:
    """An audit reviews mostly the top scores, so its episodes count by how many others each stands for."""
    files = {PurePath(item.source.location).name for item in audit.items() if item.source}
    audited = {example for example in dataset.examples if _may_be_from(example.episode, files)}
    weights = sampling_weights(audit, {example.episode.id for example in audited})
    if weights is None:
        return replace(dataset, representative=False)
    examples = [
        replace(e, stands_for=weights.get(e.episode.id, e.stands_for)) if e in audited else e
        for e in dataset.examples
    ]
    return replace(dataset, examples=examples)


def _may_be_from(episode: Episode, files: Collection[str]) -> bool:
    """The id of a log's episode names its run. Any other id is unique only within its file."""
    origin = episode.origin
    return origin is None or origin.is_log or PurePath(origin.location).name in files


def _identity(episode: Episode) -> tuple[str, str]:
    """A file may have moved since it was audited, and a log may have been copied under another name."""
    origin = episode.origin
    return episode.id, PurePath(origin.location).name if origin and not origin.is_log else ""
