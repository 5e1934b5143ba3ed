"""Devices and their holders in one form, whether inventories tell of them or only the bindings that a user may read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from devledger.api.kinds import DeviceBinding, DeviceInventory, PastHold, Phase
from devledger.api.model import Model, Time
from devledger.api.status import Assignment, Device, Health, HeldDevice
from devledger.cli.output import say
from devledger.cluster import kinds

if TYPE_CHECKING:
    from devledger.cli.cluster_access import Cluster


class Hold(Model):
    """One pod's time on one device."""

    node: str
    namespace: str
    pod: str
    pod_uid: str
    containers: list[str]
    resource: str
    device: HeldDevice
    started_at: Time | None = None
    ended_at: Time | None = None
    owner: str | None = None
    outcome: str | None = None


@dataclass
class Ledger:
    devices: list[tuple[str, Device]] = field(default_factory=list)
    """Each with its node."""
    holds: list[Hold] = field(default_factory=list)
    not_ready: dict[str, str] = field(default_factory=dict)
    """The nodes whose inventory is not ready, and why."""
    only_bindings: bool = False


def holds_of(node: str, assignments: Iterable[Assignment]) -> Iterator[Hold]:
    for assignment in assignments:
        past = assignment if isinstance(assignment, PastHold) else None
        for device in assignment.devices:
            yield Hold(
                node=node,
                namespace=assignment.namespace,
                pod=assignment.pod,
                pod_uid=assignment.pod_uid,
                containers=[assignment.container] if assignment.container else [],
                resource=assignment.resource,
                device=device,
                started_at=assignment.started_at,
                ended_at=assignment.ended_at,
                owner=past and past.owner,
                outcome=past and past.outcome,
            )


def merged(holds: Iterable[Hold]) -> list[Hold]:
    """One hold for each pod and device, however many containers, replicas and records tell of it."""
    found: dict[tuple[str, str, str, str], Hold] = {}
    for hold in holds:
        key = hold.node, hold.pod_uid, hold.resource, hold.device.id
        first = found.setdefault(key, hold)
        if first is not hold:
            found[key] = first.replace(
                containers=list(dict.fromkeys(first.containers + hold.containers)),
                started_at=min(filter(None, (first.started_at, hold.started_at)), default=None),
                ended_at=max(filter(None, (first.ended_at, hold.ended_at)), default=None),
                owner=first.owner or hold.owner,
                outcome=first.outcome or hold.outcome,
            )
    return list(found.values())


def from_inventories(inventories: Iterable[DeviceInventory]) -> Ledger:
    ledger = Ledger()
    for inventory in inventories:
        node = inventory.metadata.name
        ledger.devices += ((node, row) for row in inventory.status.devices)
        ledger.holds += merged(holds_of(node, inventory.status.assignments))
        if (ready := inventory.status.condition("Ready")) and ready.status != "True":
            ledger.not_ready[node] = ready.reason
    return ledger


def from_bindings(bindings: Iterable[DeviceBinding]) -> Ledger:
    rows: dict[tuple[str, str, str], Device] = {}
    holds = []
    # A released binding remembers the health of its day, so a live one comes later and overwrites it.
    for binding in sorted(bindings, key=lambda binding: binding.status.phase is not Phase.RELEASED):
        node, status = binding.spec.node_name or "", binding.status
        for device in status.devices:
            facts = device.model_dump(include={"id", "resource", "model", "serial", "paths", "numa_node", "parent"})
            rows[node, device.resource, device.id] = Device.model_validate(
                facts | {"source": "kubelet", "health": device.health or Health.UNKNOWN}
            )
            hold = Hold(
                node=node,
                namespace=binding.metadata.namespace or "",
                pod=binding.spec.pod_name,
                pod_uid=binding.spec.pod_uid,
                containers=device.containers,
                resource=device.resource,
                device=device,
                started_at=status.bound_at,
                ended_at=status.released_at,
            )
            holds.append(hold)
    return Ledger([(key[0], rows[key]) for key in sorted(rows)], merged(holds), only_bindings=True)


def read_ledger(cluster: "Cluster", namespace: str | None, all_namespaces: bool) -> Ledger:
    try:
        return from_inventories(cluster.inventories())
    except cluster.Forbidden:
        scope = None if all_namespaces else namespace or cluster.namespace
        return from_bindings(cluster.read(DeviceBinding, kinds.BINDINGS, scope))


def tell_gaps(ledger: Ledger, nodes: Iterable[str]) -> None:
    """Say what the answer about `nodes` may be missing."""
    if ledger.only_bindings:
        say("You may not list deviceinventories, so this is only what your bindings tell.")
    unready = sorted(ledger.not_ready.keys() & set(nodes))
    if unready:
        others = f" and {len(unready) - 1} more" if unready[1:] else ""
        say(f"Not ready: {unready[0]} ({ledger.not_ready[unready[0]]}){others}. `devledger doctor` tells more.")
