"""The pods that have, had, or can reach a device."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import NamedTuple

from pydantic import Field

from devledger.api.core import Pod
from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.api.model import Metadata, Model, Time
from devledger.api.status import HeldDevice
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.history.buffer import complete_since
from devledger.history.filters import Filter
from devledger.history.records import UNKNOWN, HoldRecord
from devledger.history.tier import Lapse
from devledger.placement.nodes import node_view
from devledger.queries.census import Census, Scope, Tenure, doubts, merged, take, tenures_of
from devledger.queries.matching import Matches, matching
from devledger.queries.past import Past, coverage_gaps, lapse_gaps, with_archive
from devledger.queries.pod_access import SecuredPod, reach
from devledger.queries.query import Answer, Gap, Lack, concerning, lacks, whole_from
from devledger.queries.reader import Reader
from devledger.queries.recent import shortfall
from devledger.queries.reservations import kept

# Up to here, a list of pods for each node is cheaper than one for the whole cluster.
_FEW_NODES = 20


class User(Model):
    node: str
    device: str
    namespace: str
    pod: str
    pod_uid: str
    containers: list[str]
    state: str
    """`Holds`, how the hold ended, `MayHold`, `MayHaveHeld`, `Reserved`, `Awaits`, `Privileged` or `HostPath`."""
    resource: str | None = None
    started_at: Time | None = None
    ended_at: Time | None = None
    owner: str | None = None
    start_estimated: bool = False
    end_estimated: bool = False
    memory_mib: int | None = None
    """The pod's share of the device's memory."""
    memory_left_mib: int | None = None
    """Under `shareMemory`, what no pod has a share of now."""
    complete_since: Time | None = None
    """From when the node's history is whole, where that is later than was asked for."""
    incomplete: list[Lack] = Field(default_factory=list)


class Archived(NamedTuple):
    tenures: list[Tenure]
    gaps: list[Gap]
    source: str


