"""DRA: which devices a pod's ResourceClaims name, and what the drivers' ResourceSlices say of them.

`run` ends when it is cancelled.
"""

import asyncio
from collections.abc import Callable, Iterator
from itertools import chain

from pydantic import AliasPath, Field

from devledger.agent.pods import Pods
from devledger.api.core import Pod
from devledger.api.model import Json, Model
from devledger.api.status import Source, SourceState
from devledger.cluster.client import ApiError, Client
from devledger.cluster.kinds import CLAIMS, SLICES
from devledger.cluster.watch import Cache
from devledger.kubelet.allocation import Allocation
from devledger.runtime.process import wait

_RETRY_SECONDS = 1


class SliceDevice(Model):
    name: str
    uuid: str | None = None
    model: str | None = None


Slice = tuple[str, dict[str, SliceDevice]]
"""A driver and its devices, by POOL/DEVICE."""


class _Result(Model):
    request: str
    driver: str
    pool: str
    device: str


class _Claim(Model):
    results: list[_Result] = Field(
        default_factory=list, validation_alias=AliasPath("status", "allocation", "devices", "results")
    )


def _parse_slice(obj: Json) -> Slice:
    spec, devices = obj["spec"], {}
    for device in spec.get("devices") or ():
        # An attribute's name may carry its domain.
        text = {name.rpartition("/")[2]: value.get("string") for name, value in device.get("attributes", {}).items()}
        devices[f"{spec['pool']['name']}/{device['name']}"] = SliceDevice(
            name=device["name"], uuid=text.get("uuid"), model=text.get("productName") or text.get("model")
        )
    return spec["driver"], devices


def _allocations(pod: Pod, alias: str, name: str, claim: _Claim) -> Iterator[Allocation]:
    ids: dict[tuple[str, str], set[str]] = {}
    for result in claim.results:
        request = result.request.partition("/")[0]
        users = [
            container.name
            for container in pod.all_containers
            if any(use.name == alias and use.request in (None, "", request) for use in container.claims)
        ]
        for container in users or [""]:
            ids.setdefault((container, result.driver), set()).add(f"{result.pool}/{result.device}")
    for (container, driver), devices in ids.items():
        yield Allocation(pod.uid, container, driver, tuple(sorted(devices)), claim=name)


class Claims:
    def __init__(self, pods: Pods, changed: Callable[[], None]) -> None:
        self.slices = Cache(_parse_slice, lambda *_: changed())
        self.source: Source | None = None
        self._pods = pods
        self._changed = changed
        self._by_pod: dict[str, list[Allocation]] = {}
        self._elsewhere: dict[tuple[str, str], SliceDevice] = {}
        self._wanted = asyncio.Event()

    def allocations(self) -> Iterator[Allocation]:
        return chain.from_iterable(self._by_pod.values())

    def devices(self) -> dict[str, dict[str, SliceDevice]]:
        """By driver: this node's own devices, and those of other pools that its pods hold."""
        devices: dict[str, dict[str, SliceDevice]] = {}
        for driver, listed in self.slices.items.values():
            devices.setdefault(driver, {}).update(listed)
        for (driver, kubelet_id), device in self._elsewhere.items():
            devices.setdefault(driver, {}).setdefault(kubelet_id, device)
        return devices

    def unread(self) -> list[Pod]:
        return [pod for pod in self._pods.live() if pod.claims and pod.uid not in self._by_pod]

    def tidy(self) -> None:
        self._by_pod = {uid: each for uid, each in self._by_pod.items() if uid in self._pods.by_uid}
        live = (each for each in self.allocations() if not self._pods.by_uid[each.pod_uid].ended)
        held = {(allocation.resource, each) for allocation in live for each in allocation.ids}
        self._elsewhere = {key: device for key, device in self._elsewhere.items() if key in held}
        if self.unread():
            self._wanted.set()

    async def run(self, client: Client, slices_listed: asyncio.Event) -> None:
        await slices_listed.wait()
        while True:
            await wait(self._wanted, _RETRY_SECONDS if self.unread() else None)
            before = self.source
            try:
                # At once, since a claim made from a template is deleted when its pod ends.
                for pod in self.unread():
                    await self._read(client, pod)
                self.source = None
            except ApiError as error:
                self.source = Source(name="dra", state=SourceState.FAILED, message=str(error))
                await asyncio.sleep(_RETRY_SECONDS)
            if self.source != before:
                self._changed()

    async def _read(self, client: Client, pod: Pod) -> None:
        made = {claim.name: claim.resource_claim_name for claim in pod.made_claims}
        allocations: list[Allocation] = []
        for wanted in pod.claims:
            name = wanted.resource_claim_name or made.get(wanted.name)
            if name is None and wanted.name in made:
                continue  # The control plane found that this claim is not needed.
            if name is None:
                return
            # One that names no device even when the pod runs has none, or belongs to an older API.
            claim = _Claim.model_validate(await client.get(CLAIMS, name, pod.namespace) or {})
            if not claim.results and not any(status.container_id for status in pod.all_statuses):
                return
            allocations += _allocations(pod, wanted.name, name, claim)
        known = self.devices()
        unknown = {
            (one.resource, each) for one in allocations for each in one.ids if each not in known.get(one.resource, ())
        }
        elsewhere: dict[tuple[str, str], SliceDevice] = {}
        for driver in {driver for driver, _ in unknown}:
            async for obj in client.items(SLICES, fields=f"spec.driver={driver}"):
                elsewhere |= {
                    (driver, key): each for key, each in _parse_slice(obj)[1].items() if (driver, key) in unknown
                }
        self._elsewhere |= elsewhere
        self._by_pod[pod.uid] = allocations
        self._changed()
