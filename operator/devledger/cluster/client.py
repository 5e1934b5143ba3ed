"""Requests to the API server, with objects as plain JSON. Nothing here retries: see retry.py."""

import copy
import socket
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

import aiohttp
import orjson
from yarl import URL

from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.cluster import credentials
from devledger.cluster.errors import (
    ApiError,
    NamespaceTerminatingError,
    NoAnswerError,
    NotFoundError,
    NotLeaderError,
    error_for_status,
)
from devledger.cluster.kinds import Kind

PAGE_SIZE = 500
REQUEST_SECONDS = 15
_LONGEST_SEARCH_SECONDS = 65  # The API server gives up after 60.
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_UNREACHABLE = (aiohttp.ClientError, OSError, TimeoutError, orjson.JSONDecodeError)


def _refusal(response: aiohttp.ClientResponse, body: bytes) -> ApiError:
    """Builds the error for a response that is no success, from the Status object in its body."""
    try:
        status = orjson.loads(body)
        message = status["message"]
        causes = {
            cause.get("reason"): cause.get("message", "") for cause in status.get("details", {}).get("causes", ())
        }
    except (orjson.JSONDecodeError, KeyError, TypeError, AttributeError):
        message = f"{response.method} {response.url.path}: {response.status} {response.reason}"
        causes = {}
    if "NamespaceTerminating" in causes:
        return NamespaceTerminatingError(message)
    if "DisruptionBudget" in causes:  # Only this cause names the budget that refused an eviction.
        message += " " + causes["DisruptionBudget"]
    wait = response.headers.get("Retry-After", "")
    return error_for_status(response.status, message, float(wait) if wait.isdigit() else 0)


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Finds a peer that went away without a word in 25 s, long before a quiet watch would time out."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


