"""A reader whose passes of the model run on a Ray cluster."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from probe_monitor.engine.cluster import Cluster
from probe_monitor.engine.reader import Reader
from probe_monitor.engine.windows import Pass
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.activations import Activations
from probe_monitor.probes.card import ModelIdentity

_TURNS_PER_BATCH = 128
"""Neighbours share prefixes, so each batch pays for one more."""


class ClusterReader(Reader):
    """Turns are laid out and cached on this machine, so the nodes need no shared folder."""

    def __init__(self, local: Reader, cluster: Cluster) -> None:
        super().__init__(local.engine, local.window)
        self._cluster = cluster

    def read_all(
        self, turns: Iterable[tuple[str, list[Pass]]], layers: Sequence[int], logprob: bool
    ) -> Iterator[tuple[str, Activations]]:
        dtype = self.dtype
        work = partial(_read, self.checkpoint.identity, self._cluster.device, dtype, layers, logprob)
        return self._cluster.map(work, turns, _TURNS_PER_BATCH)


def open_reader(
    model: str,
    revision: str | None,
    device: str | None,
    dtype: str | None,
    window: int | None,
    cluster: Cluster | None,
) -> Reader:
    """`Reader.open`, on the cluster if there is one."""
    if cluster is None:
        return Reader.open(model, revision, device, dtype, window)
    dtype = cluster.dtype if dtype in (None, "auto") else dtype
    return ClusterReader(Reader.open(model, revision, "cpu", dtype, window), cluster)


def open_on_worker(model: ModelIdentity, device: str, dtype: str, window: int | None = None) -> Reader:
    """A worker's reader for the model that the job's own machine has."""
    reader = Reader.open(model.name, model.revision, device, dtype, window)
    if reader.checkpoint.identity.fingerprint != model.fingerprint:
        raise ProbeMonitorError(
            f"A Ray worker has other weights for {model.name} than this machine has. "
            "Put the same folder on every node, or in `train` pin them with --revision."
        )
    return reader


def _read(
    model: ModelIdentity,
    device: str,
    dtype: str,
    layers: Sequence[int],
    logprob: bool,
    turns: list[tuple[str, list[Pass]]],
) -> list[tuple[str, Activations]]:
    return list(open_on_worker(model, device, dtype).read_all(turns, layers, logprob))
