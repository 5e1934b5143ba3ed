"""Keeps the `PodDirectory`: a few facts about every pod on the node, read straight from the watch's JSON.

A change here does not wake the node loop. The directory is needed only when a reading of the devices' use arrives.
"""

import time

from devledger.api.model import Json
from devledger.kubelet.allocation import is_static
from devledger.ledger.pod_directory import PodDirectory, PodEntry

MIRROR_ANNOTATION = "kubernetes.io/config.mirror"

_MAX_DELETED_PODS = 256
_MAX_STOPPING_SECONDS = 30  # A pod's author chooses its grace period, which must not hide a leftover for long.
_KILLING_SECONDS = 3
_RUNS_KEPT_PER_CONTAINER = 2
_STATUS_LISTS = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
_ADMIN_CAPABILITIES = {"SYS_ADMIN", "CAP_SYS_ADMIN", "ALL"}


class AllPods:
    def __init__(self) -> None:
        self.by_key: dict[str, PodEntry] = {}
        """The pods that exist, by NAMESPACE/NAME."""
        self._deleted: dict[str, PodEntry] = {}
        """By UID, the pods that were deleted last, oldest first. Their processes may outlive them."""
        self._directory: PodDirectory | None = None

    @property
    def directory(self) -> PodDirectory:
        """It stays the same object while no entry changes."""
        if self._directory is None:
            self._directory = PodDirectory([*self._deleted.values(), *self.by_key.values()])
        return self._directory

    def put(self, key: str, obj: Json) -> None:
        previous = self.by_key.get(key)
        if previous and previous.uid != obj["metadata"]["uid"]:
            self.drop(key)
            previous = None
        entry = _parse_entry(obj, previous)
        if entry != previous:
            self.by_key[key] = entry
            self._deleted.pop(entry.uid, None)  # A restore of etcd can bring a pod back.
            self._directory = None

    def drop(self, key: str) -> None:
        entry = self.by_key.pop(key, None)
        if entry is None:
            return
        if not entry.ended:
            seconds = min(entry.grace_seconds, _MAX_STOPPING_SECONDS) + _KILLING_SECONDS
            entry = entry._replace(ended=True, stopping_until=time.monotonic() + seconds)
        self._deleted[entry.uid] = entry
        if len(self._deleted) > _MAX_DELETED_PODS:
            del self._deleted[next(iter(self._deleted))]
        self._directory = None


def _parse_entry(obj: Json, previous: PodEntry | None) -> PodEntry:
    metadata = obj["metadata"]
    spec = obj.get("spec") or {}
    status = obj.get("status") or {}
    owner_kinds = [owner.get("kind") for owner in metadata.get("ownerReferences") or ()]
    mirrored_uid = (metadata.get("annotations") or {}).get(MIRROR_ANNOTATION, "")
    is_mirror = bool(mirrored_uid) and is_static(mirrored_uid)
    return PodEntry(
        uid=metadata["uid"],
        namespace=metadata.get("namespace", "default"),
        name=metadata.get("name", ""),
        mirrored_uid=mirrored_uid if is_mirror else None,
        containers=_list_recent_containers(status, previous),
        ended=status.get("phase") in ("Succeeded", "Failed"),
        grace_seconds=spec.get("terminationGracePeriodSeconds") or 0,
        privileged=_is_privileged(spec),
        of_daemon_set="DaemonSet" in owner_kinds,
    )


def _list_recent_containers(status: Json, previous: PodEntry | None) -> tuple[tuple[str, str], ...]:
    """Earlier IDs are kept, since a process may outlive its container, and an ended pod's status may lose its IDs."""
    containers = list(previous.containers) if previous else []
    for list_name in _STATUS_LISTS:
        for container_status in status.get(list_name) or ():
            container_id = (container_status.get("containerID") or "").rpartition("/")[2]
            name = container_status.get("name", "")
            if not container_id or (container_id, name) in containers:
                continue
            earlier_runs = [container for container in containers if container[1] == name]
            if len(earlier_runs) >= _RUNS_KEPT_PER_CONTAINER:
                containers.remove(earlier_runs[0])
            containers.append((container_id, name))
    return tuple(containers)


def _is_privileged(spec: Json) -> bool:
    for container in (*(spec.get("initContainers") or ()), *(spec.get("containers") or ())):
        context = container.get("securityContext") or {}
        capabilities = (context.get("capabilities") or {}).get("add") or ()
        if context.get("privileged") or _ADMIN_CAPABILITIES.intersection(capabilities):
            return True
    return False
