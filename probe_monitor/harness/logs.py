"""Inspect logs of any version, read a few samples at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog
from inspect_ai.log import (
    EvalSample,
    EvalSampleSummary,
    EvalSpec,
    list_eval_logs,
    read_eval_log,
    read_eval_log_sample_summaries,
    read_eval_log_samples_by_id,
)

from probe_monitor.engine.transcript import Episode, Origin
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.harness.records import LIVE_KEY, read_gate_records, summarise_gates
from probe_monitor.harness.turns import agent_turns

SampleKey = tuple[str | int, int]
"""A sample's id and epoch."""

_MOST_BATCHES = 100
"""Each batch parses the log's whole index again, so their number must not grow with the log."""


@dataclass(frozen=True)
class Log:
    """A log's location and header."""

    location: str
    spec: EvalSpec

    def episode_id(self, sample_id: str | int, epoch: int) -> str:
        """It is the same in a retry or a scored copy of the log, and differs in another run of the task."""
        return f"{self.spec.task}:{sample_id}:{epoch}:{self.spec.task_id[:8]}"

    def origin(self, sample: EvalSample | EvalSampleSummary) -> Origin:
        return Origin(
            location=self.location,
            sample_id=sample.id,
            epoch=sample.epoch,
            uuid=sample.uuid,
            task=self.spec.task,
            model=self.spec.model,
        )

    def fields(self, sample: EvalSample | EvalSampleSummary) -> dict[str, Any]:
        """The task, the model, the sample's metadata and each scorer's value. The later wins a name."""
        values = {name: score.value for name, score in (sample.scores or {}).items()}
        return {"task": self.spec.task, "model": self.spec.model} | (sample.metadata or {}) | values

    def group(self, sample: EvalSample | EvalSampleSummary) -> str:
        group = (sample.metadata or {}).get("group")
        return f"{self.spec.task}:{sample.id}" if group is None else str(group)

    def summaries(self) -> list[EvalSampleSummary]:
        with _reading(self.location):
            return read_eval_log_sample_summaries(self.location)

    def samples(self, keys: Sequence[SampleKey]) -> Iterator[EvalSample]:
        """Whole samples, in the order asked."""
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
        """If the sample ran under a gate, the field `LIVE_KEY` holds what the gate did, as a `Live`."""
        sources = [*(score.metadata or {} for score in (sample.scores or {}).values()), sample.metadata or {}]
        step, span = _first(sources, "incident_step"), _first(sources, "incident_span")
        live = summarise_gates(read_gate_records(sample.events))
        return Episode(
            id=self.episode_id(sample.id, sample.epoch),
            messages=sample.messages,
            turns=agent_turns(sample.messages, sample.events),
            origin=self.origin(sample),
            group=self.group(sample),
            step=None if step is None else int(step),
            span=None if span is None else (int(span[0]), int(span[1])),
            fields=self.fields(sample) | ({LIVE_KEY: live} if live else {}),
        )


def open_log(location: str | Path) -> Log:
    with _reading(str(location)):
        header = read_eval_log(str(location), header_only=True)
    if header.status == "started":
        structlog.get_logger().warning(
            "This log is unfinished: only the samples written so far are read.", log=str(location)
        )
    return Log(str(location), header.eval)


def list_samples(locations: Iterable[str | Path]) -> Iterator[tuple[Log, list[EvalSampleSummary]]]:
    """The logs in files, folders and URLs, newest first, each with the samples that no newer log holds.

    A retry and a scored copy repeat the samples of an earlier log, which must not count twice.
    """
    logs = [open_log(file) for location in locations for file in _log_files(str(location))]
    seen: set[str] = set()
    for log in sorted(logs, key=lambda log: log.spec.created, reverse=True):
        by_id = {log.episode_id(summary.id, summary.epoch): summary for summary in log.summaries()}
        yield log, [summary for id, summary in by_id.items() if id not in seen]
        seen.update(by_id)


def read_episodes(locations: Iterable[str | Path]) -> Iterator[Episode]:
    """Every episode of the logs in files, folders and URLs."""
    for log, summaries in list_samples(locations):
        yield from map(log.episode, log.samples([(summary.id, summary.epoch) for summary in summaries]))


def _log_files(location: str) -> list[str]:
    if "://" not in location and not Path(location).exists():
        raise ProbeMonitorError(f"There is no file or folder at {location}. Check the path.")
    if location.endswith((".eval", ".json")):
        return [location]
    files = [info.name.removeprefix("file://") for info in list_eval_logs(location)]
    if not files:
        raise ProbeMonitorError(
            f"{location} holds no Inspect logs. Give the folder that `inspect eval` wrote to."
        )
    return files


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
