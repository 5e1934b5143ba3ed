"""Tells tenants which devices are free. This reads the live inventories, and not the database.

A tenant may not read inventories, because they name the pods of every namespace. So the archive reads them on the
tenant's behalf, and returns only counts and device IDs.
"""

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
from devledger.queries.free import Capacity, SchedulableNode, compute_capacities
from devledger.queries.query import Answer, Gap, GapReason
from devledger.queries.reader import Reader

T = TypeVar("T")
M = TypeVar("M", bound=Model)
NodesByName = Mapping[str, SchedulableNode]
CountFunction = Callable[[Iterable[DeviceInventory], NodesByName, Selector], Answer[T]]

_PAGE_PARAMETERS = {"limit": "50"}


def find_free_devices(
    inventories: Iterable[DeviceInventory], nodes: NodesByName, selector: Selector
) -> Answer[FreeDevice]:
    """Returns the devices that match the selector and of which a new pod could get a replica or some memory."""
    free_devices: list[FreeDevice] = []
    gaps: list[Gap] = []
    for inventory in inventories:
        node = inventory.metadata.name
        status = inventory.status
        device_by_name = {(device.resource, device.id): device for device in status.devices}
        # A pin works only where devledger chooses the device.
        pinnable = {resource.name for resource in status.resources if resource.served_by is ServedBy.DEVLEDGER}

        per_device = _count_by_device(inventory, nodes)
        gaps += per_device.gaps
        for capacity in per_device.rows:
            if not capacity.free and not capacity.memory_free_mib:
                continue
            device_id = capacity.model or ""
            device = device_by_name.get((capacity.resource, device_id))
            if device is None or not selector.matches(device):
                continue
            free_device = FreeDevice(
                node=node,
                device=device.id,
                resource=capacity.resource,
                model=device.model,
                free=capacity.free,
                memory_free_mib=capacity.memory_free_mib,
                pin=display_name(node, device.id) if capacity.resource in pinnable else None,
            )
            free_devices.append(free_device)
    return Answer(free_devices, gaps)


def _count_by_device(inventory: DeviceInventory, nodes: NodesByName) -> Answer[Capacity]:
    """Returns one row for each device, with the device's ID in `model`.

    `capacities` counts by model. Giving each device a model of its own reuses its rules for what is free.
    """
    devices = [device.replace(model=device.id) for device in inventory.status.devices]
    status = inventory.status.replace(devices=devices)
    return compute_capacities([inventory.replace(status=status)], nodes)


def count_by_model(inventories: Iterable[DeviceInventory], nodes: NodesByName, selector: Selector) -> Answer[Capacity]:
    """Returns the capacity of each model, without who cordoned a device and why, since that may name a failed pod."""
    answer = compute_capacities(inventories, nodes, (), selector)
    redacted_rows = []
    for capacity in answer.rows:
        cordoned = [device.replace(cordon=None) for device in capacity.cordoned]
        redacted_rows.append(capacity.replace(cordoned=cordoned))
    return replace(answer, rows=redacted_rows)


async def count_in_cluster(
    client: Client, executor: Executor, count: CountFunction[T], selector: Selector
) -> Answer[T]:
    """Runs `count` on the cluster's inventories, in a thread.

    The thread asks the event loop for one page at a time, so a large fleet's inventories are never all in memory.
    """
    reader = Reader(client)
    loop = asyncio.get_running_loop()

    def stream_objects(model: type[M], kind: kinds.Kind) -> Iterator[M]:
        pages = client.pages(kind, parameters=_PAGE_PARAMETERS)
        while True:
            page = asyncio.run_coroutine_threadsafe(_fetch_next_page(pages), loop).result(2 * REQUEST_SECONDS)
            if not page:
                return
            for obj in page["items"]:
                parsed = reader.parse(model, kind, obj)
                if parsed is not None:
                    yield parsed

    def read_and_count() -> Answer[T]:
        nodes = {node.name: node for node in stream_objects(SchedulableNode, kinds.NODES)}
        return count(stream_objects(DeviceInventory, kinds.INVENTORIES), nodes, selector)

    answer = await loop.run_in_executor(executor, read_and_count)
    if reader.gaps:  # The reader's own messages may quote the object, so a tenant gets only their number.
        answer.gaps.append(Gap(GapReason.UNREADABLE, f"{len(reader.gaps)} nodes cannot be read, and are left out."))
    return answer


async def _fetch_next_page(pages: AsyncIterator[Json]) -> Json | None:
    """Wraps `anext`, because `run_coroutine_threadsafe` takes only a real coroutine."""
    return await anext(pages, None)
