"""Builds the rows of `who`'s answer. Each says how one pod is related to a device.

A pod may hold or have held the device, may hold an unidentified device that could be this one, may have it reserved,
may use it without holding it, or may be able to open it. Nothing here reads the cluster.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from pydantic import Field

from devledger.api.core import Pod
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Metadata, Model, Time
from devledger.api.status import EndedBy
from devledger.api.unheld import UseKind, find_disturbed_since
from devledger.history.records import UNKNOWN, Holding
from devledger.placement.nodes import build_node_view, list_vacant_keeps
from devledger.queries.census import Census, DeviceName
from devledger.queries.matching import Matches
from devledger.queries.pod_access import SecuredPod, find_unrequested_access
from devledger.queries.query import Gap, GapReason, find_complete_since, list_gap_reasons, select_gaps_of_nodes
from devledger.queries.reservations import list_reserved_devices


class DeviceUser(Model):
    """One row of the answer: a pod, and how it is related to the device."""

    node: str
    device: str
    hardware_id: str | None = None
    """The device that the pod is known to hold, to have held or to use."""
    namespace: str
    pod: str
    pod_uid: str
    containers: list[str]
    state: str
    """`Holds`, how the hold ended, `MayHold`, `MayHaveHeld`, `Reserved`, `Awaits`, `Kept`, `AdminAccess`, `Uses`,
    `HostProcess`, `Leftover`, `Privileged` or `HostPath`. A `HostProcess` has an empty namespace, pod and UID.
    """
    resource: str | None = None
    started_at: Time | None = None
    ended_at: Time | None = None
    ended_by: EndedBy | None = None
    failed: bool = False
    restarts: int = 0
    owner: str | None = None
    start_estimated: bool = False
    end_estimated: bool = False
    memory_mib: int | None = None
    """The pod's share of the device's memory."""
    memory_left_mib: int | None = None
    """Under `shareMemory`, the device's memory that no pod has a share of at present."""
    kept_until: Time | None = None
    """For `Kept`, when the device is given up unless the next pod of the `owner` has taken it."""
    process: str | None = None
    """For `Uses`, `HostProcess` and `Leftover`, the name of the process that is on the device."""
    pid: int | None = None
    """That process's ID on the node."""
    disturbed_since: Time | None = None
    """For a holder, since when a process that does not hold the device has been using it too."""
    complete_since: Time | None = None
    """The time from which the node's history is complete, if that is later than the start of the period."""
    incomplete: list[GapReason] = Field(default_factory=list)


def find_possible_holders(holdings: list[Holding], matches: Matches, census: Census) -> Iterator[tuple[Holding, str]]:
    """Yields each holding of an unknown device, with the ID of each matched device that it could be."""
    known_holds = {(holding.record.pod_uid, DeviceName.from_holding(holding)) for holding in holdings}
    holder_counts = Counter(DeviceName.from_holding(holding) for holding in holdings if holding.use.ended_at is None)
    replicas = {DeviceName(node, row.resource, row.id): row.replicas or 1 for node, row in census.devices}
    for holding in holdings:
        if holding.use.id != UNKNOWN:
            continue
        for name in matches:
            if (name.node, name.resource) != (holding.record.node, holding.use.resource):
                continue
            taken_by_others = holding.use.ended_at is None and holder_counts[name] >= replicas.get(name, 1)
            if not taken_by_others and (holding.record.pod_uid, name) not in known_holds:
                yield holding, name.id


def build_holder(holding: Holding, device_id: str) -> DeviceUser:
    """Builds the row of a pod that holds or held the device, or may have if the holding's own device is unknown."""
    record, use = holding
    if use.id == UNKNOWN:
        state = "MayHaveHeld" if use.ended_at else "MayHold"
    elif use.ended_at:
        state = holding.outcome or "Ended"
    else:
        state = "Holds"
    disturbances = [disturbance for disturbance in record.disturbances if disturbance.device == use.id]
    ended_with_pod = use.ended_at is not None and use.ended_at == record.ended_at
    return DeviceUser(
        node=record.node,
        device=device_id,
        hardware_id=None if use.id == UNKNOWN else use.hardware_id,
        namespace=record.namespace,
        pod=record.pod,
        pod_uid=record.pod_uid,
        containers=holding.containers,
        state=state,
        resource=use.resource,
        started_at=use.started_at,
        ended_at=use.ended_at,
        ended_by=record.ended_by if ended_with_pod else None,
        failed=record.failed and ended_with_pod,
        restarts=record.restarts,
        owner=record.owner,
        start_estimated=holding.start_estimated,
        end_estimated=holding.end_estimated,
        memory_mib=use.memory_mib,
        disturbed_since=None if use.ended_at else find_disturbed_since(disturbances),
    )


def find_future_holders(matches: Matches, census: Census, pods: Iterable[Pod]) -> Iterator[DeviceUser]:
    """Yields the pinned pods for which a matched device is reserved, or that wait in line for it."""
    pod_by_uid = {pod.uid: pod for pod in pods}
    for node in sorted({name.node for name in matches} & census.statuses.keys()):
        for reservation in list_reserved_devices(node, census.statuses[node], pod_by_uid):
            if DeviceName(node, reservation.resource, reservation.device) in matches:
                yield DeviceUser(
                    node=node,
                    device=reservation.device,
                    namespace=reservation.pod.namespace if reservation.pod else "",
                    pod=reservation.pod.name if reservation.pod else reservation.pod_uid,
                    pod_uid=reservation.pod_uid,
                    containers=reservation.containers,
                    state="Reserved" if reservation.containers else "Awaits",
                    resource=reservation.resource,
                )


