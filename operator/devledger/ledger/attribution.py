"""Tells whose a process on a device is: a holder's, another pod's, an ended pod's, or the host's."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from devledger.devices.device import HostDevice
from devledger.devices.use import DeviceProcess
from devledger.kubelet.allocation import is_static
from devledger.ledger.holds import Hold
from devledger.ledger.observations import NodePods
from devledger.ledger.pod_directory import PodEntry


class Origin(Enum):
    HOLDER = auto()
    """A pod that holds the device. It does not matter which of the pod's containers does."""
    OTHER_POD = auto()
    """A running pod that has no hold on the device."""
    ENDED_POD = auto()
    HOST = auto()
    """No pod. The process may be in a container that the kubelet did not start."""
    UNKNOWN = auto()
    """The agent's knowledge of the pods is too old to tell."""


class Attribution(NamedTuple):
    origin: Origin
    holds: tuple[Hold, ...] = ()
    """For a holder, its pod's live holds on the device."""
    pod_uid: str | None = None
    """The pod's UID in the API server, if the process belongs to a pod."""
    pod: PodEntry | None = None
    """It is None for an ended pod that the agent has never seen, or no longer remembers."""
    container: str | None = None
    """The name of the process's container, if the pod's status has reported its ID."""


class Attributor:
    """Attributes the processes of one reading, given the node's live holds and its pods."""

    def __init__(self, live_holds: Iterable[Hold], pods: NodePods) -> None:
        self._pods = pods
        self._holds_by_pod_uid: defaultdict[str, list[Hold]] = defaultdict(list)
        for hold in live_holds:
            self._holds_by_pod_uid[hold.assignment.pod_uid].append(hold)

    def list_holds_of_pod(self, pod_uid: str | None) -> list[Hold]:
        return self._holds_by_pod_uid.get(pod_uid or "", [])

    def attribute(self, process: DeviceProcess, device: HostDevice) -> Attribution:
        pod = self._pods.directory.find(process.pod_uid, process.container_id)
        pod_uid = pod.uid if pod else process.pod_uid
        container = pod.find_container_name(process.container_id) if pod else None
        holds = tuple(hold for hold in self.list_holds_of_pod(pod_uid) if _is_hold_on(hold, device))
        if holds:
            return Attribution(Origin.HOLDER, holds, pod_uid, pod, container)

        is_in_container = process.pod_uid is not None or process.container_id is not None
        if is_in_container and not (self._pods.listed and self._pods.current):
            return Attribution(Origin.UNKNOWN)
        if pod:
            return Attribution(Origin.ENDED_POD if pod.ended else Origin.OTHER_POD, (), pod_uid, pod, container)
        # A static pod that has no mirror pod is, like a host's daemon, something that the node's admin has started.
        if pod_uid is None or is_static(pod_uid):
            return Attribution(Origin.HOST)
        return Attribution(Origin.ENDED_POD, pod_uid=pod_uid)


def _is_hold_on(hold: Hold, device: HostDevice) -> bool:
    return any(is_same_device(held.device, device) for held in hold.resolved)


def is_same_device(first: HostDevice, second: HostDevice) -> bool:
    """Tells whether the two are one piece of hardware, although they may be rows of different resources."""
    if first.hardware == second.hardware:
        return True
    if first.row.hardware_id and first.row.hardware_id == second.row.hardware_id:
        return True
    return _is_named_as_twin(first, second) or _is_named_as_twin(second, first)


def _is_named_as_twin(device: HostDevice, other: HostDevice) -> bool:
    return f"{device.row.resource}={device.row.id}" in other.row.same_as
