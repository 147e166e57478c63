import os
from pathlib import Path

import pytest
from hypothesis import settings

from support.models import save_tiny_model
from support.probes import save_character_probe, save_linear_probe

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["INSPECT_DISPLAY"] = "none"


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    os.environ["PROBE_MONITOR_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["INSPECT_LOG_DIR"] = str(tmp_path_factory.mktemp("logs"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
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
    """A tiny model whose blocks add nothing, so that a token's state is its embedding, of length 1."""
    from safetensors.numpy import load_file, save_file

    folder = save_tiny_model(tmp_path_factory.mktemp("clear"))
    file = Path(folder) / "model.safetensors"
    weights = {name: value * ("proj" not in name) for name, value in load_file(file).items()}
    embeddings = weights["model.embed_tokens.weight"]
    embeddings /= (embeddings**2).sum(1, keepdims=True) ** 0.5 + 1e-9
    save_file(weights, file, {"format": "pt"})
    return folder


@pytest.fixture(scope="session")
def tilde_probe(tmp_path_factory, clear_model):
    """Flags each `~` that `clear_model` reads, and nothing else."""
    return save_character_probe(tmp_path_factory.mktemp("probe") / "tilde.onnx", clear_model)
