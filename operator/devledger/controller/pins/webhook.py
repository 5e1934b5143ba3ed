"""Admits the pods that carry a pin, and the requests that bind them to a node.

Admission only reads from the cluster. So a dry run, or a pod that a later admission step refuses, leaves nothing
behind.
"""

import asyncio
import secrets
from collections.abc import Collection

from pydantic import ValidationError

from devledger.api.core import Pod
from devledger.api.errors import InputError, describe_validation_error
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, ForbiddenError, InvalidError, NotFoundError, ServerUnavailableError
from devledger.cluster.kinds import DEVICE_CLASSES, INVENTORIES, PODS, QUOTAS
from devledger.controller.inventories.packed import PackedInventories
from devledger.controller.pins import node_binding, quota, rewrite
from devledger.controller.pins.views import NodeViewCache
from devledger.devices.dra_classes import index_classes
from devledger.placement import admission, selector_keys
from devledger.placement.pins import Pin, read_pod_pin


class Webhook:
    def __init__(
        self, client: Client, inventories: PackedInventories, views: NodeViewCache, caches_loaded: asyncio.Event
    ) -> None:
        """`caches_loaded` is set once the caches have all inventories."""
        self._client = client
        self._inventories = inventories
        self._views = views
        self._caches_loaded = caches_loaded

    async def admit(self, obj: Json) -> tuple[Json, list[str]]:
        """Returns the pod as it is to be stored, and warnings for its author. Raises `ApiError` to refuse the pod."""
        obj = rewrite.restore_original(obj)
        try:
            return await self._admit(obj, Pod.model_validate(obj))
        except ValidationError as error:
            raise InvalidError(describe_validation_error(error)) from None
        except InputError as error:
            raise ForbiddenError(str(error)) from None

    async def admit_node_binding(self, binding: Json) -> Json:
        """Returns Kubernetes' Binding of a pod to a node, without the parts of a pin that the pod already has."""
        metadata = binding["metadata"]
        try:
            pod = await self._client.get(PODS, metadata["name"], metadata["namespace"])
        except ApiError as error:
            raise ServerUnavailableError(f"cannot read the pod: {error}") from None
        if pod is None:
            raise NotFoundError(f'pods "{metadata["name"]}" not found')  # This is what the API server would answer.
        return node_binding.remove_repeated_pin(binding, pod)

    async def _admit(self, obj: Json, pod: Pod) -> tuple[Json, list[str]]:
        inventory = await self._read_inventory(pod.node_name) if pod.node_name else None
        if refusal := admission.find_refusal(pod, inventory):
            raise InputError(refusal)
        pin = read_pod_pin(pod)
        if pin is None:
            return obj, admission.list_warnings(pod, nodes=None)

        # An incomplete list of inventories might hide that a resource is served through DRA.
        await self._caches_loaded.wait()
        if not self._needs_node_views(pod, pin):
            gated = rewrite.rewrite_pinned_pod(obj, pod, claimed=(), claim_suffix="")
            return gated, admission.list_warnings(pod, nodes=None)

        cached_views = await self._views.refresh()
        nodes = [cached.view for cached in cached_views.values()]

        def examine_nodes() -> tuple[rewrite.ClaimChoice, list[str]]:
            if refusal := admission.find_refusal_in_fleet(pod, nodes):
                raise InputError(refusal)
            return rewrite.choose_claimed_resources(pod, pin, nodes), admission.list_warnings(pod, nodes)

        choice, warnings = await asyncio.to_thread(examine_nodes)  # In a large fleet, this would block other tasks.
        if choice.claimed:
            await self._check_quotas(pod, choice.claimed)
        if choice.warning:
            warnings.append(choice.warning)
        return rewrite.rewrite_pinned_pod(obj, pod, choice.claimed, claim_suffix=secrets.token_hex(5)), warnings

    def _needs_node_views(self, pod: Pod, pin: Pin) -> bool:
        """Whether the pod's admission depends on the nodes. Most pods just get a gate, without a walk of the fleet."""
        if pin.avoid or pin.memory_mib or selector_keys.may_have_unknown_key(pin):
            return True
        return not pod.resources.isdisjoint(self._inventories.list_dra_resources())

    async def _read_inventory(self, node: str) -> DeviceInventory | None:
        try:
            stored = await self._client.get(INVENTORIES, node)
            if not stored:
                return None
            # The spec adds nothing to the status, and may be an invalid one that the agent has refused.
            return DeviceInventory.model_validate(stored | {"spec": {}})
        except ValidationError as error:
            raise ServerUnavailableError(
                f"cannot read the node's inventory: {describe_validation_error(error)}"
            ) from None
        except ApiError as error:
            raise ServerUnavailableError(f"cannot read the node's inventory: {error}") from None

    async def _check_quotas(self, pod: Pod, claimed: Collection[str]) -> None:
        """Raises InputError if a claim for these resources would get the pod around a quota."""
        quotas = await self._list_quotas(pod.namespace)
        if not quotas:
            return
        try:
            classes = index_classes([device_class async for device_class in self._client.items(DEVICE_CLASSES)])
            server_version = await self._client.read_server_version()
        except ApiError as error:
            raise ServerUnavailableError(f"cannot tell whether a quota counts the pod's claim: {error}") from None
        if refusal := quota.find_refusal(pod, claimed, quotas, classes, server_version):
            raise InputError(refusal)

    async def _list_quotas(self, namespace: str) -> list[Json]:
        try:
            return [resource_quota async for resource_quota in self._client.items(QUOTAS, namespace)]
        except ApiError as error:
            raise ServerUnavailableError(f"cannot read the namespace's quotas: {error}") from None
