"""Probe files with chosen weights, for tests that need to know what will be flagged."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from probe_monitor.probes.card import CARD_KEY, Card


def save_linear_probe(
    path: Path, model: str, weights=None, bias=0.0, layers=(1,), threshold=0.5, **card
) -> str:
    """Each token scores sigmoid(weights . state + bias). The weights are random unless given."""
    from probe_monitor.engine.extraction import reference_for
    from probe_monitor.engine.reader import Reader

    reader = Reader.open(model)
    identity = reader.checkpoint.identity
    card = {"reference": reference_for(reader, max(layers))} | card
    shape = len(layers), identity.hidden_size
    if weights is None:
        weights = np.random.default_rng(0).normal(size=shape) / identity.hidden_size
    graph = helper.make_graph(
        [
            helper.make_node("Einsum", ["hidden", "weights"], ["dot"], equation="btlh,lh->bt"),
            helper.make_node("Add", ["dot", "bias"], ["logit"]),
            helper.make_node("Sigmoid", ["logit"], ["score"]),
        ],
        "probe",
        [helper.make_tensor_value_info("hidden", TensorProto.FLOAT, ["batch", "tokens", *shape])],
        [helper.make_tensor_value_info("score", TensorProto.FLOAT, ["batch", "tokens"])],
        [
            numpy_helper.from_array(np.broadcast_to(weights, shape).astype(np.float32), "weights"),
            numpy_helper.from_array(np.array(bias, np.float32), "bias"),
        ],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    fields = {
        "dtype": "float32",
        "source": "observer",
        "head": "linear",
        "pooling": "none",
        "turn_risk": "max",
    }
    full = Card(model=identity, layers=list(layers), threshold=threshold, **fields | card)
    helper.set_model_props(proto, {CARD_KEY: full.model_dump_json()})
    onnx.save(proto, path)
    return str(path)


def save_character_probe(path: Path, model: str, character="~", **card) -> str:
    """For the `clear_model` fixture: flags exactly the tokens that are `character`."""
    from safetensors.numpy import load_file
    from transformers import AutoTokenizer

    (token,) = AutoTokenizer.from_pretrained(model).encode(character, add_special_tokens=False)
    embedding = load_file(Path(model) / "model.safetensors")["model.embed_tokens.weight"][token]
    return save_linear_probe(path, model, 60 * embedding / (embedding @ embedding), bias=-55.0, **card)
