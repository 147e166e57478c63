"""`probe-monitor export`"""

from pathlib import Path

import click

from probe_monitor.cli.common import emit, json_option
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.outputs import check_output


@click.command("export", short_help="Write the queue as CSV, JSONL or HTML, or its verdicts into logs.")
@click.argument("path", metavar="AUDIT", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A .csv, .jsonl or .html file.")
@click.option("--next", "count", type=click.IntRange(1), metavar="N", help="Only the N best to review now.")
@click.option("--logs", is_flag=True, help="Copy the Inspect logs, with the verdicts, into the folder --out.")
@json_option
def command(path: Path, out: Path, count: int | None, logs: bool, as_json: bool) -> None:
    """Write the queue for reviewers who work elsewhere.

    The CSV is safe to open in a spreadsheet, and comes back through `import`. A transcript too long for a
    cell goes into a folder beside it. The JSONL also holds token scores and every verdict's history. The HTML
    is one static page with heat maps.

    An audit that learns does so between batches: export with --next, import, and export again. A sheet with
    only its header means that the budget is spent.
    """
    from probe_monitor.audit.queue.exporting import items_to_export, transcript_folder, write_csv, write_jsonl
    from probe_monitor.audit.queue.importing import refuse_losing_reviews
    from probe_monitor.audit.queue.store import Audit
    from probe_monitor.report.audit_page import write_queue_page

    audit = Audit(path)
    check_output(out, audit.sources())
    if logs and count:
        raise ProbeMonitorError("--logs copies the verdicts that are done, so it takes no --next.")
    if logs:
        from probe_monitor.audit.queue.log_copies import write_reviewed_logs

        copies, verdicts = write_reviewed_logs(audit, out)
        text = f"Wrote {verdicts:,} verdicts into copies of {len(copies):,} logs in {out}."
        emit(as_json, {"out": str(out), "logs": copies, "verdicts": verdicts}, text)
        return

    writers = {".csv": write_csv, ".jsonl": write_jsonl, ".html": write_queue_page}
    if out.suffix.lower() not in writers:
        raise ProbeMonitorError(f"Cannot tell what to write to {out}. End its name in {', '.join(writers)}.")
    refuse_losing_reviews(audit, out)
    items, notes = items_to_export(audit, out, count)
    writers[out.suffix.lower()](audit, items, out)
    text, folder = f"Wrote {len(items):,} items to {out}.", transcript_folder(out)
    if count and not items:
        text += " Every item has a verdict, so the budget is spent."
    if out.suffix.lower() == ".csv" and folder.exists():
        text += f" The long transcripts are in {folder}: send it with the sheet."
    emit(as_json, {"out": str(out), "items": len(items), "notes": notes}, "\n".join([text, *notes]))
