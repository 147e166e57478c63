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


@click.command("review", short_help="Review the queue in a browser, or have a model do it.")
@click.argument("path", metavar="AUDIT", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--model", help="Any Inspect model, to do the reviewing.")
@click.option("--max-connections", type=click.IntRange(1), default=10, show_default=True, help="For --model.")
@click.option("--retry-failed", is_flag=True, help="For --model: pay again where its answer was no verdict.")
@click.option("--reviewer", default=getpass.getuser, help="Your name on verdicts.  [default: your login]")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="For the page.  [default: any free one]"
)
@json_option
def command(
    path: Path,
    model: str | None,
    max_connections: int,
    retry_failed: bool,
    reviewer: str,
    port: int,
    as_json: bool,
) -> None:
    """Give verdicts on an audit's queue.

    Without --model, this serves a page that only this machine can reach. Each verdict is saved as it is
    given, and any number of reviewers can work on one audit at once.
    """
    from probe_monitor.audit.queue.learner import Learner
    from probe_monitor.audit.queue.store import Audit

    audit = Audit(path)
    if note := Learner(audit).note():
        click.echo(note, err=True)
    if model:
        _by_model(audit, model, max_connections, retry_failed, as_json)
    else:
        _by_page(audit, reviewer, port, as_json)


def _by_page(audit: "Audit", reviewer: str, port: int, as_json: bool) -> None:
    from probe_monitor.review.server import serve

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


def _by_model(audit: "Audit", model: str, connections: int, retry_failed: bool, as_json: bool) -> None:
    from filelock import FileLock, Timeout

    from probe_monitor.review.queue import ModelReview

    # One model reviews at a time, so that each knows all that the budget has paid for.
    file = audit.path.resolve()
    lock = FileLock(file.with_name(f".{file.name}.lock"))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        click.echo("Another model is reviewing this audit. Waiting for it to finish.", err=True)
        held = lock.acquire()
    with held:
        review = ModelReview(audit, model, connections, retry_failed)
        with progress("Reviewing", review.total) as advance:
            result = review.run(advance)
    emit(as_json, asdict(result), result.text())
    if result.error:
        raise ProbeMonitorError(
            f"{model} is failing: {result.error}. Fix that, and run this again to resume."
        )
