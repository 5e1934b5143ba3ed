"""Sends requests to the API server, with objects as plain JSON.

A request that fails raises one of the errors in `errors.py`. Nothing here retries: see `retry.py`.
"""

import copy
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path

import aiohttp
import orjson
from yarl import URL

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
from devledger.cluster.session import open_session

PAGE_SIZE = 500
REQUEST_SECONDS = 15
"""How long the server may stay silent during a request."""

_CONNECT_SECONDS = 5
_LONGEST_LIST_SECONDS = 65  # The API server gives up after 60.
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_CONNECTION_ERRORS = (aiohttp.ClientError, OSError, TimeoutError, orjson.JSONDecodeError)
"""What a request raises if no complete answer arrives."""

_VERSION = Kind("v1", "Info", "version")
"""Not a real kind. Requests for the server's version are counted under it."""


def _is_failure(status: int) -> bool:
    """Tells whether an HTTP status is a failure. A redirect is one, since credentials must not follow it."""
    return status >= HTTPStatus.MULTIPLE_CHOICES


def _error_from_response(response: aiohttp.ClientResponse, body: bytes) -> ApiError:
    """Builds the error for a failed response, from the Status object in its body."""
    try:
        status = orjson.loads(body)
        message = status["message"]
        causes = status.get("details", {}).get("causes", ())
        cause_messages = {cause.get("reason"): cause.get("message", "") for cause in causes}
    except (orjson.JSONDecodeError, KeyError, TypeError, AttributeError):  # A proxy's error page is no Status.
        message = f"{response.method} {response.url.path}: {response.status} {response.reason}"
        cause_messages = {}
    if "NamespaceTerminating" in cause_messages:
        return NamespaceTerminatingError(message)
    if "DisruptionBudget" in cause_messages:  # Only this cause names the budget that refused an eviction.
        message += " " + cause_messages["DisruptionBudget"]
    retry_after = response.headers.get("Retry-After", "")
    return error_for_status(response.status, message, float(retry_after) if retry_after.isdigit() else 0)


def _parse_watch_event(line: bytes) -> tuple[str, Json]:
    """Returns an event's type and object, or raises the error that the event reports."""
    event = orjson.loads(line)
    if event["type"] == "ERROR":
        status = event["object"]
        raise error_for_status(status.get("code", 500), status.get("message", ""))
    return event["type"], event["object"]


def _build_stream_timeout(seconds: float) -> aiohttp.ClientTimeout:
    """Limits how long the server may stay silent. A large answer that keeps arriving may take any time."""
    return aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=seconds)


def _selector_query(fields: str | None, labels: str | None) -> dict[str, str]:
    query = {}
    if fields:
        query["fieldSelector"] = fields
    if labels:
        query["labelSelector"] = labels
    return query


