"""What `allocate` and `compare` share: the options that say what the learner reads, and that reading."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

from probe_monitor.cli.common import DEFAULT_OBSERVER, Command, progress, ray_option, reader_options
from probe_monitor.errors import ProbeMonitorError

if TYPE_CHECKING:
    from probe_monitor.audit.queue.pool import Recorder
    from probe_monitor.audit.queue.store import ObserverNote
    from probe_monitor.episodes.episode import Episode
    from probe_monitor.episodes.population import Population


def learning_options(command: Command) -> Command:
    command = reader_options(ray_option(command))
    for option in (
        click.option(
            "--model",
            metavar="ID",
            help=f"The model that reads the transcripts.  [default: {DEFAULT_OBSERVER}, if none is scored]",
        ),
        click.option(
            "--scorer",
            "scorers",
            metavar="NAME",
            multiple=True,
            help="Also weigh this scorer's or field's numbers or grades. Repeatable.",
        ),
        click.option(
            "--probe",
            "probes",
            metavar="NAME",
            multiple=True,
            help="Whose scores to take. Repeatable.  [default: every probe in DATA]",
        ),
    ):
        command = option(command)
    return command


@dataclass(frozen=True)
class Recording:
    """Where the learner's record of each episode comes from."""

    recorder: "Recorder | None"
    """None for the words alone."""
    notes: list[str]
    observer: "ObserverNote | None" = None
    """The one that was run for this audit, and that a top-up will use again."""


@dataclass(frozen=True)
class ObserverOptions:
    model: str | None
    device: str | None
    dtype: str | None
    window: int | None
    ray: str | None

    def refuse(self, why: str) -> None:
        """Stop if any was given, where no model will run."""
        if given := [name for name, value in vars(self).items() if value is not None]:
            raise ProbeMonitorError(f"--{given[0]} is for the observer, and {why}")

    def record(
        self, population: "Population", earlier: "ObserverNote | None" = None, dry_run: bool = False
    ) -> Recording:
        """Run the observer if it was asked for, now or in an `earlier` round, or if nothing is scored."""
        if population.columns and not self.model and not earlier:
            self.refuse("scored data is read by none unless --model names one.")
            return _from_scan(population)
        if dry_run:
            name = self.model or (earlier.model.name if earlier else DEFAULT_OBSERVER)
            return Recording(None, [f"Without --dry-run, {name} reads the transcripts that it has not yet."])
        return self._observe(population, earlier)

    def _observe(self, population: "Population", earlier: "ObserverNote | None") -> Recording:
        from probe_monitor.probes.folders import find_model
        from probe_monitor.scoring.observing import cache_of, distinct_transcripts, note_of, read_states

        transcripts = distinct_transcripts(population)
        keeps_observer = (self.model, self.dtype, self.window) == (None, None, None)
        if earlier and keeps_observer and all(map(cache_of(earlier).has, transcripts)):
            return Recording(cache_of(earlier).record, [_read_note(earlier, 0, len(transcripts))], earlier)

        from probe_monitor.engine.cluster import connect
        from probe_monitor.engine.cluster_reader import open_reader

        model, revision, dtype, window = self.model or DEFAULT_OBSERVER, None, self.dtype, self.window
        if earlier and not self.model:
            model, revision = find_model(earlier.model), earlier.model.revision
            dtype, window = dtype or earlier.dtype, window or earlier.window
        with connect(self.ray, self.device) as cluster:
            reader = open_reader(model, revision, self.device, dtype, window, cluster)
            note = note_of(reader)
            cache = cache_of(note)
            unread = [outline for digest, outline in transcripts.items() if not cache.has(digest)]
            if unread:
                with progress("Reading", len(unread)) as advance:
                    read_states(population.fetch(unread), reader, advance, cluster)
        return Recording(cache.record, [_read_note(note, len(unread), len(transcripts))], note)


def _read_note(observer: "ObserverNote", read: int, total: int) -> str:
    if read == total:
        return f"{observer.model.name} read the transcripts, {total:,} in all."
    return f"{observer.model.name} read {read:,} of the {total:,} transcripts. The rest were in the cache."


def _from_scan(population: "Population") -> Recording:
    """The states that `scan` kept are used only if every episode has them from one observer."""
    from probe_monitor.scoring.states import StateCache

    with_turns = [each for each in population.episodes if each.observer or not _is_empty(each)]
    observers = {episode.observer for episode in with_turns}
    if len(observers) == 1 and (observer := next(iter(observers))):
        cache = StateCache(observer)
        if all(cache.has(episode.digest) for episode in with_turns):
            return Recording(cache.record, ["The learner also has the activations that `scan` kept."])
    why = "No model was run"
    if any(observers):
        why = "This machine's cache lacks one observer's activations for some of the scanned episodes"
    fix = f"To add activations, give --model {DEFAULT_OBSERVER}."
    return Recording(None, [f"{why}, so the learner has only the scores and the words. {fix}"])


def _is_empty(episode: "Episode") -> bool:
    """A probe found no turn in it."""
    return bool(episode.score and episode.score.probe_hash and not episode.score.turns)
