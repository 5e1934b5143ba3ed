"""Assembles the page for a cluster or for a file of saved histories, ready to be served or exported."""

import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

import orjson

from devledger.api.kinds import DeviceInventory
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.history.filters import Filter
from devledger.history.tier import Tier
from devledger.queries.archive import ArchiveClient
from devledger.queries.census import Census, Scope, build_brief_census
from devledger.queries.past import HistorySource, run_with_history_source
from devledger.queries.reader import Reader
from devledger.queries.saved import read_saved_histories
from devledger.web import answers, search, server, tenant
from devledger.web.answers import Params
from devledger.web.document import iter_export
from devledger.web.fleet import build_fleet, read_fleet
from devledger.web.live_fleet import NO_REVISION, LiveFleet
from devledger.web.mirror import open_mirror

_PastQuery = Callable[[HistorySource], Awaitable[Json]]
_PastQueryRunner = Callable[[Filter, _PastQuery], Awaitable[Json]]
"""Opens the part of the past that the filter needs, and runs the query on it."""

_FILE_FLEET_FIELDS: Json = {"fromFile": True, "revision": 0, "gone": []}


@dataclass(frozen=True)
class Page:
    """The page with its two sources of data: one for the present fleet, and one for the past."""

    answer_fleet: server.ApiHandler
    run_past_query: _PastQueryRunner
    scope: Scope
    saved_tier: Tier | None = None
    """If the page shows files, all that is in them. It is for the command's own messages, and never for the page."""

    async def serve(self, port: int, announce: Callable[[str], None]) -> None:
        """Serves the page until the task is cancelled. `announce` is called with the page's URL."""
        handlers: dict[str, server.ApiHandler] = {"fleet": self.answer_fleet}
        for name, view in {**answers.VIEWS, "search": search.answer_search}.items():
            handlers[name] = partial(self._answer_view, view)
        await server.serve(handlers, port, announce)

    async def export(self, period: Params) -> Iterator[str]:
        """Returns the pieces of an HTML file that contains all data of the period."""
        fleet = await self.answer_fleet({})
        past = await self._answer_view(answers.answer_for_export, period)
        return iter_export({"fleet": fleet, "kinds": search.list_kinds_by_spelling(), **past})

    async def _answer_view(self, view: answers.View, params: Params) -> Json:
        wanted = answers.parse_filter(params, self.scope.only_namespace)
        return await self.run_past_query(wanted, lambda past: view(past, wanted, params))


def build_file_page(paths: Sequence[str], scope: Scope, *, for_export: bool = False) -> Page:
    """Returns a page that shows files of saved histories and inventories."""
    if for_export and scope.only_namespace:
        return _build_tenant_file_page(paths, scope, scope.only_namespace)

    compressed_nodes = []  # As JSON text, the nodes would take about as much memory as the files are large.

    def add_node(inventory: DeviceInventory) -> None:
        for node in build_fleet(build_brief_census(inventory), scope)["nodes"]:
            compressed_nodes.append(zlib.compress(orjson.dumps(node)))

    past = read_saved_histories(paths, Filter(namespace=scope.only_namespace), add_node)
    empty_fleet = build_fleet(Census(), scope) | _FILE_FLEET_FIELDS

    async def answer_fleet(params: Params) -> Json:
        if "after" in params:  # The browser asks for changes, and a file has none.
            return empty_fleet
        nodes = (orjson.Fragment(zlib.decompress(node)) for node in compressed_nodes)
        return empty_fleet | {"nodes": nodes if for_export else list(nodes)}  # An export writes them one at a time.

    return Page(answer_fleet, partial(_query_saved_past, past), scope, past.tier)


def _build_tenant_file_page(paths: Sequence[str], scope: Scope, namespace: str) -> Page:
    """Returns a page for an export, with only the part of the files that a tenant of the namespace may see."""
    census = Census(namespace=namespace)
    past = read_saved_histories(paths, Filter(namespace=namespace), partial(tenant.add_tenant_holds, census))
    tenant.add_held_devices(census)
    tenant_past = tenant.confine_saved_past(past, census, namespace)
    fleet = build_fleet(census, scope) | _FILE_FLEET_FIELDS

    async def answer_fleet(_: Params) -> Json:
        return fleet

    return Page(answer_fleet, partial(_query_saved_past, tenant_past), scope, past.tier)


async def _query_saved_past(past: HistorySource, _: Filter, query: _PastQuery) -> Json:
    """The files are read already, so the filter has nothing to open."""
    return await query(past)


def build_cluster_page(client: Client, scope: Scope) -> Page:
    """Returns a page that lists the cluster's objects for each answer. An export asks once, so it needs no watches."""
    if scope.only_namespace:
        client = tenant.TenantClient(client, scope.only_namespace)

    async def answer_fleet(_: Params) -> Json:
        return await read_fleet(Reader(client), scope)

    return Page(answer_fleet, _build_past_query_runner(partial(Reader, client), scope), scope)


@asynccontextmanager
async def open_live_page(client: Client, scope: Scope) -> AsyncIterator[Page]:
    """Yields a live page, which watches the cluster until the block ends."""
    async with open_mirror(client) as mirror:
        live_fleet = LiveFleet(mirror, scope)
        mirror.start_task(live_fleet.run())
        run_past_query = _build_past_query_runner(mirror.create_reader, scope)

        async def answer_fleet(params: Params) -> Json:
            after = params.get("after", "")
            revision = int(after) if after.isdecimal() else NO_REVISION
            return live_fleet.list_changes_since(revision)

        def add_name_index(past: HistorySource) -> HistorySource:
            # The other tiers have read their devices already, with those that only a history still names.
            if live_fleet.device_names is None or not isinstance(past.tier, ArchiveClient):
                return past
            read_census = partial(live_fleet.device_names.read_census, mirror.create_reader())
            return replace(past, read_census_by_name=read_census)

        async def run_indexed_query(wanted: Filter, query: _PastQuery) -> Json:
            return await run_past_query(wanted, lambda past: query(add_name_index(past)))

        yield Page(answer_fleet, run_indexed_query, scope)


def _build_past_query_runner(create_reader: Callable[[], Reader], scope: Scope) -> _PastQueryRunner:
    async def run_past_query(wanted: Filter, query: _PastQuery) -> Json:
        # A reader collects the gaps of what it has read, so each query gets a new one.
        return await run_with_history_source(create_reader(), wanted, query, everywhere=scope.all_namespaces)

    return run_past_query
