"""The card: what a probe reads, how its scores are used, and how well it did."""

from typing import Literal

from pydantic import BaseModel, Field

from probe_monitor.probes.metrics import LeaveOneOut, Metrics
from probe_monitor.probes.reference import Reference

CARD_FORMAT = 1
CARD_KEY = "probe_monitor.card"
"""The entry of the ONNX file's metadata that holds the card as JSON."""

RENDERING = 1
"""The version of the rules that turn messages into tokens (`engine/chat/rendering.py`)."""

TurnRisk = Literal["max", "last", "first"]
"""Which of a turn's token scores is its risk."""
TurnSource = Literal["own", "observer", "text"]
"""What a probe was trained on: the model's own turns, other models' turns, or plain text."""
Voting = Literal["soft", "hard"]


class ModelIdentity(BaseModel, frozen=True):
    """The model whose activations a probe reads."""

    name: str
    """A Hugging Face id or a folder. In a probe file a folder is `./<its name>`, with no path."""
    revision: str | None = None
    """The commit of a Hugging Face model."""
    fingerprint: str
    """A digest of the weights, whatever dtype they are loaded in. This, not the name, is what must match."""
    chat_template: str | None = None
    """A digest of the chat template, which must match too. None if the probe is tied to none."""
    hidden_size: int
    n_layers: int


class Trial(BaseModel):
    """A head at one setting, and how it did in grouped cross-validation."""

    head: str
    layers: list[int]
    penalty: float | None
    """The strength of its regularisation."""
    validation_auroc: float
    validation_loss: float
    """The log-loss of its calibrated episode risks. The lowest is chosen."""
    chosen: bool = False


class ThresholdSample(BaseModel):
    """The episodes that a threshold was set on, where a learner chose which to review."""

    population: int
    """How many episodes were audited."""
    episodes: int
    """A random sample of those, or all of them, less the confirmed incidents."""
    unreviewed: int
    """How many have no label. Any incidents among them raise the threshold."""
    unreviewed_flagged: int


class Training(BaseModel):
    """What a probe was fitted on, and how it was chosen."""

    label: str
    label_reading: str
    """Which of the label's values counted as an incident."""
    concern: str | None = None
    """What an incident is, if the labels are an audit's verdicts."""
    episodes: int
    incidents: int
    groups: int
    folds: int
    seed: int
    supervision: dict[str, int]
    """How many incidents were labelled by `episode`, by `turn` and by `span`."""
    target_false_alarm_rate: float | None
    """None if the threshold was given, or the data could not show a rate."""
    threshold_sample: ThresholdSample | None = None
    """None if the threshold was not set on an audit's population."""
    trials: list[Trial]
    warnings: list[str]
    digests: list[str] = []
    """One for each transcript that it was fitted on, so that an evaluation can tell which it has seen."""


class Member(BaseModel):
    """One probe of an ensemble."""

    head: str
    layers: list[int]
    pooling: str
    threshold: float
    weight: float


class Card(BaseModel):
    """Everything about a probe but its graph."""

    format: int = CARD_FORMAT
    model: ModelIdentity
    dtype: str
    """The dtype that the model ran in during training."""
    layers: list[int] = Field(min_length=1)
    """The blocks whose outputs the graph takes, in that order, counted from 0."""
    rendering: int = RENDERING
    source: TurnSource
    head: str
    pooling: str
    """How the graph combines a token with those before it in the turn."""
    turn_risk: TurnRisk
    threshold: float = Field(ge=0, le=1)
    metrics: Metrics | None = None
    """With their controls, on groups used neither for fitting nor for choosing."""
    leave_one_out: LeaveOneOut | None = None
    training: Training | None = None
    voting: Voting | None = None
    members: list[Member] | None = None
    reference: Reference | None = None
    """Activations that a server must reproduce, to show that it runs this model."""

    def with_threshold(self, threshold: float) -> "Card":
        """A copy with a threshold chosen by hand. The figures keep the one that they were measured at."""
        unset = {"target_false_alarm_rate": None, "threshold_sample": None}
        training = self.training and self.training.model_copy(update=unset)
        return self.model_copy(update={"threshold": threshold, "training": training})
