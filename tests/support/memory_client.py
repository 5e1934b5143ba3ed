"""An API server in memory, behind the interface of `devledger.cluster.client.Client`.

It keeps what the shells of the operator and the archive rely on: resource versions, conflicts, generations, the status
subresource, merge patches, selectors and watches. It has no schemas, admission, `managedFields` or garbage
collection, and it lists in one page.
`tests/cluster/test_memory_client.py` holds it to the behaviour of the real server.
"""

import asyncio
import copy
import uuid
from collections import Counter
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from devledger.api.model import format_time
from devledger.cluster import kinds
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, ConflictError, InvalidError, NotFoundError, NotLeaderError
from devledger.runtime.clock import Clock

_WITH_STATUS_SUBRESOURCE = {kinds.INVENTORIES, kinds.PROFILES, kinds.CORDONS, kinds.HANDLERS, kinds.NODES, kinds.PODS}
_CREATED_VERBS = ("create", "evict")


class Write(NamedTuple):
    verb: str
    plural: str
    name: str


class _Event(NamedTuple):
    kind: kinds.Kind
    before: dict | None
    after: dict | None
    version: int


def merge_patch(target, patch):
    """Applies a JSON merge patch, in which a null removes a field."""
    if not isinstance(patch, dict):
        return copy.deepcopy(patch)
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_patch(merged.get(key), value)
    return merged


def _field(obj, path):
    for key in path.split("."):
        obj = obj.get(key) if isinstance(obj, dict) else None
    return obj or ""


def _term_holds(term, read):
    """Evaluates one term of a selector: `KEY=VALUE`, `KEY!=VALUE`, `KEY` or `!KEY`."""
    if "!=" in term:
        key, value = term.split("!=")
        return read(key) != value
    if "=" in term:
        key, value = term.split("=")
        return read(key) == value
    if term.startswith("!"):
        return read(term[1:]) is None
    return read(term) is not None


def _selected(obj, namespace, fields, labels):
    if obj is None or namespace not in (None, obj["metadata"].get("namespace")):
        return False
    field_terms = fields.split(",") if fields else []
    label_terms = labels.split(",") if labels else []
    has_fields = all(_term_holds(term, lambda path: _field(obj, path)) for term in field_terms)
    return has_fields and all(_term_holds(term, obj["metadata"].get("labels", {}).get) for term in label_terms)


def _without(obj, *keys):
    return {key: value for key, value in obj.items() if key not in keys}


