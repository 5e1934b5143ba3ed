"""Writes one binding.

An agent could name any pod in its report, so a binding is created only after the pod has been fetched, and its UID and
node have been found to match. Every update names the version that it builds on. After a conflict the binding is fetched
again, so that the caller's retry starts from the truth.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from devledger.api.core import Pod
from devledger.api.kinds import BindingStatus, Phase
from devledger.api.model import Json
from devledger.cluster import events
from devledger.cluster.client import Client
from devledger.cluster.errors import (
    BadRequestError,
    ConflictError,
    ForbiddenError,
    InvalidError,
    NamespaceTerminatingError,
    NotFoundError,
)
from devledger.cluster.kinds import BINDINGS, PODS
from devledger.controller.bindings import plan
from devledger.controller.bindings.digests import BindingDigest, BindingDigests
from devledger.controller.bindings.plan import DesiredBinding, Step
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

_MAX_CONCURRENT_WRITES = 32
_NULL_STATUS = {field.alias or name: None for name, field in BindingStatus.model_fields.items()}
"""A null for every field of the status. In a merge patch, it removes the fields that the new status does not set."""


def _build_owner_references(pod_name: str, pod_uid: str) -> list[Json]:
    """Makes the pod the binding's owner, so that Kubernetes deletes the binding with it."""
    return [{"apiVersion": "v1", "kind": "Pod", "name": pod_name, "uid": pod_uid}]


