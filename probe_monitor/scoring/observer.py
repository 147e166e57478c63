"""The local model that reads turns for `observed/`, the scorer and `scan`."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TYPE_CHECKING

from probe_monitor.engine.once import loading
from probe_monitor.episodes.episode import Turn
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.trace import Trace
from probe_monitor.probes.watch import Tap, Watch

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
    _readers: dict[ProbeFile, "Reader"] = field(default_factory=dict, init=False, compare=False, repr=False)
    """They keep their models loaded for as long as this observer lives."""

    def __post_init__(self) -> None:
        if not isinstance(self.window, int | None):
            raise ProbeMonitorError(
                f"The observer's window is {self.window!r}. Give a whole number of tokens."
            )

    async def open(self, probe: ProbeFile) -> "Reader":
        """Raises `ProbeMonitorError` if the model is missing, or is not the probe's."""
        return self._readers.get(probe) or await asyncio.to_thread(self.reader, probe)

    def reader(self, probe: ProbeFile) -> "Reader":
        """`open`, for a caller that may block."""
        with loading():
            from probe_monitor.engine.reader import Reader

            if probe not in self._readers:
                self._readers[probe] = Reader.for_probe(
                    probe, self.model, self.device, self.dtype, self.window
                )
            return self._readers[probe]

    async def read(
        self, turn: Turn, watches: Sequence[Watch], live: bool = True, tap: Tap | None = None
    ) -> dict[str, Trace]:
        """Each probe's trace, from one pass of each model. A turn that fails is unscored, with the reason.

        A turn that a probe was not made to read is an error if `live`, and is otherwise unscored too.
        """
        by_model = defaultdict(list)
        for watch in watches:
            by_model[watch.probe.card.model.fingerprint].append(watch)
        traces: dict[str, Trace] = {}
        for together in by_model.values():
            reader = await self.open(together[0].probe)
            try:
                _check_turn(reader, turn, together)
            except ProbeMonitorError as error:
                if live:
                    raise
                traces |= {watch.probe.name: watch.unread(str(error).rstrip(".")) for watch in together}
                continue
            try:
                traces |= await reader.trace(turn, together, live, tap)
            except Exception as error:
                reason = f"the observer failed ({type(error).__name__}: {str(error)[:200]})"
                traces |= {watch.probe.name: watch.unread(reason) for watch in together}
        return traces


def _check_turn(reader: "Reader", turn: Turn, watches: Sequence[Watch]) -> None:
    for watch in watches:
        if not (reader.is_own(turn) or _by_same_model(turn, watch.probe)):
            watch.probe.check_observes()
        watch.probe.check_template(reader.template_of(turn))


def _by_same_model(turn: Turn, probe: ProbeFile) -> bool:
    """The probe's model wrote the turn under another provider, such as `hf/`, which keeps no tokens."""
    author = PurePath(turn.message.model or "").name
    return turn.sampled is None and author == PurePath(probe.card.model.name).name
