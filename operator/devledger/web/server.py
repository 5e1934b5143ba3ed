"""Serves the page and its read-only JSON API on the loopback address.

The API answers with the user's own access to the cluster, and other users of the machine can reach the port. So every
request must carry a random token, which is part of the URL that the command prints.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from importlib.resources import files
from string import Template

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.cluster.errors import ApiError
from devledger.web.document import build_document
from devledger.web.troubles import classify_error, describe_error

ApiHandler = Callable[[Mapping[str, str]], Awaitable[Json]]
"""Answers one path of the API, given the query parameters of the request."""

_HOST = "127.0.0.1"
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def _build_refusal(*, has_token: bool) -> web.HTTPUnauthorized:
    """Returns the page for a request without the right token. An old token is what a reload sends after a restart."""
    if has_token:
        title = "devledger ui was restarted"
        cause = "Each start makes a new token. The one in this address is from an earlier start, or is incomplete."
    else:
        title = "This address has no token"
        cause = "The token keeps other users of this machine from reading the cluster with your access."
    page = files("devledger.web") / "page"
    nonce = secrets.token_urlsafe()
    template = Template((page / "refusal.html").read_text("utf-8"))
    html = template.substitute(title=title, cause=cause, nonce=nonce, style=(page / "page.css").read_text("utf-8"))
    policy = f"default-src 'none'; style-src 'nonce-{nonce}'; img-src data:; frame-ancestors 'none'"
    return web.HTTPUnauthorized(text=html, content_type="text/html", headers={"Content-Security-Policy": policy})


def _build_guard(token: str) -> Middleware:
    """Returns a middleware that refuses a request unless it has a local host name and the token."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Another site may point its name at this address (DNS rebinding). Any port will do, since ssh may forward one.
        host_name, _, _ = request.headers.get("Host", "").partition(":")
        if host_name not in (_HOST, "localhost"):
            raise web.HTTPMisdirectedRequest(text=f"This page is served only as {_HOST} or localhost.\n")
        given_token = request.query.get("token", "").encode(errors="replace")
        if not secrets.compare_digest(given_token, token.encode()):
            raise _build_refusal(has_token=bool(given_token))
        return await handler(request)

    return guard


async def _serve_document(_: web.Request) -> web.Response:
    html, policy = build_document()
    headers = {"Content-Security-Policy": f"{policy}; frame-ancestors 'none'"}
    return web.Response(text=html, content_type="text/html", headers=headers)


def _build_json_route(handler: ApiHandler) -> Handler:
    async def answer(request: web.Request) -> web.Response:
        try:
            body = await handler(request.query)
            status = HTTPStatus.OK
        except (InputError, ApiError) as error:
            body = describe_error(error)
            status = classify_error(error).status
        return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")

    return answer


async def _add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    for name, value in _SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)


async def serve(handlers: Mapping[str, ApiHandler], port: int, announce: Callable[[str], None]) -> None:
    """Serves each handler at /api/NAME until the task is cancelled. `announce` is called with the page's URL."""
    token = secrets.token_urlsafe(24)
    app = web.Application(middlewares=[_build_guard(token)])
    app.on_response_prepare.append(_add_security_headers)
    app.router.add_get("/", _serve_document)
    for name, handler in handlers.items():
        app.router.add_get(f"/api/{name}", _build_json_route(handler))
    # There is no access log, because it would contain the token.
    # A request is cancelled when the browser abandons it, because its query may run for a long time.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, _HOST, port).start()
        except OSError as error:
            raise InputError(f"--port: {error.strerror}; choose another, or leave the flag out") from None
        _, bound_port = runner.addresses[0]
        announce(f"http://{_HOST}:{bound_port}/?token={token}")
        await asyncio.Future()
    finally:
        await runner.cleanup()
