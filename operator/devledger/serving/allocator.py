"""Answers the kubelet's three questions, whichever protocol they arrive by.

The questions are which devices a container should get, which files and variables come with them, and whether the
container may start. The kubelet often hears of a pod before the agent does, so the allocator first waits briefly for a
snapshot that has what it needs. Other modules of this package then decide from that snapshot.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Protocol

from devledger.api.cordon import describe_cordon_note
from devledger.api.core import Pod
from devledger.api.names import is_retest_alias, resolve_retest_alias
from devledger.api.reasons import DegradedReason
from devledger.kubelet.channel import KubeletError
from devledger.kubelet.claim import Claim, Share
from devledger.kubelet.plugin import Grant, RefusalError
from devledger.kubelet.podresources import ListedPod, PodResources
from devledger.ledger.holds import KubeletKey
from devledger.ledger.observations import HandedOut, News, Restarted
from devledger.ledger.offers import Offer
from devledger.ledger.snapshot import NodeSnapshot
from devledger.serving import grants, preferred_allocation, prepare_check, prestart_check
from devledger.serving.prestart_check import Objection
from devledger.sources.host import Host

_WATCH_LAG_SECONDS = 2  # How long after the kubelet the agent may hear of a pod.
_PATIENCE_SECONDS = 10  # How long PreStartContainer may wait. The kubelet gives up after 30.
# How long the preparation of a claim may wait. The kubelet gives up after 45, and after a refusal it does not try
# again for over a minute.
_CLAIM_PATIENCE_SECONDS = 40
_STARTING_SECONDS = 30  # How long after a container was allowed to start its pod's status may not show it running.


class LiveNode(Protocol):
    """What serving needs from the agent's loop, which owns the snapshot."""

    @property
    def snapshot(self) -> NodeSnapshot:
        """The latest snapshot."""

    def tell(self, news: News) -> None:
        """Reports something that the next snapshot must take into account."""

    def catch_up(self) -> NodeSnapshot:
        """Returns a snapshot that includes all news so far, and all that the kubelet has written by now."""

    async def until(self, condition: Callable[[NodeSnapshot], object], seconds: float) -> NodeSnapshot:
        """Returns the first snapshot that meets the condition, or the latest one after so many seconds."""

    async def reconnect(self, seconds: float) -> None:
        """Tries at once to reach an API server that has been unavailable, and waits at most so many seconds."""


def _has_pinned_pod_waiting(node: NodeSnapshot, resource: str) -> bool:
    for reservation in node.list_due_reservations():
        if reservation.resource == resource and reservation.container:
            return True
    return any(preferred_allocation.read_valid_pin(pod) for pod in node.list_pods_awaiting(resource))


def _guess_pod_being_admitted(node: NodeSnapshot, resource: str, listed: Collection[ListedPod] | None) -> Pod | None:
    """Picks, among the pods that wait for the resource, the one that the kubelet is asking about.

    The kubelet admits one pod at a time, and PodResources lists no pod that the kubelet has not come to yet. `listed`
    is None if that API did not answer.
    """
    candidates = node.list_pods_awaiting(resource)
    if listed is not None:
        resources_by_pod = {}
        for listed_pod in listed:
            resources_by_pod[listed_pod.namespace, listed_pod.name] = {name for _container, name in listed_pod.ids}
        candidates = [pod for pod in candidates if (pod.namespace, pod.name) in resources_by_pod]
        without_devices = [pod for pod in candidates if resource not in resources_by_pod[pod.namespace, pod.name]]
        if without_devices:
            candidates = without_devices
    # A pod that has not started is likelier than one that has, and then the oldest is.
    return min(candidates, key=lambda pod: (pod.started_at is not None, pod.created_at), default=None)


