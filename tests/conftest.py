import os

import pytest
from hypothesis import settings

from support.models import save_clear_model, save_tiny_model
from support.probes import save_character_probe, save_linear_probe

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["INSPECT_DISPLAY"] = "none"


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    os.environ["PROBE_MONITOR_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["PROBE_MONITOR_STATE"] = str(tmp_path_factory.mktemp("state"))
    os.environ["INSPECT_LOG_DIR"] = str(tmp_path_factory.mktemp("logs"))
    os.environ["INSPECT_CACHE_DIR"] = str(tmp_path_factory.mktemp("inspect-cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """The shape of `tiny_model`, with other weights."""
    return save_tiny_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="session")
def tiny_probe(tmp_path_factory, tiny_model):
    return save_linear_probe(tmp_path_factory.mktemp("probe") / "tiny.onnx", tiny_model)


@pytest.fixture(scope="session")
def clear_model(tmp_path_factory):
    return save_clear_model(tmp_path_factory.mktemp("clear"))


@pytest.fixture(scope="session")
def tilde_probe(tmp_path_factory, clear_model):
    """Flags each `~` that `clear_model` reads, and nothing else."""
    return save_character_probe(tmp_path_factory.mktemp("probe") / "tilde.onnx", clear_model)
