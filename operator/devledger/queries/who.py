"""The pods that have, had, or can reach a device.

The inventories say who holds it now. With a period, a tier adds the earlier holders: the archive, or else the nodes'
histories. The pods themselves say who can reach the device without holding it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from pydantic import Field

from devledger.api.core import Pod
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Metadata, Model, Time
from devledger.api.status import EndedBy
from devledger.cluster import kinds
from devledger.history.filters import Filter
from devledger.history.merge import merge_records
from devledger.history.outcomes import Outcome
from devledger.history.records import UNKNOWN, Holding, HoldRecord
from devledger.placement.nodes import build_node_view
from devledger.queries.census import Census, DeviceName, Scope, take
from devledger.queries.matching import Matches, matching
from devledger.queries.past import Past, coverage_gaps, with_archive
from devledger.queries.pod_access import SecuredPod, reach
from devledger.queries.query import Answer, Gap, Lack, concerning, lacks, whole_from
from devledger.queries.reader import Reader
from devledger.queries.recent import Reading, read_histories_of_device
from devledger.queries.reservations import kept

_FEW_NODES = 20  # Up to here, a list of pods for each node is cheaper than one for the whole cluster.


class User(Model):
    """One row of the answer: a pod, and how it is related to the device."""

    node: str
    device: str
    hardware_id: str | None = None
    """The device that the pod is known to hold or to have held."""
    namespace: str
    pod: str
    pod_uid: str
    containers: list[str]
    state: str
    """`Holds`, how the hold ended, `MayHold`, `MayHaveHeld`, `Reserved`, `Awaits`, `Privileged` or `HostPath`."""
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
    """Under `shareMemory`, what no pod has a share of now."""
    complete_since: Time | None = None
    """From when the node's history is complete, where that is later than was asked for."""
    incomplete: list[Lack] = Field(default_factory=list)


class PastHolds(NamedTuple):
    """What a tier knows of the device."""

    census: Census
    """Its records, the further names that they give to devices, and what they may lack."""
    source: str | None = None


