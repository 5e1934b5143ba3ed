"""Parses ResourceSlices, DeviceTaintRules, ResourceClaims, and a pod's references to its claims."""

from collections.abc import Iterator, Mapping
from datetime import datetime

from pydantic import AliasPath, Field

from devledger.api.core import Pod
from devledger.api.model import Json, Model
from devledger.api.quantities import quantity
from devledger.devices import dra
from devledger.kubelet.allocation import Allocation
from devledger.kubelet.claim import Claim, Share, Users
from devledger.ledger.observations import TaintRule
from devledger.ledger.plugin_ids.dra import CounterUse, EntryKind, Slice, SliceDevice
from devledger.sources.numa import parse_pci_address

# Kubernetes tells clients to treat any other effect like `None`.
_BLOCKING_EFFECTS = ("NoSchedule", "NoExecute")
# The standard attribute comes first. AMD's and Intel's drivers had names of their own before it existed.
_ADDRESS_ATTRIBUTES = ("pciBusID", "pciAddr", "pciAddress")
_KIND_BY_TYPE = {"mig": EntryKind.PARTITION, "amdgpu-partition": EntryKind.PARTITION, "vfio": EntryKind.PASSTHROUGH}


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


def _format_taint(taint: Json) -> str:
    value = f"={taint['value']}" if taint.get("value") else ""
    return f"{taint['key']}{value}:{taint['effect']}"


def _find_pci_address(strings: Mapping[str, str | None]) -> str | None:
    for name in _ADDRESS_ATTRIBUTES:
        if address := parse_pci_address(strings.get(name) or ""):
            return address
    return None


def _build_model(kind: EntryKind, strings: Mapping[str, str | None]) -> str | None:
    """A partition's entry has the product name of the entire GPU. A MIG device's model is spelt as NVML spells it."""
    product = strings.get("productName") or strings.get("model")
    profile = strings.get("profile") or strings.get("partitionProfile") or strings.get("computePartition")
    if kind is not EntryKind.PARTITION or not profile:
        return product
    suffix = f"MIG {profile}" if strings.get("type") == "mig" else profile
    return f"{product} {suffix}" if product else suffix


def _parse_counters(pool: str, counter_set: str, counters: Json) -> dict[str, int]:
    return {f"{pool}/{counter_set}/{name}": quantity(counter["value"]) for name, counter in counters.items()}


def _list_counter_uses(pool: str, device: Json) -> Iterator[CounterUse]:
    for consumption in device.get("consumesCounters") or ():
        for counter, amount in _parse_counters(pool, consumption["counterSet"], consumption["counters"]).items():
            yield CounterUse(counter, amount)


def _parse_slice_device(pool: str, device: Json, *, is_local: bool) -> SliceDevice:
    """`is_local` says that the device is in a node. Otherwise its PCI address means nothing on this one."""
    strings = {_strip_domain(name): value.get("string") for name, value in device.get("attributes", {}).items()}
    capacities = {_strip_domain(name): capacity["value"] for name, capacity in device.get("capacity", {}).items()}
    memory_mib = quantity(capacities.get(dra.MEMORY, 0)) // 2**20
    kind = _KIND_BY_TYPE.get(strings.get("type") or "", EntryKind.DEVICE)
    if strings.get("parentUUID"):
        kind = EntryKind.PARTITION

    taints = device.get("taints") or ()
    faults = [_format_taint(taint) for taint in taints if taint["effect"] in _BLOCKING_EFFECTS]
    notes = [_format_taint(taint) for taint in taints if taint["effect"] not in _BLOCKING_EFFECTS]
    # Intel's driver also says it in an attribute, which is all that is left where the API server drops taints.
    if not faults and strings.get("health") == "Unhealthy":
        faults = ["health=Unhealthy"]
    return SliceDevice(
        name=device["name"],
        uuid=strings.get("uuid"),
        parent=strings.get("parentUUID"),
        model=_build_model(kind, strings),
        memory_mib=memory_mib or None,
        kind=kind,
        pci_address=_find_pci_address(strings) if is_local else None,
        serial=strings.get("serial") or strings.get("serialNumber") or None,
        faults=tuple(faults),
        notes=tuple(notes),
        counters=tuple(_list_counter_uses(pool, device)),
    )


def _find_last_write(metadata: Json) -> datetime | None:
    times = [entry.get("time") for entry in metadata.get("managedFields", ())]
    times.append(metadata.get("creationTimestamp"))
    return max((datetime.fromisoformat(time) for time in times if time), default=None)


def parse_slice(obj: Json) -> Slice:
    spec = obj["spec"]
    pool = spec["pool"]
    written_at = _find_last_write(obj.get("metadata", {}))
    devices = {}
    for device in spec.get("devices") or ():
        is_local = bool(spec.get("nodeName") or device.get("nodeName"))
        entry = _parse_slice_device(pool["name"], device, is_local=is_local)
        devices[f"{pool['name']}/{entry.name}"] = entry._replace(written_at=written_at)
    totals = {}
    for counter_set in spec.get("sharedCounters") or ():
        totals.update(_parse_counters(pool["name"], counter_set["name"], counter_set["counters"]))
    return Slice(spec["driver"], pool["name"], pool.get("generation", 0), devices, totals)


def parse_taint_rule(obj: Json) -> TaintRule | None:
    """Returns None for a rule that has no effect, or no selector. An empty selector selects every device."""
    taint = obj["spec"]["taint"]
    selector = obj["spec"].get("deviceSelector")
    if selector is None or taint["effect"] not in _BLOCKING_EFFECTS:
        return None
    if selector.get("deviceClassName") or selector.get("selectors"):
        return None  # Only the alpha API of Kubernetes 1.34 has these, and they take a CEL interpreter.
    name = obj["metadata"]["name"]
    return TaintRule(name, _format_taint(taint), selector.get("driver"), selector.get("pool"), selector.get("device"))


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


def parse_foreign_allocations(
    pod: Pod, claim_name: str, users: Users, claim: Json, *, admin: bool = False
) -> Iterator[Allocation]:
    """Yields the devices that a ResourceClaim has from other drivers, as one allocation per container and driver.

    They are the devices that it holds or, with `admin`, those to which it has admin access.
    """
    memory_by_container_and_driver: dict[tuple[str, str], dict[str, int]] = {}
    for result in _ResourceClaim.model_validate(claim).results:
        if result.driver == dra.DRIVER or result.admin_access != admin:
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
