"""Observes which devices the pods' ResourceClaims name, and what the DRA drivers' ResourceSlices say about them.

The node's slices are watched. Claims are not: a pod's claims are fetched until they are allocated, and then remembered.
An "extended claim" is one that the scheduler creates for a plain resource limit. Kubernetes 1.34 frees it only when its
pod is deleted, so it is checked again after the pod has ended. `run` ends when it is cancelled.
"""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from devledger.agent.observers.dra_objects import (
    list_pod_claims,
    parse_foreign_allocations,
    parse_own_claim,
    parse_slice,
)
from devledger.agent.observers.inbox import Inbox
from devledger.api.core import Pod
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import CLAIMS, SLICES
from devledger.cluster.watch import Cache
from devledger.kubelet.allocation import Allocation
from devledger.kubelet.claim import ClaimUse
from devledger.ledger.observations import NodePods
from devledger.ledger.plugin_ids.dra import SliceDevice, group_devices_by_driver
from devledger.runtime.process import wait_and_clear

_RETRY_SECONDS = 1
_FIRST_RECHECK_SECONDS = 2  # If the control plane frees an ended pod's claim at all, it has done so by then.
_RECHECK_PERIOD_SECONDS = 30


class _DriverDevice(NamedTuple):
    driver: str
    kubelet_id: str


class _Recheck(NamedTuple):
    pod: Pod
    due_at: float


def _collect_held_devices(allocations: Iterable[Allocation]) -> set[_DriverDevice]:
    held = set()
    for allocation in allocations:
        for kubelet_id in allocation.ids:
            held.add(_DriverDevice(allocation.resource, kubelet_id))
    return held


def _may_hold_claims(pod: Pod) -> bool:
    """An extended claim can outlive its pod's end. Any other claim is freed then."""
    return bool(pod.extended_claim or (pod.claims and not pod.ended))


