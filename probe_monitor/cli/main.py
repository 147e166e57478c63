"""The command group. Commands import what they need when they run, so that `--help` is instant."""

import logging
import sys
from importlib import import_module
from keyword import iskeyword
from typing import Any

import click

from probe_monitor.errors import ProbeMonitorError

COMMANDS = (
    "train",
    "show",
    "evaluate",
    "scan",
    "compare",
    "allocate",
    "review",
    "export",
    "import",
    "report",
)
"""In the order of use. Each is `command` in the module of its name."""


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        module = f"{name}_" if iskeyword(name) else name
        return import_module(f"probe_monitor.cli.{module}").command if name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ProbeMonitorError, OSError) as error:
            from probe_monitor.files.terminal import printable

            raise click.ClickException(printable(str(error))) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="probe-monitor")
@click.option("-v", "--verbose", is_flag=True, help="Log each stage to standard error.")
def main(verbose: bool) -> None:
    """Train activation probes, score agent transcripts, and spend a review budget well."""
    import structlog

    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO if verbose else logging.WARNING),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
