"""A fitted probe as one ONNX file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from probe_monitor.engine.extraction import reference_for
from probe_monitor.engine.reader import Reader
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.atomic import replacing
from probe_monitor.probes.card import CARD_KEY, Card
from probe_monitor.probes.folders import without_path
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.training.data.examples import Example
from probe_monitor.training.data.reading import source_of, templates_of
from probe_monitor.training.detector import Detector
from probe_monitor.training.graph import Graph
from probe_monitor.training.voting import Vote

TOLERANCE = 2e-3
_TURNS_CHECKED = 16
_CASES = {"first_caught": {"excerpt"}, "first_missed": {"excerpt"}}
_EXCERPTS: Any = {"metrics": _CASES, "leave_one_out": {"values": {"__all__": {"metrics": _CASES}}}}
"""A probe gets passed around, so no transcript's text goes into it."""


@dataclass(frozen=True)
class Export:
    """A graph and its card."""

    graph: onnx.ModelProto
    card: Card

    def serialize(self) -> bytes:
        card = self.card.model_dump_json(exclude=_EXCERPTS)
        onnx.helper.set_model_props(self.graph, {CARD_KEY: card})
        return self.graph.SerializeToString()

    def open(self) -> ProbeFile:
        return ProbeFile("new probe", self.serialize())

    def save(self, path: str | Path) -> None:
        if Path(path).suffix.lower() != ".onnx":
            raise ProbeMonitorError(f"A probe is an ONNX file. Save it as {Path(path).with_suffix('.onnx')}.")
        self.card.model = without_path(self.card.model)
        with replacing(Path(path).expanduser()) as scratch:
            scratch.write_bytes(self.serialize())


def export(detector: Detector | Vote, reader: Reader, examples: Sequence[Example]) -> Export:
    """Build the graph, and check it against the trained model on some of its examples."""
    templates = templates_of(reader, examples)
    template = templates.pop() if len(templates) == 1 else None
    identity = reader.checkpoint.identity.model_copy(update={"chat_template": template})
    graph = Graph(detector.layers, identity.hidden_size)
    card = Card(
        model=identity,
        dtype=reader.engine.options.placement.dtype,
        layers=list(detector.layers),
        source=source_of(reader, examples),
        head=detector.head,
        pooling=detector.pooling,
        turn_risk=detector.turn_risk,
        threshold=detector.threshold,
        reference=reference_for(reader, max(detector.layers)),
    )
    if isinstance(detector, Vote):
        card.voting, card.members = detector.voting, detector.members
    result = Export(graph.finish(*detector.emit(graph)), card)
    probe = result.open()
    turns = [read for example in examples for read in example.turns]
    stride = len(turns) // _TURNS_CHECKED + 1
    for read in [max(turns, key=len), *turns[::stride]]:
        activations = read.load(detector.layers)
        exported = np.array(probe.read(activations).scores, float)
        gaps = abs(exported - detector.scores(activations))
        if np.isnan(exported).any() or (gaps > TOLERANCE).any():
            raise RuntimeError(
                f"The ONNX graph of the head {detector.head!r} disagrees with the trained model, by up to "
                f"{gaps.max():.4f}. This is a fault in the head's `emit`. Nothing was written."
            )
    return result