class Allocator:
    """`prefer`, `prepare` and `check` serve the device plugins. `check_claim` and `prepare_shares` serve DRA."""

    def __init__(self, node: LiveNode, host: Host, pod_resources: PodResources) -> None:
        self.refusals: Counter[str] = Counter()
        """How often the kubelet was refused, by reason."""
        self._node = node
        self._host = host
        self._pod_resources = pod_resources
        self._allowed_to_start_at: dict[KubeletKey, float] = {}

    async def prefer(self, resource: str, available: list[str], required: list[str], size: int) -> list[str]:
        """Chooses the kubelet IDs for a container."""
        if is_retest_alias(resource):
            return available[:size]  # An alias has only one ID.
        pod = await self._identify_pod_if_pins_matter(resource)
        request = preferred_allocation.build_request(self._node.snapshot, resource, pod, available, required, size)
        return preferred_allocation.prefer(request)

    async def _identify_pod_if_pins_matter(self, resource: str) -> Pod | None:
        """Finds the pod that is being admitted.

        That takes PodResources' List, which has side effects, so it is done only while a pinned pod is expected.
        """
        await self._node.reconnect(_WATCH_LAG_SECONDS)  # The kubelet has heard of this pod, so an outage may be over.
        self._node.catch_up()
        # While the watch of pods is not current, no pod will arrive, so neither wait below would help.
        node = await self._node.until(
            lambda snapshot: snapshot.list_pods_awaiting(resource) or not snapshot.seen.pods.current, _WATCH_LAG_SECONDS
        )
        if not _has_pinned_pod_waiting(node, resource):
            return None
        listed = None
        with suppress(KubeletError):
            listed = await self._pod_resources.list_pods()
        node = await self._node.until(
            lambda snapshot: _guess_pod_being_admitted(snapshot, resource, listed) or not snapshot.seen.pods.current,
            _WATCH_LAG_SECONDS,
        )
        return _guess_pod_being_admitted(node, resource, listed)

    def prepare(self, resource: str, ids: list[str]) -> Grant:
        """Returns the files and variables for the kubelet IDs that the kubelet has settled on."""
        is_for_test = is_retest_alias(resource)  # `check` finds out whether the pod really is a test.
        resource = resolve_retest_alias(resource)
        self._node.tell(HandedOut(resource, tuple(ids)))
        index = self._node.snapshot.index
        if not all((resource, kubelet_id) in index.offers.by_id for kubelet_id in ids):
            # An offer that was withdrawn a moment ago comes back once the ledger learns that it was handed out.
            index = self._node.catch_up().index

        offers = []
        for kubelet_id in ids:
            if (resource, kubelet_id) not in index.offers.by_id:
                raise RefusalError(f"devledger no longer offers {kubelet_id} as {resource}")
            offers.append(index.offers.by_id[resource, kubelet_id])
        for offer in offers:
            # The kubelet may have chosen from a list of devices that is older than a cordon.
            cordon_note = index.rows.cordoned.note(offer.device)
            if cordon_note and not is_for_test:
                message = f"{offer.device.row.id} is {describe_cordon_note(cordon_note)}"
                self._refuse_on_objection((DegradedReason.DEVICE_CORDONED, message))
        return grants.build_grant(self._host, offers, grants.build_variables(offers, memory_mib={}))

    async def check(self, resource: str, ids: list[str]) -> None:
        """Raises RefusalError if a container with these IDs must not start. The kubelet tries it again later."""
        is_for_test = is_retest_alias(resource)
        resource = resolve_retest_alias(resource)
        sorted_ids = tuple(sorted(ids))
        self._node.catch_up()
        node = await self._node.until(
            lambda snapshot: not prestart_check.find_transient_objection(snapshot, resource, sorted_ids),
            _PATIENCE_SECONDS,
        )
        now = time.monotonic()
        for key, allowed_at in list(self._allowed_to_start_at.items()):
            if now - allowed_at >= _STARTING_SECONDS:
                del self._allowed_to_start_at[key]
        objection = prestart_check.find_objection(node, resource, sorted_ids, starting=self._allowed_to_start_at)
        self._refuse_on_objection(objection)
        holds = prestart_check.find_calling_holds(node, resource, sorted_ids)
        if is_for_test and not (holds and all(hold.is_test for hold in holds)):
            self._refuse_on_objection((DegradedReason.DEVICE_CORDONED, "only its test may have a cordoned device"))

        for kubelet_id in sorted_ids:
            self._allowed_to_start_at[resource, kubelet_id] = now
        for hold in holds:
            if DegradedReason.DEVICE_MOVED in hold.assignment.reasons:
                self._node.tell(Restarted(hold.order))

    async def check_claim(self, uid: str) -> tuple[NodeSnapshot, Claim]:
        """Raises RefusalError if the claim must not be prepared. The answer is valid until the caller next awaits."""
        await self._node.reconnect(_WATCH_LAG_SECONDS)
        deadline = time.monotonic() + _CLAIM_PATIENCE_SECONDS
        node = self._node.catch_up()
        while prepare_check.find_transient_objection(node, uid) and time.monotonic() < deadline:
            await self._node.until(
                lambda snapshot: not prepare_check.find_transient_objection(snapshot, uid), deadline - time.monotonic()
            )
            # Another claim on the same device may have been prepared since the snapshot that ended the wait.
            node = self._node.catch_up()
        self._refuse_on_objection(prepare_check.find_objection(node, uid))
        claim = prepare_check.find_live_claim(node, uid)
        assert claim is not None  # An unknown claim is an objection.
        return node, claim

    def prepare_shares(self, offers: Mapping[str, Offer], given: Iterable[Share], named: Iterable[Share]) -> Grant:
        """Returns the files of the `given` shares, with variables that describe the `named` shares.

        `offers` has the devices by their name in the slice. `ledger/portions.py` explains why the two sets differ.
        """
        memory_mib: Counter[str] = Counter()
        for share in named:
            memory_mib[share.device] += share.memory_mib
        given_offers = [offers[share.device] for share in given]
        named_offers = [offers[device_name] for device_name in memory_mib]
        grant = grants.build_grant(self._host, given_offers, grants.build_variables(named_offers, memory_mib))
        return grants.expand_directories(self._host, grant)

    def _refuse_on_objection(self, objection: Objection | None) -> None:
        if objection:
            reason, message = objection
            self.refusals[reason] += 1
            raise RefusalError(f"devledger: {reason}: {message}")