class MemoryClient(Client):
    def __init__(self, clock=None):
        self.namespace = "default"
        self.requests = Counter()
        self.writes = []
        """The writes that the client was asked for and did not refuse, in order."""
        self._may_write = lambda: True
        self.server_version = (1, 34)
        self._clock = clock or Clock()
        self._objects = {}
        self._events = []
        self._watchers = []
        self._failures = {}

    # What a test does, as another writer or as the server would.

    def put(self, kind, obj):
        """Stores the object with its status, and does not count that among `writes`."""
        metadata = obj["metadata"]
        before = self.stored(kind, metadata["name"], metadata.get("namespace"))
        return self._store(kind, before, obj)

    def remove(self, kind, name, namespace=None):
        before = self._objects.pop((kind, namespace, name))
        self._announce(kind, before, None)

    def stored(self, kind, name, namespace=None):
        return copy.deepcopy(self._objects.get((kind, namespace, name)))

    def every(self, kind):
        return [copy.deepcopy(obj) for (its_kind, _, _), obj in self._objects.items() if its_kind == kind]

    def fail(self, verb, kind, error, times=1):
        """Makes the next requests of that verb and kind raise the error."""
        self._failures.setdefault((verb, kind), []).extend([error] * times)

    # The client's interface.

    async def get(self, kind, name, namespace=None):
        with suppress(NotFoundError):
            async with self._serving("get", kind):
                return self._existing(kind, name, namespace)
        return None

    async def pages(self, kind, namespace=None, fields=None, labels=None, *, metadata_only=False, **_):
        async with self._serving("list", kind):
            items = [obj for obj in self.every(kind) if _selected(obj, namespace, fields, labels)]
        items.sort(key=lambda obj: (obj["metadata"].get("namespace", ""), obj["metadata"]["name"]))
        if metadata_only:
            items = [{"metadata": obj["metadata"]} for obj in items]
        yield {"metadata": {"resourceVersion": str(len(self._events))}, "items": items}

    async def create(self, kind, body, namespace=None, *, dry_run=False):
        async with self._serving("create", kind):
            body = merge_patch({}, body)
            metadata = body["metadata"]
            if namespace:
                metadata["namespace"] = namespace
            if "name" not in metadata:
                metadata["name"] = metadata["generateName"] + uuid.uuid4().hex[:5]
            if self.stored(kind, metadata["name"], metadata.get("namespace")):
                raise ConflictError(f'{kind.plural} "{metadata["name"]}" already exists')
            if kind == kinds.PODS:
                body["status"] = {"phase": "Pending"}
            elif kind in _WITH_STATUS_SUBRESOURCE and kind != kinds.NODES:  # A kubelet registers with its status.
                body = _without(body, "status")
            if dry_run:
                return body
            self.writes.append(Write("create", kind.plural, metadata["name"]))
            return self._store(kind, None, body)

    async def replace(self, kind, body):
        async with self._serving("update", kind):
            before = self._existing(kind, body["metadata"]["name"], body["metadata"].get("namespace"))
            self._check_preconditions(before, body["metadata"])
            return self._update("update", kind, before, merge_patch({}, body), None)

    async def patch(self, kind, name, body, namespace=None, *, subresource=None):
        async with self._serving("patch", kind):
            before = self._existing(kind, name, namespace)
            after = merge_patch(before, body)
            self._check_preconditions(before, _without(after["metadata"], "uid"))
            # In a patch a UID is no precondition, only a field that cannot change. The status subresource of a custom
            # resource discards all metadata before it would notice.
            ignores_uid = subresource == "status" and kind.api_version != "v1"
            if after["metadata"]["uid"] != before["metadata"]["uid"] and not ignores_uid:
                raise InvalidError(f"{name}: metadata.uid: field is immutable")
            return self._update("patch", kind, before, after, subresource)

    async def delete(self, kind, name, namespace=None, preconditions=None, *, grace_seconds=None):
        with suppress(NotFoundError):
            async with self._serving("delete", kind):
                self._check_preconditions(self._existing(kind, name, namespace), preconditions or {})
                self.writes.append(Write("delete", kind.plural, name))
                self.remove(kind, name, namespace)

    async def evict(self, pods, name, namespace, uid, *, dry_run=False):
        async with self._serving("try-evict" if dry_run else "evict", pods):
            self._check_preconditions(self._existing(pods, name, namespace), {"uid": uid})
            if dry_run:
                return
            self.writes.append(Write("evict", pods.plural, name))
            self.remove(pods, name, namespace)

    async def read_server_version(self):
        return self.server_version

    async def read_server_time(self):
        return self._clock.now()

    async def watch(self, kind, since, fields, idle_timeout, labels=None, namespace=None):
        async with self._serving("watch", kind):
            queue = asyncio.Queue()
        for event in self._events[int(since) :]:
            queue.put_nowait(event)
        self._watchers.append(queue)
        try:
            yield "BOOKMARK", {"metadata": {"resourceVersion": since}}
            while True:
                event = await queue.get()
                if event.kind != kind:
                    continue
                was_selected = _selected(event.before, namespace, fields, labels)
                if _selected(event.after, namespace, fields, labels):
                    yield "MODIFIED" if was_selected else "ADDED", copy.deepcopy(event.after)
                elif was_selected:
                    yield "DELETED", merge_patch(event.before, {"metadata": {"resourceVersion": str(event.version)}})
        finally:
            self._watchers.remove(queue)

    @asynccontextmanager
    async def _serving(self, verb, kind):
        """Applies the fence and the test's failures to one request, and counts it as the real client does."""
        if verb not in ("get", "list", "watch") and not self._may_write():
            raise NotLeaderError("this replica is not the leader")
        await asyncio.sleep(0)  # A real request lets other tasks run too.
        try:
            if failures := self._failures.get((verb, kind)):
                raise failures.pop(0)
            yield
        except ApiError as error:
            self.requests[verb, kind.plural, error.status] += 1
            raise
        self.requests[verb, kind.plural, 201 if verb in _CREATED_VERBS else 200] += 1

    def _existing(self, kind, name, namespace):
        if obj := self.stored(kind, name, namespace):
            return obj
        raise NotFoundError(f'{kind.plural} "{name}" not found')

    def _check_preconditions(self, obj, wanted):
        for key in ("uid", "resourceVersion"):
            if wanted.get(key) and wanted[key] != obj["metadata"][key]:
                raise ConflictError(f"{obj['metadata']['name']} has another {key}")

    def _update(self, verb, kind, before, after, subresource):
        if kind in _WITH_STATUS_SUBRESOURCE:
            rest, status_source = (before, after) if subresource == "status" else (after, before)
            after = _without(rest, "status")
            if "status" in status_source:
                after["status"] = status_source["status"]
        self.writes.append(Write(verb, kind.plural, before["metadata"]["name"]))
        return self._store(kind, before, after)

    def _store(self, kind, before, obj):
        after = {"apiVersion": kind.api_version, "kind": kind.kind} | copy.deepcopy(obj)
        metadata = after["metadata"]
        for key in ("labels", "annotations"):
            if not metadata.get(key):
                metadata.pop(key, None)
        if before is None:
            metadata.setdefault("uid", str(uuid.uuid4()))
            metadata.setdefault("creationTimestamp", format_time(self._clock.now()))
            metadata.setdefault("generation", 1)
        else:
            for key in ("uid", "creationTimestamp", "generation", "resourceVersion"):
                metadata[key] = before["metadata"][key]
            if after == before:
                return after
            uncounted = ("metadata", "status") if kind in _WITH_STATUS_SUBRESOURCE else ("metadata",)
            if _without(after, *uncounted) != _without(before, *uncounted):
                metadata["generation"] += 1
        metadata["resourceVersion"] = str(len(self._events) + 1)
        self._objects[kind, metadata.get("namespace"), metadata["name"]] = after
        self._announce(kind, before, after)
        return copy.deepcopy(after)

    def _announce(self, kind, before, after):
        event = _Event(kind, before, after, len(self._events) + 1)
        self._events.append(event)
        for queue in self._watchers:
            queue.put_nowait(event)