def find_keepers(matches: Matches, census: Census) -> Iterator[DeviceUser]:
    """Yields the ended pods for whose workloads a matched device is kept."""
    for node in sorted({name.node for name in matches} & census.statuses.keys()):
        for keep in list_vacant_keeps(census.statuses[node]):
            for device_id in dict.fromkeys(keep.ids):
                if DeviceName(node, keep.resource, device_id) in matches:
                    yield DeviceUser(
                        node=node,
                        device=device_id,
                        namespace=keep.namespace,
                        pod=keep.pod,
                        pod_uid=keep.pod_uid,
                        containers=[],
                        state="Kept",
                        resource=keep.resource,
                        owner=keep.workload,
                        memory_mib=keep.memory_mib,
                        kept_until=keep.until,
                    )


def find_admins(matches: Matches, census: Census) -> Iterator[DeviceUser]:
    """Yields the pods whose claims have admin access to a matched device."""
    for name in sorted(matches, key=lambda name: (name.node, name.id)):
        status = census.statuses.get(name.node)
        access_by_pod = defaultdict(list)
        for access in status.admin_access if status else ():
            if access.resource == name.resource and name.id in access.devices:
                access_by_pod[access.namespace, access.pod, access.pod_uid].append(access)
        for (namespace, pod, pod_uid), accesses in access_by_pod.items():
            yield DeviceUser(
                node=name.node,
                device=name.id,
                namespace=namespace,
                pod=pod,
                pod_uid=pod_uid,
                containers=sorted({access.container for access in accesses if access.container}),
                state="AdminAccess",
                resource=name.resource,
            )


def find_strangers(matches: Matches, census: Census) -> Iterator[DeviceUser]:
    """Yields the pods and host programs that have a process on a matched device, although they do not hold it."""
    for node in sorted({name.node for name in matches} & census.statuses.keys()):
        for use in census.statuses[node].unheld_uses:
            if DeviceName(node, use.resource, use.device) not in matches:
                continue
            yield DeviceUser(
                node=node,
                device=use.device,
                hardware_id=use.hardware_id,
                namespace=use.namespace or "",
                pod=use.pod or use.pod_uid or "",
                pod_uid=use.pod_uid or "",
                containers=[use.container] if use.container else [],
                state=use.kind,
                resource=use.resource,
                started_at=use.since,
                process=use.process,
                pid=use.pid,
            )


def find_omitted_strangers(nodes: Iterable[str], census: Census) -> Iterator[Gap]:
    for node in sorted(nodes):
        if node in census.statuses and census.statuses[node].unheld_uses_omitted:
            message = f"{node}: more processes use devices without holding them than its inventory has room to list."
            yield Gap(GapReason.LIST_CUT, message, node)


def find_bystanders(pods: Iterable[SecuredPod], matches: Matches, users: Iterable[DeviceUser]) -> Iterator[DeviceUser]:
    """Yields the running pods that can open a matched device, and are not known to hold or use it."""
    listed = {(user.pod_uid, user.device) for user in users if user.state in ("Holds", "AdminAccess", UseKind.USES)}
    paths_by_node: defaultdict[str, dict[str, set[str]]] = defaultdict(dict)
    for name, match in matches.items():
        paths_by_node[name.node].setdefault(name.id, set()).update(match.paths)
    for pod in pods:
        if pod.ended or pod.node_name is None:
            continue
        for device_id, paths in paths_by_node[pod.node_name].items():
            if (pod.uid, device_id) in listed:
                continue
            if access := find_unrequested_access(pod, paths):
                yield DeviceUser(
                    node=pod.node_name,
                    device=device_id,
                    namespace=pod.namespace,
                    pod=pod.name,
                    pod_uid=pod.uid,
                    containers=access.containers,
                    state=access.method,
                    started_at=pod.started_at,
                )


def annotate_users(users: list[DeviceUser], census: Census, gaps: list[Gap]) -> list[DeviceUser]:
    """Adds to each row its device's free memory, and what the answer may lack, since JSON output has only the rows."""
    memory_left = dict(_compute_memory_left({user.node for user in users}, census))
    annotated = []
    for user in users:
        left = None if user.ended_at else memory_left.get(DeviceName(user.node, user.resource, user.device))
        complete_since = find_complete_since(select_gaps_of_nodes(gaps, [user.node]))
        annotated.append(
            user.replace(memory_left_mib=left, complete_since=complete_since, incomplete=list_gap_reasons(gaps))
        )
    return annotated


def _compute_memory_left(nodes: set[str], census: Census) -> Iterator[tuple[DeviceName, int]]:
    for node in nodes & census.statuses.keys():
        status = census.statuses[node]
        if not any(resource.share_memory for resource in status.resources):
            continue
        view = build_node_view(DeviceInventory(metadata=Metadata(name=node), status=status), None)
        for resource, pool in view.pools.items():
            for device_id, unit in zip(view.ids[resource], pool.device_states, strict=True):
                if unit.memory:
                    yield DeviceName(node, resource, device_id), 0 if unit.exclusive else unit.memory_left
