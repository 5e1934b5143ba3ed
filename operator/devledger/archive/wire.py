"""Builds responses in the formats that Kubernetes' clients expect: discovery, lists, tables and failures."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from http import HTTPStatus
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


@dataclass(frozen=True)
class Page(Generic[M]):
    """The answer to one list request."""

    rows: Sequence[M]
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
    objects = [_build_object(resource, row, namespace) for row in page.rows]
    body: Json = {"metadata": {}}
    if page.continue_token:
        body["metadata"]["continue"] = page.continue_token

    if "as=Table" in request.headers.get("Accept", ""):
        if request.query.get("includeObject") != "Object":
            objects = [_reduce_to_metadata(obj) for obj in objects]
        body |= _build_table(resource, page.rows, objects)
    else:
        body |= {"apiVersion": resource.kind.api_version, "kind": f"{resource.kind.kind}List", "items": objects}
        body |= page.list_fields

    response = build_response(body)
    for warning in page.warnings[:_MAX_WARNINGS]:
        quoted = orjson.dumps(warning).decode()
        response.headers.add("Warning", f"299 - {quoted}")  # kubectl prints only warnings with the code 299.
    return response


def _build_object(resource: Resource[M], row: M, namespace: str | None) -> Json:
    metadata = resource.build_metadata(row).to_json()
    if namespace:
        metadata["namespace"] = namespace
    return {"apiVersion": resource.kind.api_version, "kind": resource.kind.kind, "metadata": metadata} | row.to_json()


def _reduce_to_metadata(obj: Json) -> Json:
    return {"apiVersion": _META_API_VERSION, "kind": "PartialObjectMetadata", "metadata": obj["metadata"]}


def _build_table(resource: Resource[M], rows: Sequence[M], objects: Sequence[Json]) -> Json:
    definitions = []
    for name in resource.columns:
        priority = 1 if name in resource.wide_columns else 0
        definitions.append({"name": name, "type": "string", "format": "", "description": "", "priority": priority})

    table_rows = []
    for row, obj in zip(rows, objects, strict=True):
        cells = [_format_cell(value_of(row)) for value_of in resource.columns.values()]
        table_rows.append({"cells": cells, "object": obj})
    return {"apiVersion": _META_API_VERSION, "kind": "Table", "columnDefinitions": definitions, "rows": table_rows}


def _format_cell(value: CellValue) -> str:
    if isinstance(value, datetime):
        return format_time(value)
    if value is None or value == "":
        return "<none>"
    return str(value)
