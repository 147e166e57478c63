"""Scoring a corpus into a file of rows, so that an interrupted run loses nothing that it finished."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from probe_monitor.audit.learning.records import episode_state, observer_layers, pool_turn
from probe_monitor.concurrency import work_through
from probe_monitor.engine.cluster import Cluster
from probe_monitor.episodes.digests import scan_digest, transcript_digest
from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.read.scans import ScanRow
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.activations import Floats
from probe_monitor.probes.folders import find_model
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.watch import Tap
from probe_monitor.scoring.episode import EPISODES_AT_ONCE, live_traces, score_episode
from probe_monitor.scoring.journal import finished_rows, open_journal
from probe_monitor.scoring.observer import Observer
from probe_monitor.scoring.states import State, StateCache, observer_key

_EPISODES_PER_BATCH = 2 * EPISODES_AT_ONCE


@dataclass(frozen=True)
class _Job:
    place: int
    episode: Episode
    earlier: ScanRow | None


@dataclass(frozen=True)
class _Done:
    place: int
    row: ScanRow
    state: State | None
    """For an audit to learn from, if the observer read every turn just now."""


@dataclass
class ScanSummary:
    episodes: int = 0
    flagged: int = 0
    unscored: Counter[str] = field(default_factory=Counter)
    """How many, by reason."""
    resumed: int = 0
    """How many an earlier run had already read."""


def check_data(episodes: Iterable[Episode], probe: ProbeFile, observer: Observer, keep: Path | None) -> int:
    """Count the episodes without the model, so that a bad row shows before any long work.

    Args:
        episodes: The data.
        probe: The probe that will score it.
        observer: How that will be run.
        keep: An earlier output, of which this scan may only bring the scores up to date.
    """
    files: dict[str, str] = {}
    digests = set[str]()
    for episode in episodes:
        location = episode.origin.location if episode.origin else ""
        if episode.id in files:
            raise ProbeMonitorError(
                f"Two episodes have the id {episode.id!r}, in {files[episode.id]} and in {location}. "
                "Give each its own, or scan the files one at a time."
            )
        files[episode.id] = location
        if keep:
            settings = observer.dtype, observer.window
            digests |= {transcript_digest(episode), scan_digest(episode, probe.hash, settings)}
    if not files:
        raise ProbeMonitorError("The data holds no episodes. Check the paths.")
    if keep:
        _refuse_losing_scores(keep, probe, files, digests)
    return len(files)


def _refuse_losing_scores(out: Path, probe: ProbeFile, files: dict[str, str], digests: set[str]) -> None:
    fix = "Choose another --out, or replace them with --overwrite."
    scanned = set(map(os.path.abspath, files.values()))
    for row in finished_rows(out):
        if row["probe_hash"] != probe.hash:
            raise ProbeMonitorError(f"{out} holds the scores of another probe ({row['probe']}). {fix}")
        origin = row.get("origin") or {}
        location = origin.get("location", "")
        is_retried = origin.get("sample_id") is not None and row["id"] in files
        has_moved = row.get("transcript_digest", row["digest"]) in digests
        if not (os.path.abspath(location) in scanned or is_retried or has_moved):
            raise ProbeMonitorError(
                f"{out} holds scores for {location}, which this scan does not read. {fix}"
            )


def digest(episode: Episode, probe: ProbeFile, observer: Observer) -> str:
    """It covers the dtype that the observer chooses here, so a scan resumed elsewhere never mixes two."""
    dtype = observer.dtype
    if dtype in (None, "auto") and len(live_traces(episode, probe)) < len(episode.turns):
        dtype = observer.reader(probe).dtype
    return scan_digest(episode, probe.hash, (dtype, observer.window))


def scan(
    episodes: Iterable[Episode],
    probe: ProbeFile,
    observer: Observer,
    out: Path,
    advance: Callable[[int], None],
    cluster: Cluster | None = None,
) -> ScanSummary:
    """Write a row for each episode, in their order. `out` appears only when it is complete."""
    summary = ScanSummary()
    if cluster:
        # Workers have their own working folders.
        folder = Path(observer.model or find_model(probe.card.model)).expanduser()
        model = str(folder.resolve()) if folder.is_dir() else observer.model
        dtype = cluster.dtype if observer.dtype in (None, "auto") else observer.dtype
        observer = replace(observer, model=model, device=cluster.device, dtype=dtype)
    with open_journal(out) as journal:

        def jobs() -> Iterator[_Job]:
            for place, episode in enumerate(episodes):
                earlier = journal.earlier(digest(episode, probe, observer))
                summary.resumed += earlier is not None
                yield _Job(place, episode, earlier)

        def finish(done: _Done) -> None:
            row = done.row
            if done.state is not None and row.observer and row.content_digest:
                with suppress(
                    OSError
                ):  # The scores do not need the cache, and `allocate` says what it lacks.
                    StateCache(row.observer).put(row.content_digest, done.state)
            journal.add(done.place, row)
            summary.episodes += 1
            summary.flagged += row.score.flagged
            summary.unscored.update([row.score.unscored] if row.score.unscored else [])
            advance(1)

        if cluster:
            for done in cluster.map(partial(_score_batch, probe, observer), jobs(), _EPISODES_PER_BATCH):
                finish(done)
        else:
            asyncio.run(_score_all(jobs(), probe, observer, finish))
    return summary


async def _score_all(
    jobs: Iterator[_Job], probe: ProbeFile, observer: Observer, finish: Callable[[_Done], object]
) -> None:
    async def score(job: _Job) -> None:
        finish(await _score(job, probe, observer))

    await work_through(jobs, score, EPISODES_AT_ONCE + 1)


async def _score(job: _Job, probe: ProbeFile, observer: Observer) -> _Done:
    # The pass ends at the probe's deepest layer, and no more of the model is run for the learner's sake.
    deepest = max(probe.card.layers)
    layers = tuple(sorted({min(layer, deepest) for layer in observer_layers(probe.card.model.n_layers)}))
    pooled: list[Floats | None] = []
    tap = Tap(
        layers, lambda activations: pooled.append(None if activations is None else pool_turn(activations))
    )
    scored = await score_episode(job.episode, probe, observer, job.earlier.traces if job.earlier else (), tap)

    key, state = job.earlier.observer if job.earlier else None, None
    if pooled and len(pooled) == len(scored.turns):
        reader = await observer.open(probe)
        key = observer_key(reader.checkpoint.identity, reader.dtype, reader.window, layers)
        state = episode_state(scored.turns, pooled)
    return _Done(job.place, ScanRow.of(replace(scored, observer=key), digest(scored, probe, observer)), state)


def _score_batch(probe: ProbeFile, observer: Observer, jobs: list[_Job]) -> list[_Done]:
    done: list[_Done] = []
    asyncio.run(_score_all(iter(jobs), probe, observer, done.append))
    return done
