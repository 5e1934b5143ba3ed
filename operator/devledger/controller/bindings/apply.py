"""The writes that bring one binding to what is wanted."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from devledger.api.core import Pod
from devledger.api.kinds import BindingStatus, Phase
from devledger.api.model import Json, now
from devledger.cluster import events
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, NamespaceTerminatingError
from devledger.cluster.kinds import BINDINGS, PODS
from devledger.controller.bindings import plan
from devledger.controller.bindings.digests import BindingDigest, BindingDigests
from devledger.controller.bindings.plan import Step, Wanted

log = logging.getLogger(__name__)

_WRITERS = 32
_EMPTY_STATUS = {field.alias or name: None for name, field in BindingStatus.model_fields.items()}


def _owned_by(pod: str, uid: str) -> Json:
    return {"ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": pod, "uid": uid}]}


def _has_ended(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


class BindingWriter:
    def __init__(self, client: Client, digests: BindingDigests) -> None:
        self._client = client
        self._digests = digests
        self._slots = asyncio.Semaphore(_WRITERS)

    async def ensure(self, wanted: Wanted) -> bool:
        """False where there is no such pod on that node. An agent's word alone never makes a binding."""
        key, spec = wanted.key, wanted.spec
        try:
            async with self._turn(key):
                step, pod = plan.step(self._digests.items.get(key), wanted), None
                if step is Step.ASK_POD:
                    pod = await self._pod(key, spec.pod_uid)
                    if pod is None or spec.node_name not in (None, pod["spec"].get("nodeName")):
                        return False
                has = self._digests.of_pod(key, spec.pod_uid)
                if pod and has and plan.is_late(has, wanted, pod_ended=_has_ended(pod)):
                    await self._follow(key, has, pod)
                elif step is not Step.NONE:
                    await self._write(wanted, pod["metadata"].get("labels", {}) if pod else {})
        except ApiError as error:
            if isinstance(error, NamespaceTerminatingError):
                return False
            raise
        return True

    async def check_pod(self, key: str) -> None:
        """For a binding that no assignment speaks for. Only the pod's own end or deletion changes its status."""
        async with self._turn(key):
            if has := self._digests.items.get(key):
                await self._follow(key, has, await self._pod(key, has.pod_uid))
                has.checked_at = time.monotonic()

    @asynccontextmanager
    async def _turn(self, key: str) -> AsyncIterator[None]:
        async with self._slots:
            if (has := self._digests.items.get(key)) and has.doubted:
                await self._read_again(key)
            try:
                yield
            except ApiError as error:
                if error.status in (404, 409):
                    await self._read_again(key)
                raise

    async def _read_again(self, key: str) -> None:
        namespace, _, name = key.partition("/")
        before = self._digests.items.get(key)
        obj = await self._client.get(BINDINGS, name, namespace)
        if self._digests.items.get(key) is before:  # Otherwise the watch has been quicker.
            self._digests.replace(key, obj)

    async def _pod(self, key: str, uid: str) -> Json | None:
        namespace, _, name = key.partition("/")
        try:
            pod = await self._client.get(PODS, name, namespace)
        except ApiError as error:
            if error.status != 400:  # A name that no pod can have.
                raise
            return None
        return pod if pod and pod.get("metadata", {}).get("uid") == uid else None

    async def _follow(self, key: str, has: BindingDigest, pod: Json | None) -> None:
        namespace, _, name = key.partition("/")
        if pod is None:
            await self._client.delete(BINDINGS, name, namespace, {"uid": has.uid})
            self._digests.drop(key, {"metadata": {"uid": has.uid}})
            return
        ends = _has_ended(pod) and has.phase != Phase.RELEASED
        if ends or not has.owned:
            metadata = {"resourceVersion": str(has.version), **_owned_by(name, has.pod_uid)}
            patch = {"metadata": metadata, "status": plan.release(Pod.model_validate(pod), now()) if ends else {}}
            self._digests.put(key, await self._client.patch(BINDINGS, name, patch, namespace))

    async def _write(self, wanted: Wanted, pod_labels: Json) -> None:
        key, spec, name = wanted.key, wanted.spec, wanted.spec.pod_name
        has = self._digests.items.get(key)
        if has and has.pod_uid != spec.pod_uid:  # Of an earlier pod with this name.
            await self._client.delete(BINDINGS, name, wanted.namespace, {"uid": has.uid})
            has = None
        # Events go first: once the binding is written, nothing would show that one is still owed.
        for event in plan.events(has or BindingDigest(), wanted.status):
            try:
                await events.post(self._client, events.Subject(PODS, name, spec.pod_uid, wanted.namespace), event)
            except ApiError as error:
                if error.status not in (403, 422):
                    raise
                log.warning("%s: no Event: %s", key, error)  # A tenant's quota or policy must not cost the binding.
        copied = {label: pod_labels[label] for label in self._digests.copied_labels if label in pod_labels}
        labels = dict.fromkeys(wanted.labels, "") | copied
        metadata: Json = {"name": name, "labels": labels, **_owned_by(name, spec.pod_uid)}
        body = {"metadata": metadata, "spec": spec.to_json(), "status": wanted.status.to_json()}
        self._digests.writing.add(key)
        try:
            if has:
                metadata |= {"resourceVersion": str(has.version), "labels": dict.fromkeys(has.labels) | labels}
                body["status"] = _EMPTY_STATUS | body["status"]
                answer = await self._client.patch(BINDINGS, name, body, wanted.namespace)
                has.relabelled = False  # The version stays where there was nothing to mend.
            else:
                answer = await self._client.create(BINDINGS, body, wanted.namespace)
            self._digests.put(key, answer)
        finally:
            self._digests.writing.discard(key)
        if spec.node_name and wanted.status.phase is Phase.DEGRADED and not (has and has.node):
            self._digests.changed(spec.node_name)  # Only now is the pod known to be there, and may be evicted.