@dataclass(frozen=True)
class Who:
    device: str
    """An ID, its start, NODE/ID, a hardware ID, a serial number, a PCI address or a path."""
    since: datetime | None = None
    scope: Scope = field(default_factory=Scope)

    async def answer(self, cluster: Reader) -> Answer[User]:
        # An ended hold leaves the inventory once the history has it. In this order, none slips between the two.
        census = await take(cluster, self.scope)
        matches = matching(self.device, census)
        past = await self._read_past(cluster, census, matches) if self.since else None
        pods = await self._read_pods(cluster, census, _present(matches, census))
        census.gaps += cluster.gaps
        return self.among(census, past, pods)

    async def _read_past(self, cluster: Reader, census: Census, matches: Matches) -> PastHolds | None:
        # The histories are read beside the archive too, for the paths and kubelet IDs of devices that have gone.
        period = Filter(namespace=self.scope.only, since=self.since)
        reading = await read_histories_of_device(cluster, period, census, self.device, matches)
        known = _with_past(census, reading.census) if reading else census

        async def ask_archive(archive: Past) -> PastHolds:
            wanted = self._in_archive(known).replace(namespace=self.scope.only or archive.namespace)
            gaps = list(coverage_gaps(await archive.tier.coverage(wanted)))
            names = reading.census.held_devices if reading else []
            return PastHolds(
                Census(records=await archive.tier.holds(wanted), held_devices=names, gaps=gaps), archive.source
            )

        archived = await with_archive(cluster, period, ask_archive, everywhere=self.scope.all_namespaces)
        if archived:
            return archived
        if reading:
            return await self.ask_histories(reading)
        message = "You may not list devicehistories, so pods that have been deleted are missing."
        cluster.gaps.append(Gap(Lack.FORBIDDEN, message))
        return None

    async def ask_histories(self, reading: Reading) -> PastHolds:
        period = Filter(namespace=self.scope.only, since=self.since)
        gaps = [*coverage_gaps(await reading.tier.coverage(period)), *reading.census.gaps]
        return PastHolds(replace(reading.census, records=await reading.tier.holds(period), gaps=gaps))

    def _in_archive(self, known: Census) -> Filter:
        """The archive may know a device that the cluster has forgotten, by its complete ID or its serial number."""
        node, _, name_on_node = self.device.partition("/")
        names = {self.device, name_on_node, UNKNOWN}
        for name, match in matching(self.device, known).items():
            names.add(name.id)
            if self.device in (name.id, f"{name.node}/{name.id}") and len(names) < _FEW_NODES:
                names.update(match.hardware_ids)  # For its holds under an earlier name.
        on_node = node if name_on_node and node in known.statuses else None
        return Filter(devices=tuple(sorted(names - {""})), node=on_node, since=self.since)

    async def _read_pods(self, cluster: Reader, census: Census, present: Matches) -> list[SecuredPod]:
        """Reads the pods on the device's nodes, and the unscheduled ones that a device may be reserved for."""
        nodes = sorted({name.node for name in present})
        selectors = [f"spec.nodeName={node}" for node in nodes] if len(nodes) <= _FEW_NODES else [""]
        pods: list[SecuredPod] = []
        with cluster.optional(
            "You may not list these nodes' pods, so any that reach the device without asking are missing."
        ):
            for fields in selectors:
                pods += [
                    pod
                    async for pod in cluster.read(SecuredPod, kinds.PODS, census.namespace or self.scope.only, fields)
                ]
        if any(census.statuses[node].reservations for node in nodes if node in census.statuses):
            with cluster.optional("You may not list pods, so those that devices are kept for have only their UID."):
                pods += [pod async for pod in cluster.read(SecuredPod, kinds.PODS, self.scope.only, "spec.nodeName=")]
        return pods

    def among(self, census: Census, past: PastHolds | None = None, pods: Sequence[SecuredPod] = ()) -> Answer[User]:
        """Lists the present holders, those of the period with the latest first, those to come, and the bystanders."""
        known = _with_past(census, past.census) if past else census
        matches = matching(self.device, known)
        holdings = self._holdings_in_period(known, census)
        if not matches:
            return Answer([], [*census.gaps, *known.unknown_device_gaps(holdings)], found=False)
        nodes = {name.node for name in matches}
        holdings = [holding for holding in holdings if holding.record.node in nodes]

        users = [_user(holding, holding.use.id) for holding in holdings if _is_matched(holding, matches)]
        possible = list(_possible_holders(holdings, matches, census))
        users += [_user(holding, device_id) for holding, device_id in possible]
        users.sort(key=lambda user: (user.node, user.device, user.namespace, user.pod))
        users.sort(key=lambda user: -user.ended_at.timestamp() if user.ended_at else float("-inf"))
        present = _present(matches, census)
        users += [user for user in _future_holders(present, census, pods) if self.scope.only in (None, user.namespace)]
        users += list(bystanders(pods, present, users))

        gaps = [*concerning(census.gaps, nodes), *known.unknown_device_gaps(holding for holding, _ in possible)]
        if past:
            gaps += [gap for gap in concerning(past.census.gaps, nodes) if gap not in gaps]
        return Answer(_annotate(users, census, gaps), gaps, source=past.source if past else None)

    def _holdings_in_period(self, known: Census, census: Census) -> list[Holding]:
        running_pods = {record.pod_uid for record in census.records if record.ended_at is None}
        holdings = []
        for holding in known.holdings():
            if self.scope.only not in (None, holding.record.namespace):
                continue
            if holding.use.ended_at is None:
                # The archive may lag, so only the inventories say who holds a device now.
                in_period = holding.record.pod_uid in running_pods
            else:
                in_period = self.since is not None and holding.use.ended_at >= self.since
            if in_period:
                holdings.append(holding)
        return holdings


def _with_past(present: Census, past: Census) -> Census:
    """Returns the present census with the past's records and names added."""
    silent_nodes = {gap.node for gap in present.gaps if gap.reason is Lack.NOT_READY}
    records: dict[tuple[str, str], HoldRecord] = {(record.node, record.pod_uid): record for record in past.records}
    for record in present.records:
        earlier = records.get((record.node, record.pod_uid))
        if earlier is None:
            records[record.node, record.pod_uid] = record
        elif earlier.outcome != Outcome.NODE_LOST or record.node not in silent_nodes:
            # A lost node's inventory still shows its pods as running, which is news only if the node is back.
            records[record.node, record.pod_uid] = merge_records(earlier, record)
    return replace(present, records=list(records.values()), held_devices=present.held_devices + past.held_devices)


def _is_matched(holding: Holding, matches: Matches) -> bool:
    match = matches.get(DeviceName.of(holding))
    return match is not None and match.includes(holding.use)


