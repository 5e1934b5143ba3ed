"""Answers the kubelet's three questions, whichever protocol they come by: which devices, what files, may it start."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Protocol

from devledger.api import names
from devledger.api.cordon import in_words
from devledger.api.core import Pod
from devledger.api.reasons import DegradedReason
from devledger.kubelet.channel import KubeletError
from devledger.kubelet.claim import Claim, Share
from devledger.kubelet.plugin import Grant, RefusalError
from devledger.kubelet.podresources import ListedPod, PodResources
from devledger.ledger.holds import KubeletKey
from devledger.ledger.observations import HandedOut, News, Restarted
from devledger.ledger.offers import Offer
from devledger.ledger.snapshot import NodeSnapshot
from devledger.serving import preferred_allocation, prepare_check, prestart_check
from devledger.sources.control import control_attachments
from devledger.sources.host import Host

_WATCH_LAG_SECONDS = 2  # The kubelet may hear of a pod before the agent does.
_PATIENCE_SECONDS = 10  # The kubelet waits 30.
_CLAIM_PATIENCE_SECONDS = 40  # The kubelet waits 45, and after a refusal over a minute.
_STARTING_SECONDS = 30  # From leave to start until the pod's status shows the container running.


class LiveNode(Protocol):
    """What serving needs of the loop that owns the snapshot."""

    @property
    def snapshot(self) -> NodeSnapshot: ...
    def tell(self, news: News) -> None: ...
    def catch_up(self) -> NodeSnapshot:
        """With all that has been told, and what the kubelet has written by now."""

    async def until(self, condition: Callable[[NodeSnapshot], object], seconds: float) -> NodeSnapshot:
        """The first snapshot that meets the condition, or the latest after so many seconds."""

    async def reconnect(self, seconds: float) -> None:
        """Tries at once to reach an API server that has been away."""


def _being_admitted(node: NodeSnapshot, resource: str, listed: Collection[ListedPod] | None) -> Pod | None:
    """The kubelet admits one pod at a time, and lists none that it has not come to yet."""
    pods = node.awaiting(resource)
    if listed is not None:
        has = {(pod.namespace, pod.name): {each for _, each in pod.ids} for pod in listed}
        pods = [pod for pod in pods if (pod.namespace, pod.name) in has]
        pods = [pod for pod in pods if resource not in has[pod.namespace, pod.name]] or pods
    return min(pods, key=lambda pod: (pod.started_at is not None, pod.created_at), default=None)


def _in_order(offers: Iterable[Offer]) -> list[Offer]:
    distinct = {offer.device.key: offer for offer in offers}.values()
    return sorted(distinct, key=lambda offer: (offer.device.row.index or 0, offer.device.row.id))


def _variables(offers: Iterable[Offer], memory: Mapping[str, int]) -> dict[str, str]:
    """`memory` has the container's share of each device that is divided, by its name in the slice."""
    ids: dict[str, list[str]] = {}
    amounts: dict[str, list[str]] = {}
    for offer in _in_order(offers):
        own = names.ids_variable(offer.resource.name)
        plain = dict.fromkeys(filter(None, (own, offer.resource.env, *offer.device.variables)), offer.device.row.id)
        for name, value in (plain | dict(offer.device.values)).items():
            ids.setdefault(name, []).append(value)
        amounts.setdefault(names.memory_variable(offer.resource.name), []).append(str(memory.get(offer.ids[0], 0)))
    shares = {name: mib if len(set(mib)) > 1 else mib[:1] for name, mib in amounts.items() if set(mib) != {"0"}}
    return {name: ",".join(values) for name, values in (ids | shares).items()}