@dataclass(frozen=True)
class Who:
    device: str
    """An ID, its start, NODE/ID, a serial number, a PCI address or a path."""
    since: datetime | None = None
    scope: Scope = field(default_factory=Scope)

    async def answer(self, cluster: Reader) -> Answer[User]:
        # An ended hold leaves the inventory once the history has it. In this order, none slips between the two.
        census = await take(cluster, self.scope)
        histories, archived = None, None
        if self.since:
            histories = await self._histories(cluster, census)
            wanted = self._in_the_archive(census, histories or ())
            archived = await with_archive(
                cluster, wanted, partial(_archived, wanted), everywhere=self.scope.all_namespaces
            )
            if histories is None and archived is None:
                message = "You may not list devicehistories, so pods that have been deleted are missing."
                cluster.gaps.append(Gap(Lack.FORBIDDEN, message))
        nodes = sorted({node for node, _, _ in _present(matching(self.device, census), census)})
        pods: list[SecuredPod] = []
        with cluster.optional(
            "You may not list these nodes' pods, so any that reach the device without asking are missing."
        ):
            for fields in [f"spec.nodeName={node}" for node in nodes] if len(nodes) <= _FEW_NODES else [""]:
                found = cluster.read(SecuredPod, kinds.PODS, census.namespace or self.scope.only, fields)
                pods += [pod async for pod in found]
        if any(census.statuses[node].reservations for node in nodes if node in census.statuses):
            with cluster.optional("You may not list pods, so those that devices are kept for have only their UID."):
                pods += [pod async for pod in cluster.read(SecuredPod, kinds.PODS, self.scope.only, "spec.nodeName=")]
        census.gaps += cluster.gaps
        return self.among(census, histories, pods, archived)

    def _in_the_archive(self, census: Census, histories: Iterable[DeviceHistory]) -> Filter:
        """It may know a device that the cluster has forgotten, by its whole ID or serial number."""
        matches = matching(self.device, Census(census.devices, [*census.tenures, *_recorded(histories, census)]))
        node, _, rest = self.device.partition("/")
        ids = {self.device, rest, UNKNOWN, *(device for _, _, device in matches)} - {""}
        on = node if rest and node in census.statuses else None
        return Filter(devices=tuple(sorted(ids)), node=on, namespace=self.scope.only, since=self.since)

    async def _histories(self, cluster: Reader, census: Census) -> list[DeviceHistory] | None:
        """A card may have been in another node, so every history is read, but only a promising one is parsed."""
        nodes = {node for node, _, _ in matching(self.device, census)}
        trace = json.dumps(self.device.partition("/")[2] or self.device)[1:-1].lower()
        with suppress(ForbiddenError):
            return [
                history
                async for item in cluster.items(kinds.HISTORIES)
                if item["metadata"]["name"] in nodes or trace in json.dumps(item.get("holds")).lower()
                if (history := cluster.parse(DeviceHistory, kinds.HISTORIES, item))
            ]
        return None

    def among(
        self,
        census: Census,
        histories: Iterable[DeviceHistory] | None = None,
        pods: Sequence[SecuredPod] = (),
        archived: Archived | None = None,
    ) -> Answer[User]:
        """The present holders, those that ended in the period, the latest first, those to come, and the bystanders."""
        past = {history.metadata.name: history for history in histories or ()}
        tenures = [*census.tenures, *_recorded(past.values(), census), *(archived.tenures if archived else ())]
        matches = matching(self.device, Census(census.devices, tenures))
        nodes = {node for node, _, _ in matches}
        wanted = [
            one
            for one in merged(one for one in tenures if one.node in nodes or not matches)
            if one.ended_at is None or (self.since and one.ended_at >= self.since)
            if self.scope.only in (None, one.namespace)
        ]
        if not matches:
            return Answer([], [*census.gaps, *doubts(wanted)], found=False)
        suspects = list(_suspects(wanted, matches, census))
        users = [_user(one, one.device.id) for one in wanted if _key(one) in matches and not one.device.unknown]
        users += (_user(one, device) for one, device in suspects)
        users.sort(key=lambda user: (user.node, user.device, user.namespace, user.pod))
        users.sort(key=lambda user: -user.ended_at.timestamp() if user.ended_at else float("-inf"))
        users += (user for user in _to_come(matches, census, pods) if self.scope.only in (None, user.namespace))
        users += list(bystanders(pods, _present(matches, census), users))

        gaps = [*concerning(census.gaps, nodes), *doubts(one for one, _ in suspects)]
        if archived:
            gaps += [gap for gap in concerning(archived.gaps, nodes) if gap not in gaps]
        elif self.since and histories is not None:
            reaches = ((node, complete_since(past[node])) for node in sorted(nodes & past.keys()))
            gaps += lapse_gaps(
                Lapse(node=node, until=start) for node, start in reaches if start and start >= self.since
            )
            gaps += (
                gap for node in sorted(nodes) for gap in shortfall(node, past.get(node), census.statuses.get(node))
            )
        left = dict(_memory_left(nodes, census))
        marked = [
            user.replace(
                memory_left_mib=None if user.ended_at else left.get((user.node, user.resource, user.device)),
                complete_since=whole_from(concerning(gaps, [user.node])),
                incomplete=lacks(gaps),
            )
            for user in users
        ]
        return Answer(marked, gaps, source=archived.source if archived else None)


async def _archived(wanted: Filter, past: Past) -> Archived:
    wanted = wanted.replace(namespace=wanted.namespace or past.namespace)
    tenures = [one for record in await past.tier.holds(wanted) for one in _ended(record)]
    return Archived(tenures, list(coverage_gaps(await past.tier.coverage(wanted))), past.source)


def _ended(record: HoldRecord) -> Iterator[Tenure]:
    """Who holds a device now is for the inventories to say."""
    for use in record.uses:
        if use.ended_at:
            facts = use.model_dump(include={"id", "model", "serial", "parent"})
            yield Tenure(
                **record.model_dump(include=set(Tenure.model_fields) - {"started_at", "ended_at", "outcome"}),
                **use.model_dump(include={"resource", "memory_mib", "started_at", "ended_at"}),
                device=HeldDevice(**facts, kubelet_id=use.id, unknown=use.id == UNKNOWN),
                outcome=record.outcome if use.ended_at == record.ended_at else "Reallocated",
            )


