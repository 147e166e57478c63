"""Building the ONNX graph that `probes/runtime.py` describes."""

from collections.abc import Sequence
from itertools import count
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

OPSET, IR_VERSION = 18, 10


class Graph:
    """A graph under construction. Values are known by name, and have the shape [batch, tokens, ...]."""

    def __init__(self, layers: Sequence[int], width: int) -> None:
        self._layers = list(layers)
        self._width = width
        self._inputs = {"hidden": _info("hidden", "batch", "tokens", len(layers), width)}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._next_state: list[str] = []
        self._state_size = 0
        self._position: str | None = None
        self._numbers = count()

    def op(self, kind: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Add an operator. An input that is not a name becomes a constant: int64 or float32."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = self._name(kind)
        self._nodes.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def states(self, layers: Sequence[int], source: Literal["hidden", "before"] = "hidden") -> str:
        """Some layers side by side: [batch, tokens, layers * width]."""
        self._inputs.setdefault(source, _info(source, "batch", "tokens", len(self._layers), self._width))
        picked: str = source
        if list(layers) != self._layers:
            picked = self.op("Gather", source, [self._layers.index(layer) for layer in layers], axis=2)
        return self.op("Reshape", picked, [0, 0, len(layers) * self._width])

    def logprob(self) -> str:
        """[batch, tokens, 1]"""
        self._inputs.setdefault("logprob", _info("logprob", "batch", "tokens"))
        return self.op("Unsqueeze", "logprob", [2])

    def affine(self, value: str, weight: ArrayLike, bias: ArrayLike) -> str:
        return self.op("Add", self.op("MatMul", value, weight), bias)

    def join(self, values: Sequence[str]) -> str:
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis=2)

    def columns(self, value: str, start: int, stop: int) -> str:
        return self.op("Slice", value, [start], [stop], [-1])

    def running(self, value: str, size: int, kind: Literal["Add", "Max"] = "Add", decay: float = 1.0) -> str:
        """The sum or maximum of [batch, tokens, size] over the turn so far, kept in the state between calls.

        It starts at zero, and is multiplied by `decay` before each token.
        """
        before, token, faded, after, copy, last, result = (self._name("scan") for _ in range(7))
        factor = numpy_helper.from_array(np.array(decay, np.float32), self._name("decay"))
        body = helper.make_graph(
            [
                helper.make_node("Mul", [before, factor.name], [faded]),
                helper.make_node(kind, [faded, token], [after]),
                helper.make_node("Identity", [after], [copy]),
            ],
            self._name("step"),
            [_info(name, "batch", size) for name in (before, token)],
            [_info(name, "batch", size) for name in (after, copy)],
            [factor],
        )
        state = self.columns("state", self._state_size, self._state_size + size)
        axes: dict[str, Any] = {"scan_input_axes": [1], "scan_output_axes": [1]}
        self._nodes.append(
            helper.make_node("Scan", [state, value], [last, result], body=body, num_scan_inputs=1, **axes)
        )
        self._state_size += size
        self._next_state.append(last)
        return result

    def position(self) -> str:
        """Each token's place in its turn, from 1: [batch, tokens, 1]."""
        if self._position is None:
            shape = self.op("Concat", self.op("Shape", "hidden", end=2), [1], axis=0)
            self._position = self.running(self.op("Expand", 1.0, shape), 1)
        return self._position

    def mean(self, value: str) -> str:
        """Over the last axis, which stays."""
        return self.op("ReduceMean", value, [2])

    def deviation(self, value: str) -> str:
        """The standard deviation over the last axis, which stays."""
        centred = self.op("Sub", value, self.mean(value))
        return self.op("Sqrt", self.mean(self.op("Mul", centred, centred)))

    def finish(self, score: str, spread: str | None) -> onnx.ModelProto:
        """The model whose outputs are these values of shape [batch, tokens, 1]."""
        inputs, outputs = list(self._inputs.values()), []
        for name, value in ("score", score), ("spread", spread):
            if value is not None:
                self._nodes.append(helper.make_node("Squeeze", [value, self._constant([2])], [name]))
                outputs.append(_info(name, "batch", "tokens"))
        if self._next_state:
            self._nodes.append(helper.make_node("Concat", self._next_state, ["next_state"], axis=1))
            inputs.append(_info("state", "batch", self._state_size))
            outputs.append(_info("next_state", "batch", self._state_size))
        graph = helper.make_graph(self._nodes, "probe", inputs, outputs, list(self._constants.values()))
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="probe-monitor"
        )

    def _constant(self, value: ArrayLike) -> str:
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32)
        key = array.dtype.str, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, self._name("constant"))
        return self._constants[key].name

    def _name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"


def _info(name: str, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, list(shape))