class Client:
    """One method for each verb of the API. `fields` and `labels` are selectors, written as for kubectl."""

    def __init__(self, identity: credentials.Credentials, session: aiohttp.ClientSession, manager: str) -> None:
        self.identity = identity
        self.namespace = identity.endpoint.namespace
        """The namespace of the kubeconfig's context."""
        self.requests: Counter[tuple[str, str, int]] = Counter()
        """How many requests were made, by verb, resource and status."""
        self._session = session
        self._server = identity.endpoint.server
        self._field_manager_query = {"fieldManager": manager}
        self._may_write: Callable[[], bool] = lambda: True
        self._watch_lifetime_query: dict[str, str] = {}
        self._last_search_seconds: dict[str, float] = {}
        """For each resource, how long its last list with a selector took, whether or not it succeeded."""

    def fenced(self, may_write: Callable[[], bool]) -> "Client":
        """Returns a client on the same connections that asks `may_write` before each write.

        It raises NotLeaderError in place of sending, so a replica that has lost the leader Lease changes nothing.
        """
        fenced = copy.copy(self)
        fenced._may_write = may_write
        return fenced

    def with_watch_lifetime(self, seconds: int) -> "Client":
        """Returns a client on the same connections whose watches the server ends after so many seconds.

        The server checks permissions only when a watch begins, and otherwise keeps one open for up to an hour.
        """
        limited = copy.copy(self)
        limited._watch_lifetime_query = {"timeoutSeconds": str(seconds)}
        return limited

    async def get(self, kind: Kind, name: str, namespace: str | None = None) -> Json | None:
        """Returns the object, or None if it does not exist."""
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
        """Lists objects, and yields each page as the server's List object.

        `parameters` are added to the query. With `slow`, the server gets as long as it allows itself for each page.
        """
        path = kind.path(namespace)
        query = {"limit": str(PAGE_SIZE), **_selector_query(fields, labels), **(parameters or {})}
        headers = {"Accept": _METADATA_ONLY} if metadata_only else None
        while True:
            with self._list_timeout(kind, has_selector=bool(fields or labels)) as usual_timeout:
                timeout = _LONGEST_LIST_SECONDS if slow else usual_timeout
                page = await self._request("list", "GET", kind, path, query, headers=headers, timeout=timeout)
            page["items"] = page.get("items") or []
            yield page
            continue_token = page["metadata"].get("continue")
            if not continue_token:
                return
            query["continue"] = continue_token

    async def items(
        self,
        kind: Kind,
        namespace: str | None = None,
        fields: str | None = None,
        labels: str | None = None,
        *,
        metadata_only: bool = False,
    ) -> AsyncIterator[Json]:
        """Lists objects one by one, with only one page in memory at a time."""
        async for page in self.pages(kind, namespace, fields, labels, metadata_only=metadata_only):
            for item in page["items"]:
                yield item

    async def create(self, kind: Kind, body: Json, namespace: str | None = None, *, dry_run: bool = False) -> Json:
        path = kind.path(namespace or body["metadata"].get("namespace"))
        return await self._send_object("create", "POST", kind, path, body, dry_run=dry_run)

    async def replace(self, kind: Kind, body: Json) -> Json:
        path = kind.path(body["metadata"].get("namespace"), body["metadata"]["name"])
        return await self._send_object("update", "PUT", kind, path, body)

    async def patch(
        self, kind: Kind, name: str, body: Json, namespace: str | None = None, *, subresource: str | None = None
    ) -> Json:
        """Sends a JSON merge patch. One that has `metadata.resourceVersion` applies only to that version."""
        path = kind.path(namespace, name, subresource)
        headers = {"Content-Type": "application/merge-patch+json"}
        return await self._request("patch", "PATCH", kind, path, self._field_manager_query, body, headers)

    async def delete(
        self,
        kind: Kind,
        name: str,
        namespace: str | None = None,
        preconditions: Json | None = None,
        *,
        grace_seconds: int | None = None,
    ) -> None:
        """Deletes an object. One that is already gone counts as deleted."""
        with suppress(NotFoundError):
            body: Json = {"preconditions": preconditions or {}}
            if grace_seconds is not None:
                body["gracePeriodSeconds"] = grace_seconds
            await self._request("delete", "DELETE", kind, kind.path(namespace, name), body=body)

    async def evict(self, pods: Kind, name: str, namespace: str, uid: str, *, dry_run: bool = False) -> None:
        """Evicts the pod with this UID. It raises TooManyRequestsError if a PodDisruptionBudget forbids that."""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name, "namespace": namespace},
            "deleteOptions": {"preconditions": {"uid": uid}, "dryRun": ["All"] if dry_run else []},
        }
        verb = "try-evict" if dry_run else "evict"  # Evictions are counted by this verb.
        await self._request(verb, "POST", pods, pods.path(namespace, name, "eviction"), body=eviction)

    async def read_server_version(self) -> tuple[int, int]:
        """Returns the major and minor version of Kubernetes whose behaviour the API server has."""
        version = await self._request("get", "GET", _VERSION, "/version")
        # A server can emulate an earlier version than its own. Some providers add a suffix, as in "35+".
        major = version.get("emulationMajor") or version["major"]
        minor = version.get("emulationMinor") or version["minor"]
        return int(major), int(minor.removesuffix("+"))

    async def read_server_time(self) -> datetime:
        """Returns the API server's time of day, from the Date header that every answer has, even a refusal."""
        url = self._build_url("/version")
        timeout = _build_stream_timeout(REQUEST_SECONDS)
        try:
            async with self._session.get(url, allow_redirects=False, timeout=timeout) as response:
                return parsedate_to_datetime(response.headers.get("Date", ""))
        except (*_CONNECTION_ERRORS, ValueError) as error:
            raise self._no_answer_error(error) from error

    async def watch(
        self,
        kind: Kind,
        since: str,
        fields: str | None,
        idle_timeout: float,
        labels: str | None = None,
        namespace: str | None = None,
    ) -> AsyncGenerator[tuple[str, Json], None]:
        """Yields the type and the object of each event after the resourceVersion `since`.

        The first event is a BOOKMARK made here, which tells the caller that the watch is connected. The generator ends
        when the server closes the stream or sends nothing for `idle_timeout` seconds.
        """
        url = self._build_url(kind.path(namespace))
        query = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": since}
        query |= _selector_query(fields, labels) | self._watch_lifetime_query
        timeout = _build_stream_timeout(idle_timeout)
        try:
            async with self._session.get(url, params=query, allow_redirects=False, timeout=timeout) as response:
                self.requests["watch", kind.plural, response.status] += 1
                if _is_failure(response.status):
                    raise _error_from_response(response, await response.read())
                yield "BOOKMARK", {"metadata": {"resourceVersion": since}}
                # aiohttp's own reading by lines limits their length, and one object may be larger than that.
                partial_line = b""
                async for chunk in response.content.iter_any():
                    *lines, partial_line = (partial_line + chunk).split(b"\n")
                    for line in lines:
                        yield _parse_watch_event(line)
        except aiohttp.SocketTimeoutError:
            return
        except _CONNECTION_ERRORS as error:
            raise self._no_answer_error(error) from error

    @contextmanager
    def _list_timeout(self, kind: Kind, *, has_selector: bool) -> Iterator[float]:
        """Gives the timeout for one page of a list, and records how long that page took.

        With a selector, the server may read every object of the kind before it answers. A fixed timeout would then
        fail for ever in a large cluster, so each attempt gets twice as long as the last one took.
        """
        if not has_selector:
            yield REQUEST_SECONDS
            return
        last_seconds = self._last_search_seconds.get(kind.plural, 0)
        timeout = max(REQUEST_SECONDS, 2 * last_seconds)
        started = time.monotonic()
        try:
            yield min(timeout, _LONGEST_LIST_SECONDS)
        finally:
            self._last_search_seconds[kind.plural] = time.monotonic() - started

    def _build_url(self, path: str) -> URL:
        return URL(self._server + path, encoded=True)  # `Kind.path` has quoted each segment already.

    def _no_answer_error(self, error: Exception) -> NoAnswerError:
        cause = str(error) or type(error).__name__
        return NoAnswerError(f"cannot reach the API server at {self._server}: {cause}")

    async def _send_object(
        self, verb: str, method: str, kind: Kind, path: str, body: Json, *, dry_run: bool = False
    ) -> Json:
        """Sends a complete object, and adds its apiVersion and kind if it has none."""
        query = dict(self._field_manager_query)
        if dry_run:
            query["dryRun"] = "All"
        obj = {"apiVersion": kind.api_version, "kind": kind.kind, **body}
        return await self._request(verb, method, kind, path, query, obj)

    async def _request(
        self,
        verb: str,
        method: str,
        kind: Kind,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Json | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = REQUEST_SECONDS,
    ) -> Json:
        """Sends one request, and counts it under `verb`, which is Kubernetes' name for the HTTP `method`."""
        if method != "GET" and not self._may_write():
            raise NotLeaderError("this replica is not the leader")
        data = None if body is None else orjson.dumps(body)
        if data and not headers:
            headers = {"Content-Type": "application/json"}
        status = 0  # What a request without an answer is counted as.
        try:
            async with self._session.request(
                method,
                self._build_url(path),
                params=query,
                data=data,
                headers=headers,
                allow_redirects=False,
                timeout=_build_stream_timeout(timeout),
            ) as response:
                answer = await response.read()
                status = response.status
            if _is_failure(status):
                raise _error_from_response(response, answer)
            result: Json = orjson.loads(answer)
        except _CONNECTION_ERRORS as error:
            raise self._no_answer_error(error) from error
        finally:
            self.requests[verb, kind.plural, status] += 1
        return result


@asynccontextmanager
async def connect(
    kubeconfig: str | Path | None = None, context: str | None = None, manager: str = "devledger"
) -> AsyncIterator[Client]:
    """Finds the cluster as kubectl would, and opens a client. `manager` is its field manager and its User-Agent."""
    identity = credentials.find(kubeconfig, context)
    async with open_session(identity, manager) as session:
        yield Client(identity, session, manager)
