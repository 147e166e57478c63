"""What users copy needs only the names that `probe_monitor` exports."""

import ast
import re
from pathlib import Path

import pytest

import probe_monitor

ROOT = Path(__file__).parents[1]
COPIED = ["tasks/*.py", "examples/*.py", "scorers/*.py", "README.md", "docs/*.md"]


def imported_names(path):
    code = path.read_text()
    if path.suffix == ".md":
        code = "\n".join(re.findall(r"```python\n(.*?)```", code, re.DOTALL))
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("pattern", COPIED)
def test_only_public_names_are_imported(pattern):
    names = {name for path in ROOT.glob(pattern) for name in imported_names(path)}
    ours = {name.removeprefix("probe_monitor.") for name in names if name.startswith("probe_monitor.")}
    assert ours and ours <= set(probe_monitor.__all__)


def test_every_public_name_loads():
    assert all(callable(getattr(probe_monitor, name)) for name in probe_monitor.__all__)
