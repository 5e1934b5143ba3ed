"""Assembles the page for a cluster or for a file of saved histories, ready to be served or exported."""

import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Protocol

import orjson

from devledger.api.kinds import DeviceInventory
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.history.filters import Filter
from devledger.history.prices import PriceList
from devledger.history.tier import Tier
from devledger.history.why.case import NextStep
from devledger.queries.archive import ArchiveClient
from devledger.queries.census import Census, Scope, build_brief_census
from devledger.queries.past import HistorySource, run_with_history_source
from devledger.queries.reader import Reader
from devledger.queries.saved import SavedFiles
from devledger.queries.saved_inventories import SavedInventories
from devledger.web import answers, bills, ranking, search, server, tenant
from devledger.web.answers import Params
from devledger.web.document import iter_export
from devledger.web.explanations import Explainer
from devledger.web.export import Exporter
from devledger.web.fleet import build_fleet, read_fleet
from devledger.web.live_fleet import NO_REVISION, LiveFleet
from devledger.web.mirror import open_mirror
from devledger.web.saved_past import SavedPeriods

_PastQuery = Callable[[HistorySource], Awaitable[Json]]


class _PastQueryRunner(Protocol):
    async def __call__(self, wanted: Filter, query: _PastQuery, *, ranks_fleet: bool = False) -> Json:
        """Opens the part of the past that the filter needs, and runs the query on it.

        With `ranks_fleet`, the query may also ask about the other namespaces that the user may read.
        """


_FILE_FLEET_FIELDS: Json = {"fromFile": True, "revision": 0, "gone": []}


@dataclass(frozen=True)
class Page:
    """The page with its two sources of data: one for the present fleet, and one for the past."""

    answer_fleet: server.ApiHandler
    run_past_query: _PastQueryRunner
    scope: Scope
    read_saved_census: Callable[[str], Census] | None = None
    """If the page shows files, this returns a node's devices and running holds as they were saved."""
    saved_tier: Tier | None = None
    """If the page shows files, all that is in them. It is for the command's own messages, and never for the page."""
    create_reader: Callable[[], Reader] | None = None
    """If the page shows a cluster, this reads the objects that explain a run or a device."""

    async def serve(
        self,
        port: int,
        announce: Callable[[str], None],
        prices: PriceList | None = None,
        add_source_flags: Callable[[NextStep], NextStep] | None = None,
    ) -> None:
        """Serves the page until the task is cancelled. `announce` is called with the page's URL."""
        explainer = Explainer(self.scope, self.create_reader, self.read_saved_census, add_source_flags)
        handlers: dict[str, server.ApiHandler] = {
            "fleet": self.answer_fleet,
            "timeline": partial(self._answer_view, answers.answer_timeline),
            "search": partial(self._answer_view, search.answer_search),
            "usage": partial(self._answer_view, partial(bills.answer_usage, prices)),
            "suspects": partial(self._answer_view, ranking.answer_suspects),
            "why": partial(self._answer_why, explainer),
            "device": partial(self._answer_device, explainer),
        }
        await server.serve(handlers, port, announce)

    async def export(self, period: Params, prices: PriceList | None = None) -> Iterator[str]:
        """Returns the pieces of an HTML file that contains the data of the period."""
        fleet = await self.answer_fleet({})
        wanted = answers.parse_filter(period, self.scope.only_namespace)
        exporter = Exporter(Explainer(self.scope, self.create_reader, self.read_saved_census), prices)
        all_time = Filter(namespace=wanted.namespace)
        past = await self.run_past_query(all_time, partial(exporter.collect_answers, wanted=wanted))
        return iter_export({"fleet": fleet, "kinds": search.list_kinds_by_spelling(), **past})

    async def _answer_why(self, explainer: Explainer, params: Params) -> Json:
        wanted = answers.parse_filter(params, self.scope.only_namespace)
        query = partial(explainer.answer_why, wanted=wanted, params=params)
        return await self.run_past_query(Filter(namespace=wanted.namespace), query, ranks_fleet=True)

    async def _answer_device(self, explainer: Explainer, params: Params) -> Json:
        wanted = Filter(namespace=self.scope.only_namespace)
        query = partial(explainer.answer_device, wanted=wanted, params=params)
        # Without the archive, a UUID in the filter spares the histories of the nodes that never had the card.
        return await self.run_past_query(wanted.replace(devices=(params.get("name", ""),)), query)

    async def _answer_view(self, view: answers.View, params: Params) -> Json:
        wanted = answers.parse_filter(params, self.scope.only_namespace)
        return await self.run_past_query(wanted, lambda past: view(past, wanted, params))


