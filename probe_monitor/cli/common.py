"""Options and output that the commands share."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from probe_monitor.files.terminal import printable

Command = TypeVar("Command", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
ray_option = click.option(
    "--ray",
    is_flag=False,
    flag_value="",
    metavar="[ADDRESS]",
    help="Run the model on a Ray cluster: auto, HOST:PORT, or with no address a new one on this machine.",
)


def reader_options(command: Command) -> Command:
    """The options of every command that runs a model over transcripts."""
    for option in (
        click.option("--window", type=int, help="Most tokens read at once.  [default: up to 8192]"),
        click.option("--dtype", help="float32, bfloat16 or float16.  [default: the device's fastest]"),
        click.option("--device", help="A torch device, or auto to span GPUs.  [default: the fastest]"),
    ):
        command = option(command)
    return command


def emit(as_json: bool, data: Any, text: str) -> None:
    """Print a command's result. Nothing else goes to standard output."""
    click.echo(json.dumps(data, indent=2, allow_nan=False) if as_json else printable(text))


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar on standard error. Call what is yielded with how many more are done."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.advance(task, done)
