"""The card: what a probe reads, how its scores are used, and how well it did."""

from typing import Literal

from pydantic import BaseModel, Field

CARD_FORMAT = 1
CARD_KEY = "probe_monitor.card"
"""The entry of the ONNX file's metadata that holds the card as JSON."""

RENDERING = 1
"""The version of the rules that turn messages into tokens (`engine/rendering.py`)."""

TurnRisk = Literal["max", "last", "first"]
"""Which of a turn's token scores is its risk."""


class ModelIdentity(BaseModel, frozen=True):
    """The model whose activations a probe reads."""

    name: str
    """A Hugging Face id or a folder."""
    revision: str | None = None
    fingerprint: str
    """A digest of the weights, whatever dtype they are loaded in. This, not the name, is what must match."""
    hidden_size: int
    n_layers: int


class Card(BaseModel):
    """Everything about a probe but its graph."""

    format: int = CARD_FORMAT
    model: ModelIdentity
    dtype: str
    """The dtype that the model ran in during training."""
    layers: list[int] = Field(min_length=1)
    """The blocks whose outputs the graph takes, in that order, counted from 0."""
    rendering: int = RENDERING
    source: Literal["own", "observer", "text"]
    """What it was trained on: the model's own turns, other models' turns, or plain text."""
    head: str
    pooling: str
    """How the graph combines a token with those before it in the turn."""
    turn_risk: TurnRisk
    threshold: float = Field(ge=0, le=1)
