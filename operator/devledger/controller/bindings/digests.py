"""The cache of every DeviceBinding, each reduced to a small digest.

As pydantic models, 40,000 bindings would take more memory than the rest of the operator. A digest has a few fields and
a hash of the content, which is enough to decide whether the binding must be written.
"""

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import orjson

from devledger.api import names
from devledger.api.model import Json
from devledger.cluster.watch import version_of

NO_NODE = ""
"""The node name of a `Pending` binding, whose pinned pod has not been placed yet."""

_LONG_AGO = -1e9
"""A monotonic time that stands for "never". Zero would not do, since it may be only moments ago."""


@dataclass(slots=True)
class BindingDigest:
    """What the operator remembers of one version of a binding. The defaults stand for one that does not exist yet."""

    phase: str | None = None
    reason: str | None = None
    pin: str | None = None
    version: int = 0
    uid: str = ""
    pod_uid: str = ""
    node_name: str = NO_NODE
    content_hash: int = 0
    """The hash of the spec and the status."""
    device_labels: tuple[str, ...] = ()
    """The keys of the labels by which users select the bindings of a device."""
    copied_labels_hash: int = 0
    """The hash of the labels that are copied from the pod."""
    owned_by_pod: bool = True
    copied_labels_edited: bool = False
    """Whether somebody other than the operator has changed the copied labels."""
    stale: bool = False
    """Whether the watch has since delivered an older version, so that the binding must be fetched again.

    Either the watch lags behind one of the operator's writes, or the server has been restored from a backup.
    """
    error_keys: tuple[str, ...] = ()
    """The result of `identify_error` for each of the binding's errors. Each of them has had its Event."""
    is_disturbed: bool = False
    """Whether the binding has `disturbedSince`, for which the pod has had its Event."""
    pod_checked_at: float = _LONG_AGO
    """When the pod was last fetched to see whether it has ended, in monotonic seconds."""
    assignments_hash: int | None = None
    """The hash of the assignments that this version is known to reflect."""


def hash_content(spec: Json, status: Json) -> int:
    return hash(orjson.dumps((spec, status), option=orjson.OPT_SORT_KEYS))


def identify_error(error: Json) -> str:
    """Returns what tells an entry of a binding's `errors` from the others. A repeat of the error does not change it."""
    return "/".join(error.get(field, "") for field in ("device", "code", "cause", "process"))


def _intern(text: str | None) -> str | None:
    """Makes all digests share one copy of a string that many of them have."""
    return sys.intern(text) if text else text


class BindingDigests:
    """The store that the watch on bindings fills. A key is `NAMESPACE/NAME`."""

    def __init__(self, copied_labels: Sequence[str], on_change: Callable[[str], None]) -> None:
        """`on_change` is called with the name of each node that must be reconciled."""
        self.items: dict[str, BindingDigest] = {}
        self.copied_labels = copied_labels
        """The keys of the pod labels that are copied to a binding."""
        self.keys_being_written: set[str] = set()
        """The bindings that the operator is writing. Their next version is its own, so it causes no reconcile."""
        self.on_change = on_change
        self._keys_by_node: dict[str, set[str]] = {}

    def put(self, key: str, obj: Json) -> None:
        """Stores a newer version of a binding. An older version only marks the cached one as stale."""
        cached = self.items.get(key)
        version = version_of(obj)
        if cached is None or cached.version < version:
            self.overwrite(key, obj)
        elif cached.version > version:
            cached.stale = True
            cached.assignments_hash = None
            self.on_change(cached.node_name)

    def drop(self, key: str, last: Json | None) -> None:
        """Forgets a binding, unless the deletion was that of an earlier binding with the same name."""
        cached = self.items.get(key)
        if cached and (last is None or last["metadata"]["uid"] == cached.uid):
            self.overwrite(key, None)

    def keys(self) -> Collection[str]:
        return self.items.keys()

    def node_names(self) -> Collection[str]:
        """Returns the nodes that have bindings. `NO_NODE` is among them if a binding has no node."""
        return self._keys_by_node.keys()

    def on_node(self, node_name: str) -> list[tuple[str, BindingDigest]]:
        """Returns the key and the digest of each binding on the node."""
        return [(key, self.items[key]) for key in self._keys_by_node.get(node_name, ())]

    def get_for_pod(self, key: str, pod_uid: str) -> BindingDigest | None:
        """Returns the binding, unless it belongs to another pod of the same name."""
        digest = self.items.get(key)
        return digest if digest and digest.pod_uid == pod_uid else None

    def overwrite(self, key: str, obj: Json | None) -> None:
        """Stores the binding whatever its version, or forgets it if `obj` is None."""
        new = self._build_digest(obj) if obj else None
        old = self.items.pop(key, None)
        affected_nodes = set()
        if old:
            affected_nodes.add(old.node_name)
            self._keys_by_node[old.node_name].discard(key)
            if not self._keys_by_node[old.node_name]:
                del self._keys_by_node[old.node_name]
        if new:
            affected_nodes.add(new.node_name)
            self.items[key] = new
            self._keys_by_node.setdefault(new.node_name, set()).add(key)
        if key in self.keys_being_written:
            return
        if old and new and old.uid == new.uid:
            new.copied_labels_edited = old.copied_labels_edited or old.copied_labels_hash != new.copied_labels_hash
        for node_name in affected_nodes:
            self.on_change(node_name)

    def _build_digest(self, binding: Json) -> BindingDigest:
        """Tolerates a binding from which somebody has removed parts. They are restored like any other difference."""
        metadata = binding["metadata"]
        spec = binding.get("spec", {})
        status = binding.get("status", {})
        labels = metadata.get("labels", {})
        pod_uid = spec.get("podUID", "")
        owner_uids = [owner["uid"] for owner in metadata.get("ownerReferences", ())]
        device_labels = [key for key in labels if key.startswith(names.DEVICE_LABEL_PREFIX)]
        copied_values = [labels.get(key) for key in self.copied_labels]
        return BindingDigest(
            phase=_intern(status.get("phase")),
            reason=_intern(status.get("reason")),
            pin=_intern(status.get("pin")),
            version=version_of(binding),
            uid=metadata["uid"],
            pod_uid=pod_uid,
            node_name=sys.intern(spec.get("nodeName", NO_NODE)),
            content_hash=hash_content(spec, status),
            device_labels=tuple(device_labels),
            copied_labels_hash=hash(tuple(copied_values)),
            owned_by_pod=pod_uid in owner_uids,
            error_keys=tuple(identify_error(error) for error in status.get("errors", ())),
            is_disturbed="disturbedSince" in status,
        )
