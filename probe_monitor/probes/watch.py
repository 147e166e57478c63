"""A probe as it is attached to a run."""

from dataclasses import dataclass

from probe_monitor.probes.runtime import ProbeFile


@dataclass(frozen=True)
class Watch:
    """A probe, and what to do when it flags."""

    probe: ProbeFile
    threshold: float | None = None
    """Overrides the card's."""
    halt: bool = False
    """End generation at the token that settles a flag, where the source can."""
