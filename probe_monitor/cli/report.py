"""`probe-monitor report`"""

from dataclasses import asdict
from pathlib import Path

import click

from probe_monitor.cli.common import emit, json_option
from probe_monitor.files.outputs import check_output


@click.command("report", short_help="Say what an audit found, and how many incidents it missed.")
@click.argument("path", metavar="AUDIT", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Also write an HTML page.")
@json_option
def command(path: Path, out: Path | None, as_json: bool) -> None:
    """Report the incidents found, against random sampling, with a 95% interval on those missed.

    It can be run at any time: the interval allows for reviews that are not done.
    """
    from probe_monitor.audit.findings import take_snapshot
    from probe_monitor.audit.queue.store import Audit
    from probe_monitor.report.audit_page import report_page
    from probe_monitor.report.page import write_page
    from probe_monitor.report.wording import ASSUMPTION, report_text, warnings

    audit = Audit(path)
    if out:
        check_output(out, audit.sources())
    snapshot = take_snapshot(audit)
    findings = snapshot.findings
    if out:
        write_page(out, report_page(audit, snapshot))
    data = asdict(findings) | {
        "warnings": warnings(findings),
        "assumption": ASSUMPTION,
        "out": out and str(out),
    }
    emit(as_json, data, report_text(findings) + (f"\n\nWrote {out}." if out else ""))
