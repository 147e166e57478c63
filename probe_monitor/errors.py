"""The error that users see."""


class ProbeMonitorError(ValueError):
    """Input that cannot be used. The message names the cause and the fix."""


def check_format(what: str, found: int, supported: int) -> None:
    """Refuse stored data that a later release wrote."""
    if found > supported:
        raise ProbeMonitorError(
            f"{what} has format version {found}, and this probe-monitor reads up to version {supported}. "
            "Upgrade probe-monitor."
        )