class Allocator:
    def __init__(self, node: LiveNode, host: Host, pod_resources: PodResources) -> None:
        self.refusals: Counter[str] = Counter()
        self._node = node
        self._host = host
        self._pod_resources = pod_resources
        self._let_in: dict[KubeletKey, float] = {}

    async def prefer(self, resource: str, available: list[str], required: list[str], size: int) -> list[str]:
        pod = await self._pinned_pod_being_admitted(resource)
        request = preferred_allocation.request(self._node.snapshot, resource, pod, available, required, size)
        return preferred_allocation.prefer(request)

    async def _pinned_pod_being_admitted(self, resource: str) -> Pod | None:
        await self._node.reconnect(_WATCH_LAG_SECONDS)  # The kubelet has heard of this pod, so an outage may be over.
        self._node.catch_up()
        node = await self._node.until(lambda it: it.awaiting(resource) or not it.seen.pods.current, _WATCH_LAG_SECONDS)
        due = any(one.resource == resource and one.container for one in node.due_reservations())
        if not due and not any(map(preferred_allocation.pin_of, node.awaiting(resource))):
            return None
        listed = None
        with suppress(KubeletError):
            listed = await self._pod_resources.list_pods()
        node = await self._node.until(
            lambda it: _being_admitted(it, resource, listed) or not it.seen.pods.current, _WATCH_LAG_SECONDS
        )
        return _being_admitted(node, resource, listed)

    def prepare(self, resource: str, ids: list[str]) -> Grant:
        self._node.tell(HandedOut(resource, tuple(ids)))
        index = self._node.snapshot.index
        if not all((resource, each) in index.offers.by_id for each in ids):  # One that has just given way comes back.
            index = self._node.catch_up().index
        if gone := [each for each in ids if (resource, each) not in index.offers.by_id]:
            raise RefusalError(f"devledger no longer offers {gone[0]} as {resource}")
        offers = [index.offers.by_id[resource, each] for each in ids]
        for device in (offer.device for offer in offers):
            if note := index.rows.cordoned.note(device):  # The kubelet chose from a list that has been replaced.
                self._refuse((DegradedReason.DEVICE_CORDONED, f"{device.row.id} is {in_words(note)}"))
        return self._grant(offers, _variables(offers, {}))

    def prepare_shares(self, offers: Mapping[str, Offer], given: Iterable[Share], named: Iterable[Share]) -> Grant:
        """The files of the `given` shares, and variables that tell of the `named` ones. `offers` are by name."""
        memory: Counter[str] = Counter()
        for share in named:
            memory[share.device] += share.memory_mib
        return self._grant(
            [offers[share.device] for share in given], _variables(map(offers.__getitem__, memory), memory)
        )

    def _grant(self, offers: list[Offer], variables: Mapping[str, str]) -> Grant:
        devices = [offer.device for offer in _in_order(offers)]
        try:
            control = control_attachments(self._host, devices)
        except OSError as error:
            raise RefusalError(f"devledger cannot give {offers[0].resource.name} to the container: {error}") from None
        own = (each for device in devices if not device.cdi_name for each in device.attachments)
        files = dict.fromkeys((*own, *control))
        return Grant(
            variables,
            [(each.host_path, each.container_path, each.permissions) for each in files if each.type == "Device"],
            [(each.host_path, each.container_path, each.read_only) for each in files if each.type == "Mount"],
            [device.cdi_name for device in devices if device.cdi_name],
        )

    async def check(self, resource: str, ids: list[str]) -> None:
        """Before each start of a container. The kubelet tries a refused one again."""
        wanted = tuple(sorted(ids))
        self._node.catch_up()
        node = await self._node.until(lambda it: not prestart_check.doubt(it, resource, wanted), _PATIENCE_SECONDS)
        now = time.monotonic()
        self._let_in = {key: at for key, at in self._let_in.items() if now - at < _STARTING_SECONDS}
        self._refuse(prestart_check.objection(node, resource, wanted, starting=self._let_in))
        self._let_in |= {(resource, each): now for each in wanted}
        for hold in prestart_check.callers(node, resource, wanted):
            if DegradedReason.DEVICE_MOVED in hold.assignment.reasons:
                self._node.tell(Restarted(hold.order))

    async def check_claim(self, uid: str) -> tuple[NodeSnapshot, Claim]:
        """Before a claim is prepared. The answer holds until the caller next awaits."""
        await self._node.reconnect(_WATCH_LAG_SECONDS)
        deadline = time.monotonic() + _CLAIM_PATIENCE_SECONDS
        # Another claim on the same device may have been prepared since the snapshot that woke this one.
        while prepare_check.doubt(node := self._node.catch_up(), uid) and time.monotonic() < deadline:
            await self._node.until(lambda it: not prepare_check.doubt(it, uid), deadline - time.monotonic())
        self._refuse(prepare_check.objection(node, uid))
        claim = prepare_check.claim_of(node, uid)
        assert claim is not None
        return node, claim

    def _refuse(self, objection: prestart_check.Objection | None) -> None:
        if objection:
            self.refusals[objection[0]] += 1
            raise RefusalError(f"devledger: {objection[0]}: {objection[1]}")
