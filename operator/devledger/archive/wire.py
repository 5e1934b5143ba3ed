"""Builds responses in the formats that Kubernetes' clients expect: discovery, lists, tables and failures."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from http import HTTPStatus
from itertools import islice
from typing import Any, Generic, TypeVar

import orjson
from aiohttp import web

from devledger.api import archive, names
from devledger.api.model import Json, Metadata, Model, format_time
from devledger.archive.question import Question
from devledger.cluster.kinds import Kind

M = TypeVar("M", bound=Model)
CellValue = str | float | datetime | None

_META_API_VERSION = "meta.k8s.io/v1"
_MAX_WARNINGS = 10
_ENTRIES_PER_CHUNK = 2000


@dataclass(frozen=True)
class Page(Generic[M]):
    """The answer to one list request."""

    rows: Iterable[M]
    """They are read once, and a long list is sent while it is being read."""
    continue_token: str | None = None
    """The token that asks for the next page, if there is one."""
    warnings: Sequence[str] = ()
    """What the answer may lack, for kubectl to print."""
    list_fields: Json = field(default_factory=dict)
    """Further top-level fields of the list, which devledger's commands read."""


@dataclass(frozen=True)
class Resource(Generic[M]):
    """One kind of the aggregated API."""

    kind: Kind
    answer: Callable[[Question], Awaitable[Page[M]]]
    selectable_fields: Sequence[str]
    """What a field selector may name."""
    build_metadata: Callable[[M], Metadata]
    columns: Mapping[str, Callable[[M], CellValue]]
    """The headings of kubectl's table, each with the function that gives a row's value."""
    wide_columns: Sequence[str] = ()
    """The columns that only `-o wide` shows."""
    namespaced: bool = True


def build_response(body: Json, status: int = HTTPStatus.OK) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def build_failure(status: HTTPStatus, message: str) -> web.Response:
    """Returns a `Status` object, whose message kubectl prints."""
    body: Json = {
        "apiVersion": "v1",
        "kind": "Status",
        "metadata": {},
        "status": "Failure",
        "message": message,
        "reason": status.phrase.replace(" ", ""),
        "code": status.value,
    }
    return build_response(body, status)


def build_discovery_documents(resources: Iterable[Resource[Any]]) -> dict[str, Json]:
    """Returns, by path, what the API server and kubectl read to learn about this API."""
    version = {"groupVersion": archive.API_VERSION, "version": names.VERSION}
    return {
        f"/apis/{archive.GROUP}": {
            "apiVersion": "v1",
            "kind": "APIGroup",
            "name": archive.GROUP,
            "versions": [version],
            "preferredVersion": version,
        },
        f"/apis/{archive.API_VERSION}": {
            "apiVersion": "v1",
            "kind": "APIResourceList",
            "groupVersion": archive.API_VERSION,
            "resources": [_describe_resource(resource) for resource in resources],
        },
        # Without these the API server logs a failure every minute. Nothing is written here, so no schema is needed.
        "/openapi/v2": {"swagger": "2.0", "info": {"title": archive.NAME, "version": names.VERSION}, "paths": {}},
        "/openapi/v3": {"paths": {}},
    }


def _describe_resource(resource: Resource[Any]) -> Json:
    return {
        "name": resource.kind.plural,
        "singularName": resource.kind.kind.lower(),
        "kind": resource.kind.kind,
        "namespaced": resource.namespaced,
        # With no other verb, the garbage collector, quotas and the deletion of a namespace all ignore the kind.
        "verbs": ["list"],
    }


def build_list_response(
    resource: Resource[M], page: Page[M], request: web.BaseRequest, namespace: str | None
) -> web.Response:
    """Returns the page as a list of objects, or as a `Table` if the client asks for one, as `kubectl get` does."""
    head: Json = {"metadata": {}}
    if page.continue_token:
        head["metadata"]["continue"] = page.continue_token

    if "as=Table" in request.headers.get("Accept", ""):
        head |= {"apiVersion": _META_API_VERSION, "kind": "Table", "columnDefinitions": _define_columns(resource)}
        with_objects = request.query.get("includeObject") == "Object"
        table_rows = (_build_table_row(resource, row, namespace, with_object=with_objects) for row in page.rows)
        response = _build_response_with_list(head, "rows", table_rows)
    else:
        head |= {"apiVersion": resource.kind.api_version, "kind": f"{resource.kind.kind}List"} | page.list_fields
        objects = (_build_object(resource, row, namespace) for row in page.rows)
        response = _build_response_with_list(head, "items", objects)

    for warning in page.warnings[:_MAX_WARNINGS]:
        quoted = orjson.dumps(warning).decode()
        response.headers.add("Warning", f"299 - {quoted}")  # kubectl prints only warnings with the code 299.
    return response


def _build_response_with_list(head: Json, name: str, entries: Iterator[Json]) -> web.Response:
    """Returns the object `head` with the entries under that name. A long list is never all in memory."""
    first_entries = list(islice(entries, _ENTRIES_PER_CHUNK))
    document = head | {name: first_entries}
    if len(first_entries) < _ENTRIES_PER_CHUNK:
        return build_response(document)

    async def encode_in_chunks() -> AsyncIterator[bytes]:
        yield orjson.dumps(document).removesuffix(b"]}")
        while True:
            await asyncio.sleep(0)  # The copier and other requests get their turn.
            chunk = list(islice(entries, _ENTRIES_PER_CHUNK))
            if not chunk:
                break
            yield b"," + orjson.dumps(chunk).removeprefix(b"[").removesuffix(b"]")
        yield b"]}"

    return web.Response(body=encode_in_chunks(), content_type="application/json")


def _build_object(resource: Resource[M], row: M, namespace: str | None) -> Json:
    metadata = resource.build_metadata(row).to_json()
    if namespace:
        metadata["namespace"] = namespace
    return {"apiVersion": resource.kind.api_version, "kind": resource.kind.kind, "metadata": metadata} | row.to_json()


def _reduce_to_metadata(obj: Json) -> Json:
    return {"apiVersion": _META_API_VERSION, "kind": "PartialObjectMetadata", "metadata": obj["metadata"]}


def _define_columns(resource: Resource[M]) -> list[Json]:
    definitions = []
    for name in resource.columns:
        priority = 1 if name in resource.wide_columns else 0
        definitions.append({"name": name, "type": "string", "format": "", "description": "", "priority": priority})
    return definitions


def _build_table_row(resource: Resource[M], row: M, namespace: str | None, *, with_object: bool) -> Json:
    obj = _build_object(resource, row, namespace)
    cells = [_format_cell(value_of(row)) for value_of in resource.columns.values()]
    return {"cells": cells, "object": obj if with_object else _reduce_to_metadata(obj)}


def _format_cell(value: CellValue) -> str:
    if isinstance(value, datetime):
        return format_time(value)
    if value is None or value == "":
        return "<none>"
    return str(value)
