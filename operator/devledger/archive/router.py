"""Finds the resource that a request lists, calls its answer, and turns errors into HTTP statuses.

The API server has checked that the user may list in the namespace of the request's path, and in no other. So the
router confines the answer to that namespace, whatever the request's parameters ask for.
"""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from http import HTTPStatus
from typing import Any

from aiohttp import web

from devledger.api import archive
from devledger.api.errors import InputError
from devledger.api.model import Metadata
from devledger.archive import wire
from devledger.archive.question import Question, parse_question
from devledger.archive.store.database import StoreError
from devledger.archive.wire import Page, Resource
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import NAMESPACES
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

_LIST_PATH = re.compile(
    rf"/apis/{re.escape(archive.API_VERSION)}(/namespaces/(?P<namespace>[a-z0-9-]+))?/(?P<plural>[a-z]+)"
)


def _is_watch(request: web.BaseRequest) -> bool:
    return request.query.get("watch", "false").lower() not in ("false", "0")


def _build_not_found() -> web.Response:
    return wire.build_failure(HTTPStatus.NOT_FOUND, "the archive has only lists; narrow one with --field-selector")


def _report_unavailable(resource: Resource[Any], source: str, error: Exception) -> web.Response:
    """Logs the cause and leaves it out of the response. It may name the database's host and user."""
    log.warning("cannot list %s: %s", resource.kind.plural, error)
    message = f"the archive cannot read {source}; `devledger doctor` tells more"
    return wire.build_failure(HTTPStatus.SERVICE_UNAVAILABLE, message)


class Router:
    def __init__(self, client: Client, resources: Sequence[Resource[Any]], clock: Clock = SYSTEM_CLOCK) -> None:
        self.requests: Counter[tuple[str, ...]] = Counter()
        """For the metrics: the number of list requests, by resource and HTTP status."""
        self._client = client
        self._clock = clock
        self._resource_by_plural = {resource.kind.plural: resource for resource in resources}
        self._discovery_by_path = wire.build_discovery_documents(resources)

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if request.method != "GET" or _is_watch(request):
            return wire.build_failure(HTTPStatus.METHOD_NOT_ALLOWED, "the archive's kinds can only be listed")
        if request.path in self._discovery_by_path:
            return wire.build_response(self._discovery_by_path[request.path])

        path = _LIST_PATH.fullmatch(request.path)
        if path is None or path["plural"] not in self._resource_by_plural:
            return _build_not_found()
        resource = self._resource_by_plural[path["plural"]]
        namespace = path["namespace"]
        if namespace and not resource.namespaced:
            return _build_not_found()

        response = await self._list(resource, namespace, request)
        self.requests[resource.kind.plural, str(response.status)] += 1
        return response

    async def _list(self, resource: Resource[Any], namespace: str | None, request: web.BaseRequest) -> web.Response:
        try:
            question = parse_question(request.query, resource.selectable_fields, self._clock.now())
            if namespace:
                page = await self._answer_for_tenant(resource, namespace, question)
            else:
                page = await resource.answer(question)
        except InputError as error:
            return wire.build_failure(HTTPStatus.BAD_REQUEST, str(error))
        except StoreError as error:
            return _report_unavailable(resource, "its database", error)
        except ApiError as error:
            return _report_unavailable(resource, "the cluster", error)
        return wire.build_list_response(resource, page, request, namespace)

    async def _answer_for_tenant(self, resource: Resource[Any], namespace: str, question: Question) -> Page[Any]:
        """Answers only for pods of the present namespace. An earlier one of the same name had other users."""
        created_at = await self._read_creation_time(namespace)
        asks_for_another_namespace = question.wanted.namespace not in (None, namespace)
        if created_at is None or asks_for_another_namespace:
            return Page([])
        confined = question.wanted.replace(namespace=namespace, created_since=created_at)
        return await resource.answer(replace(question, wanted=confined))

    async def _read_creation_time(self, namespace: str) -> datetime | None:
        """Asks the API server each time, since a cached time could be that of a namespace which was recreated since."""
        obj = await self._client.get(NAMESPACES, namespace)
        if not obj:
            return None
        return Metadata.model_validate(obj["metadata"]).creation_timestamp
