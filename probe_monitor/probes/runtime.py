"""Opening a probe file and running its graph.

The graph's inputs, all float32, of which only `hidden` is required:

    hidden   [batch, tokens, layers, width]   the card's layers at each token
    before   [batch, tokens, layers, width]   the same at the position before each token
    logprob  [batch, tokens]                  each token's log-probability
    state    [batch, size]                    zeros at the start of a turn, then the last `next_state`

Its outputs are `score` [batch, tokens], `next_state` if it takes `state`, and for an ensemble `spread`.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError, Message
from pydantic import ValidationError

from probe_monitor.errors import ProbeMonitorError, check_format
from probe_monitor.probes.activations import Activations, Floats, Tokens
from probe_monitor.probes.card import CARD_FORMAT, CARD_KEY, RENDERING, Card, ModelIdentity
from probe_monitor.probes.trace import DECIMALS, Trace, exceeds

MAX_FILE_BYTES = 1 << 30
TOKENS_PER_CALL = 256
"""A long turn is scored in pieces of this length. The state carries over from one to the next."""

_GET_ANOTHER = "Copy the file again, or rebuild it with `probe-monitor train`."


class ProbeFile:
    """A probe, ready to score. Safe to share between threads."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self._data = data
        self.hash = hashlib.sha256(data).hexdigest()[:16]
        self.card = _read_card(name, data)
        options = onnxruntime.SessionOptions()
        # The graph is tiny: a thread pool would only take cores from the model.
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        width = self.card.model.hidden_size
        try:
            self._session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
            self._inputs = {item.name: item.shape for item in self._session.get_inputs()}
            self._outputs = [item.name for item in self._session.get_outputs()]
            blank = np.zeros((2, len(self.card.layers), width), np.float32)
            self.read(Activations(tuple(self.card.layers), blank, np.zeros(1, np.float32)))
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise ProbeMonitorError(
                f"The probe {name!r} is damaged: its graph does not run ({error}). {_GET_ANOTHER}"
            ) from error

    def __reduce__(self) -> tuple[type["ProbeFile"], tuple[str, bytes]]:
        """A probe goes to a Ray worker as its file."""
        return ProbeFile, (self.name, self._data)

    @property
    def reads_logprob(self) -> bool:
        return "logprob" in self._inputs

    def check_model(self, model: ModelIdentity) -> None:
        """Refuse any weights but those that the probe was trained on."""
        own = self.card.model
        if model.fingerprint != own.fingerprint:
            raise ProbeMonitorError(
                f"The probe {self.name!r} was trained on {own.name} (weights {own.fingerprint}) and cannot "
                f"read another model: {model.name} has weights {model.fingerprint}. An adapter, or a model "
                "arg such as quantization_config, makes another model. Use the probe's as it is, let it "
                f"observe yours (observed/<your model>), or train a probe with `--model {model.name}`."
            )

    def check_template(self, chat_template: str | None) -> None:
        """Refuse any chat template but the one that the probe was trained with, given its digest."""
        own = self.card.model
        if own.chat_template and chat_template and chat_template != own.chat_template:
            raise ProbeMonitorError(
                f"The probe {self.name!r} was trained with another chat template ({own.chat_template}, not "
                f"{chat_template}), and a template changes every activation. Use the one that {own.name} had "
                "in training, or train a probe on runs made with this one."
            )

    def check_observes(self) -> None:
        """Refuse to read another model's turns with a probe that was trained on its model's own."""
        if self.card.source == "own":
            raise ProbeMonitorError(
                f"The probe {self.name!r} was trained on tokens that {self.card.model.name} sampled itself, "
                "and cannot read another model's turns. Run that model as probed/<model>, or train a probe "
                "on this agent's logs with `probe-monitor train`."
            )

    def stream(self, threshold: float | None = None) -> "Stream":
        """Begin a turn. `threshold` overrides the card's."""
        size = self._inputs["state"][1] if "state" in self._inputs else 0
        threshold = self.card.threshold if threshold is None else threshold
        return Stream(self, threshold, np.zeros(size, np.float32))

    def run(self, streams: Sequence["Stream"], pieces: Sequence[Activations]) -> dict[str, Floats]:
        """The graph's raw outputs on the next tokens of several turns. Pieces are of one length."""
        states = np.stack([piece.at(self.card.layers) for piece in pieces])
        feed = {"hidden": states[:, 1:]}
        if "before" in self._inputs:
            feed["before"] = states[:, :-1]
        if "logprob" in self._inputs:
            feed["logprob"] = np.array([piece.logprob for piece in pieces], np.float32)
        if "state" in self._inputs:
            feed["state"] = np.stack([stream.state for stream in streams])
        result = dict(zip(self._outputs, self._session.run(None, feed), strict=True))
        # A graph can turn a NaN into a confident number, for instance by comparing it in a vote.
        finite = np.asarray(np.isfinite(states).all(axis=(2, 3)))
        return result | {"score": np.where(finite[:, 1:] & finite[:, :-1], result["score"], np.nan)}

    def advance(self, streams: Sequence["Stream"], pieces: Sequence[Activations]) -> None:
        """Score the next tokens of several turns in one call."""
        result = self.run(streams, pieces)
        for row, stream in enumerate(streams):
            stream.scores += _rounded(result["score"][row])
            if "spread" in result:
                stream.spread += _rounded(result["spread"][row])
            if "state" in self._inputs:
                stream.state = result["next_state"][row]

    def read(self, activations: Activations, threshold: float | None = None) -> "Stream":
        """Score a whole turn."""
        stream, logprob = self.stream(threshold), activations.logprob
        for start in range(0, len(activations), TOKENS_PER_CALL):
            stop = start + TOKENS_PER_CALL
            piece = Activations(
                activations.layers,
                activations.states[start : stop + 1],
                None if logprob is None else logprob[start:stop],
            )
            self.advance([stream], [piece])
        return stream


