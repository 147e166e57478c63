import shutil

import pytest
from playwright.sync_api import sync_playwright

from support.audits import run, score_table
from support.scored_logs import write_log


@pytest.fixture
def truth(tmp_path):
    """The labels of `scores.csv`."""
    return score_table(tmp_path / "scores.csv")


@pytest.fixture
def audit(tmp_path, truth):
    """40 reviews of the 200 episodes in `scores.csv`."""
    run("allocate", tmp_path / "scores.csv", "--budget", 40, "--seed", 1, "--out", tmp_path / "audit.db")
    return tmp_path / "audit.db"


@pytest.fixture(scope="session")
def scored_log(tmp_path_factory):
    """30 episodes, of which every fifth is an incident."""
    return write_log(tmp_path_factory.mktemp("scored"))


@pytest.fixture
def log_audit(tmp_path, scored_log):
    """10 reviews of `scored_log`."""
    run("allocate", scored_log, "--budget", 10, "--seed", 1, "--out", tmp_path / "logs.db")
    return tmp_path / "logs.db"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("google-chrome")
        if path is None and not shutil.which(playwright.chromium.executable_path):
            pytest.skip("needs Chromium: run `playwright install chromium`")
        yield playwright.chromium.launch(executable_path=path).new_page(
            viewport={"width": 1100, "height": 400}
        )
