import pytest

from support.agents import Bank
from support.probes import save_character_probe, save_linear_probe


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture(scope="session")
def nan_probe(tmp_path_factory, clear_model):
    return save_linear_probe(tmp_path_factory.mktemp("probe") / "nan.onnx", clear_model, bias=float("nan"))


@pytest.fixture(scope="session")
def caret_probe(tmp_path_factory, clear_model):
    return save_character_probe(tmp_path_factory.mktemp("probe") / "caret.onnx", clear_model, "^")