def build_file_page(
    paths: Sequence[str], scope: Scope, *, for_export: bool = False, until: datetime | None = None
) -> Page:
    """Returns a page that shows files of saved histories and inventories. `until` is the end of an export."""
    files = SavedFiles(paths)
    if for_export and scope.only_namespace:
        return _build_tenant_file_page(files, scope, scope.only_namespace, until)

    inventories = SavedInventories()
    compressed_nodes = []  # As JSON text, the nodes would take about as much memory as the files are large.

    def add_node(inventory: DeviceInventory) -> None:
        inventories.add(inventory)
        for node in build_fleet(build_brief_census(inventory), scope)["nodes"]:
            compressed_nodes.append(zlib.compress(orjson.dumps(node)))

    # The holds of all namespaces are kept, because a verdict compares with them.
    past = files.build_source(Filter(), until, add_node, is_last_use=for_export)
    open_period = (lambda _: past) if for_export else SavedPeriods(files, past).open
    empty_fleet = build_fleet(Census(), scope) | _FILE_FLEET_FIELDS

    async def answer_fleet(params: Params) -> Json:
        if "after" in params:  # The browser asks for changes, and a file has none.
            return empty_fleet
        nodes = (orjson.Fragment(zlib.decompress(node)) for node in compressed_nodes)
        return empty_fleet | {"nodes": nodes if for_export else list(nodes)}  # An export writes them one at a time.

    return Page(answer_fleet, _build_saved_query_runner(open_period), scope, inventories.read_census, past.tier)


def _build_tenant_file_page(files: SavedFiles, scope: Scope, namespace: str, until: datetime | None) -> Page:
    """Returns a page for an export, with only the part of the files that a tenant of the namespace may see."""
    census = Census(namespace=namespace)
    add_holds = partial(tenant.add_tenant_holds, census)
    past = files.build_source(Filter(namespace=namespace), until, add_holds, is_last_use=True)
    tenant.add_held_devices(census)
    tenant_past = tenant.confine_saved_past(past, census, namespace)
    fleet = build_fleet(census, scope) | _FILE_FLEET_FIELDS

    async def answer_fleet(_: Params) -> Json:
        return fleet

    return Page(answer_fleet, _build_saved_query_runner(lambda _: tenant_past), scope, lambda _: census, past.tier)


def _build_saved_query_runner(open_period: Callable[[datetime | None], HistorySource]) -> _PastQueryRunner:
    async def run_past_query(wanted: Filter, query: _PastQuery, *, ranks_fleet: bool = False) -> Json:
        return await query(open_period(wanted.until))

    return run_past_query


def build_cluster_page(client: Client, scope: Scope) -> Page:
    """Returns a page that lists the cluster's objects for each answer. An export asks once, so it needs no watches."""
    if scope.only_namespace:
        client = tenant.TenantClient(client, scope.only_namespace)

    async def answer_fleet(_: Params) -> Json:
        return await read_fleet(Reader(client), scope)

    create_reader = partial(Reader, client)
    return Page(answer_fleet, _build_past_query_runner(create_reader, scope), scope, create_reader=create_reader)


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

        async def run_indexed_query(wanted: Filter, query: _PastQuery, *, ranks_fleet: bool = False) -> Json:
            return await run_past_query(wanted, lambda past: query(add_name_index(past)), ranks_fleet=ranks_fleet)

        yield Page(answer_fleet, run_indexed_query, scope, create_reader=mirror.create_reader)


def _build_past_query_runner(create_reader: Callable[[], Reader], scope: Scope) -> _PastQueryRunner:
    async def run_past_query(wanted: Filter, query: _PastQuery, *, ranks_fleet: bool = False) -> Json:
        # A reader collects the gaps of what it has read, so each query gets a new one.
        return await run_with_history_source(
            create_reader(), wanted, query, everywhere=scope.all_namespaces, ranks_fleet=ranks_fleet
        )

    return run_past_query
