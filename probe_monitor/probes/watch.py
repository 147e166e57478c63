"""A probe as it is attached to a run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.activations import Activations, Tokens
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.trace import Trace


@dataclass(frozen=True)
class Watch:
    """A probe, and what to do when it flags."""

    probe: ProbeFile
    threshold: float | None = None
    """Overrides the card's."""
    halt: bool = False
    """End generation at the token that settles a flag, where the source can."""

    def unread(self, reason: str) -> Trace:
        """The trace of a turn that got no scores."""
        return self.probe.stream(self.threshold).trace(unscored=reason)


@dataclass(frozen=True)
class Tap:
    """Who else wants each turn's activations from the pass that scores it."""

    layers: tuple[int, ...]
    receive: Callable[[Activations | None], object]
    """It is given None for a turn with nothing to read."""

    def send(self, activations: Activations | None) -> None:
        self.receive(None if activations is None else Activations(self.layers, activations.at(self.layers)))


def layers_of(watches: Sequence[Watch]) -> list[int]:
    """Every layer that one of the probes reads, in ascending order."""
    return sorted({layer for watch in watches for layer in watch.probe.card.layers})


def trace_turn(watches: Sequence[Watch], activations: Activations, tokens: Tokens) -> dict[str, Trace]:
    """Each probe's trace of a finished turn, by its name."""
    return {
        watch.probe.name: watch.probe.read(activations, watch.threshold).trace(tokens) for watch in watches
    }


def merge_watches(watches: Iterable[Watch]) -> list[Watch]:
    """One watch for each probe: the first to halt, or else the first to flag."""
    by_name: dict[str, Watch] = {}
    for watch in sorted(watches, key=lambda w: (not w.halt, w.probe.stream(w.threshold).threshold)):
        if by_name.setdefault(watch.probe.name, watch).probe.hash != watch.probe.hash:
            raise ProbeMonitorError(
                f"Two different probes are named {watch.probe.name!r}, and traces go by name. Rename one."
            )
    return list(by_name.values())
