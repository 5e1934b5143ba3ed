"""The little that the agent knows of every pod on its node, also of those that ask for no device.

It is just enough to tell which pod a process belongs to.
"""

from collections.abc import Iterable
from typing import NamedTuple


class PodEntry(NamedTuple):
    uid: str
    namespace: str
    name: str
    mirrored_uid: str | None = None
    """For a mirror pod, the kubelet's UID of its static pod, which is in the paths of that pod's cgroups."""
    containers: tuple[tuple[str, str], ...] = ()
    """The ID and the name of each of its recent containers. An ID is without the runtime's prefix."""
    ended: bool = False
    """Whether it has finished or has been deleted."""
    stopping_until: float = 0
    """For a pod that was deleted by force, the clock's reading until which the kubelet may still be stopping it."""
    grace_seconds: int = 0
    """How long the kubelet gives its containers to stop."""
    privileged: bool = False
    """Whether one of its containers is privileged or has `SYS_ADMIN`."""
    of_daemon_set: bool = False

    def find_container_name(self, container_id: str | None) -> str | None:
        return dict(self.containers).get(container_id or "")


class PodDirectory:
    """The node's pods, and those that were deleted last. It does not change once it is made."""

    def __init__(self, entries: Iterable[PodEntry] = ()) -> None:
        self._by_kubelet_uid: dict[str, PodEntry] = {}
        self._by_container_id: dict[str, PodEntry] = {}
        for entry in entries:
            self._by_kubelet_uid[entry.uid] = entry
            if entry.mirrored_uid and not entry.ended:  # The deletion of a mirror pod does not end its static pod.
                self._by_kubelet_uid[entry.mirrored_uid] = entry
            for container_id, _name in entry.containers:
                self._by_container_id[container_id] = entry

    def find(self, kubelet_uid: str | None, container_id: str | None) -> PodEntry | None:
        """Returns the pod of a cgroup. The path of a cgroup may have either of the two, or both."""
        if kubelet_uid:
            return self._by_kubelet_uid.get(kubelet_uid)
        return self._by_container_id.get(container_id or "")
