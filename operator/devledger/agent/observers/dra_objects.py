"""Extracts what the agent needs from ResourceSlices, ResourceClaims and a pod's references to its claims."""

from collections.abc import Iterator

from pydantic import AliasPath, Field

from devledger.api.core import Pod
from devledger.api.model import Json, Model
from devledger.api.quantities import quantity
from devledger.devices import dra
from devledger.kubelet.allocation import Allocation
from devledger.kubelet.claim import Claim, Share, Users
from devledger.ledger.plugin_ids.dra import Slice, SliceDevice


def _strip_domain(name: str) -> str:
    """The name of an attribute or a capacity may be written as `DOMAIN/NAME`."""
    return name.rpartition("/")[2]


class _AllocationResult(Model):
    """One device that the scheduler has allocated to a claim."""

    request: str
    driver: str
    pool: str
    device: str
    share_id: str | None = None
    admin_access: bool = False
    consumed_capacity: dict[str, str] = Field(default_factory=dict)

    def get_consumed(self, capacity: str) -> int:
        for name, amount in self.consumed_capacity.items():
            if _strip_domain(name) == capacity:
                return quantity(amount)
        return 0

    @property
    def share(self) -> Share:
        return Share(
            request=self.request.partition("/")[0],  # The part after the slash names one of its alternatives.
            device=self.device,
            id=self.share_id,
            part=self.get_consumed(dra.SHARE),
            memory_mib=self.get_consumed(dra.MEMORY) // 2**20,
            admin=self.admin_access,
        )


class _ResourceClaim(Model):
    results: list[_AllocationResult] = Field(
        default_factory=list, validation_alias=AliasPath("status", "allocation", "devices", "results")
    )


def _parse_slice_device(device: Json) -> SliceDevice:
    strings = {_strip_domain(name): value.get("string") for name, value in device.get("attributes", {}).items()}
    capacities = {_strip_domain(name): capacity["value"] for name, capacity in device.get("capacity", {}).items()}
    model = strings.get("productName") or strings.get("model")
    memory_mib = quantity(capacities.get(dra.MEMORY, 0)) // 2**20
    return SliceDevice(device["name"], strings.get("uuid"), strings.get("parentUUID"), model, memory_mib or None)


def parse_slice(obj: Json) -> Slice:
    spec = obj["spec"]
    pool = spec["pool"]
    devices = {}
    for device in spec.get("devices") or ():
        devices[f"{pool['name']}/{device['name']}"] = _parse_slice_device(device)
    return Slice(spec["driver"], pool["name"], pool.get("generation", 0), devices)


def _find_users(pod: Pod, entry_name: str) -> Users:
    """Finds the containers that refer to one entry of the pod's `resourceClaims`."""
    users = []
    for container in pod.all_containers:
        for reference in container.claims:
            if reference.name == entry_name:
                users.append((container.name, reference.request or None))
    return tuple(users)


def list_pod_claims(pod: Pod) -> Iterator[tuple[str | None, Users]]:
    """Yields the name and the users of each of the pod's ResourceClaims. The name is None until it is created."""
    generated_names = {entry.name: entry.resource_claim_name for entry in pod.claim_statuses}
    for entry in pod.claims:
        claim_name = entry.resource_claim_name or generated_names.get(entry.name)
        if not claim_name and entry.name in generated_names:
            continue  # The control plane has found that no claim is needed.
        yield claim_name, _find_users(pod, entry.name)

    if pod.extended_claim:  # The scheduler creates this claim for the limits that a DeviceClass stands for.
        users = tuple((mapping.container_name, mapping.request_name) for mapping in pod.extended_claim.request_mappings)
        yield pod.extended_claim.resource_claim_name, users


def parse_own_claim(claim: Json) -> Claim | None:
    """Returns the part of a ResourceClaim that devledger's driver serves, or None if it has no such part."""
    results = _ResourceClaim.model_validate(claim).results
    shares = tuple(result.share for result in results if result.driver == dra.DRIVER)
    if not shares:
        return None
    return Claim(uid=claim["metadata"]["uid"], name=claim["metadata"]["name"], shares=shares)


def parse_foreign_allocations(pod: Pod, claim_name: str, users: Users, claim: Json) -> Iterator[Allocation]:
    """Yields the devices that a ResourceClaim has from other drivers, as one allocation per container and driver."""
    memory_by_container_and_driver: dict[tuple[str, str], dict[str, int]] = {}
    for result in _ResourceClaim.model_validate(claim).results:
        if result.driver == dra.DRIVER:
            continue
        share = result.share
        kubelet_id = f"{result.pool}/{result.device}"
        containers = {container for container, request in users if request in (None, share.request)}
        for container in containers or {""}:  # The pod holds a device even if no container uses it.
            memory = memory_by_container_and_driver.setdefault((container, result.driver), {})
            memory[kubelet_id] = memory.get(kubelet_id, 0) + share.memory_mib

    for (container, driver), memory in sorted(memory_by_container_and_driver.items()):
        memory_shares = {kubelet_id: mib for kubelet_id, mib in memory.items() if mib}
        yield Allocation(pod.uid, container, driver, tuple(sorted(memory)), claim=claim_name, memory_mib=memory_shares)
