"""The local model that reads turns for `observed/`, the scorer and `scan`."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from probe_monitor.engine.once import once
from probe_monitor.engine.transcript import Turn
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.trace import Trace
from probe_monitor.probes.watch import Watch

if TYPE_CHECKING:
    from probe_monitor.engine.reader import Reader


@dataclass(frozen=True)
class Observer:
    """How to run a probe's model. Nothing loads until there is a turn to read."""

    model: str | None = None
    """Where its weights are, if not where the probe's card says."""
    device: str | None = None
    dtype: str | None = None
    window: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.window, int | None):
            raise ProbeMonitorError(
                f"The observer's window is {self.window!r}. Give a whole number of tokens."
            )

    async def open(self, probe: ProbeFile) -> "Reader":
        """Raises `ProbeMonitorError` if the model is missing, or is not the probe's."""
        return await asyncio.to_thread(_open_reader, self, probe)

    async def read(self, turn: Turn, watches: Sequence[Watch], live: bool = True) -> dict[str, Trace]:
        """Each probe's trace, from one pass of each model. A turn that fails is unscored, with the reason."""
        by_model = defaultdict(list)
        for watch in watches:
            by_model[watch.probe.card.model.fingerprint].append(watch)
        traces: dict[str, Trace] = {}
        for together in by_model.values():
            reader = await self.open(together[0].probe)
            try:
                traces |= await reader.trace(turn, together, live)
            except Exception as error:
                reason = f"the observer failed ({type(error).__name__}: {str(error)[:200]})"
                traces |= {watch.probe.name: watch.unread(reason) for watch in together}
        return traces


@once
def _open_reader(observer: Observer, probe: ProbeFile) -> "Reader":
    from probe_monitor.engine.reader import Reader

    return Reader.for_probe(probe, observer.model, observer.device, observer.dtype, observer.window)
