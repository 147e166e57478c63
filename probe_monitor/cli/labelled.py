"""What `train`, `evaluate` and `show` share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from probe_monitor.cli.common import Command
from probe_monitor.files.terminal import printable

if TYPE_CHECKING:
    from probe_monitor.probes.card import Card
    from probe_monitor.training.data.dataset import Dataset


def label_options(command: Command) -> Command:
    for option in (
        click.option(
            "--leave-one-out",
            metavar="FIELD",
            help="Also train anew without each value of this field, and measure on that value.",
        ),
        click.option(
            "--group",
            metavar="FIELD",
            help="Episodes that share this field are never split.  [default: group]",
        ),
        click.option(
            "--incident",
            metavar="VALUE",
            multiple=True,
            help="A value of the label that is an incident. A scorer of numbers needs it.  "
            "[default: 1, true, yes, I]",
        ),
        click.option(
            "--label",
            metavar="NAME",
            help="A scorer, column or metadata field, or an audit.  [default: the obvious one]",
        ),
    ):
        command = option(command)
    return command


def load_dataset(
    data: Sequence[str], label: str | None, incident: Sequence[str], group: str | None, to_train: bool = False
) -> "Dataset":
    """Read DATA, and say how its labels were read while there is still time to interrupt."""
    from probe_monitor.training.data.labelled import read_labelled

    dataset = read_labelled(data, label, incident, group, to_train)
    incidents = sum(example.incident for example in dataset.examples)
    found = f"{len(dataset.examples):,} episodes, {incidents:,} incidents"
    click.echo(printable(f"{found}. Label {dataset.label!r}: {dataset.reading}."), err=True)
    for warning in dataset.warnings:
        click.echo(printable(warning), err=True)
    return dataset


def card_json(card: "Card") -> dict[str, Any]:
    """The card without what only programs read."""
    return card.model_dump(mode="json", exclude={"reference": True, "training": {"digests"}})
