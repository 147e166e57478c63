"""Options and output that the commands share."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import click

from probe_monitor.files.terminal import printable

Command = TypeVar("Command", bound=Callable[..., Any])

DEFAULT_OBSERVER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECONDS_A_LINE = 20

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
    """Show a bar with the time left on standard error. Call what is yielded with how many more are done.

    Where that is no terminal, a line is written now and then.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns, console = [*Progress.get_default_columns(), MofNCompleteColumn()], Console(stderr=True)
    with Progress(*columns, console=console, redirect_stdout=False, speed_estimate_period=600) as bar:
        task, last_line = bar.add_task(description, total=total), time.monotonic()

        def advance(done: int) -> None:
            nonlocal last_line
            bar.advance(task, done)
            (state,) = bar.tasks
            is_due = not console.is_terminal and time.monotonic() >= last_line + SECONDS_A_LINE
            if is_due and state.time_remaining:
                left = timedelta(seconds=state.time_remaining)
                click.echo(f"{description}: {state.completed:,} of {total:,}, about {left} left.", err=True)
                last_line = time.monotonic()

        yield advance