class ClaimObserver:
    def __init__(self, inbox: Inbox) -> None:
        self.slices = Cache(parse_slice, self._update_devices)
        self.devices: Mapping[str, Mapping[str, SliceDevice]] = {}
        """By driver and kubelet ID: this node's own devices, and the devices of other pools that its pods hold."""
        self._inbox = inbox
        self._allocations_by_pod: dict[str, list[Allocation]] = {}
        """The devices from other drivers. A pod has an entry once its claims are read."""
        self._admin_allocations_by_pod: dict[str, list[Allocation]] = {}
        """The devices from other drivers to which a pod has only admin access."""
        self._uses_by_pod: dict[str, list[ClaimUse]] = {}
        """The claims on devledger's own devices."""
        self._rechecks: dict[str, _Recheck] = {}
        """By UID, the ended pods whose extended claim may still be allocated."""
        self._remote_devices: dict[_DriverDevice, SliceDevice] = {}
        """The held devices that are in none of this node's slices."""
        self._unread_pods: list[Pod] = []
        self._work_waiting = asyncio.Event()

    @property
    def allocations(self) -> tuple[Allocation, ...]:
        return tuple(chain.from_iterable(self._allocations_by_pod.values()))

    @property
    def admin_allocations(self) -> tuple[Allocation, ...]:
        return tuple(chain.from_iterable(self._admin_allocations_by_pod.values()))

    @property
    def uses(self) -> tuple[ClaimUse, ...]:
        return tuple(chain.from_iterable(self._uses_by_pod.values()))

    def follow_up(self, pods: NodePods) -> None:
        """Forgets what ended and deleted pods held, and schedules reading the claims of new pods."""
        self._allocations_by_pod = {
            uid: allocations for uid, allocations in self._allocations_by_pod.items() if uid in pods.by_uid
        }
        for uid in self._admin_allocations_by_pod.keys() - pods.by_uid.keys():
            del self._admin_allocations_by_pod[uid]
        self._prune_uses(pods)

        live_allocations = [allocation for allocation in self.allocations if not pods.by_uid[allocation.pod_uid].ended]
        held = _collect_held_devices(live_allocations)
        if not held.issuperset(self._remote_devices):
            self._remote_devices = {key: device for key, device in self._remote_devices.items() if key in held}
            self._update_devices()

        self._unread_pods = [
            pod for pod in pods.by_uid.values() if _may_hold_claims(pod) and pod.uid not in self._allocations_by_pod
        ]
        if self._unread_pods:
            self._work_waiting.set()

    def _prune_uses(self, pods: NodePods) -> None:
        """Drops the claims of deleted and ended pods. An ended pod's extended claim stays, and gets a recheck."""
        uses_by_pod: dict[str, list[ClaimUse]] = {}
        rechecks: dict[str, _Recheck] = {}
        for uid, uses in self._uses_by_pod.items():
            pod = pods.by_uid.get(uid)
            if pod is None:
                continue
            extended_claim_name = pod.extended_claim.resource_claim_name if pod.extended_claim else None
            remaining = [use for use in uses if not pod.ended or use.claim.name == extended_claim_name]
            if not remaining:
                continue
            uses_by_pod[uid] = remaining
            if pod.ended:
                rechecks[uid] = self._rechecks.get(uid, _Recheck(pod, time.monotonic() + _FIRST_RECHECK_SECONDS))

        if rechecks.keys() - self._rechecks.keys():
            self._work_waiting.set()
        if uses_by_pod != self._uses_by_pod:
            self._inbox.wake_loop()
        self._uses_by_pod = uses_by_pod
        self._rechecks = rechecks

    async def run(self, client: Client, slices_listed: asyncio.Event) -> None:
        await slices_listed.wait()
        while True:
            timeout = _RETRY_SECONDS if self._unread_pods or self._rechecks else None
            await wait_and_clear(self._work_waiting, timeout)
            try:
                # Claims are read without delay, because one made from a template is deleted when its pod ends.
                unread_pods = [pod for pod in self._unread_pods if pod.uid not in self._allocations_by_pod]
                for pod in unread_pods:
                    await self._read_claims(client, pod)
                due_pods = [recheck.pod for recheck in self._rechecks.values() if recheck.due_at <= time.monotonic()]
                for pod in due_pods:
                    await self._recheck_extended_claim(client, pod)
                self._inbox.report_source("dra", None)
            except ApiError as error:
                self._inbox.report_source("dra", str(error))
                await asyncio.sleep(_RETRY_SECONDS)

    async def _recheck_extended_claim(self, client: Client, pod: Pod) -> None:
        for use in self._uses_by_pod.get(pod.uid, ()):
            claim = await client.get(CLAIMS, use.claim.name, pod.namespace) or {}
            still_allocated = parse_own_claim(claim) is not None
            if pod.uid in self._rechecks:  # The pod may have been deleted during the request.
                self._uses_by_pod[pod.uid] = [replace(use, outlives_pod=True)] if still_allocated else []
                self._rechecks[pod.uid] = _Recheck(pod, time.monotonic() + _RECHECK_PERIOD_SECONDS)
                self._inbox.wake_loop()

    async def _read_claims(self, client: Client, pod: Pod) -> None:
        """Reads all claims of a pod. If one is not created or allocated yet, the pod stays unread for a retry."""
        allocations: list[Allocation] = []
        admin_allocations: list[Allocation] = []
        uses: list[ClaimUse] = []
        has_started = pod.ended or any(status.container_id for status in pod.all_statuses)
        for claim_name, users in list_pod_claims(pod):
            if claim_name is None:
                return
            claim = await client.get(CLAIMS, claim_name, pod.namespace) or {}
            foreign_allocations = list(parse_foreign_allocations(pod, claim_name, users, claim))
            admin_access = list(parse_foreign_allocations(pod, claim_name, users, claim, admin=True))
            own_claim = parse_own_claim(claim)
            # A claim that names no device even after the pod's start has none, or belongs to an older DRA API.
            if not (foreign_allocations or admin_access or own_claim or has_started):
                return
            allocations.extend(foreign_allocations)
            admin_allocations.extend(admin_access)
            if own_claim:
                uses.append(ClaimUse(pod.uid, own_claim, users, pod_started_first=has_started))

        remote_devices = await self._fetch_remote_devices(client, allocations)
        self._remote_devices.update(remote_devices)
        self.put(pod.uid, allocations, uses, admin_allocations)

    async def _fetch_remote_devices(
        self, client: Client, allocations: list[Allocation]
    ) -> dict[_DriverDevice, SliceDevice]:
        """Looks for the held devices that this node's slices lack among all slices of their drivers."""
        held = _collect_held_devices(allocations)
        unknown = {device for device in held if device.kubelet_id not in self.devices.get(device.driver, ())}
        remote_devices = {}
        for driver in {device.driver for device in unknown}:
            slices = [parse_slice(obj) async for obj in client.items(SLICES, fields=f"spec.driver={driver}")]
            for kubelet_id, device in group_devices_by_driver(slices).get(driver, {}).items():
                key = _DriverDevice(driver, kubelet_id)
                if key in unknown:
                    remote_devices[key] = device
        return remote_devices

    def put(
        self,
        pod_uid: str,
        allocations: list[Allocation],
        uses: list[ClaimUse],
        admin_allocations: Sequence[Allocation] = (),
    ) -> None:
        """Records what a pod's claims hold."""
        self._allocations_by_pod[pod_uid] = allocations
        if admin_allocations:
            self._admin_allocations_by_pod[pod_uid] = list(admin_allocations)
        if uses:
            self._uses_by_pod[pod_uid] = uses
        self._update_devices()

    def _update_devices(self, *_: object) -> None:
        devices = group_devices_by_driver(self.slices.items.values())
        for key, device in list(self._remote_devices.items()):
            if key.kubelet_id in devices.get(key.driver, ()):
                del self._remote_devices[key]  # It is this node's own, and was fetched before the watch had it.
            else:
                devices.setdefault(key.driver, {})[key.kubelet_id] = device
        self.devices = devices
        self._inbox.wake_loop()
