"""Keeps a DeviceClass for each resource that some node serves through DRA. `run` ends when it is cancelled."""

import logging
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import NamedTuple

from devledger.api import names
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import CLAIMS, DEVICE_CLASSES
from devledger.cluster.retry import until_done
from devledger.controller.inventories.packed import PackedInventories
from devledger.devices import dra
from devledger.runtime.process import wait

log = logging.getLogger(__name__)

MANAGED = {"app.kubernetes.io/managed-by": names.OPERATOR_MANAGER}
"""The label of the classes and claims that are the operator's. Its admission policies let it touch no others."""


class Changes(NamedTuple):
    create: list[Json]
    mend: list[Json]
    unserved: list[Json]
    """They go once no claim names them."""


def _spec(resource: str) -> Json:
    return {"selectors": [{"cel": {"expression": dra.class_selector(resource)}}], "extendedResourceName": resource}


def plan(resources: Collection[str], stored: Iterable[Json]) -> Changes:
    """A class without the operator's label is somebody else's, whatever its name."""
    wanted = {dra.class_name(resource): _spec(resource) for resource in sorted(resources)}
    changes = Changes([], [], [])
    for obj in stored:
        spec = wanted.pop(obj["metadata"]["name"], None)
        if MANAGED.items() <= obj["metadata"].get("labels", {}).items():
            if spec is None:
                changes.unserved.append(obj)
            elif spec != obj["spec"]:  # Also while DRAExtendedResource is off, so that turning it on is enough.
                changes.mend.append(obj | {"spec": spec})
    changes.create.extend(
        {"metadata": {"name": name, "labels": MANAGED}, "spec": spec} for name, spec in wanted.items()
    )
    return changes


def classes_of(claim: Json) -> set[str]:
    requests = claim["spec"].get("devices", {}).get("requests", ())
    return {one["deviceClassName"] for each in requests for one in each.get("firstAvailable") or [each["exactly"]]}


class DeviceClasses:
    def __init__(self, client: Client, inventories: PackedInventories) -> None:
        self._client = client
        self._inventories = inventories
        self._any_own = False
        """Whether a class of the operator's exists or should. Otherwise there is no need to look again."""

    async def run(self, permitted: Callable[[], Awaitable[None]], period: float) -> None:
        async def look() -> None:
            await permitted()
            try:
                await self._keep(self._inventories.via_dra())
            except ApiError as error:
                if error.status != 404:
                    raise
                self._any_own = bool(self._inventories.via_dra())  # The cluster lacks DRA, as their inventories say.

        while True:
            await until_done("keeping the DeviceClasses")(look)
            await wait(self._inventories.dra_changed, period if self._any_own else None)

    async def _keep(self, resources: Collection[str]) -> None:
        changes = plan(resources, [each async for each in self._client.items(DEVICE_CLASSES)])
        self._any_own = bool(resources or changes.unserved)
        writes = [(self._client.create, changes.create), (self._client.replace, changes.mend)]
        for write, obj in ((write, obj) for write, objects in writes for obj in objects):
            try:
                await write(DEVICE_CLASSES, obj)
            except ApiError as error:
                if error.status not in (403, 422):
                    raise
                log.warning("the DeviceClass %s is refused: %s", obj["metadata"]["name"], error)
        for name, uid in (await self._unneeded(changes.unserved)).items():
            await self._client.delete(DEVICE_CLASSES, name, preconditions={"uid": uid})

    async def _unneeded(self, classes: Iterable[Json]) -> dict[str, str]:
        """Their UIDs by name. Claims are read a page at a time, and only while a class is left over."""
        left = {each["metadata"]["name"]: each["metadata"]["uid"] for each in classes}
        if left:
            async for claim in self._client.items(CLAIMS):
                for name in classes_of(claim):
                    left.pop(name, None)
                if not left:
                    break
        return left
