"""DRA: which devices a pod's ResourceClaims name, and what the drivers' ResourceSlices say of them.

`run` ends when it is cancelled.
"""

import asyncio
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

from pydantic import AliasPath, Field

from devledger.agent.observers.inbox import Inbox
from devledger.api.core import Pod
from devledger.api.model import Json, Model
from devledger.api.quantities import quantity
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import CLAIMS, SLICES
from devledger.cluster.watch import Cache
from devledger.devices import dra
from devledger.kubelet.allocation import Allocation
from devledger.kubelet.claim import Claim, ClaimUse, Share, Users
from devledger.ledger.observations import NodePods
from devledger.ledger.plugin_ids.dra import Slice, SliceDevice, group_devices_by_driver
from devledger.runtime.process import wait_and_clear

_RETRY_SECONDS = 1
_FREED_SECONDS = 2  # Where the control plane frees an ended pod's claim at all, it has by then.
_OUTLIVING_SECONDS = 30


class _Result(Model):
    request: str
    driver: str
    pool: str
    device: str
    share_id: str | None = None
    admin_access: bool = False
    consumed_capacity: dict[str, str] = Field(default_factory=dict)

    def consumed(self, capacity: str) -> int:
        return quantity(
            next((amount for name, amount in self.consumed_capacity.items() if _plain(name) == capacity), 0)
        )

    @property
    def share(self) -> Share:
        return Share(
            request=self.request.partition("/")[0],  # What follows names one of its alternatives.
            device=self.device,
            id=self.share_id,
            part=self.consumed(dra.SHARE),
            memory_mib=self.consumed(dra.MEMORY) // 2**20,
            admin=self.admin_access,
        )


class _Claim(Model):
    results: list[_Result] = Field(
        default_factory=list, validation_alias=AliasPath("status", "allocation", "devices", "results")
    )


def _plain(name: str) -> str:
    """The name of an attribute or a capacity may carry its domain."""
    return name.rpartition("/")[2]


def parse_slice(obj: Json) -> Slice:
    spec, devices = obj["spec"], {}
    for device in spec.get("devices") or ():
        text = {_plain(name): value.get("string") for name, value in device.get("attributes", {}).items()}
        model = text.get("productName") or text.get("model")
        sizes = {_plain(name): each["value"] for name, each in device.get("capacity", {}).items()}
        memory_mib = quantity(sizes.get(dra.MEMORY, 0)) // 2**20 or None
        listed = SliceDevice(device["name"], text.get("uuid"), text.get("parentUUID"), model, memory_mib)
        devices[f"{spec['pool']['name']}/{device['name']}"] = listed
    return Slice(spec["driver"], spec["pool"]["name"], spec["pool"].get("generation", 0), devices)


def claims_of(pod: Pod) -> Iterator[tuple[str | None, Users]]:
    """The name of each of the pod's claims, or None while it is yet to be made."""
    made = {claim.name: claim.resource_claim_name for claim in pod.made_claims}
    for wanted in pod.claims:
        name = wanted.resource_claim_name or made.get(wanted.name)
        if name or wanted.name not in made:  # Otherwise the control plane found that it is not needed.
            uses = ((container.name, use) for container in pod.all_containers for use in container.claims)
            yield name, tuple((container, use.request or None) for container, use in uses if use.name == wanted.name)
    if extended := pod.extended_claim:  # The scheduler makes it for the limits that a DeviceClass stands for.
        mapped = extended.request_mappings
        yield extended.resource_claim_name, tuple((each.container_name, each.request_name) for each in mapped)


def own_part(claim: Json) -> Claim | None:
    """What it has of devledger's devices."""
    shares = tuple(result.share for result in _Claim.model_validate(claim).results if result.driver == dra.DRIVER)
    return Claim(uid=claim["metadata"]["uid"], name=claim["metadata"]["name"], shares=shares) if shares else None


def allocations_of(pod: Pod, name: str, users: Users, claim: Json) -> Iterator[Allocation]:
    """What it has of other drivers' devices."""
    shares: dict[tuple[str, str], dict[str, int]] = {}
    for result in (result for result in _Claim.model_validate(claim).results if result.driver != dra.DRIVER):
        share, device = result.share, f"{result.pool}/{result.device}"
        for container in {container for container, only in users if only in (None, share.request)} or [""]:
            memory = shares.setdefault((container, result.driver), {})
            memory[device] = memory.get(device, 0) + share.memory_mib
    for (container, driver), memory in sorted(shares.items()):
        divided = {device: mib for device, mib in memory.items() if mib}
        yield Allocation(pod.uid, container, driver, tuple(sorted(memory)), claim=name, memory_mib=divided)


