"""`probe-monitor import`"""

import getpass
from dataclasses import asdict
from pathlib import Path

import click

from probe_monitor.cli.common import emit, json_option


@click.command("import", short_help="Read verdicts back from a spreadsheet or JSONL.")
@click.argument("path", metavar="AUDIT", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("verdicts", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--reviewer", default=getpass.getuser, help="For rows that name none.  [default: your login]")
@click.option(
    "--overwrite", is_flag=True, help="Let a row replace a different verdict. Both stay in the history."
)
@json_option
def command(path: Path, verdicts: Path, reviewer: str, overwrite: bool, as_json: bool) -> None:
    """Add verdicts to an audit. If any row is wrong, nothing changes.

    VERDICTS has the columns id and verdict (incident, clean or unsure), and optionally note, reviewer and
    turn, which is the number of the turn that went wrong. Rows with none of these filled in are passed over.
    """
    from probe_monitor.audit.queue.importing import import_verdicts
    from probe_monitor.audit.queue.learner import Learner
    from probe_monitor.audit.queue.store import Audit

    audit = Audit(path)
    result = import_verdicts(audit, verdicts, reviewer, overwrite)
    Learner(audit).update()
    emit(
        as_json,
        asdict(result),
        f"Verdicts imported: {result.added:,}. Already known: {result.unchanged:,}. "
        f"Rows left blank: {result.blank:,}. Items still to review: {result.open:,}.",
    )
