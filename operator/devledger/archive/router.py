"""From a request to its answer. The path's namespace is the one that the API server has checked the user's right in."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from aiohttp import web

from devledger.api import archive
from devledger.api.errors import InputError
from devledger.api.model import Metadata, now
from devledger.archive import question, wire
from devledger.archive.store.database import StoreError
from devledger.archive.wire import Page, Resource
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import NAMESPACES

log = logging.getLogger(__name__)

_LIST = re.compile(
    rf"/apis/{re.escape(archive.API_VERSION)}(/namespaces/(?P<namespace>[a-z0-9-]+))?/(?P<plural>[a-z]+)"
)


class Router:
    def __init__(self, client: Client, resources: Sequence[Resource[Any]]) -> None:
        self.requests: Counter[tuple[str, ...]] = Counter()
        """By resource and status."""
        self._client = client
        self._resources = {each.kind.plural: each for each in resources}
        self._descriptions = wire.descriptions(resources)

    async def answer(self, request: web.BaseRequest) -> web.Response:
        if request.method != "GET" or request.query.get("watch", "false").lower() not in ("false", "0"):
            return wire.failure(HTTPStatus.METHOD_NOT_ALLOWED, "the archive's kinds can only be listed")
        if description := self._descriptions.get(request.path):
            return wire.reply(description)
        path = _LIST.fullmatch(request.path)
        resource = self._resources.get(path["plural"]) if path else None
        if not (path and resource) or (path["namespace"] and not resource.namespaced):
            return wire.failure(HTTPStatus.NOT_FOUND, "the archive has only lists; narrow one with --field-selector")
        response = await self._list(resource, path["namespace"], request)
        self.requests[resource.kind.plural, str(response.status)] += 1
        return response

    async def _list(self, resource: Resource[Any], namespace: str | None, request: web.BaseRequest) -> web.Response:
        try:
            asked = question.parse(request.query, resource.fields, now())
            page = await (self._within(namespace, resource, asked) if namespace else resource.answer(asked))
        except InputError as error:
            return wire.failure(HTTPStatus.BAD_REQUEST, str(error))
        except (StoreError, ApiError) as error:
            log.warning("cannot list %s: %s", resource.kind.plural, error)
            # The cause names the database's host and user, which are not a tenant's to know.
            away = "its database" if isinstance(error, StoreError) else "the cluster"
            return wire.failure(
                HTTPStatus.SERVICE_UNAVAILABLE, f"the archive cannot read {away}; `devledger doctor` tells more"
            )
        return wire.listing(resource, page, request, namespace)

    async def _within(self, namespace: str, resource: Resource[Any], asked: question.Question) -> Page[Any]:
        """Read anew each time: a namespace that is made again under an old name has other users."""
        found = await self._client.get(NAMESPACES, namespace)
        created = Metadata.model_validate(found["metadata"]).creation_timestamp if found else None
        if created is None or asked.wanted.namespace not in (None, namespace):
            return Page([])
        wanted = asked.wanted.replace(namespace=namespace, created_since=created)
        return await resource.answer(replace(asked, wanted=wanted))
