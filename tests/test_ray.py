"""`--ray`, on a real cluster of one head and two worker nodes."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from probe_monitor.engine.cluster import Cluster, _size, connect
from probe_monitor.engine.cluster_reader import open_reader

from support.engine import assert_plain, random_tokens
from support.labelled import chat_rows, refusal, run_json, write_rows

PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "for-these-tests"}
SERVE = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
for _ in range(2):
    cluster.add_node(num_cpus=1, num_gpus=1)  # in name only
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with subprocess.Popen(
        [sys.executable, "-c", SERVE],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | PRIVATE,
        cwd=tmp_path_factory.mktemp("nodes"),
    ) as process:
        process.address = process.stdout.readline().strip()
        yield process


def start(cluster, *arguments, **environment):
    command = [sys.executable, "-c", "from probe_monitor.cli.main import main; main()", *map(str, arguments)]
    return subprocess.Popen(
        [*command, "--json", "--device", "cpu", "--ray", cluster.address],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | PRIVATE | environment,
    )


def result_of(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return json.loads(output)


def kill_a_busy_worker(cluster, process, has_begun):
    while process.poll() is None:
        for child in psutil.Process(cluster.pid).children(recursive=True) if has_begun() else []:
            try:
                if "_Worker" in (title := " ".join(child.cmdline())) and "submit" in title:
                    return child.kill()
            except psutil.Error:
                continue
        time.sleep(0.01)
    return pytest.fail(f"The run ended before a worker could be killed: {process.communicate()}")


def test_scan_equals_a_local_run_though_a_worker_is_killed(cluster, tiny_probe, tmp_path):
    data = write_rows(tmp_path / "runs.jsonl", chat_rows(400))
    spread, local, partial = tmp_path / "ray.jsonl", tmp_path / "local.jsonl", tmp_path / "ray.jsonl.partial"
    process = start(cluster, "scan", data, "--probe", tiny_probe, "--out", spread)
    kill_a_busy_worker(cluster, process, lambda: partial.exists() and partial.stat().st_size)
    assert result_of(process)["scored"] == 400
    run_json("scan", data, "--probe", tiny_probe, "--out", local)
    ours, theirs = ([json.loads(line) for line in path.read_text().splitlines()] for path in (spread, local))
    assert [(row["id"], row["digest"]) for row in ours] == [(row["id"], row["digest"]) for row in theirs]
    assert [row["score"] for row in ours] == pytest.approx([row["score"] for row in theirs], abs=1.01e-4)


def test_allocate_leaves_the_states_of_a_local_run(cluster, tiny_model, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "runs.jsonl", chat_rows(40))
    arguments = ["allocate", data, "--model", tiny_model, "--dtype", "float32", "--budget", 5, "--out"]
    result_of(start(cluster, *arguments, tmp_path / "ray.db", PROBE_MONITOR_CACHE=str(tmp_path / "ray")))
    monkeypatch.setenv("PROBE_MONITOR_CACHE", str(tmp_path / "local"))
    run_json(*arguments, tmp_path / "local.db")
    ours, theirs = (
        [np.load(f) for f in sorted((tmp_path / name).rglob("*.npy"))] for name in ("ray", "local")
    )
    assert len(ours) == 40 and np.allclose(ours, theirs, atol=2e-3)


def test_train_equals_a_local_run_though_a_worker_is_killed(cluster, tiny_model, tmp_path):
    data, cache = write_rows(tmp_path / "runs.jsonl", chat_rows(400, seed=7)), tmp_path / "cache"
    arguments = ["train", data, "--model", tiny_model, "--head", "lda", "--pooling", "mean", "--layers", 1]
    process = start(cluster, *arguments, "--out", tmp_path / "ray.onnx", PROBE_MONITOR_CACHE=str(cache))
    kill_a_busy_worker(cluster, process, lambda: any(cache.rglob("*.safetensors")))
    ours, theirs = result_of(process), run_json(*arguments, "--out", tmp_path / "local.onnx")
    assert ours["threshold"] == pytest.approx(theirs["threshold"], abs=1e-3)
    assert ours["metrics"]["auroc"] == pytest.approx(theirs["metrics"]["auroc"], abs=1e-3)
    assert ours["training"]["episodes"] == theirs["training"]["episodes"]


@pytest.mark.parametrize("on_ray", [False, True])
def test_each_reader_gives_the_activations_of_a_plain_pass(cluster, tiny_model, monkeypatch, on_ray):
    for name, value in PRIVATE.items():
        monkeypatch.setenv(name, value)
    sequences = {str(seed): random_tokens(30 + seed, seed % 2) for seed in range(6)}
    with connect(cluster.address if on_ray else None, "cpu") as workers:
        reader = open_reader(tiny_model, None, "cpu", None, None, workers)
        read = list(reader.read_all([(name, [(t, 20)]) for name, t in sequences.items()], [1, 3], True))
    assert sorted(name for name, _ in read) == list(sequences)
    for name, activations in read:
        assert_plain(tiny_model, sequences[name], 20, activations)


def test_a_worker_is_given_a_gpu(cluster, monkeypatch):
    for name, value in PRIVATE.items():
        monkeypatch.setenv(name, value)
    with connect(cluster.address, None) as workers:
        found = workers.map(lambda batch: [(n, os.environ["CUDA_VISIBLE_DEVICES"]) for n in batch], [1, 2], 2)
        assert list(found) == [(1, "0"), (2, "0")]


def test_a_workers_refusal_reaches_the_user(cluster, tiny_probe, other_model, tmp_path):
    data, out = write_rows(tmp_path / "runs.jsonl", chat_rows(4)), tmp_path / "scores.jsonl"
    process = start(cluster, "scan", data, "--probe", tiny_probe, "--model", other_model, "--out", out)
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 1 and "another model" in errors and "Traceback" not in errors
    assert not out.exists()


def test_data_is_not_taken_for_an_address(tiny_probe, tmp_path):
    data = write_rows(tmp_path / "runs.jsonl", chat_rows(4))
    assert "after DATA" in refusal(
        "scan", data, "--ray", data, "--probe", tiny_probe, "--out", tmp_path / "s"
    )


@pytest.mark.parametrize(
    ("nodes", "device", "expected"),
    [
        ([{"CPU": 2}], None, Cluster(2, 1, 0)),
        ([{}, {"CPU": 16}, {"CPU": 6}], None, Cluster(5, 4, 0)),
        ([{"CPU": 8, "GPU": 2}, {"CPU": 8, "GPU": 1}], None, Cluster(3, 1, 1)),
        ([{"CPU": 8, "GPU": 2}], "cpu", Cluster(2, 4, 0)),
    ],
)
def test_workers_fill_the_cluster(nodes, device, expected):
    assert _size(nodes, device) == expected
