"""What is free, for tenants. Inventories name the pods of every namespace, so only counts and IDs leave here."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import TypeVar

from devledger.api.archive import FreeDevice
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Json, Model
from devledger.api.status import ServedBy
from devledger.cluster import kinds
from devledger.cluster.client import REQUEST_SECONDS, Client
from devledger.devices.identity import display_name
from devledger.devices.selector import Selector
from devledger.queries.free import Capacity, SchedulableNode, capacities
from devledger.queries.query import Answer, Gap, Lack
from devledger.queries.reader import Reader

T = TypeVar("T")
M = TypeVar("M", bound=Model)
Nodes = Mapping[str, SchedulableNode]
Count = Callable[[Iterable[DeviceInventory], Nodes, Selector], Answer[T]]

_PAGE = {"limit": "50"}


def devices(inventories: Iterable[DeviceInventory], nodes: Nodes, selector: Selector) -> Answer[FreeDevice]:
    found: list[FreeDevice] = []
    gaps: list[Gap] = []
    for inventory in inventories:
        node, status = inventory.metadata.name, inventory.status
        rows = {(row.resource, row.id): row for row in status.devices}
        served = {one.name for one in status.resources if one.served_by is ServedBy.DEVLEDGER}
        # With each device as a model of its own, the count by model is a count by device.
        apart = status.replace(devices=[row.replace(model=row.id) for row in status.devices])
        counted = capacities([inventory.replace(status=apart)], nodes)
        gaps += counted.gaps
        found += (
            FreeDevice(
                node=node,
                device=row.id,
                resource=one.resource,
                model=row.model,
                free=one.free,
                memory_free_mib=one.memory_free_mib,
                pin=display_name(node, row.id) if one.resource in served else None,
            )
            for one in counted.rows
            if (one.free or one.memory_free_mib)
            and (row := rows.get((one.resource, one.model or "")))
            and selector.matches(row)
        )
    return Answer(found, gaps)


def models(inventories: Iterable[DeviceInventory], nodes: Nodes, selector: Selector) -> Answer[Capacity]:
    """Without who cordoned a device and why, since that may be a pod's failure."""
    answer = capacities(inventories, nodes, (), selector)
    rows = [row.replace(cordoned=[one.replace(cordon=None) for one in row.cordoned]) for row in answer.rows]
    return replace(answer, rows=rows)


async def counted(client: Client, threads: Executor, count: Count[T], selector: Selector) -> Answer[T]:
    """`count` runs in a thread, and draws the inventories from the API server a few at a time."""
    cluster, loop = Reader(client), asyncio.get_running_loop()

    def read(model: type[M], kind: kinds.Kind) -> Iterator[M]:
        pages = client.pages(kind, parameters=_PAGE)
        while page := asyncio.run_coroutine_threadsafe(_next(pages), loop).result(2 * REQUEST_SECONDS):
            yield from filter(None, (cluster.parse(model, kind, item) for item in page["items"]))

    def work() -> Answer[T]:
        nodes = {node.name: node for node in read(SchedulableNode, kinds.NODES)}
        return count(read(DeviceInventory, kinds.INVENTORIES), nodes, selector)

    answer = await loop.run_in_executor(threads, work)
    if cluster.gaps:  # The reader's own words may quote the object.
        answer.gaps.append(Gap(Lack.UNREADABLE, f"{len(cluster.gaps)} nodes cannot be read, and are left out."))
    return answer


async def _next(pages: AsyncIterator[Json]) -> Json | None:
    return await anext(pages, None)
