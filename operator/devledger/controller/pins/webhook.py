"""Admits the pods that carry a pin. It only reads, so a dry run or a pod that is refused later leaves nothing."""

import asyncio
import secrets

from pydantic import ValidationError

from devledger.api.core import Pod
from devledger.api.errors import InputError, describe
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, ForbiddenError, InvalidError, ServerUnavailableError
from devledger.cluster.kinds import INVENTORIES, QUOTAS
from devledger.controller.inventories.packed import PackedInventories
from devledger.controller.pins import quota, rewrite
from devledger.controller.pins.views import Views
from devledger.placement import admission
from devledger.placement.pins import pod_pin


class Webhook:
    def __init__(self, client: Client, inventories: PackedInventories, views: Views, listed: asyncio.Event) -> None:
        self._client = client
        self._inventories = inventories
        self._views = views
        self._listed = listed

    async def admit(self, obj: Json) -> tuple[Json, list[str]]:
        """The pod as it is to be, and warnings for its author. A refusal is an `ApiError`."""
        obj = rewrite.as_written(obj)
        try:
            return await self._admit(obj, Pod.model_validate(obj))
        except ValidationError as error:
            raise InvalidError(describe(error)) from None
        except InputError as error:
            raise ForbiddenError(str(error)) from None

    async def _admit(self, obj: Json, pod: Pod) -> tuple[Json, list[str]]:
        if refused := admission.refusal(pod, await self._inventory(pod.node_name) if pod.node_name else None):
            raise InputError(refused)
        pin = pod_pin(pod)
        if pin is None:
            return obj, admission.warnings(pod, None)
        await self._listed.wait()  # Part of the fleet might hide that a resource is served through DRA.
        if not (pin.avoid or pin.memory_mib or pod.resources & self._inventories.via_dra()):
            return rewrite.pinned(obj, pod, (), ""), admission.warnings(pod, None)
        nodes = [view for _, view in (await self._views.current()).values()]
        way, warnings = await asyncio.to_thread(lambda: (rewrite.way(pod, pin, nodes), admission.warnings(pod, nodes)))
        if way.claimed and (refused := quota.refusal(pod, way.claimed, await self._quotas(pod.namespace))):
            raise InputError(refused)
        return rewrite.pinned(obj, pod, way.claimed, secrets.token_hex(5)), [*warnings, *filter(None, [way.warning])]

    async def _inventory(self, node: str) -> DeviceInventory | None:
        try:
            stored = await self._client.get(INVENTORIES, node)
            # The spec adds nothing to the status, and may be one that the agent has refused.
            return DeviceInventory.model_validate(stored | {"spec": {}}) if stored else None
        except ValidationError as error:
            raise ServerUnavailableError(f"cannot read the node's inventory: {describe(error)}") from None
        except ApiError as error:
            raise ServerUnavailableError(f"cannot read the node's inventory: {error}") from None

    async def _quotas(self, namespace: str) -> list[Json]:
        try:
            return [each async for each in self._client.items(QUOTAS, namespace)]
        except ApiError as error:
            raise ServerUnavailableError(f"cannot read the namespace's quotas: {error}") from None
