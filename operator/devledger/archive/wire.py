"""The forms in which Kubernetes' clients expect an API to answer: discovery, lists, tables and failures."""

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

_META = "meta.k8s.io/v1"
_MOST_WARNINGS = 10


@dataclass(frozen=True)
class Page(Generic[M]):
    rows: Sequence[M]
    more: str | None = None
    """The token that asks for the next page."""
    warnings: Sequence[str] = ()
    """What the answer may lack, for kubectl to print."""
    facts: Json = field(default_factory=dict)
    """Further fields of the list."""


@dataclass(frozen=True)
class Resource(Generic[M]):
    kind: Kind
    answer: Callable[[Question], Awaitable[Page[M]]]
    fields: Sequence[str]
    """What a field selector may name."""
    metadata: Callable[[M], Metadata]
    columns: Mapping[str, Callable[[M], str | float | datetime | None]]
    wide: Sequence[str] = ()
    """The columns that only `-o wide` shows."""
    namespaced: bool = True


def reply(body: Json, status: int = HTTPStatus.OK) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def failure(status: HTTPStatus, message: str) -> web.Response:
    told = {"status": "Failure", "message": message, "reason": status.phrase.replace(" ", ""), "code": status.value}
    return reply({"apiVersion": "v1", "kind": "Status", "metadata": {}, **told}, status)


def descriptions(resources: Iterable[Resource[Any]]) -> dict[str, Json]:
    """By path, what the API server and kubectl read to learn of this API.

    With no verb but `list`, the garbage collector, quotas and the deletion of a namespace pass its kinds by.
    """
    listed = [
        {
            "name": each.kind.plural,
            "singularName": each.kind.kind.lower(),
            "kind": each.kind.kind,
            "namespaced": each.namespaced,
            "verbs": ["list"],
        }
        for each in resources
    ]
    version = {"groupVersion": archive.API_VERSION, "version": names.VERSION}
    group = {"name": archive.GROUP, "versions": [version], "preferredVersion": version}
    return {
        f"/apis/{archive.GROUP}": {"apiVersion": "v1", "kind": "APIGroup", **group},
        f"/apis/{archive.API_VERSION}": {
            "apiVersion": "v1",
            "kind": "APIResourceList",
            "groupVersion": archive.API_VERSION,
            "resources": listed,
        },
        # Without these the API server logs a failure every minute. Nothing is written here, so no schema is needed.
        "/openapi/v2": {"swagger": "2.0", "info": {"title": archive.NAME, "version": names.VERSION}, "paths": {}},
        "/openapi/v3": {"paths": {}},
    }


def listing(resource: Resource[M], page: Page[M], request: web.BaseRequest, namespace: str | None) -> web.Response:
    kind = resource.kind
    typed = {"apiVersion": kind.api_version, "kind": kind.kind}
    scope = {"namespace": namespace} if namespace else {}
    items = [typed | {"metadata": resource.metadata(row).to_json() | scope} | row.to_json() for row in page.rows]
    body: Json = {"metadata": {"continue": page.more} if page.more else {}}
    if "as=Table" in request.headers.get("Accept", ""):
        if request.query.get("includeObject") != "Object":
            items = [{"apiVersion": _META, "kind": "PartialObjectMetadata", "metadata": it["metadata"]} for it in items]
        body |= _table(resource, page.rows, items)
    else:
        body |= {"apiVersion": kind.api_version, "kind": f"{kind.kind}List", "items": items, **page.facts}
    response = reply(body)
    for warning in page.warnings[:_MOST_WARNINGS]:
        response.headers.add("Warning", f"299 - {orjson.dumps(warning).decode()}")
    return response


def _cell(value: str | float | datetime | None) -> str:
    if isinstance(value, datetime):
        return format_time(value)
    return "<none>" if value in (None, "") else str(value)


def _table(resource: Resource[M], rows: Sequence[M], objects: Sequence[Json]) -> Json:
    return {
        "apiVersion": _META,
        "kind": "Table",
        "columnDefinitions": [
            {"name": name, "type": "string", "format": "", "description": "", "priority": int(name in resource.wide)}
            for name in resource.columns
        ],
        "rows": [
            {"cells": [_cell(column(row)) for column in resource.columns.values()], "object": obj}
            for row, obj in zip(rows, objects, strict=True)
        ],
    }
