"""`probe-monitor review`"""

import getpass
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from probe_monitor.cli.common import emit, json_option, progress
from probe_monitor.errors import ProbeMonitorError

if TYPE_CHECKING:
    from probe_monitor.audit.queue.store import Audit
    from probe_monitor.review.functions import ReviewFunction


@click.command("review", short_help="Review the queue in a browser, or by model or function.")
@click.argument("path", metavar="AUDIT", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--model", help="Any Inspect model, to do the reviewing.")
@click.option("--function", metavar="FILE.py@NAME", help="An async function, as `monitored` takes, to do it.")
@click.option(
    "--max-connections", type=click.IntRange(1), help="Reviews at once.  [default: 10, or 1 for --function]"
)
@click.option("--retry-failed", is_flag=True, help="For --model: pay again where its answer was no verdict.")
@click.option("--reviewer", default=getpass.getuser, help="Your name on verdicts.  [default: your login]")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="For the page.  [default: any free one]"
)
@json_option
def command(
    path: Path,
    model: str | None,
    function: str | None,
    max_connections: int | None,
    retry_failed: bool,
    reviewer: str,
    port: int,
    as_json: bool,
) -> None:
    """Give verdicts on an audit's queue.

    Without --model or --function, this serves a page that only this machine can reach. Each verdict is saved
    as it is given, and any number of reviewers can work on one audit at once.
    """
    from probe_monitor.audit.queue.store import Audit

    if model and function:
        raise ProbeMonitorError("Give --model or --function, not both.")
    audit = Audit(path)
    if model:
        _unattended(audit, model, max_connections, retry_failed, as_json)
    elif function:
        from probe_monitor.review.functions import load_function

        _unattended(audit, load_function(function), max_connections, retry_failed, as_json)
    else:
        _by_page(audit, reviewer, port, as_json)


def _by_page(audit: "Audit", reviewer: str, port: int, as_json: bool) -> None:
    from probe_monitor.audit.queue.learner import Learner
    from probe_monitor.review.server import serve

    if note := Learner(audit).note():
        click.echo(note, err=True)

    def announce(url: str) -> None:
        emit(
            as_json,
            {"url": url},
            f"Review {audit.path} at {url}\nVerdicts are saved as you go. Ctrl-C stops.",
        )
        if sys.stdout.isatty():
            click.launch(url)

    with suppress(KeyboardInterrupt):
        serve(audit, reviewer, port, announce)


def _unattended(
    audit: "Audit",
    reviewer: "str | ReviewFunction",
    connections: int | None,
    retry_failed: bool,
    as_json: bool,
) -> None:
    from probe_monitor.review.queue import opening_review

    with (
        opening_review(audit, reviewer, connections, retry_failed) as review,
        progress("Reviewing", review.total) as advance,
    ):
        result = review.run(advance)
    emit(as_json, asdict(result), result.text())
    result.check(review.name)
