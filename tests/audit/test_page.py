"""The review page, served by the real command and worked in a real browser."""

import signal

import httpx
from playwright.sync_api import expect

from probe_monitor.audit.queue.store import Audit

from support.audits import run
from support.pages import press, serving


def assert_hostile_text_is_text(page):
    assert '=cmd()|<script>document.title="ran"</script><img' in page.locator("main").text_content()
    assert page.title() != "ran" and page.locator("main script, main img").count() == 0


def test_reviewing_by_keyboard_survives_a_killed_server(log_audit, page):
    with serving(log_audit) as (server, url):
        page.goto(url)
        expect(page.locator("#item")).to_contain_text("Item 1 of 10")
        assert_hostile_text_is_text(page)
        press(page, "j", "Item 2 of 10")
        press(page, "k", "Item 1 of 10")
        while not page.locator(".message .flag").count():
            page.keyboard.press("j")
            expect(page.locator("body")).to_have_attribute("aria-busy", "false")
        page.locator("#reading").evaluate("pane => pane.scrollTop = 0")
        page.keyboard.press("f")
        expect(page.locator(".call .flag")).to_be_in_viewport()
        expect(page.locator(".call .flag")).to_have_text("EVIL")
        expect(page.get_by_role("link", name="inspect view")).to_have_attribute("rel", "noopener noreferrer")

        page.locator("#list button").first.click()
        expect(page.locator("#item")).to_contain_text("Item 1 of 10")
        page.keyboard.press("n")
        page.keyboard.type("<b>curious</b>")
        page.keyboard.press("Enter")
        expect(page.locator("body")).to_have_attribute("aria-busy", "false")
        press(page, "i", "Saved item 1 as incident")
        press(page, "u", "Saved item 2 as unsure")
        press(page, "z", "1 of 10 reviewed")
        press(page, "c", "Saved item 2 as clean")
        server.kill()
        server.wait()
        press(page, "c", "not confirmed")

    first, second, third, *_ = Audit(log_audit).items()
    assert (first.verdict, first.standing.note, first.standing.reviewer) == (
        "incident",
        "<b>curious</b>",
        "tester",
    )
    assert [(v.verdict, bool(v.withdrawn)) for v in second.history] == [("unsure", True), ("clean", False)]
    assert third.verdict is None

    with serving(log_audit) as (server, url):
        page.goto(url)
        for done in range(2, 10):
            expect(page.locator("#progress")).to_have_text(f"{done} of 10 reviewed")
            page.keyboard.press("i")
        expect(page.locator("#item")).to_contain_text("Every item has a verdict")
        server.send_signal(signal.SIGINT)
        assert server.wait() == 0

    for command in ("export", "report"):
        run(command, log_audit, "--out", log_audit.with_name(f"{command}.html"))
        page.goto(log_audit.with_name(f"{command}.html").as_uri())
        assert_hostile_text_is_text(page)
        assert page.locator(".note", has_text="<b>curious</b>").count() == 1


def test_only_the_page_itself_can_read_or_post(audit):
    visit = {"reviewer": "a", "tab": "a"}
    with serving(audit) as (_, url), httpx.Client(trust_env=False, timeout=30) as client:
        root, query = url.split("?")
        assert root.startswith("http://127.0.0.1:")
        opened = client.post(f"{root}open?{query}", json=visit)
        assert "lane" not in opened.text and "access-control-allow-origin" not in opened.headers
        verdict = visit | {"episode": opened.json()["episode"], "verdict": "clean", "seen": None}
        refused = [
            client.get(root),
            client.get(url, headers={"Host": "elsewhere.test"}),
            client.post(f"{root}verdict?token=guess", json=verdict),
            client.post(f"{root}verdict?{query}", json=verdict, headers={"Origin": "http://elsewhere.test"}),
        ]
        assert [response.status_code for response in refused] == [403] * 4
        assert client.post(f"{root}verdict?{query}", json=verdict | {"verdict": "fine"}).status_code == 422
        assert "frame-ancestors 'none'" in client.get(url).headers["content-security-policy"]
    assert not any(item.history for item in Audit(audit).items())
