"""Serves the page and its answers on the loopback address, to whoever has the token, and changes nothing."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.cluster.errors import ApiError, ForbiddenError
from devledger.web.document import document

Question = Callable[[Mapping[str, str]], Awaitable[Json]]
"""It gets the parameters of the request."""

_HOST = "127.0.0.1"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_TROUBLES = {
    InputError: ("invalid", HTTPStatus.BAD_REQUEST),
    ForbiddenError: ("forbidden", HTTPStatus.FORBIDDEN),
    ApiError: ("unreachable", HTTPStatus.BAD_GATEWAY),
}


def _classified(error: Exception) -> tuple[str, HTTPStatus]:
    return next(found for kind, found in _TROUBLES.items() if isinstance(error, kind))


def trouble(error: Exception) -> Json:
    """As the page tells of it."""
    return {"kind": _classified(error)[0], "message": str(error)}


def _guard(token: str) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Another site may point its own name at this address. Any port will do, since ssh may forward one.
        if request.headers.get("Host", "").partition(":")[0] not in (_HOST, "localhost"):
            raise web.HTTPMisdirectedRequest(text=f"This page is served only as {_HOST} or localhost.\n")
        if not secrets.compare_digest(request.query.get("token", "").encode(errors="replace"), token.encode()):
            raise web.HTTPUnauthorized(text="Open the whole address that `devledger ui` has printed, with its token.\n")
        return await handler(request)

    return guard


async def _page(_: web.Request) -> web.Response:
    html, policy = document()
    headers = {"Content-Security-Policy": f"{policy}; frame-ancestors 'none'"}
    return web.Response(text=html, content_type="text/html", headers=headers)


def _answering(question: Question) -> Handler:
    async def answer(request: web.Request) -> web.Response:
        try:
            body, status = await question(request.query), HTTPStatus.OK
        except (InputError, ApiError) as error:
            body, status = trouble(error), _classified(error)[1]
        return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")

    return answer


async def _protect(_: web.Request, response: web.StreamResponse) -> None:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)


async def serve(questions: Mapping[str, Question], port: int, announce: Callable[[str], None]) -> None:
    """Until it is cancelled. `announce` gets the page's address."""
    token = secrets.token_urlsafe(24)
    app = web.Application(middlewares=[_guard(token)])
    app.on_response_prepare.append(_protect)
    app.router.add_get("/", _page)
    for name, question in questions.items():
        app.router.add_get(f"/api/{name}", _answering(question))
    # An access log would have the token. A question that the page has left is given up, since it may be a long one.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, _HOST, port).start()
        except OSError as error:
            raise InputError(f"--port: {error.strerror}; choose another, or leave the flag out") from None
        announce(f"http://{_HOST}:{runner.addresses[0][1]}/?token={token}")
        await asyncio.Future()
    finally:
        await runner.cleanup()