def _silence(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(sock_connect=5, sock_read=seconds)


def open_session(
    identity: credentials.Credentials, agent: str, *middlewares: aiohttp.ClientMiddlewareType
) -> aiohttp.ClientSession:
    async def authorize(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        headers = request.headers.copy()

        async def send_with(proof: credentials.Proof) -> aiohttp.ClientResponse:
            request.headers = headers.copy()
            request.headers.extend(proof.headers)
            request.server_hostname = identity.endpoint.server_name
            # It has no setter. The pool is keyed by it, so a renewed certificate gets connections of its own.
            request._ssl = proof.tls
            return await send(request)

        try:
            response = await send_with(proof := await identity.proof())
            if response.status != HTTPStatus.UNAUTHORIZED:
                return response
            await response.read()
            identity.refused(proof)
            renewed = await identity.proof()
        except InputError as error:
            raise aiohttp.ClientConnectionError(str(error)) from error  # What every caller, kopf too, tries again.
        return response if renewed == proof else await send_with(renewed)

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=80, socket_factory=_keepalive_socket),
        headers={"User-Agent": agent},
        middlewares=(*middlewares, authorize),
        proxy=identity.endpoint.proxy,
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def _selectors(fields: str | None, labels: str | None) -> dict[str, str]:
    return {key: value for key, value in (("fieldSelector", fields), ("labelSelector", labels)) if value}


class Client:
    def __init__(self, identity: credentials.Credentials, session: aiohttp.ClientSession, manager: str) -> None:
        self.identity = identity
        self.namespace = identity.endpoint.namespace
        """The namespace of the kubeconfig's context."""
        self.requests: Counter[tuple[str, str, int]] = Counter()
        """How many requests were made, by verb, resource and status."""
        self._session = session
        self._server = identity.endpoint.server
        self._writer = {"fieldManager": manager}
        self._may_write: Callable[[], bool] = lambda: True
        self._searched_for: dict[str, float] = {}
        """By kind, how many seconds the last list with a selector was waited for."""

    def fenced(self, may_write: Callable[[], bool]) -> "Client":
        """A client on the same connections that sends no write unless `may_write` says so at that moment."""
        fenced = copy.copy(self)
        fenced._may_write = may_write
        return fenced

    async def get(self, kind: Kind, name: str, namespace: str | None = None) -> Json | None:
        try:
            return await self._request("get", "GET", kind, kind.path(namespace, name))
        except NotFoundError:
            return None

    async def pages(
        self,
        kind: Kind,
        namespace: str | None = None,
        fields: str | None = None,
        labels: str | None = None,
        *,
        metadata_only: bool = False,
        parameters: Mapping[str, str] | None = None,
        slow: bool = False,
    ) -> AsyncIterator[Json]:
        query = {"limit": str(PAGE_SIZE), **_selectors(fields, labels), **(parameters or {})}
        headers = {"Accept": _METADATA_ONLY} if metadata_only else None
        while True:
            with self._patience(kind, searching=bool(fields or labels)) as seconds:
                limit = _LONGEST_SEARCH_SECONDS if slow else seconds
                page = await self._request("list", "GET", kind, kind.path(namespace), query, None, headers, limit)
            page["items"] = page.get("items") or []
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def items(
        self,
        kind: Kind,
        namespace: str | None = None,
        fields: str | None = None,
        labels: str | None = None,
        *,
        metadata_only: bool = False,
    ) -> AsyncIterator[Json]:
        async for page in self.pages(kind, namespace, fields, labels, metadata_only=metadata_only):
            for item in page["items"]:
                yield item

    async def create(self, kind: Kind, body: Json, namespace: str | None = None, *, dry_run: bool = False) -> Json:
        path = kind.path(namespace or body["metadata"].get("namespace"))
        return await self._write("create", "POST", kind, path, body, **({"dryRun": "All"} if dry_run else {}))

    async def replace(self, kind: Kind, body: Json) -> Json:
        path = kind.path(body["metadata"].get("namespace"), body["metadata"]["name"])
        return await self._write("update", "PUT", kind, path, body)

    async def patch(
        self, kind: Kind, name: str, body: Json, namespace: str | None = None, *, subresource: str | None = None
    ) -> Json:
        """A JSON merge patch. With `metadata.resourceVersion` in it, it holds only for that version."""
        path = kind.path(namespace, name, subresource)
        headers = {"Content-Type": "application/merge-patch+json"}
        return await self._request("patch", "PATCH", kind, path, self._writer, body, headers)

    async def delete(
        self, kind: Kind, name: str, namespace: str | None = None, preconditions: Json | None = None
    ) -> None:
        """An object that is gone already counts as deleted."""
        with suppress(NotFoundError):
            body = {"preconditions": preconditions or {}}
            await self._request("delete", "DELETE", kind, kind.path(namespace, name), body=body)

    async def evict(self, pods: Kind, name: str, namespace: str, uid: str) -> None:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name, "namespace": namespace},
            "deleteOptions": {"preconditions": {"uid": uid}},
        }
        await self._request("evict", "POST", pods, pods.path(namespace, name, "eviction"), body=eviction)

    async def watch(
        self,
        kind: Kind,
        since: str,
        fields: str | None,
        silence: float,
        labels: str | None = None,
        namespace: str | None = None,
    ) -> AsyncGenerator[tuple[str, Json], None]:
        """Events after the version `since`, until the server ends the stream or sends nothing for `silence` seconds."""
        query = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": since} | _selectors(fields, labels)
        try:
            url, timeout = self._url(kind.path(namespace)), _silence(silence)
            async with self._session.get(url, params=query, allow_redirects=False, timeout=timeout) as response:
                self.requests["watch", kind.plural, response.status] += 1
                if response.status >= 300:
                    raise _refusal(response, await response.read())
                yield "BOOKMARK", {"metadata": {"resourceVersion": since}}  # Tells the caller that it is connected.
                rest = b""
                async for chunk in response.content.iter_any():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in lines:
                        event = orjson.loads(line)
                        if event["type"] == "ERROR":
                            raise error_for_status(event["object"].get("code", 500), event["object"].get("message", ""))
                        yield event["type"], event["object"]
        except aiohttp.SocketTimeoutError:
            return
        except _UNREACHABLE as error:
            raise self._unreachable(error) from error

    @contextmanager
    def _patience(self, kind: Kind, *, searching: bool) -> Iterator[float]:
        """For a selector the server may go through every object before it answers, so each try gets twice the last."""
        if not searching:
            yield REQUEST_SECONDS
            return
        started = time.monotonic()
        try:
            yield min(max(REQUEST_SECONDS, 2 * self._searched_for.get(kind.plural, 0)), _LONGEST_SEARCH_SECONDS)
        finally:
            self._searched_for[kind.plural] = time.monotonic() - started

    def _url(self, path: str) -> URL:
        return URL(self._server + path, encoded=True)

    def _unreachable(self, error: Exception) -> ApiError:
        return NoAnswerError(f"cannot reach the API server at {self._server}: {str(error) or type(error).__name__}")

    async def _write(self, verb: str, method: str, kind: Kind, path: str, body: Json, **query: str) -> Json:
        typed = {"apiVersion": kind.api_version, "kind": kind.kind, **body}
        return await self._request(verb, method, kind, path, self._writer | query, typed)

    async def _request(
        self,
        verb: str,
        method: str,
        kind: Kind,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Json | None = None,
        headers: Mapping[str, str] | None = None,
        seconds: float = REQUEST_SECONDS,
    ) -> Json:
        if method != "GET" and not self._may_write():
            raise NotLeaderError("this replica is not the leader")
        data = None if body is None else orjson.dumps(body)
        if data and not headers:
            headers = {"Content-Type": "application/json"}
        status = 0
        try:
            async with self._session.request(
                method,
                self._url(path),
                params=query,
                data=data,
                headers=headers,
                allow_redirects=False,
                timeout=_silence(seconds),
            ) as response:
                answer = await response.read()
                status = response.status
            if status >= 300:
                raise _refusal(response, answer)
            result: Json = orjson.loads(answer)
        except _UNREACHABLE as error:
            raise self._unreachable(error) from error
        finally:
            self.requests[verb, kind.plural, status] += 1
        return result


@asynccontextmanager
async def connect(
    kubeconfig: str | Path | None = None, context: str | None = None, manager: str = "devledger"
) -> AsyncIterator[Client]:
    identity = credentials.find(kubeconfig, context)
    async with open_session(identity, manager) as session:
        yield Client(identity, session, manager)