class Stream:
    """A turn that one probe is part of the way through."""

    def __init__(self, probe: ProbeFile, threshold: float, state: Floats) -> None:
        self.probe = probe
        self.threshold = threshold
        self.state = state
        self.scores: list[float | None] = []
        self.spread: list[float | None] = []

    @property
    def is_settled(self) -> bool:
        """The latest token leaves the turn flagged or unscored, whatever follows it."""
        score, rule = self.scores[-1], self.probe.card.turn_risk
        decides = rule == "max" or (rule == "first" and len(self.scores) == 1) or self.threshold <= 0
        return score is None or (decides and exceeds(score, self.threshold))

    def trace(self, tokens: Tokens | None = None, unscored: str | None = None) -> Trace:
        """The turn's record. Without tokens, `unscored` says why nothing was read."""
        tokens = tokens or Tokens([], "", [])
        if None in self.scores:
            unscored = "the probe gave a score that is not a number"
        return Trace(
            probe_hash=self.probe.hash,
            turn_risk=self.probe.card.turn_risk,
            threshold=self.threshold,
            scores=self.scores,
            spread=self.spread or None,
            token_ids=tokens.ids,
            text=tokens.text,
            ends=tokens.ends,
            unscored=unscored,
        )


def load_probe(path: str | Path) -> ProbeFile:
    """Open a probe, once for each version of the file. Its name is the file's, without `.onnx`."""
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise ProbeMonitorError(
            f"There is no probe file at {file}. Check the path, or make one with `probe-monitor train`."
        )
    stat = file.stat()
    if stat.st_size > MAX_FILE_BYTES:
        raise ProbeMonitorError(
            f"{file} is larger than {MAX_FILE_BYTES >> 30} GiB, the limit for a probe. "
            "Give the file that `probe-monitor train` wrote."
        )
    return _load(file, (stat.st_ino, stat.st_mtime_ns, stat.st_size))


@lru_cache(maxsize=64)
def _load(file: Path, version: tuple[int, ...]) -> ProbeFile:
    return ProbeFile(file.stem, file.read_bytes())


def _read_card(name: str, data: bytes) -> Card:
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise ProbeMonitorError(f"The probe {name!r} is damaged, or is not ONNX. {_GET_ANOTHER}") from error
    if _has_external_data(model):
        raise ProbeMonitorError(
            f"The probe {name!r} refers to data in other files, which a probe never does. {_GET_ANOTHER}"
        )
    text = next((entry.value for entry in model.metadata_props if entry.key == CARD_KEY), None)
    if text is None:
        raise ProbeMonitorError(
            f"{name!r} has no probe card: it is damaged, or is not a probe. {_GET_ANOTHER}"
        )
    try:
        stored = json.loads(text)
        check_format(f"The probe {name!r}", stored["format"], CARD_FORMAT)
        card = Card.model_validate(stored)
    except (json.JSONDecodeError, KeyError, TypeError, ValidationError) as error:
        raise ProbeMonitorError(f"The card of probe {name!r} is damaged. {_GET_ANOTHER}") from error
    check_format(f"The rendering of probe {name!r}", card.rendering, RENDERING)
    if not all(0 <= layer < card.model.n_layers for layer in card.layers):
        raise ProbeMonitorError(
            f"The probe {name!r} reads layers {card.layers}, but {card.model.name} has layers 0 to "
            f"{card.model.n_layers - 1}. {_GET_ANOTHER}"
        )
    return card


def _has_external_data(message: Message) -> bool:
    """Look everywhere: tensors also hide in attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        return message.data_location == onnx.TensorProto.EXTERNAL or bool(message.external_data)
    return any(
        _has_external_data(child)
        for field, value in message.ListFields()
        if field.message_type is not None
        for child in ([value] if isinstance(value, Message) else value)
    )


def _rounded(values: Floats) -> list[float | None]:
    return [min(max(round(v, DECIMALS), 0.0), 1.0) if math.isfinite(v) else None for v in values.tolist()]
