"""The HTTP session for the API server, which devledger's client and kopf both use.

A middleware adds the current credentials to each request. If the server answers 401, the middleware renews them and
sends the request once more, so callers do not notice that a token or a client certificate was rotated.
"""

import socket
from http import HTTPStatus

import aiohttp

from devledger.api.errors import InputError
from devledger.cluster.credentials import Credentials, RequestAuth

_IDLE_CONNECTION_SECONDS = 80
_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


def _open_keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Opens a socket that notices a vanished peer within 25 seconds, long before a quiet watch would time out."""
    family, socket_type, protocol, _, _ = address
    connection = socket.socket(family, socket_type, protocol)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE_OPTIONS.items():
        if hasattr(socket, name):  # macOS lacks TCP_KEEPIDLE.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


def open_session(
    identity: Credentials, agent: str, *middlewares: aiohttp.ClientMiddlewareType
) -> aiohttp.ClientSession:
    """Opens a session whose User-Agent is `agent`. The `middlewares` see a request before it gets its credentials."""

    async def authorize(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        original_headers = request.headers.copy()

        async def send_with(auth: RequestAuth) -> aiohttp.ClientResponse:
            request.headers = original_headers.copy()
            request.headers.extend(auth.headers)
            request.server_hostname = identity.endpoint.server_name
            # aiohttp has no setter for a request's TLS context. Its connection pool is keyed by that context, so a
            # renewed client certificate gets new connections.
            request._ssl = auth.tls
            return await send(request)

        try:
            auth = await identity.current_auth()
            response = await send_with(auth)
            if response.status != HTTPStatus.UNAUTHORIZED:
                return response
            await response.read()
            identity.mark_rejected(auth)
            renewed_auth = await identity.current_auth()
        except InputError as error:
            # A failed login is reported as a connection error, because every caller retries those, and so does kopf.
            raise aiohttp.ClientConnectionError(str(error)) from error
        if renewed_auth == auth:
            return response
        return await send_with(renewed_auth)

    connector = aiohttp.TCPConnector(
        limit=0, keepalive_timeout=_IDLE_CONNECTION_SECONDS, socket_factory=_open_keepalive_socket
    )
    return aiohttp.ClientSession(
        connector=connector,
        headers={"User-Agent": agent},
        middlewares=(*middlewares, authorize),
        proxy=identity.endpoint.proxy,
        cookie_jar=aiohttp.DummyCookieJar(),
    )
