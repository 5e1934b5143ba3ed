"""Every binding as a digest, and the writes that bring one to what is wanted. It is the store of their watch."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import orjson

from devledger.api import names
from devledger.api.kinds import BindingStatus, Phase
from devledger.api.model import Json, format_time, now
from devledger.cluster import events
from devledger.cluster.client import ApiError, Client
from devledger.cluster.kinds import BINDINGS, PODS
from devledger.cluster.watch import version_of
from devledger.controller import wanted_bindings
from devledger.controller.wanted_bindings import Standing, Wanted

log = logging.getLogger(__name__)

NO_NODE = ""
_WRITERS = 32
_EMPTY_STATUS = {field.alias or name: None for name, field in BindingStatus.model_fields.items()}


@dataclass(slots=True)
class Record:
    uid: str
    version: int
    pod_uid: str
    node: str
    phase: str
    reason: str | None
    pin: str | None
    labels: tuple[str, ...]
    digest: int
    checked_at: float = -1e9
    """When the pod was last asked for, because no assignment spoke for it."""
    shows: int | None = None
    """A hash of the assignments that this version is known to show."""


def _digest(spec: Json, status: Json, labels: Collection[str]) -> int:
    return hash(orjson.dumps((spec, status, sorted(labels)), option=orjson.OPT_SORT_KEYS))


def _interned(text: str | None) -> str | None:
    return text and sys.intern(text)


def _record(obj: Json) -> Record:
    metadata, spec, status = obj["metadata"], obj["spec"], obj["status"]
    labels = tuple(key for key in metadata.get("labels", ()) if key.startswith(names.DEVICE_LABEL_PREFIX))
    return Record(
        uid=metadata["uid"],
        version=version_of(obj),
        pod_uid=spec["podUID"],
        node=sys.intern(spec.get("nodeName", NO_NODE)),
        phase=sys.intern(status["phase"]),
        reason=_interned(status.get("reason")),
        pin=_interned(status.get("pin")),
        labels=labels,
        digest=_digest(spec, status, labels),
    )


class Bindings:
    def __init__(self, client: Client, copied_labels: Sequence[str], changed: Callable[[str], None]) -> None:
        self.records: dict[str, Record] = {}
        self._client = client
        self._copied_labels = copied_labels
        self._changed = changed
        self._by_node: dict[str, set[str]] = {}
        self._writing: set[str] = set()
        self._slots = asyncio.Semaphore(_WRITERS)

    def put(self, key: str, obj: Json) -> None:
        old = self.records.get(key)
        if old is None or old.version < version_of(obj):
            self._replace(key, old, _record(obj))

    def drop(self, key: str, last: Json | None) -> None:
        old = self.records.get(key)
        if old and (last is None or last["metadata"]["uid"] == old.uid):
            self._replace(key, old, None)

    def keys(self) -> Collection[str]:
        return self.records.keys()

    def nodes(self) -> Collection[str]:
        return self._by_node.keys()

    def on_node(self, node: str) -> list[tuple[str, Record]]:
        return [(key, self.records[key]) for key in self._by_node.get(node, ())]

    def _replace(self, key: str, old: Record | None, new: Record | None) -> None:
        if old:
            del self.records[key]
            self._by_node[old.node].discard(key)
            if not self._by_node[old.node]:
                del self._by_node[old.node]
        if new:
            self.records[key] = new
            self._by_node.setdefault(new.node, set()).add(key)
        if key not in self._writing:
            for node in {record.node for record in (old, new) if record}:
                self._changed(node)

    def of_pod(self, key: str, pod_uid: str) -> Record | None:
        record = self.records.get(key)
        return record if record and record.pod_uid == pod_uid else None

    def is_settled(self, wanted: Wanted) -> bool:
        record = self.of_pod(wanted.key, wanted.spec.pod_uid)
        if record is None:
            return False
        # A binding only moves forward, however late some news arrives.
        if wanted.status.phase is Phase.PENDING and record.phase != Phase.PENDING:
            return True
        if record.phase == Phase.RELEASED and wanted.status.phase is not Phase.RELEASED:
            return True
        return record.digest == _digest(wanted.spec.to_json(), wanted.status.to_json(), wanted.labels)

    async def ensure(self, wanted: Wanted) -> bool:
        """False where there is no such pod on that node. An agent's word alone never makes a binding."""
        spec = wanted.spec
        async with self._slots:
            record = self.of_pod(wanted.key, spec.pod_uid)
            labels: Json = dict.fromkeys(wanted.labels, "")
            # A pod's UID and node never change, so a binding that has both was checked when it got them.
            if record is None or record.node != (spec.node_name or NO_NODE):
                pod = await self._pod(wanted.key, spec.pod_uid)
                if pod is None or spec.node_name not in (None, pod["spec"].get("nodeName")):
                    return False
                own = pod["metadata"].get("labels", {})
                labels |= {key: own[key] for key in self._copied_labels if key in own}
            try:
                if not self.is_settled(wanted):
                    await self._write(wanted, labels)
            except ApiError as error:
                if events.namespace_is_going(error):
                    return False
                await self._read_again(wanted.key, error)
                raise
        return True

    async def check_pod(self, key: str, record: Record) -> None:
        """For a binding that no assignment speaks for. Only the pod's own end or deletion changes it."""
        namespace, name = key.split("/")
        async with self._slots:
            pod = await self._pod(key, record.pod_uid)
            try:
                if pod is None:
                    await self._client.delete(BINDINGS, name, namespace, {"uid": record.uid})
                    self.drop(key, {"metadata": {"uid": record.uid}})
                elif pod["status"].get("phase") in ("Succeeded", "Failed"):
                    status = {
                        "phase": Phase.RELEASED,
                        "releasedAt": format_time(now()),
                        "reason": None,
                        "message": None,
                    }
                    patch = {"metadata": {"resourceVersion": str(record.version)}, "status": status}
                    self.put(key, await self._client.patch(BINDINGS, name, patch, namespace))
            except ApiError as error:
                await self._read_again(key, error)
                raise
        record.checked_at = time.monotonic()

    async def _pod(self, key: str, uid: str) -> Json | None:
        namespace, _, name = key.partition("/")
        try:
            pod = await self._client.get(PODS, name, namespace)
        except ApiError as error:
            if error.status != 400:  # A name that no pod can have.
                raise
            return None
        return pod if pod and pod.get("metadata", {}).get("uid") == uid else None

    async def _read_again(self, key: str, error: ApiError) -> None:
        if error.status in (404, 409):
            namespace, _, name = key.partition("/")
            obj = await self._client.get(BINDINGS, name, namespace)
            self._replace(key, self.records.get(key), _record(obj) if obj else None)

    async def _write(self, wanted: Wanted, labels: Json) -> None:
        key, spec, name = wanted.key, wanted.spec, wanted.spec.pod_name
        record = self.records.get(key)
        if record and record.pod_uid != spec.pod_uid:  # Of an earlier pod with this name.
            await self._client.delete(BINDINGS, name, wanted.namespace, {"uid": record.uid})
            record = None
        # Events go first: once the binding is written, nothing would show that one is still owed.
        before = Standing(record.phase, record.reason, record.pin, record.version) if record else Standing()
        for event in wanted_bindings.events(before, wanted.status):
            try:
                await events.post(self._client, events.Subject(PODS, name, spec.pod_uid, wanted.namespace), event)
            except ApiError as error:
                if error.status not in (403, 422):
                    raise
                log.warning("%s: no Event: %s", key, error)  # A tenant's quota or policy must not cost the binding.
        self._writing.add(key)
        try:
            if record:
                metadata: Json = {
                    "resourceVersion": str(record.version),
                    "labels": dict.fromkeys(record.labels) | labels,
                }
                body = {"metadata": metadata, "spec": spec.to_json(), "status": _EMPTY_STATUS | wanted.status.to_json()}
                answer = await self._client.patch(BINDINGS, name, body, wanted.namespace)
            else:
                owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": spec.pod_uid}
                metadata = {"name": name, "labels": labels, "ownerReferences": [owner]}
                body = {"metadata": metadata, "spec": spec.to_json(), "status": wanted.status.to_json()}
                answer = await self._client.create(BINDINGS, body, wanted.namespace)
            self.put(key, answer)
        finally:
            self._writing.discard(key)