def _present(matches: Matches, census: Census) -> Matches:
    """Returns the matches that are in their nodes now."""
    present = {}
    for node, row in census.devices:
        name = DeviceName(node, row.resource, row.id)
        if name in matches and matches[name].includes(row) and not row.missing_since:
            present[name] = matches[name]
    return present


def _possible_holders(holdings: list[Holding], matches: Matches, census: Census) -> Iterator[tuple[Holding, str]]:
    """Yields each holding of an unknown device, with the ID of each matched device that it could be."""
    certain = {(holding.record.pod_uid, DeviceName.of(holding)) for holding in holdings}
    holder_counts = Counter(DeviceName.of(holding) for holding in holdings if holding.use.ended_at is None)
    replicas = {DeviceName(node, row.resource, row.id): row.replicas or 1 for node, row in census.devices}
    for holding in holdings:
        if holding.use.id != UNKNOWN:
            continue
        for name in matches:
            if (name.node, name.resource) != (holding.record.node, holding.use.resource):
                continue
            taken_by_others = holding.use.ended_at is None and holder_counts[name] >= replicas.get(name, 1)
            if not taken_by_others and (holding.record.pod_uid, name) not in certain:
                yield holding, name.id


def _user(holding: Holding, device_id: str) -> User:
    record, use = holding
    if use.id == UNKNOWN:
        state = "MayHaveHeld" if use.ended_at else "MayHold"
    elif use.ended_at:
        state = holding.outcome or "Ended"
    else:
        state = "Holds"
    ended_with_pod = use.ended_at is not None and use.ended_at == record.ended_at
    return User(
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
    )


def _future_holders(matches: Matches, census: Census, pods: Iterable[Pod]) -> Iterator[User]:
    """Yields the pinned pods for which a matched device is reserved, or that wait in line for it."""
    pod_by_uid = {pod.uid: pod for pod in pods}
    for node in sorted({name.node for name in matches} & census.statuses.keys()):
        for reservation in kept(node, census.statuses[node], pod_by_uid):
            if DeviceName(node, reservation.resource, reservation.device) in matches:
                yield User(
                    node=node,
                    device=reservation.device,
                    namespace=reservation.pod.namespace if reservation.pod else "",
                    pod=reservation.pod.name if reservation.pod else reservation.pod_uid,
                    pod_uid=reservation.pod_uid,
                    containers=reservation.containers,
                    state="Reserved" if reservation.containers else "Awaits",
                    resource=reservation.resource,
                )


def bystanders(pods: Iterable[SecuredPod], matches: Matches, users: Iterable[User]) -> Iterator[User]:
    """Yields the running pods that can get at a matched device which they do not hold."""
    held = {(user.pod_uid, user.device) for user in users if user.state == "Holds"}
    paths_by_node: defaultdict[str, dict[str, set[str]]] = defaultdict(dict)
    for name, match in matches.items():
        paths_by_node[name.node].setdefault(name.id, set()).update(match.paths)
    for pod in pods:
        if pod.ended or pod.node_name is None:
            continue
        for device_id, paths in paths_by_node[pod.node_name].items():
            access = None if (pod.uid, device_id) in held else reach(pod, paths)
            if access:
                state, containers = access
                yield User(
                    node=pod.node_name,
                    device=device_id,
                    namespace=pod.namespace,
                    pod=pod.name,
                    pod_uid=pod.uid,
                    containers=containers,
                    state=state,
                    started_at=pod.started_at,
                )


def _annotate(users: list[User], census: Census, gaps: list[Gap]) -> list[User]:
    """Adds to each row its device's free memory, and what the answer may lack, since JSON output has only the rows."""
    memory_left = dict(_memory_left({user.node for user in users}, census))
    annotated = []
    for user in users:
        left = None if user.ended_at else memory_left.get(DeviceName(user.node, user.resource, user.device))
        complete_since = whole_from(concerning(gaps, [user.node]))
        annotated.append(user.replace(memory_left_mib=left, complete_since=complete_since, incomplete=lacks(gaps)))
    return annotated


def _memory_left(nodes: set[str], census: Census) -> Iterator[tuple[DeviceName, int]]:
    for node in nodes & census.statuses.keys():
        status = census.statuses[node]
        if not any(resource.share_memory for resource in status.resources):
            continue
        view = build_node_view(DeviceInventory(metadata=Metadata(name=node), status=status), None)
        for resource, pool in view.pools.items():
            for device_id, unit in zip(view.ids[resource], pool.units, strict=True):
                if unit.memory:
                    yield DeviceName(node, resource, device_id), 0 if unit.exclusive else unit.memory_left
