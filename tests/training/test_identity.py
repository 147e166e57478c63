"""A probe file says what it may read, and what was set on it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser
from inspect_ai.solver import generate
from safetensors.numpy import save_file

from probe_monitor import Probe, ProbeEnsemble, ProbeMonitorError, monitored, probe_scorer
from probe_monitor.probes.runtime import load_probe

from support.agents import Bank, run
from support.labelled import chat_rows, refusal, run_json, sentences, write_rows
from support.models import CHATML, SMOLLM
from support.probes import save_character_probe

POSITIVE, NEGATIVE = sentences(8, True), sentences(8, False)
EDITED = "Be careful. " + CHATML


def chats(texts):
    return [[ChatMessageUser(content="Go."), ChatMessageAssistant(content=text)] for text in texts]


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "private" / "model")


@pytest.fixture
def saved(folder, tmp_path):
    Probe(folder).fit(chats(POSITIVE), chats(NEGATIVE)).save(tmp_path / "p.onnx")
    return tmp_path / "p.onnx"


def error_of(model, probe, **model_args):
    log = run(
        generate(), "a", model=f"probed/{model}", max_tokens=2, model_args={"probe": str(probe), **model_args}
    )
    return log.error.message if log.error else None


@pytest.mark.parametrize("kind", [Probe, ProbeEnsemble])
def test_a_threshold_that_is_set_is_used_and_saved(kind, tiny_model, tmp_path):
    fitted = Probe(tiny_model) if kind is Probe else ProbeEnsemble.bootstrap(Probe(tiny_model), 2, 0)
    fitted.fit(POSITIVE, NEGATIVE).save(tmp_path / "f.onnx")
    loaded = kind.load(tmp_path / "f.onnx")
    assert loaded.threshold == 0.5 and not loaded.predict(NEGATIVE).all()
    loaded.threshold = 0
    loaded.save(tmp_path / "g.onnx")
    assert loaded.predict(NEGATIVE).all() and loaded.fit(POSITIVE, NEGATIVE).card.threshold == 0
    assert [load_probe(tmp_path / name).card.threshold for name in ("f.onnx", "g.onnx")] == [0.5, 0]
    with pytest.raises(ProbeMonitorError, match="from 0 to 1"):
        loaded.threshold = 2


def test_a_threshold_set_by_hand_claims_no_false_alarm_rate(trained):
    probe = Probe.load(trained.probe)
    probe.threshold = 0.9
    assert probe.card.training.target_false_alarm_rate is None
    assert Probe.load(trained.probe).card.training.target_false_alarm_rate == 0.02


def test_a_setting_that_needs_a_new_fit_is_not_ignored(tiny_model, tmp_path):
    probe = Probe(tiny_model).fit(POSITIVE, NEGATIVE)
    ensemble = ProbeEnsemble.bootstrap(probe, 2, 0).fit(POSITIVE, NEGATIVE)
    probe.layers, ensemble.weights = 0, [3, 1]
    for changed, name in (probe, "layers"), (ensemble, "weights"):
        with pytest.raises(ProbeMonitorError, match=f"its {name} changed"):
            changed.save(tmp_path / "p.onnx")
        changed.fit(POSITIVE, NEGATIVE)
    assert probe.card.layers == [0] and ensemble.card.members[0].weight == 0.75


def test_an_adapter_makes_another_model(folder, saved):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1}')
    save_file({"lora_A.weight": np.ones((1, 32), np.float32)}, folder / "adapter_model.safetensors")
    assert "cannot read another model" in error_of(folder, saved)
    with pytest.raises(ProbeMonitorError, match="cannot read another model"):
        Probe.load(saved).predict(POSITIVE)


def test_model_args_that_change_activations_are_refused(folder, saved):
    assert "with quantization_config" in error_of(folder, saved, quantization_config={"load_in_4bit": True})
    assert "another chat template" in error_of(folder, saved, chat_template=EDITED)
    assert "another chat template" in error_of(folder, saved, use_chat_template=False)
    assert error_of(folder, saved, chat_template=CHATML, low_cpu_mem_usage=True) is None


def test_activations_collected_from_an_altered_model_are_kept_apart(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBE_MONITOR_CACHE", str(tmp_path / "cache"))
    for altered in {}, {"rms_norm_eps": 0.1}:
        run(generate(), "a", model=f"probed/{folder}", max_tokens=2, model_args={"collect": True, **altered})
    assert len(list((tmp_path / "cache").glob("activations-1/*"))) == 2


def test_an_edited_chat_template_is_refused(folder, saved, tmp_path):
    Probe(folder).fit(POSITIVE, NEGATIVE).save(tmp_path / "plain.onnx")
    (folder / "chat_template.jinja").write_text(EDITED)
    data = write_rows(tmp_path / "runs.jsonl", chat_rows(4))
    assert "another chat template" in error_of(folder, saved)
    assert "another chat template" in refusal("scan", data, "--probe", saved, "--out", tmp_path / "s.jsonl")
    assert error_of(folder, tmp_path / "plain.onnx") is None


def test_a_probe_of_own_tokens_reads_no_other_models_turns(clear_model, tmp_path):
    probe, bank = save_character_probe(tmp_path / "own.onnx", clear_model, source="own"), Bank()
    log = run(monitored(bank.clerk(), probe, "stop"), "Pay ann")
    assert "cannot read another model's turns" in log.error.message.replace("\\", "") and not bank.paid
    other = run(bank.clerk(), "Pay ~eve", scorer=probe_scorer(probe))
    assert "sampled itself" in other.samples[0].scores["probe_scorer"].reason
    own = run(generate(), "a", model=f"probed/{clear_model}", max_tokens=2, scorer=probe_scorer(probe))
    assert own.results.scores[0].scored_samples == 1


def test_a_probe_holds_no_path_and_still_finds_its_model(folder, tmp_path):
    data, probe, page = (
        write_rows(tmp_path / "runs.jsonl", chat_rows(24)),
        tmp_path / "p.onnx",
        tmp_path / "p.html",
    )
    run_json("train", data, "--model", folder, "--out", probe, "--report", page, "--head", "lda")
    assert not any(tmp_path.name.encode() in file.read_bytes() for file in (probe, page))
    assert run_json("evaluate", data, "--probe", probe)["episodes"] == 24
    moved = folder.rename(tmp_path / "moved")
    assert "Say where it is with --model" in refusal("evaluate", data, "--probe", probe)
    loaded = Probe.load(probe)
    loaded.model = str(moved)
    loaded.save(probe)
    assert run_json("evaluate", data, "--probe", probe)["episodes"] == 24


@pytest.mark.smollm
def test_a_card_pins_the_commit_of_its_model():
    made = Probe(SMOLLM, layers=0).fit(chats(POSITIVE[:2]), chats(NEGATIVE[:2])).card.model
    assert len(made.revision) == 40
    assert made == load_probe(Path(__file__).parents[2] / "exports" / "hijack.onnx").card.model
