"""Maintains a DeviceClass for each resource that some node serves through DRA.

The class lets a pod ask for the resource with a plain limit. When no node serves the resource any more, the class is
deleted, but only after the last ResourceClaim that names it has gone.
"""

import logging
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import NamedTuple

from devledger.api import names
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import ForbiddenError, InvalidError, NotFoundError
from devledger.cluster.kinds import CLAIMS, DEVICE_CLASSES, Kind
from devledger.cluster.retry import retry_until_done
from devledger.controller.inventories.packed import PackedInventories
from devledger.devices import dra
from devledger.devices.dra_classes import choose_class_name, index_classes
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

MANAGED_BY_LABEL = {"app.kubernetes.io/managed-by": names.OPERATOR_MANAGER}
"""The label of the classes and claims that the operator owns. Its admission policies let it touch no others."""


class ClassChanges(NamedTuple):
    create: list[Json]
    update: list[Json]
    unserved: list[Json]
    """The operator's classes whose resource no node serves. Each is deleted once no claim names it."""


def _build_spec(resource: str) -> Json:
    return {"selectors": [{"cel": {"expression": dra.class_selector(resource)}}], "extendedResourceName": resource}


def _is_managed(device_class: Json) -> bool:
    labels = device_class["metadata"].get("labels", {})
    return all(labels.get(key) == value for key, value in MANAGED_BY_LABEL.items())


async def fetch_class_names(client: Client, resources: Iterable[str]) -> dict[str, str]:
    """Returns the name of each resource's class, which depends on the classes that the cluster has."""
    classes = index_classes([device_class async for device_class in client.items(DEVICE_CLASSES)])
    return {resource: choose_class_name(resource, classes) for resource in resources}


def plan_changes(resources: Collection[str], stored_classes: Collection[Json]) -> ClassChanges:
    """Compares the stored classes with those that the resources need.

    A class without the operator's label belongs to somebody else, and is left alone even if it has a needed name. So
    is one that another driver's manifest was applied over, which leaves the label in place.
    """
    classes = index_classes(stored_classes)
    missing_specs = {choose_class_name(resource, classes): _build_spec(resource) for resource in sorted(resources)}
    changes = ClassChanges(create=[], update=[], unserved=[])
    for device_class in stored_classes:
        name = device_class["metadata"]["name"]
        desired_spec = missing_specs.pop(name, None)
        if not _is_managed(device_class):
            continue
        if desired_spec is None:
            if not classes[name].is_foreign:
                changes.unserved.append(device_class)
        elif desired_spec != device_class["spec"]:
            # While the feature gate DRAExtendedResource is off, the server drops `extendedResourceName`, and this
            # update repeats on each pass. That is intended: turning the gate on is then all that it takes.
            changes.update.append(device_class | {"spec": desired_spec})
    for name, spec in missing_specs.items():
        changes.create.append({"metadata": {"name": name, "labels": MANAGED_BY_LABEL}, "spec": spec})
    return changes


def list_class_names(claim: Json) -> set[str]:
    """Returns the classes that a ResourceClaim names, including those of its `firstAvailable` alternatives."""
    class_names = set()
    for request in claim["spec"].get("devices", {}).get("requests", ()):
        alternatives = request.get("firstAvailable") or [request["exactly"]]
        for alternative in alternatives:
            class_names.add(alternative["deviceClassName"])
    return class_names


class DeviceClasses:
    def __init__(self, client: Client, inventories: PackedInventories, clock: Clock = SYSTEM_CLOCK) -> None:
        self._client = client
        self._clock = clock
        self._inventories = inventories
        self._needs_polling = False
        """Whether a class of the operator's exists or should exist. A cluster that uses no DRA is not polled."""

    async def run(self, wait_for_leadership: Callable[[], Awaitable[None]], period: float) -> None:
        """Reconciles whenever the set of DRA resources changes, and once a period. Runs until it is cancelled."""

        async def reconcile_as_leader() -> None:
            await wait_for_leadership()
            try:
                await self._reconcile(self._inventories.list_dra_resources())
            except NotFoundError:
                # The cluster has no DRA API. The inventories of the nodes that need it already report that.
                self._needs_polling = bool(self._inventories.list_dra_resources())

        while True:
            retrying = retry_until_done("reconciling the DeviceClasses").copy(sleep=self._clock.sleep)
            await retrying(reconcile_as_leader)
            timeout = period if self._needs_polling else None
            await self._clock.wait_for(self._inventories.dra_changed, timeout)

    async def _reconcile(self, resources: Collection[str]) -> None:
        stored_classes = [device_class async for device_class in self._client.items(DEVICE_CLASSES)]
        changes = plan_changes(resources, stored_classes)
        self._needs_polling = bool(resources or changes.unserved)
        for device_class in changes.create:
            await self._try_write(self._client.create, device_class)
        for device_class in changes.update:
            await self._try_write(self._client.replace, device_class)
        unused_uids = await self._find_unused(changes.unserved)
        for name, uid in unused_uids.items():
            await self._client.delete(DEVICE_CLASSES, name, preconditions={"uid": uid})

    async def _try_write(self, write: Callable[[Kind, Json], Awaitable[Json]], device_class: Json) -> None:
        """Only logs a refusal, so that one bad class does not hold up the others."""
        try:
            await write(DEVICE_CLASSES, device_class)
        except (ForbiddenError, InvalidError) as error:
            log.warning("the API server refused the DeviceClass %s: %s", device_class["metadata"]["name"], error)

    async def _find_unused(self, classes: Iterable[Json]) -> dict[str, str]:
        """Returns, by name, the UIDs of those classes that no claim names.

        A cluster can have very many claims, so they are read a page at a time, and only while a class may be unused.
        """
        unused_uids = {device_class["metadata"]["name"]: device_class["metadata"]["uid"] for device_class in classes}
        if not unused_uids:
            return unused_uids
        async for claim in self._client.items(CLAIMS):
            for name in list_class_names(claim):
                unused_uids.pop(name, None)
            if not unused_uids:
                break
        return unused_uids
