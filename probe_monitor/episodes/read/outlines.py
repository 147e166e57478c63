"""An episode's outline: all that a population holds of it, which is small however long its transcript is."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from probe_monitor.episodes.digests import content_digest
from probe_monitor.episodes.episode import CHARACTERS_A_TOKEN, Episode
from probe_monitor.episodes.population import Population

MAX_FIELD_BYTES = 1024


def small_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in fields.items()
        if len(json.dumps(value, default=str)) <= MAX_FIELD_BYTES
    }


def outline_of(episode: Episode) -> Episode:
    return replace(
        episode,
        messages=(),
        turns=(),
        fields=small_fields(episode.fields),
        tokens=episode.characters() / CHARACTERS_A_TOKEN,
        digest=content_digest(episode),
    )


def read_unscored(read: Callable[[], Iterator[Episode]]) -> Population:
    """The episodes of a file of transcripts, which `read` goes through again for each fetch."""

    def fetch(wanted: Sequence[Episode]) -> Iterator[Episode]:
        ids = {episode.id for episode in wanted}
        return (episode for episode in (read() if ids else ()) if episode.id in ids)

    return Population(list(map(outline_of, read())), fetch)
