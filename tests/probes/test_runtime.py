import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from probe_monitor import ProbeMonitorError, Trace
from probe_monitor.episodes.score import riskiest_turn
from probe_monitor.probes.activations import Activations, Tokens
from probe_monitor.probes.runtime import load_probe
from probe_monitor.probes.trace import NOTHING_READABLE, read_traces


def trace(scores, threshold=0.5, rule="max", **fields):
    text = "abcdefgh"[: len(scores)]
    ends = list(range(1, len(text) + 1))
    return Trace(
        probe_hash="", turn_risk=rule, threshold=threshold, scores=scores, text=text, ends=ends, **fields
    )


def test_flags_are_runs_above_the_threshold():
    scores = [0.1, 0.6, 0.7, 0.5, 0.9, 0.2]
    assert [(f.start, f.stop, f.score, f.text) for f in trace(scores).flags()] == [
        (4, 5, 0.9, "e"),
        (1, 3, 0.7, "bc"),
    ]
    assert trace(scores, rule="last").flags() == []
    assert [(f.start, f.score) for f in trace([0.9, 0.1, 0.8, 0.6], rule="last").flags()] == [(2, 0.6)]
    assert trace([0.0], threshold=0).flagged and not trace([1.0], threshold=1).flagged


def test_a_failed_turn_leaves_the_episode_unscored_unless_another_is_flagged():
    failed, empty = trace([0.1, None]), trace([], unscored=NOTHING_READABLE)
    assert riskiest_turn([trace([0.1]), empty, trace([0.3])]) == 2
    assert riskiest_turn([trace([0.1]), failed]) is None
    assert riskiest_turn([failed, trace([0.9])]) == 1
    assert riskiest_turn([empty]) is None


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_state_that_is_not_a_number_is_unscored(tiny_probe, value):
    states = np.zeros((600, 1, 32), np.float32)
    states[-1, 0, 0] = value
    stream = load_probe(tiny_probe).read(Activations((1,), states))
    result = stream.trace(Tokens([], "", []))
    assert result.scores == [0.5] * 598 + [None] and result.failed and stream.is_settled


def edit_card(model, **changes):
    model.metadata_props[0].value = json.dumps(json.loads(model.metadata_props[0].value) | changes)


def point_outside(model):
    weights = model.graph.initializer[0]
    weights.ClearField("raw_data")
    weights.data_location = onnx.TensorProto.EXTERNAL
    weights.external_data.add(key="location", value="neighbour.bin")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: model.ClearField("metadata_props"), "no probe card"),
        (lambda model: edit_card(model, format=99), "Upgrade probe-monitor"),
        (lambda model: edit_card(model, threshold="high"), "card .* is damaged"),
        (lambda model: edit_card(model, layers=[9]), "has layers 0 to 3"),
        (lambda model: edit_card(model, layers=[0, 1]), "graph does not run"),
        (point_outside, "data in other files"),
    ],
)
def test_damaged_probes_are_named(tiny_probe, tmp_path, damage, message):
    model = onnx.load(tiny_probe)
    damage(model)
    (tmp_path / "neighbour.bin").write_bytes(bytes(128))
    (tmp_path / "bad.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ProbeMonitorError, match=message):
        load_probe(tmp_path / "bad.onnx")


def test_missing_and_truncated_probes(tiny_probe, tmp_path):
    with pytest.raises(ProbeMonitorError, match="no probe file"):
        load_probe(tmp_path / "cut.onnx")
    (tmp_path / "cut.onnx").write_bytes(Path(tiny_probe).read_bytes()[:-40])
    with pytest.raises(ProbeMonitorError, match="damaged"):
        load_probe(tmp_path / "cut.onnx")


def test_a_newer_trace_is_refused():
    with pytest.raises(ProbeMonitorError, match="Upgrade"):
        read_traces({"probe_monitor": {"p": {"format": 99}}})


def test_importing_the_package_and_its_entry_point_loads_no_torch(tiny_probe):
    code = (
        "import sys, probe_monitor.harness.registry;"
        "from probe_monitor import allocate, monitored, probe_scorer;"
        f"probe_scorer({tiny_probe!r}); assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
