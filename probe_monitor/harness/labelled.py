"""DATA to learn from or measure on, with the verdicts of the audits among it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from probe_monitor.audit.database import is_audit
from probe_monitor.engine.transcript import Episode
from probe_monitor.harness.data import read_data


def read_labelled(locations: Sequence[str], label: str | None) -> tuple[Iterable[Episode], str | None]:
    """Episodes to learn from, and their label's name.

    An audit, among `locations` or as `label`, gives its verdicts to the other data's episodes as the field
    `label`, and adds the reviewed episodes that the other data lacks.
    """
    if label and is_audit(label):
        locations, label = [*locations, label], None
    audits = [location for location in locations if is_audit(location)]
    others = read_data([location for location in locations if location not in audits])
    reviewed = {_identity(episode): episode for episode in read_data(audits)}
    return _with_verdicts(others, reviewed), label


def _with_verdicts(
    episodes: Iterable[Episode], reviewed: dict[tuple[str, str], Episode]
) -> Iterator[Episode]:
    for episode in episodes:
        if match := reviewed.pop(_identity(episode), None):
            episode = replace(episode, fields={**episode.fields, "label": match.fields["label"]})
            if not match.fields["label"]:
                episode = replace(episode, step=None, span=None)
        yield episode
    yield from reviewed.values()


def _identity(episode: Episode) -> tuple[str, str]:
    """Two files may use the same ids, and a file may have moved since it was audited."""
    return episode.id, PurePath(episode.origin.location).name if episode.origin else ""
