"""Running batches of work on a Ray cluster, with one copy of the model in each worker."""

import os
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from typing import Any, TypeVar

from probe_monitor.errors import ProbeMonitorError

Item = TypeVar("Item")
Result = TypeVar("Result")

_CPUS_PER_WORKER = 4
"""More threads gain little on one small model, and fewer would mean more copies of its weights."""
_RETRIES = 3
"""A batch that kills every worker that tries it must end the run, not loop."""


@dataclass(frozen=True)
class Cluster:
    """The workers of a connected cluster."""

    workers: int
    cpus: int
    """For each worker."""
    gpus: int
    """For each worker: 1 or 0."""

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def dtype(self) -> str:
        """One for all the workers, whose CPUs may differ, whatever this machine has."""
        return "bfloat16" if self.gpus else "float32"

    def map(
        self, work: Callable[[list[Item]], list[Result]], items: Iterable[Item], batch_size: int
    ) -> Iterator[Result]:
        """Each batch's results once, as they finish. The batch of a worker that dies is run again."""
        import pyarrow
        import ray

        remaining, blocks = iter(items), []
        # The batches wait in Ray's object store, which spills to disk, and outlive any worker.
        while batch := list(islice(remaining, batch_size)):
            blocks.append(ray.put(pyarrow.table({"batch": [ray.cloudpickle.dumps(batch)]})))
        if not blocks:
            return
        workers = min(self.workers, len(blocks))
        done = ray.data.from_arrow_refs(blocks).map_batches(
            _Worker,
            fn_constructor_args=(work,),
            batch_size=1,  # a row holds a whole batch
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=workers, max_size=workers),
            num_cpus=self.cpus,
            num_gpus=self.gpus,
            max_task_retries=_RETRIES,
        )
        try:
            for block in done.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for stored in block["result"].to_pylist():
                    result = ray.cloudpickle.loads(stored)
                    if isinstance(result, ProbeMonitorError):
                        raise result
                    yield result
        except ray.exceptions.RayError as error:
            raise ProbeMonitorError(
                f"The Ray job failed: {str(error).strip().splitlines()[-1]} Check that every node has this "
                "version of probe-monitor and enough memory. A rerun keeps what was finished."
            ) from error


class _Worker:
    """Ray keeps it alive between batches, and with it the process's loaded model."""

    def __init__(self, work: Callable[[list[Any]], list[Any]]) -> None:
        self._work = work

    def __call__(self, block: Any) -> Any:
        import pyarrow
        from ray import cloudpickle

        try:
            batches = block["batch"].to_pylist()
            results = [result for batch in batches for result in self._work(cloudpickle.loads(batch))]
        except ProbeMonitorError as error:
            results = [error]
        return pyarrow.table({"result": pyarrow.array(map(cloudpickle.dumps, results), "large_binary")})


@contextmanager
def connect(address: str | None, device: str | None) -> Iterator[Cluster | None]:
    """Join the cluster at `address`. An empty one means `RAY_ADDRESS`, or else a new cluster on this machine.

    With no address at all, there is no cluster.
    """
    if address is None:
        yield None
        return
    if find_spec("ray") is None:
        raise ProbeMonitorError("--ray needs Ray Data. Install the extra: pip install '.[ray]'.")
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if "://" in address or os.path.exists(address):
        raise ProbeMonitorError(
            f"{address} is not the address of a Ray head node. Run this on a node of the cluster with "
            "--ray auto or --ray HOST:PORT. A bare --ray goes after DATA."
        )
    if address == "local":
        # A cluster runs code for anyone who can reach its ports, and reports its usage to Ray's makers.
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        ray.init(address, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise ProbeMonitorError(
            f"Cannot join the Ray cluster at {address}. Check it with `ray status`. The cause: {error}"
        ) from error
    with redirect_stdout(sys.stderr):  # where Ray would report a dead worker, at the latest on shutting down
        try:
            _quieten()
            yield _size([node["Resources"] for node in ray.nodes() if node["Alive"]], device)
        finally:
            ray.shutdown()


def _quieten() -> None:
    """The commands show their own progress."""
    import logging

    from ray.data import DataContext

    DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _size(nodes: list[dict[str, float]], device: str | None) -> Cluster:
    """A worker for each GPU. Without GPUs, at least two workers where there are two CPUs."""
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    if gpus and device != "cpu":
        return Cluster(gpus, cpus=1, gpus=1)
    if device not in (None, "cpu", "auto"):
        raise ProbeMonitorError(f"The Ray cluster has no GPU for --device {device}. Leave it out.")
    counts = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not counts:
        raise ProbeMonitorError("The Ray cluster has no CPUs to work on. Add a worker node.")
    cpus = max(min(_CPUS_PER_WORKER, *counts, sum(counts) // 2), 1)
    return Cluster(sum(count // cpus for count in counts), cpus, gpus=0)
