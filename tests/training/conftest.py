from types import SimpleNamespace

import pytest

from support.labelled import chat_rows, run_json, write_rows


@pytest.fixture(scope="session")
def trained(tmp_path_factory, tiny_model):
    """What `train` makes with no options."""
    folder = tmp_path_factory.mktemp("trained")
    data, probe, page = (
        write_rows(folder / "runs.jsonl", chat_rows(100)),
        folder / "p.onnx",
        folder / "p.html",
    )
    card = run_json("train", data, "--model", tiny_model, "--out", probe, "--report", page)
    return SimpleNamespace(data=data, probe=probe, page=page, card=card)


@pytest.fixture
def no_model_pass(monkeypatch):
    """Fails the test if the model is asked to read anything."""
    from probe_monitor.engine.reader import Reader

    monkeypatch.setattr(Reader, "submit", lambda *arguments: pytest.fail("the model ran"))
