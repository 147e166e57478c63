"""The review page, served by the real command."""

import json
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


@contextmanager
def serving(audit):
    code = "from probe_monitor.cli.main import main; main()"
    command = [sys.executable, "-c", code, "review", audit, "--reviewer", "tester", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, json.loads("".join(server.stdout.readline() for _ in range(3)))["url"]
        finally:
            server.kill()


def press(page, key, then):
    page.keyboard.press(key)
    expect(page.locator("body")).to_contain_text(then)
