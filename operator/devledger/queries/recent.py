"""Reads the past that the cluster's own objects tell: histories and inventories, or for a tenant its bindings."""

import json
from collections import defaultdict
from collections.abc import AsyncIterator, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from devledger.api import limits, names
from devledger.api.core import Pod
from devledger.api.kinds import BoundDevice, DeviceBinding, DeviceHistory, DeviceInventory
from devledger.api.model import Model
from devledger.api.status import Assignment, HeldDevice, InventoryStatus
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.history.filters import Filter
from devledger.history.recent import Recent
from devledger.history.records import NODE_LOST, UNKNOWN, HoldRecord, is_unique
from devledger.queries.census import Census, gaps_of, reported_row
from devledger.queries.query import Gap, Lack
from devledger.queries.reader import Reader

M = TypeVar("M", bound=Model)

# An inventory leaves out whole pods, so a full one may stop somewhat short of its limits.
_NEARLY = 0.8


@dataclass
class Reading:
    tier: Recent
    census: Census = field(default_factory=Census)
    """Every device that is listed or was held, and what could not be read."""

    @classmethod
    def of(cls, wanted: Filter) -> "Reading":
        """The devices are yet to be told from what the user called them."""
        return cls(Recent(wanted.replace(devices=())))

    def add(self, node: str, histories: Sequence[DeviceHistory], inventory: DeviceInventory | None) -> None:
        status = inventory.status if inventory else InventoryStatus()
        silent = list(gaps_of(inventory)) if inventory else []
        # A silent node's inventory still shows the pods that were given up for lost.
        lost = {hold.pod_uid for history in histories for hold in history.holds if silent and hold.outcome == NODE_LOST}
        assignments = [one for one in status.assignments if one.pod_uid not in lost]
        self.census.devices += ((node, row) for row in status.devices)
        self.census.gaps += silent
        self.note(self.tier.add(node, histories, assignments, status.devices, status.changes))

    def note(self, records: Iterable[HoldRecord]) -> None:
        held = {(one.node, use.resource, use.id, use.serial, use.parent) for one in records for use in one.uses}
        for node, resource, name, serial, parent in held:
            if name != UNKNOWN:
                device = HeldDevice(id=name, kubelet_id=name, serial=serial, parent=parent)
                self.census.devices.append((node, reported_row(resource, device)))


def shortfall(node: str, history: DeviceHistory | None, status: InventoryStatus | None) -> Iterator[Gap]:
    """What a node's history lacks that it cannot say itself."""
    if history is None:
        yield Gap(Lack.HISTORY_SHORT, f"{node} has no history, so pods that were deleted may be missing.", node)
    elif status and _is_behind(history, status):
        message = f"So many pods have just ended on {node} that some may be missing. Ask again in a minute."
        yield Gap(Lack.HISTORY_SHORT, message, node)


def _is_behind(history: DeviceHistory, status: InventoryStatus) -> bool:
    """Whether the inventory is full of ended holds, and the history has none of them yet."""
    ended = {one.pod_uid for one in status.assignments if one.ended_at}
    sizes = [len(one.devices) for one in status.assignments if one.ended_at]
    full = len(sizes) > _NEARLY * limits.ENDED_ASSIGNMENTS or sum(sizes) > _NEARLY * limits.IDS_SHOWN_PER_NODE
    return full and not any(hold.pod_uid in ended for hold in history.holds)


async def _concerned(
    cluster: Reader, model: type[M], kind: kinds.Kind, wanted: Filter, nodes: Container[str] = ()
) -> AsyncIterator[M]:
    """For one card, only the objects that have its UUID are parsed, and those of `nodes`."""
    if wanted.node:
        if one := await cluster.get(model, kind, wanted.node):
            yield one
        return
    trace = wanted.devices[0] if len(wanted.devices) == 1 and is_unique(wanted.devices[0]) else None
    async for item in cluster.items(kind):
        promising = trace is None or item["metadata"]["name"] in nodes or trace in json.dumps(item)
        if promising and (one := cluster.parse(model, kind, item)):
            yield one


async def read_nodes(cluster: Reader, wanted: Filter) -> Reading:
    """Raises ForbiddenError where the user may read neither inventories nor histories."""
    reading, inventories = Reading.of(wanted), dict[str, DeviceInventory]()
    gaps = reading.census.gaps
    # An ended hold leaves the inventory once the history has it. In this order, none slips between the two.
    try:
        async for inventory in _concerned(cluster, DeviceInventory, kinds.INVENTORIES, wanted):
            inventories[inventory.metadata.name] = inventory
    except ForbiddenError:
        gaps.append(Gap(Lack.FORBIDDEN, "You may not list deviceinventories, so the latest holds are missing."))
    refused = bool(gaps)
    try:
        async for history in _concerned(cluster, DeviceHistory, kinds.HISTORIES, wanted, inventories):
            known = inventories.pop(node := history.metadata.name, None)
            reading.add(node, [history], known)
            gaps += shortfall(node, history, known.status if known else None)
        gaps += (
            gap for node, one in inventories.items() if one.status.resources for gap in shortfall(node, None, None)
        )
    except ForbiddenError:
        if refused:
            raise
        gaps.append(Gap(Lack.FORBIDDEN, "You may not list devicehistories, so pods that were deleted are missing."))
    for node, inventory in inventories.items():
        reading.add(node, [], inventory)
    return reading


async def read_bindings(cluster: Reader, wanted: Filter) -> Reading:
    reading, by_node = Reading.of(wanted), defaultdict[str, list[Assignment]](list)
    bindings = [one async for one in cluster.read(DeviceBinding, kinds.BINDINGS, wanted.namespace)]
    pods: dict[str, Pod] = {}
    with cluster.optional("You may not list pods, so their owners are not known."):
        pods = {pod.uid: pod async for pod in cluster.read(Pod, kinds.PODS, wanted.namespace)}
    for binding in bindings:
        by_node[binding.spec.node_name or ""] += _assignments(binding, pods.get(binding.spec.pod_uid))
    for node, assignments in by_node.items():
        reading.note(reading.tier.add(node, [], assignments))
    message = "You may not list devicehistories, so pods that were deleted are missing. The archive would tell of them."
    reading.census.gaps.append(Gap(Lack.FORBIDDEN, message))
    return reading


def _assignments(binding: DeviceBinding, pod: Pod | None) -> Iterator[Assignment]:
    status, labels = binding.status, binding.metadata.labels
    if status.bound_at is None:
        return
    held: defaultdict[tuple[str, str, str | None], list[BoundDevice]] = defaultdict(list)
    for device in status.devices:
        for container in device.containers or [""]:
            held[container, device.resource, device.claim].append(device)
    for place, ((container, resource, claim), devices) in enumerate(held.items()):
        yield Assignment(
            namespace=binding.metadata.namespace or "",
            pod=binding.spec.pod_name,
            pod_uid=binding.spec.pod_uid,
            container=container,
            resource=resource,
            claim=claim,
            devices=list(devices),
            omitted=0 if place else status.omitted,
            started_at=status.bound_at,
            ended_at=status.released_at,
            end_estimated=status.release_estimated,
            outcome=status.outcome,
            owner=pod and next((f"{owner.kind}/{owner.name}" for owner in pod.owners if owner.controller), None),
            labels={key: value for key, value in labels.items() if not key.partition("/")[0].endswith(names.GROUP)},
            pod_created_at=pod.created_at if pod else binding.metadata.creation_timestamp,
        )
