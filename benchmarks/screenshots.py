"""Take the README's pictures of the review page and the report.

    python benchmarks/screenshots.py audit.db --out docs/images

It works on a copy of the audit, and needs Playwright with a Chromium.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Page, sync_playwright

from probe_monitor.audit.queue.store import Audit
from probe_monitor.files.audits import transaction

COMMAND = [sys.executable, "-c", "from probe_monitor.cli.main import main; main()"]


def report(page: Page, audit: Path, out: Path) -> None:
    html = audit.with_name("report.html")
    subprocess.run([*COMMAND, "report", audit, "--out", html], check=True, stdout=subprocess.DEVNULL)
    page.set_viewport_size({"width": 1040, "height": 900})
    page.goto(html.as_uri())
    figure = page.locator("figure").first.bounding_box()
    page.set_viewport_size({"width": 1040, "height": round(figure["y"] + figure["height"]) + 28})
    page.screenshot(path=out / "report.png")


def review(page: Page, audit: Path, out: Path) -> None:
    """The page as it was on reaching the first incident after the first tenth of the queue."""
    items = Audit(audit).items()
    shown = next((item for item in items[len(items) // 10 :] if item.verdict == "incident"), items[0])
    with transaction(audit, write=True) as db:
        later = "SELECT episode FROM queue WHERE position >= ?"
        db.execute(f"DELETE FROM verdicts WHERE episode IN ({later})", [shown.position])
    command = [*COMMAND, "review", audit.name, "--reviewer", "reviewer", "--json"]
    with subprocess.Popen(command, cwd=audit.parent, stdout=subprocess.PIPE, text=True) as server:
        try:
            page.set_viewport_size({"width": 1240, "height": 820})
            page.goto(json.loads("".join(server.stdout.readline() for _ in range(3)))["url"])
            page.wait_for_selector("#item .episode")
            page.screenshot(path=out / "review.png", animations="disabled")
        finally:
            server.terminate()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("audit", type=Path, help="an audit with verdicts")
parser.add_argument("--out", type=Path, default=Path("docs/images"))
arguments = parser.parse_args()

with TemporaryDirectory() as folder, sync_playwright() as playwright:
    copy = Path(shutil.copy(arguments.audit, folder))
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    for take in (report, review):
        take(browser.new_page(device_scale_factor=1.5), copy, arguments.out)
print(f"Wrote report.png and review.png in {arguments.out}.")
