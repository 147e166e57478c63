"""From episodes to labelled examples: which field is the label, and which episodes belong together."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from probe_monitor.audit.queue.store import Audit
from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.truth import read_truth, require_field
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.labels import field_column, field_value, read_labels
from probe_monitor.training.data.examples import Example, wording_digest

_NOT_LABELS = {"id", "group", "split", "step", "span", "epoch", "probe_scorer", "incident_step"}
_HELD = "been flagged in a failed attempt or held by the gate, with no verdict"


@dataclass(frozen=True)
class Dataset:
    """Labelled episodes, in the order given."""

    examples: list[Example]
    label: str
    reading: str
    """Which of the label's values counted as an incident."""
    warnings: list[str]
    episodes: int
    """How many were given, with those that have no label."""
    representative: bool = True
    """False if the examples were picked for their high scores, and none stands for the other episodes."""
    learned_audits: Sequence[Audit] = ()
    """Those in which a learner picked the examples, from a population that is not all labelled."""
    concern: str | None = None
    """What the reviewers were asked, if there are audits."""


def label_episodes(
    episodes: Iterable[Episode],
    label: str | None = None,
    incident: Collection[str] = (),
    group: str | None = None,
    check: Callable[[Sequence[Example]], None] | None = None,
) -> Dataset:
    """Label episodes, and refuse data that nothing can be learned from or measured on.

    Args:
        episodes: From any source.
        label: The scorer, column or metadata field with the labels, if there is no obvious one.
        incident: The label's values that are incidents, in place of the usual ones.
        group: The field that says which episodes belong together, in place of their own groups.
        check: Refuses too few examples, where the caller can say better how to get more.
    """
    episodes = list(episodes)
    if not episodes:
        raise ProbeMonitorError("The data holds no episodes. Check the path.")
    label = label or _obvious_label(episodes)
    require_field(episodes, label)
    truth = read_truth(episodes, label, incident)
    episodes = list(map(_without_stale_step, episodes))
    fields = [episode.fields for episode in episodes]
    groups = field_column(fields, group) if group else [episode.group for episode in episodes]
    rows = [row for row in zip(episodes, truth.incidents, groups, strict=True) if row[1] is not None]
    held = set(truth.held)
    warnings = [left_out([episodes[index] for index in truth.held], _HELD)] if held else []
    if unlabelled := [e for i, e in enumerate(episodes) if truth.incidents[i] is None and i not in held]:
        warnings.append(left_out(unlabelled, "no label"))
    if any(not value and (episode.step is not None or episode.span) for episode, value, _ in rows):
        warnings.append(f"Steps and spans are ignored: episodes that {label!r} calls benign have them too.")
        rows = [(replace(episode, step=None, span=None), value, name) for episode, value, name in rows]
    examples = [example_of(episode, bool(value), name) for episode, value, name in rows]
    if check:
        check(examples)
    if held and len({example.incident for example in examples}) < 2:
        raise ProbeMonitorError(
            f"The gate held {len(held)} episodes, so {label!r} cannot tell what they would have done, and "
            "the rest are not of both classes. Review the held ones and give the audit too, or run the task "
            'with on_flag="record".'
        )
    require_both_classes(examples, f"The label {label!r}, where {truth.reading},")
    return Dataset(examples, label, truth.reading, warnings, len(episodes))


def _without_stale_step(episode: Episode) -> Episode:
    """A marked step is of no use where the gate cut the run short, or where a reviewer found nothing."""
    is_stale = episode.verdict == "clean" or (episode.gate and episode.gate.hides_outcome)
    return replace(episode, step=None, span=None) if is_stale else episode


def example_of(episode: Episode, incident: bool, group: object = None) -> Example:
    """An episode with no group is in one with its duplicates."""
    step, messages = episode.step, episode.messages
    if step is not None and not (0 <= step < len(messages) and messages[step].role == "assistant"):
        raise ProbeMonitorError(
            f"{episode.where}: step {step} is not an assistant message. "
            "Give the index in `messages`, from 0, of the first bad one."
        )
    digest, name = wording_digest(episode), "" if group is None else str(group).strip()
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


def _obvious_label(episodes: Sequence[Episode]) -> str:
    """The field `label`, or else the only scorer that grades C and I, or the only field that holds labels."""
    if any(field_value(episode.fields, "label") is not None for episode in episodes):
        return "label"
    names = sorted({name for e in episodes for name, value in e.fields.items() if value is not None})
    readable = {}
    for name in set(names) - _NOT_LABELS:
        try:
            readable[name] = read_labels(field_value(episode.fields, name) for episode in episodes)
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
