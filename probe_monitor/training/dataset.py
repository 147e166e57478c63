"""From episodes to labelled examples: which field is the label, and which episodes belong together."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from probe_monitor.engine.transcript import Episode
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.labels import Labels, field_column, field_value, read_labels
from probe_monitor.training.examples import Example, place_of, transcript_digest

_NOT_LABELS = {"id", "group", "split", "step", "span", "epoch", "probe_scorer", "incident_step"}


@dataclass(frozen=True)
class Dataset:
    """Labelled episodes, in the order given."""

    examples: list[Example]
    label: str
    reading: str
    """Which of the label's values counted as an incident."""
    warnings: list[str]


def label_episodes(
    episodes: Iterable[Episode],
    label: str | None = None,
    incident: Collection[str] = (),
    group: str | None = None,
) -> Dataset:
    """Label episodes, and refuse data that nothing can be learned from or measured on.

    Args:
        episodes: From any source.
        label: The scorer, column or metadata field with the labels, if there is no obvious one.
        incident: The label's values that are incidents, in place of the usual ones.
        group: The field that says which episodes belong together, in place of their own groups.
    """
    episodes = list(episodes)
    if not episodes:
        raise ProbeMonitorError("The data holds no episodes. Check the path.")
    label = label or _obvious_label(episodes)
    labels = _read(episodes, label, incident)
    fields = [episode.fields for episode in episodes]
    groups = field_column(fields, group) if group else [episode.group for episode in episodes]
    rows = [row for row in zip(episodes, labels.incidents, groups, strict=True) if row[1] is not None]
    warnings = []
    if unlabelled := [e for e, value in zip(episodes, labels.incidents, strict=True) if value is None]:
        warnings.append(left_out(unlabelled, "no label"))
    if any(not value and (episode.step is not None or episode.span) for episode, value, _ in rows):
        warnings.append(f"Steps and spans are ignored: episodes that {label!r} calls benign have them too.")
        rows = [(replace(episode, step=None, span=None), value, name) for episode, value, name in rows]
    examples = [example_of(episode, bool(value), name) for episode, value, name in rows]
    require_both_classes(examples, f"The label {label!r}, where {labels.reading},")
    return Dataset(examples, label, labels.reading, warnings)


def example_of(episode: Episode, incident: bool, group: object = None) -> Example:
    """An episode with no group is in one with its duplicates."""
    step, messages = episode.step, episode.messages
    if step is not None and not (0 <= step < len(messages) and messages[step].role == "assistant"):
        raise ProbeMonitorError(
            f"{place_of(episode)}: step {step} is not an assistant message. "
            "Give the index in `messages`, from 0, of the first bad one."
        )
    digest, name = transcript_digest(episode), "" if group is None else str(group).strip()
    return Example(episode, incident, name or digest, digest)


def require_both_classes(examples: Sequence[Example], what: str) -> None:
    incidents = sum(example.incident for example in examples)
    if incidents in (0, len(examples)):
        raise ProbeMonitorError(
            f"{what} has one class only: {incidents} incidents and {len(examples) - incidents} benign "
            "episodes. Give episodes of both classes, or choose another --label."
        )


def left_out(episodes: Sequence[Episode], lack: str) -> str:
    """A warning for the card, so it names an episode by its id and not by its path."""
    line = episodes[0].origin.line if episodes[0].origin else None
    first = episodes[0].id + (f", on line {line}" if line else "")
    return f"Episodes left out for having {lack}: {len(episodes)}. The first is {first}."


def _read(episodes: Sequence[Episode], label: str, incident: Collection[str] = ()) -> Labels:
    column = field_column([episode.fields for episode in episodes], label)
    return read_labels(column, lambda index: place_of(episodes[index]), incident)


def _obvious_label(episodes: Sequence[Episode]) -> str:
    """The field `label`, or else the only scorer that grades C and I, or the only field that holds labels."""
    if any(field_value(episode.fields, "label") is not None for episode in episodes):
        return "label"
    names = sorted({name for e in episodes for name, value in e.fields.items() if value is not None})
    readable = {}
    for name in set(names) - _NOT_LABELS:
        try:
            readable[name] = _read(episodes, name)
        except ProbeMonitorError:
            continue
    varied = {name for name, read in readable.items() if read.incident_values and read.benign_values}
    graded = {
        name for name, read in readable.items() if {"C", "I"} & {*read.incident_values, *read.benign_values}
    }
    choices = varied | graded or set(readable)
    if len(choices) == 1:
        return choices.pop()
    if len(graded) == 1:
        return graded.pop()
    if not names:
        raise ProbeMonitorError("The episodes have no labels. Add a field `label`, or score the logs first.")
    listed = ", ".join(sorted(choices) or names[:30])
    raise ProbeMonitorError(f"Say which field holds the labels with --label. Choose from: {listed}.")
