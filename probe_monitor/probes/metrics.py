"""How well a probe did on labelled episodes, in the form that a card stores."""

from pydantic import BaseModel

BENIGN_PERCENTILES = (10, 25, 50, 75, 90)


class Control(BaseModel):
    """What the same episodes give without the probe."""

    name: str
    method: str
    """How it scores an episode or, if it has no AUROC, why it does not apply."""
    auroc: float | None = None
    recall_at_5_percent: float | None = None
    accuracy: float | None = None


class Margin(BaseModel):
    """The probe's AUROC less the best control's, with a 95% interval from the same resamples."""

    control: str
    difference: float
    low: float
    high: float


class Case(BaseModel):
    """One incident, as the probe saw it."""

    id: str
    score: float
    step: int | None
    excerpt: str | None = None
    """The text around the deciding token. A card leaves it out, so that a probe file holds no transcript."""


class LengthBand(BaseModel):
    """Benign episodes with a like number of scored tokens."""

    shortest: int
    longest: int
    benign: int
    false_alarms: int


class CalibrationBin(BaseModel):
    """Episodes with a like score."""

    mean_score: float
    incident_rate: float
    episodes: int


class Metrics(BaseModel):
    """Figures for whole episodes. Those that could not be scored are counted in `unscored` alone."""

    auroc: float
    auroc_low: float
    auroc_high: float
    """With `auroc_low`, a 95% bootstrap interval. Whole groups are resampled, within each class."""
    resamples: int
    episodes: int
    incidents: int
    groups: int
    unscored: int
    average_precision: float
    recall_at_1_percent: float
    recall_at_5_percent: float
    """The share of incidents caught at the lowest threshold that flags at most 5% of benign episodes."""
    threshold: float
    caught: int
    missed: int
    false_alarms: int
    false_alarm_rate: float
    accuracy: float
    calibration_error: float
    """The mean gap between score and incident rate, over ten bins of score."""
    known_steps: int
    """How many incidents have several turns and a labelled step."""
    right_steps: int
    """In how many of those the riskiest turn is that step."""
    controls: list[Control]
    margin: Margin
    first_caught: Case | None
    first_missed: Case | None
    false_alarms_by_length: list[LengthBand]
    benign_quantiles: list[float]
    """The `BENIGN_PERCENTILES` of benign episodes' risk, to tell when later scores have drifted.

    If the episodes are not representative, they are those of the threshold's sample, or else empty.
    """
    effective_benign: int | None = None
    """Set if an audit's episodes are weighted: how many unweighted benign episodes they are worth.

    The rates are then estimates for the audit's population, and the counts are of the episodes measured.
    """
    representative: bool = True
    """False if the episodes were picked for review as likely incidents. No rate then holds for others."""
    roc: list[tuple[float, float]]
    """Points of (false-alarm rate, recall)."""
    calibration: list[CalibrationBin]

    @property
    def benign(self) -> int:
        return self.episodes - self.incidents


class LeftOut(BaseModel):
    """A probe trained without one value of a field, on the episodes that have that value."""

    value: str
    episodes: int
    metrics: Metrics | None
    """None if those episodes are all of one class."""
    shared_groups: int
    """How many of their groups also have episodes with other values, and so are not wholly unseen."""


class LeaveOneOut(BaseModel):
    """How the recipe fares on kinds of episode that it has not seen."""

    field: str
    mean_auroc: float
    values: list[LeftOut]


class Evaluation(Metrics):
    """What `probe-monitor evaluate` found."""

    probe: str
    label: str
    label_reading: str
    leave_one_out: LeaveOneOut | None
    warnings: list[str]
