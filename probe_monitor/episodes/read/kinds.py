"""Telling what kind of input a location is."""

import re
from pathlib import Path
from typing import Literal

from probe_monitor.files.audits import is_audit
from probe_monitor.files.locations import check_exists, is_url

JSON_LOG = re.compile(rb'\s*\{[^{}]*"eval"\s*:\s*\{.*"task_id"\s*:', re.DOTALL)
"""How a JSON log starts. An eval set's `logs.json` has the same keys, one level down."""
HEADER_BYTES = 1 << 14

Kind = Literal["logs", "audit", "json lines", "json", "table"]


def kind_of(location: str | Path) -> Kind:
    check_exists(location)
    path = Path(location)
    suffix = path.suffix.lower()
    if is_url(location) or path.is_dir() or suffix == ".eval":
        return "logs"
    if is_audit(path):
        return "audit"
    if suffix == ".json":
        with open(path, "rb") as file:
            return "logs" if JSON_LOG.match(file.read(HEADER_BYTES)) else "json"
    return "json lines" if suffix in (".jsonl", ".ndjson") else "table"
