"""The review page's server. It listens on loopback, and answers only those who hold its link."""

import secrets
import socket
from collections.abc import Awaitable, Callable

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse

from probe_monitor.audit.queue.store import Audit
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.report.page import render
from probe_monitor.review.page import MAX_NOTE, Desk, Judgement, Visit

HOSTS = ("127.0.0.1", "localhost")


def create_app(audit: Audit, reviewer: str, token: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    desk, nonce = Desk(audit), secrets.token_urlsafe()
    headers = {
        "Content-Security-Policy": (
            f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; img-src data:; "
            "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        ),
        "Cross-Origin-Resource-Policy": "same-origin",
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }

    @app.middleware("http")
    async def admit(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        # A page elsewhere can point its own name at this address, so the name is checked too.
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        is_ours = host.partition(":")[0] in HOSTS and origin in (None, f"http://{host}")
        has_link = secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode())
        if is_ours and has_link:
            response = await proceed(request)
        else:
            response = PlainTextResponse("Open the link that `probe-monitor review` printed.", 403)
        response.headers.update(headers)
        return response

    @app.exception_handler(ProbeMonitorError)
    def explain(request: Request, error: ProbeMonitorError) -> Response:
        return PlainTextResponse(str(error), 409)

    @app.get("/")
    def page() -> Response:
        about = {"name": audit.path.name, "concern": audit.settings().concern_text, "note": desk.note()}
        return HTMLResponse(render("review.html", reviewer=reviewer, nonce=nonce, max_note=MAX_NOTE, **about))

    @app.post("/open")
    def open_item(visit: Visit) -> Response:
        return JSONResponse(desk.open(visit))

    @app.post("/verdict")
    def judge(given: Judgement) -> Response:
        return JSONResponse(desk.judge(given))

    @app.post("/undo")
    def undo(visit: Visit) -> Response:
        return JSONResponse(desk.undo(visit))

    return app


def serve(audit: Audit, reviewer: str, port: int, announce: Callable[[str], None]) -> None:
    """Serve until interrupted. `announce` gets the link once it can be opened."""
    token = secrets.token_urlsafe(18)
    config = uvicorn.Config(
        create_app(audit, reviewer, token), log_level="warning", access_log=False, ws="none"
    )
    try:
        listener = socket.create_server((HOSTS[0], port))
    except OSError as error:
        raise ProbeMonitorError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another --port."
        ) from error
    with listener:
        announce(f"http://{HOSTS[0]}:{listener.getsockname()[1]}/?token={token}")
        uvicorn.Server(config).run([listener])
