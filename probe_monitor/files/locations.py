"""Paths and URLs."""

import os
import re
from pathlib import Path

import platformdirs

from probe_monitor.errors import ProbeMonitorError

_SCHEME = re.compile(r"[A-Za-z][\w+.:-]+:/")
"""One slash is enough, since `Path` turns `s3://bucket` into `s3:/bucket`."""


def is_url(location: str | Path) -> bool:
    return bool(_SCHEME.match(str(location)))


def is_missing(location: str | Path) -> bool:
    """Whether it is a local path with nothing there. A URL is not looked up."""
    return not is_url(location) and not Path(location).exists()


def check_exists(location: str | Path) -> None:
    if is_missing(location):
        raise ProbeMonitorError(f"There is no file or folder at {location}. Check the path.")


def default_cache_folder() -> Path:
    return Path(os.environ.get("PROBE_MONITOR_CACHE") or platformdirs.user_cache_dir("probe-monitor"))


def state_folder() -> Path:
    """For what this machine must remember. Unlike the cache, it is not safe to delete."""
    return Path(os.environ.get("PROBE_MONITOR_STATE") or platformdirs.user_state_dir("probe-monitor"))