def _has_ended(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def _is_on_expected_node(pod: Json, desired: DesiredBinding) -> bool:
    """A `Pending` binding names no node, and so fits a pod anywhere."""
    return desired.spec.node_name is None or desired.spec.node_name == pod["spec"].get("nodeName")


class BindingWriter:
    def __init__(self, client: Client, digests: BindingDigests, clock: Clock = SYSTEM_CLOCK) -> None:
        self._client = client
        self._clock = clock
        self._digests = digests
        self._write_slots = asyncio.Semaphore(_MAX_CONCURRENT_WRITES)

    async def ensure(self, desired: DesiredBinding) -> bool:
        """Brings a binding to the desired state.

        Returns False if there is no such pod on that node, or if its namespace is being deleted.
        """
        try:
            async with self._working_on(desired.key):
                return await self._ensure(desired)
        except NamespaceTerminatingError:
            return False

    async def check_pod(self, key: str) -> None:
        """Updates a binding from its pod alone. This is for a binding on which no agent reports."""
        async with self._working_on(key):
            current = self._digests.items.get(key)
            if current:
                pod = await self._fetch_pod(key, current.pod_uid)
                await self._sync_with_pod(key, current, pod)
                current.pod_checked_at = self._clock.monotonic()

    async def _ensure(self, desired: DesiredBinding) -> bool:
        key = desired.key
        step = plan.choose_step(self._digests.items.get(key), desired)
        if step is Step.NONE:
            return True
        if step is Step.WRITE:
            await self._write(desired, pod_labels={})  # The merge patch leaves the copied labels as they are.
            return True

        pod = await self._fetch_pod(key, desired.spec.pod_uid)
        if pod is None or not _is_on_expected_node(pod, desired):
            return False
        current = self._digests.get_for_pod(key, desired.spec.pod_uid)
        if current and plan.would_move_backwards(current, desired, pod_ended=_has_ended(pod)):
            await self._sync_with_pod(key, current, pod)
        else:
            await self._write(desired, pod["metadata"].get("labels", {}))
        return True

    @asynccontextmanager
    async def _working_on(self, key: str) -> AsyncIterator[None]:
        """Takes a write slot. Fetches the binding first if its digest is stale, and afterwards if it proves to be."""
        async with self._write_slots:
            current = self._digests.items.get(key)
            if current and current.stale:
                await self._refresh_digest(key)
            try:
                yield
            except (NotFoundError, ConflictError):
                await self._refresh_digest(key)
                raise

    async def _refresh_digest(self, key: str) -> None:
        namespace, _, name = key.partition("/")
        digest_before = self._digests.items.get(key)
        binding = await self._client.get(BINDINGS, name, namespace)
        if self._digests.items.get(key) is digest_before:  # Otherwise the watch has delivered a version meanwhile.
            self._digests.overwrite(key, binding)

    async def _fetch_pod(self, key: str, uid: str) -> Json | None:
        """Returns the pod, or None if no pod has both this name and this UID."""
        namespace, _, name = key.partition("/")
        try:
            pod = await self._client.get(PODS, name, namespace)
        except BadRequestError:  # The agent has reported a name that no pod can have.
            return None
        if pod and pod.get("metadata", {}).get("uid") == uid:
            return pod
        return None

    async def _sync_with_pod(self, key: str, current: BindingDigest, pod: Json | None) -> None:
        """Deletes the binding if its pod is gone, releases it if the pod has ended, and restores a removed owner."""
        namespace, _, name = key.partition("/")
        if pod is None:
            await self._client.delete(BINDINGS, name, namespace, {"uid": current.uid})
            self._digests.drop(key, {"metadata": {"uid": current.uid}})
            return
        must_release = _has_ended(pod) and current.phase != Phase.RELEASED
        if not must_release and current.owned_by_pod:
            return
        metadata = {
            "resourceVersion": str(current.version),
            "ownerReferences": _build_owner_references(name, current.pod_uid),
        }
        status = plan.build_release_patch(Pod.model_validate(pod), self._clock.now()) if must_release else {}
        patched = await self._client.patch(BINDINGS, name, {"metadata": metadata, "status": status}, namespace)
        self._digests.put(key, patched)

    async def _write(self, desired: DesiredBinding, pod_labels: Json) -> None:
        key = desired.key
        current = self._digests.items.get(key)
        if current and current.pod_uid != desired.spec.pod_uid:  # It belongs to an earlier pod with this name.
            await self._client.delete(BINDINGS, desired.spec.pod_name, desired.namespace, {"uid": current.uid})
            current = None
        # The Events come first. Once the binding is written, nothing would show that one is still due.
        await self._post_events(current or BindingDigest(), desired)

        body = self._build_body(desired, pod_labels)
        self._digests.keys_being_written.add(key)
        try:
            if current:
                written = await self._update(current, desired, body)
            else:
                written = await self._client.create(BINDINGS, body, desired.namespace)
            self._digests.put(key, written)
        finally:
            self._digests.keys_being_written.discard(key)

        had_node = current is not None and bool(current.node_name)
        if desired.spec.node_name and desired.status.phase is Phase.DEGRADED and not had_node:
            # A pod may be evicted only once a binding confirms its node, so the reactions must look again.
            self._digests.on_change(desired.spec.node_name)

    async def _post_events(self, before: BindingDigest, desired: DesiredBinding) -> None:
        for event in plan.build_events(before, desired.status):
            pod = events.Subject(PODS, desired.spec.pod_name, desired.spec.pod_uid, desired.namespace)
            try:
                await events.post(self._client, pod, event)
            except (ForbiddenError, InvalidError) as error:  # A tenant's quota or policy must not block the binding.
                log.warning("cannot post an Event for the pod %s: %s", desired.key, error)

    def _build_body(self, desired: DesiredBinding, pod_labels: Json) -> Json:
        labels = dict.fromkeys(desired.device_labels, "")
        for label in self._digests.copied_labels:
            if label in pod_labels:
                labels[label] = pod_labels[label]
        spec = desired.spec
        owners = _build_owner_references(spec.pod_name, spec.pod_uid)
        return {
            "metadata": {"name": spec.pod_name, "labels": labels, "ownerReferences": owners},
            "spec": spec.to_json(),
            "status": desired.status.to_json(),
        }

    async def _update(self, current: BindingDigest, desired: DesiredBinding, body: Json) -> Json:
        """Sends the body as a merge patch, with a null for each device label and status field that must go."""
        metadata = body["metadata"]
        metadata["resourceVersion"] = str(current.version)
        metadata["labels"] = dict.fromkeys(current.device_labels) | metadata["labels"]
        body["status"] = _NULL_STATUS | body["status"]
        patched = await self._client.patch(BINDINGS, desired.spec.pod_name, body, desired.namespace)
        # A patch that changes nothing keeps the version, and with it this digest, so the flag is cleared here.
        current.copied_labels_edited = False
        return patched
