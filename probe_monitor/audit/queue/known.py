"""Verdicts that were given before an audit began, in a sheet or in another audit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten

from probe_monitor.audit.queue.importing import read_sheet
from probe_monitor.audit.queue.store import Audit, Item
from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.population import Population
from probe_monitor.episodes.review import IS_INCIDENT, Review, concern_digest
from probe_monitor.episodes.transcript import Transcript
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.audits import is_audit


@dataclass(frozen=True)
class KnownVerdicts:
    reviews: dict[str, Review]
    """By episode id."""
    notes: list[str]
    """What was left out."""


def read_known(paths: Sequence[Path], population: Population, concern: str) -> KnownVerdicts:
    """The incident and clean verdicts that some files hold on a population's episodes, for its concern."""
    ids = {episode.id for episode in population.episodes} if paths else set()
    found: dict[str, tuple[Review, Path]] = {}
    notes: list[str] = []
    for path in dict.fromkeys(paths):
        given = (_from_audit if is_audit(path) else _from_sheet)(path, population, concern)
        notes += _left_out(path, given, ids)
        for id, review in given.items():
            if id in ids and review.verdict in IS_INCIDENT:
                first, source = found.setdefault(id, (review, path))
                if first.verdict != review.verdict:
                    raise ProbeMonitorError(
                        f"{id!r} is {first.verdict} in {source} and {review.verdict} in {path}. "
                        "Settle which is right, and correct the other."
                    )
    return KnownVerdicts({id: review for id, (review, _) in found.items()}, notes)


def _left_out(path: Path, given: dict[str, Review], ids: set[str]) -> Iterator[str]:
    if not given:
        raise ProbeMonitorError(f"{path} holds no verdicts. Fill some in, or leave it out of --known.")
    strangers = [id for id in given if id not in ids]
    if len(strangers) == len(given):
        raise ProbeMonitorError(
            f"No verdict in {path} is on one of these episodes: its first is on {strangers[0]!r}, and their "
            f"ids look like {min(ids)!r}. Give the data that it is about too, or leave it out of --known."
        )
    if strangers:
        yield (
            f"{len(strangers):,} of the {len(given):,} verdicts in {path} match no episode, "
            f"and are left out. The first is on {strangers[0]!r}."
        )
    if unsure := sum(review.verdict == "unsure" for id, review in given.items() if id in ids):
        yield f"Unsure verdicts in {path} settle nothing, and are left out: {unsure:,}."


def _from_sheet(path: Path, population: Population, concern: str) -> dict[str, Review]:
    given = read_sheet(path, [episode.id for episode in population.episodes], concern)
    steps = {id: review.step for id, review in given.items() if review.step is not None}
    for episode in population.fetch([each for each in population.episodes if each.id in steps]):
        if steps[episode.id] not in Transcript.of(episode).steps:
            raise ProbeMonitorError(
                f"In {path}, the turn marked for {episode.id!r} is not the agent's. Correct or clear it."
            )
    return given


def _from_audit(path: Path, population: Population, concern: str) -> dict[str, Review]:
    audit = Audit(path)
    theirs = audit.settings().concern_text
    if concern_digest(theirs) != concern_digest(concern):
        raise ProbeMonitorError(
            f"The verdicts in {path} are for another concern: {shorten(theirs, 500)!r}. "
            "Give this audit the same --concern, or leave them out of --known."
        )
    judged = [item for item in audit.items() if not item.is_open]
    if episode := first_changed(audit, judged, population):
        raise ProbeMonitorError(
            f"{episode.where}: {episode.id!r} is not the transcript that was judged under that id in {path}. "
            f"Give other runs ids of their own, or leave {path} out of --known."
        )
    return {item.id: item.standing for item in judged if item.standing}


def first_changed(audit: Audit, items: Sequence[Item], population: Population) -> Episode | None:
    """An episode that has the id of one of an audit's items, and another transcript."""
    by_id = {item.id: item for item in items}
    for episode in population.fetch([each for each in population.episodes if each.id in by_id]):
        held = audit.transcript(by_id[episode.id])
        if held and list(held.plain_texts()) != list(Transcript.of(episode).plain_texts()):
            return episode
    return None
