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

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, args = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(click.Context(command, ctx, name), args)
        return name, command, args

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ProbeMonitorError, OSError) as error:
            from probe_monitor.files.terminal import printable

            raise click.ClickException(printable(str(error))) from error


def _refuse_repeats(ctx: click.Context, args: list[str]) -> None:
    """Left to itself, click keeps an option's last value and drops the others."""
    _, _, given = ctx.command.make_parser(ctx).parse_args(list(args))
    for option in given:
        takes_one = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
        if takes_one and given.count(option) > 1:
            ctx.fail(f"{option.opts[0]} takes one value, and was given more. Run the command once for each.")


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="probe-monitor")
@click.option("-v", "--verbose", is_flag=True, help="Log each stage to standard error.")
def main(verbose: bool) -> None:
    """Train activation probes, score agent transcripts, and spend a review budget well."""
    import structlog

    warned = set[str]()

    def warn_once(logger: Any, level: str, event: Any) -> Any:
        """A command may read its data twice."""
        if level == "warning":
            if repr(event) in warned:
                raise structlog.DropEvent
            warned.add(repr(event))
        return event

    structlog.reset_defaults()
    structlog.configure(
        processors=[warn_once, *structlog.get_config()["processors"]],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO if verbose else logging.WARNING),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
