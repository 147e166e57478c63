import pytest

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