def _to_come(matches: Matches, census: Census, pods: Iterable[Pod]) -> Iterator[User]:
    by_uid = {pod.uid: pod for pod in pods}
    for node in sorted({node for node, _, _ in matches} & census.statuses.keys()):
        for one in kept(node, census.statuses[node], by_uid):
            if (node, one.resource, one.device) in matches:
                yield User(
                    node=node,
                    device=one.device,
                    namespace=one.pod.namespace if one.pod else "",
                    pod=one.pod.name if one.pod else one.pod_uid,
                    pod_uid=one.pod_uid,
                    containers=one.containers,
                    state="Reserved" if one.containers else "Awaits",
                    resource=one.resource,
                )


def _memory_left(nodes: set[str], census: Census) -> Iterator[tuple[tuple[str, str | None, str], int]]:
    for node in nodes & census.statuses.keys():
        status = census.statuses[node]
        if any(resource.share_memory for resource in status.resources):
            view = node_view(DeviceInventory(metadata=Metadata(name=node), status=status), None)
            for resource, pool in view.pools.items():
                for device, unit in zip(view.ids[resource], pool.units, strict=True):
                    if unit.memory:
                        yield (node, resource, device), 0 if unit.exclusive else unit.memory_left


def _recorded(histories: Iterable[DeviceHistory], census: Census) -> Iterator[Tenure]:
    """A node that was given up for lost may be back with its pods."""
    silent = {gap.node for gap in census.gaps if gap.reason is Lack.NOT_READY}
    running = {one.pod_uid for one in census.tenures if one.ended_at is None and one.node not in silent}
    for history in histories:
        holds = (one for one in history.holds if not (one.outcome == "NodeLost" and one.pod_uid in running))
        yield from tenures_of(history.metadata.name, holds)


def _key(tenure: Tenure) -> tuple[str, str | None, str]:
    return tenure.node, tenure.resource, tenure.device.id


def _present(matches: Matches, census: Census) -> Matches:
    rows = ((node, row.resource, row.id) for node, row in census.devices if not row.missing_since)
    return {key: matches[key] for key in rows if key in matches}


def _suspects(tenures: list[Tenure], matches: Matches, census: Census) -> Iterator[tuple[Tenure, str]]:
    """Each tenure of an unknown device, with each matched device that it could be."""
    certain = {(one.pod_uid, _key(one)) for one in tenures}
    holders = Counter(_key(one) for one in tenures if one.ended_at is None)
    replicas = {(node, row.resource, row.id): row.replicas or 1 for node, row in census.devices}
    for one in tenures:
        for key in matches if one.device.unknown else ():
            full = one.ended_at is None and holders[key] >= replicas.get(key, 1)
            if key[:2] == _key(one)[:2] and (one.pod_uid, key) not in certain and not full:
                yield one, key[2]


def _user(tenure: Tenure, device: str) -> User:
    if tenure.device.unknown:
        state = "MayHaveHeld" if tenure.ended_at else "MayHold"
    else:
        state = (tenure.outcome or "Ended") if tenure.ended_at else "Holds"
    return User.model_validate(dict(tenure) | {"device": device, "state": state})


def bystanders(pods: Iterable[SecuredPod], matches: Matches, users: Iterable[User]) -> Iterator[User]:
    """The running pods that can get at a matched device which they do not hold."""
    held = {(user.pod_uid, user.device) for user in users if user.state == "Holds"}
    on_node: defaultdict[str | None, dict[str, set[str]]] = defaultdict(dict)
    for (node, _, device), paths in matches.items():
        on_node[node].setdefault(device, set()).update(paths)
    for pod in pods:
        for device, paths in on_node[None if pod.ended else pod.node_name].items():
            if (pod.uid, device) not in held and (how := reach(pod, paths)):
                yield User(
                    node=pod.node_name or "",
                    device=device,
                    namespace=pod.namespace,
                    pod=pod.name,
                    pod_uid=pod.uid,
                    containers=how[1],
                    state=how[0],
                    started_at=pod.started_at,
                )
