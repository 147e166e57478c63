"""Inspect logs of any version, read a few samples at a time."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import groupby
from pathlib import Path, PurePath
from typing import Any

import fsspec
import structlog
from inspect_ai.event import Event, InfoEvent
from inspect_ai.log import (
    EvalLog,
    EvalSample,
    EvalSampleSummary,
    EvalSpec,
    list_eval_logs,
    read_eval_log,
    read_eval_log_sample_summaries,
    read_eval_log_samples_by_id,
)

from probe_monitor.episodes.episode import Episode, Origin
from probe_monitor.episodes.read.kinds import HEADER_BYTES, JSON_LOG
from probe_monitor.episodes.records import (
    ATTEMPT_SOURCE,
    gate_outcome,
    read_failed_attempts,
    read_score,
)
from probe_monitor.episodes.turns import agent_turns, failed_attempt
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.locations import check_exists

AnySample = EvalSample | EvalSampleSummary
SampleKey = tuple[str | int, int]
"""A sample's id and epoch."""

_MOST_BATCHES = 100
"""Each batch parses the log's whole index again, so their number must not grow with the log."""


@dataclass(frozen=True)
class Log:
    """A log's location and header."""

    location: str
    header: EvalLog
    suffix: str = ""
    """Tells its episodes from those of a newer run that has the same `task_id`."""
    copies: Sequence[tuple["Log", set[SampleKey]]] = ()
    """Other copies of it, each with the samples for which it has more scores."""

    @property
    def spec(self) -> EvalSpec:
        return self.header.eval

    def episode_id(self, sample_id: str | int, epoch: int) -> str:
        """It is the same in a retry or a scored copy of the log, and differs in another run of the task."""
        return f"{self.spec.task}:{sample_id}:{epoch}:{self.spec.task_id[:8]}{self.suffix}"

    def outline(self, sample: AnySample) -> Episode:
        """What a summary tells. The fields are the task, the model, the metadata and each scorer's value."""
        task, model, metadata = self.spec.task, self.spec.model, sample.metadata or {}
        values = {name: score.value for name, score in (sample.scores or {}).items()}
        return Episode(
            id=self.episode_id(sample.id, sample.epoch),
            origin=Origin(self.location, None, sample.id, sample.epoch, sample.uuid, task, model),
            group=f"{task}:{sample.id}" if metadata.get("group") is None else str(metadata["group"]),
            fields={"task": task, "model": model} | metadata | values,
            scorers=list(values),
            target=sample.target,
        )

    def summaries(self) -> list[EvalSampleSummary]:
        with _reading(self.location):
            return read_eval_log_sample_summaries(self.location)

    def samples(self, keys: Sequence[SampleKey]) -> Iterator[EvalSample]:
        """Whole samples, in the order asked, with the scores that its copies add."""
        others = [(adds, copy._read([key for key in keys if key in adds])) for copy, adds in self.copies]
        for key, sample in zip(keys, self._read(keys), strict=True):
            for adds, samples in others:
                if key in adds:
                    _add_scores(sample, next(samples))
            yield sample

    def samples_of(self, outlines: Sequence[Episode]) -> Iterator[EvalSample]:
        origins = [outline.origin for outline in outlines if outline.origin]
        return self.samples([(o.sample_id, o.epoch or 1) for o in origins if o.sample_id is not None])

    def invalidated(self) -> set[SampleKey]:
        """Summaries do not say which samples were invalidated, so a log that has any is read whole."""
        keys = list(map(_key, self.summaries())) if self.header.invalidated else []
        return {_key(sample) for sample in self._read(keys) if sample.invalidation}

    def _read(self, keys: Sequence[SampleKey]) -> Iterator[EvalSample]:
        with _reading(self.location):
            if keys and self.location.endswith(".json"):
                whole = read_eval_log(self.location, resolve_attachments=True).samples or []
                by_key = {(str(sample.id), sample.epoch): sample for sample in whole}
                yield from (by_key[str(id), epoch] for id, epoch in keys)
                return
            size = max(8, len(keys) // _MOST_BATCHES)
            for start in range(0, len(keys), size):
                batch = keys[start : start + size]
                yield from read_eval_log_samples_by_id(self.location, batch, resolve_attachments=True)

    def episode(self, sample: EvalSample) -> Episode:
        sources = [*(score.metadata or {} for score in (sample.scores or {}).values()), sample.metadata or {}]
        step, span = _first(sources, "incident_step"), _first(sources, "incident_span")
        events = _with_failed_attempts(sample)
        return replace(
            self.outline(sample),
            messages=sample.messages,
            turns=agent_turns(sample.messages, events),
            step=None if step is None else int(step),
            span=None if span is None else (int(span[0]), int(span[1])),
            gate=gate_outcome(events),
        )


Listed = tuple[Log, list[EvalSampleSummary]]


def open_log(location: str | Path) -> Log:
    with _reading(str(location)):
        header = read_eval_log(str(location), header_only=True)
    if header.status == "started":
        structlog.get_logger().warning(
            "This log is unfinished: only the samples written so far are read.", log=str(location)
        )
    return Log(str(location), header.model_copy(update={"samples": None, "reductions": None}))


def list_samples(locations: Iterable[str | Path]) -> Iterator[Listed]:
    """The logs in files, folders and URLs, newest first, each with the samples to read from it.

    A retry and a scored copy repeat the samples of an earlier log, which must not count twice.
    """
    files = dict.fromkeys(file for location in locations for file in _log_files(str(location)))
    by_task: dict[str, list[Log]] = defaultdict(list)
    for log in sorted(map(open_log, files), key=lambda log: log.spec.created, reverse=True):
        by_task[log.episode_id("", 0)].append(log)
    for logs in by_task.values():
        listed = [(log, log.summaries()) for log in logs]
        for place, (name, run) in enumerate(_runs(listed)):
            suffix = f"-{sha256(name.encode()).hexdigest()[:6]}" if place else ""
            yield from _without_repeats([(replace(log, suffix=suffix), samples) for log, samples in run])


def read_logs(locations: Iterable[str | Path]) -> Iterator[Episode]:
    """Every episode of the logs in files, folders and URLs."""
    for log, summaries in list_samples(locations):
        yield from map(log.episode, log.samples(list(map(_key, summaries))))


def _with_failed_attempts(sample: EvalSample) -> list[Event]:
    """If no failed attempt was carried over, Inspect still has each one from its last model call on."""
    if read_failed_attempts(sample.events):
        return sample.events
    attempts = filter(None, (failed_attempt(retry.events or []) for retry in sample.error_retries or []))
    carried = [InfoEvent(source=ATTEMPT_SOURCE, data=each.model_dump(mode="json")) for each in attempts]
    return [*carried, *sample.events]


def _runs(listed: list[Listed]) -> list[tuple[str, list[Listed]]]:
    """Logs that share a `task_id`, as named runs, newest first.

    Inspect repeats a `task_id` only in a retry or a copy. R's vitals repeats it in every run of a task.
    """
    runs: dict[str, list[Listed]] = defaultdict(list)
    retried: dict[str, str] = {}
    """For each model, the run that its next log would carry on."""
    for (created, model), group in groupby(sorted(listed, key=_attempt), _attempt):
        copies = list(group)
        name = retried.pop(model, f"{created} {model}")
        runs[name] += copies
        if any(_can_be_retried(*copy) for copy in copies):
            retried[model] = name
    return list(reversed(runs.items()))


def _attempt(listed: Listed) -> tuple[str, str]:
    """What the copies of a log share."""
    return listed[0].spec.created, listed[0].spec.model


def _can_be_retried(log: Log, summaries: list[EvalSampleSummary]) -> bool:
    """An eval set can extend even a log that succeeded, if it is recent enough to give samples a uuid."""
    has_uuids = any(summary.uuid for summary in summaries)
    return log.header.status != "success" or log.header.invalidated or has_uuids


def _without_repeats(run: list[Listed]) -> Iterator[Listed]:
    """Each valid sample of a run once, from its last attempt."""
    seen: set[SampleKey] = set()
    for _, group in groupby(sorted(run, key=_preference, reverse=True), _attempt):
        copies = list(group)
        invalid = {key for log, _ in copies for key in log.invalidated()} - seen
        if invalid:
            structlog.get_logger().warning(
                f"Invalidated samples left out: {len(invalid):,}.", log=copies[0][0].location
            )
        seen |= invalid
        for place, (log, summaries) in enumerate(copies):
            new = {_key(summary): summary for summary in summaries if _key(summary) not in seen}
            seen.update(new)
            later = [(copy, _merge_scores(new, others)) for copy, others in copies[place + 1 :]]
            yield replace(log, copies=later), list(new.values())


def _merge_scores(samples: Mapping[SampleKey, AnySample], copies: Iterable[AnySample]) -> set[SampleKey]:
    """Give samples the scores that only their copies have, and say which samples gained any."""
    shared = [copy for copy in copies if _key(copy) in samples]
    return {_key(copy) for copy in shared if _add_scores(samples[_key(copy)], copy)}


def _preference(listed: Listed) -> tuple[Any, ...]:
    """Among copies, the one that `inspect score` wrote last comes first, or else the one with most scores."""
    log, summaries = listed
    scores = sum(len(summary.scores or {}) for summary in summaries)
    return _attempt(listed), PurePath(log.location).name.count("-scored"), scores, log.location


def _add_scores(sample: AnySample, copy: AnySample) -> bool:
    """Give a sample the scores that only its copy has, and say whether there were any."""
    scores = dict(sample.scores or {})
    probes = {stored.probe_hash for stored in map(read_score, scores.values()) if stored}
    for name, score in (copy.scores or {}).items():
        stored = read_score(score)
        if stored is None:
            scores.setdefault(name, score)
        elif stored.probe_hash not in probes:
            scores[f"{name}_{stored.probe_hash[:8]}" if name in scores else name] = score
    has_more = len(scores) > len(sample.scores or {})
    sample.scores = scores
    return has_more


def _key(sample: AnySample) -> SampleKey:
    return sample.id, sample.epoch


def _log_files(location: str) -> list[str]:
    check_exists(location)
    if location.endswith((".eval", ".json")):
        return [location]
    listed = [info.name for info in list_eval_logs(location)]
    files = [name.removeprefix("file://") for name in (*listed, *_renamed_logs(location, set(listed)))]
    if not files:
        raise ProbeMonitorError(
            f"{location} holds no Inspect logs. Give the folder that `inspect eval` wrote to."
        )
    return files


def _renamed_logs(folder: str, listed: set[str]) -> Iterator[str]:
    """Inspect lists a JSON log only if its name starts with a time."""
    system, root = fsspec.url_to_fs(folder)
    excluded = {name.strip() for name in os.environ.get("INSPECT_LOG_EXCLUDE_DIRS", "").split(",")}
    for path in system.find(root):
        url, folders = system.unstrip_protocol(path), PurePath(path).relative_to(root).parent.parts
        is_candidate = path.endswith(".json") and url not in listed and excluded.isdisjoint(folders)
        if is_candidate and JSON_LOG.match(system.cat_file(path, 0, HEADER_BYTES)):
            yield url


def _first(sources: Iterable[Mapping[str, Any]], key: str) -> Any:
    return next((source[key] for source in sources if source.get(key) is not None), None)


@contextmanager
def _reading(location: str) -> Iterator[None]:
    try:
        yield
    except (ProbeMonitorError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # zip, zstd, JSON and pydantic errors share no narrower base class
        raise ProbeMonitorError(
            f"Cannot read the Inspect log {location} ({type(error).__name__}: {str(error)[:200]}). "
            "If it is being written, try again. If it was cut short, copy it again, or leave it out."
        ) from error