class Claims:
    def __init__(self, inbox: Inbox) -> None:
        self.slices = Cache(parse_slice, self._update)
        self.devices: Mapping[str, Mapping[str, SliceDevice]] = {}
        """By driver: this node's own devices, and those of other pools that its pods hold."""
        self._inbox = inbox
        self._by_pod: dict[str, list[Allocation]] = {}
        self._uses: dict[str, list[ClaimUse]] = {}
        self._ended: dict[str, tuple[Pod, float]] = {}
        """The pods whose claim for a plain limit may outlive them, and when to look at it next."""
        self._elsewhere: dict[tuple[str, str], SliceDevice] = {}
        self._unread: list[Pod] = []
        self._wanted = asyncio.Event()

    @property
    def allocations(self) -> tuple[Allocation, ...]:
        return tuple(chain.from_iterable(self._by_pod.values()))

    @property
    def uses(self) -> tuple[ClaimUse, ...]:
        return tuple(chain.from_iterable(self._uses.values()))

    def follow_up(self, pods: NodePods) -> None:
        self._by_pod = {uid: each for uid, each in self._by_pod.items() if uid in pods.by_uid}
        self._follow_uses(pods)
        live = (each for each in self.allocations if not pods.by_uid[each.pod_uid].ended)
        held = {(allocation.resource, each) for allocation in live for each in allocation.ids}
        if not held.issuperset(self._elsewhere):
            self._elsewhere = {key: device for key, device in self._elsewhere.items() if key in held}
            self._update()
        # The claim for a plain limit may outlast the pod's end, so it is worth a look even then.
        claiming = (pod for pod in pods.by_uid.values() if pod.extended_claim or (pod.claims and not pod.ended))
        self._unread = [pod for pod in claiming if pod.uid not in self._by_pod]
        if self._unread:
            self._wanted.set()

    def _follow_uses(self, pods: NodePods) -> None:
        uses: dict[str, list[ClaimUse]] = {}
        ended = {}
        for uid in filter(pods.by_uid.__contains__, self._uses):
            pod = pods.by_uid[uid]
            extended = pod.extended_claim and pod.extended_claim.resource_claim_name
            if its := [use for use in self._uses[uid] if not pod.ended or use.claim.name == extended]:
                uses[uid] = its
                if pod.ended:
                    ended[uid] = self._ended.get(uid, (pod, time.monotonic() + _FREED_SECONDS))
        if ended.keys() - self._ended.keys():
            self._wanted.set()
        if uses != self._uses:
            self._inbox.touch()
        self._uses, self._ended = uses, ended

    async def _look_after(self, client: Client, pod: Pod) -> None:
        """Kubernetes 1.34 frees the claim for a plain limit only when its pod is deleted."""
        for use in self._uses.get(pod.uid, ()):
            kept = own_part(await client.get(CLAIMS, use.claim.name, pod.namespace) or {})
            if pod.uid in self._ended:
                self._uses[pod.uid] = [replace(use, outlives_pod=True)] if kept else []
                self._ended[pod.uid] = pod, time.monotonic() + _OUTLIVING_SECONDS
                self._inbox.touch()

    async def run(self, client: Client, slices_listed: asyncio.Event) -> None:
        await slices_listed.wait()
        while True:
            await wait_and_clear(self._wanted, _RETRY_SECONDS if self._unread or self._ended else None)
            try:
                # At once, since a claim made from a template is deleted when its pod ends.
                for pod in [pod for pod in self._unread if pod.uid not in self._by_pod]:
                    await self._read(client, pod)
                for pod in [pod for pod, due in self._ended.values() if due <= time.monotonic()]:
                    await self._look_after(client, pod)
                self._inbox.report("dra", None)
            except ApiError as error:
                self._inbox.report("dra", str(error))
                await asyncio.sleep(_RETRY_SECONDS)

    def _update(self, *_: object) -> None:
        devices = group_devices_by_driver(self.slices.items.values())
        for (driver, kubelet_id), device in self._elsewhere.items():
            devices.setdefault(driver, {}).setdefault(kubelet_id, device)
        self.devices = devices
        self._inbox.touch()

    async def _read(self, client: Client, pod: Pod) -> None:
        allocations: list[Allocation] = []
        uses: list[ClaimUse] = []
        started = pod.ended or any(status.container_id for status in pod.all_statuses)
        for name, users in claims_of(pod):
            if name is None:
                return
            # One that names no device even when the pod runs has none, or belongs to an older API.
            claim = await client.get(CLAIMS, name, pod.namespace) or {}
            found, own = list(allocations_of(pod, name, users, claim)), own_part(claim)
            if not (found or own or started):
                return
            allocations += found
            uses += [ClaimUse(pod.uid, own, users, pod_started_first=started)] if own else []
        held = {(allocation.resource, each) for allocation in allocations for each in allocation.ids}
        unknown = {(driver, each) for driver, each in held if each not in self.devices.get(driver, ())}
        elsewhere: dict[tuple[str, str], SliceDevice] = {}
        for driver in {driver for driver, _ in unknown}:
            slices = [parse_slice(obj) async for obj in client.items(SLICES, fields=f"spec.driver={driver}")]
            listed = group_devices_by_driver(slices).get(driver, {})
            elsewhere |= {(driver, each): device for each, device in listed.items() if (driver, each) in unknown}
        self._elsewhere |= elsewhere
        self.put(pod.uid, allocations, uses)

    def put(self, pod_uid: str, allocations: list[Allocation], uses: list[ClaimUse]) -> None:
        self._by_pod[pod_uid] = allocations
        if uses:
            self._uses[pod_uid] = uses
        self._update()
