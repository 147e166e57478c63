"""The tree stays one that a newcomer can find their way in."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "probe_monitor"
MODULES = [path for path in PACKAGE.rglob("*.py") if path.name != "__init__.py"]


def test_no_folder_has_more_than_16_modules():
    assert max(Counter(path.parent for path in MODULES).values()) <= 16


def test_no_two_public_classes_share_a_name():
    names = [name for path in MODULES for name in re.findall(r"^class ([A-Z]\w*)", path.read_text(), re.M)]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_an_audit_of_a_table_imports_neither_inspect_nor_torch(tmp_path):
    (tmp_path / "scores.csv").write_text("id,score\na,0.5\nb,0.1\n")
    program = (
        "import sys; from probe_monitor.cli.main import main\n"
        "main(['allocate', 'scores.csv', '--budget', '1'], standalone_mode=False)\n"
        "main(['report', 'audit.db'], standalone_mode=False)\n"
        "assert not {'inspect_ai', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
