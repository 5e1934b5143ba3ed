"""Lists the files that a hold's running container should have."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.api.reasons import DegradedReason
from devledger.devices.container_files import ContainerCheck, NodeNumber, WantedFile
from devledger.devices.device import HostDevice
from devledger.devices.globs import is_below
from devledger.devices.identity import is_gpu
from devledger.ledger.findings import make_files_key
from devledger.ledger.holds import Hold
from devledger.ledger.snapshot import NodeSnapshot

# A RuntimeClass may have any name. The agent also recognises these runtimes by their processes.
_SANDBOXED_RUNTIME_CLASS = re.compile(r"gvisor|runsc|kata")
_FILES_ARE_GONE = (DegradedReason.DEVICE_REMOVED, DegradedReason.DEVICE_MOVED)


class _Answer(NamedTuple):
    """What another plugin told the kubelet to put into the container."""

    device_paths: tuple[str, ...]
    container_paths: Mapping[str, str]

    def locate(self, host_path: str) -> str:
        """Returns where a file of the host is to be expected in the container."""
        if host_path in self.container_paths:
            return self.container_paths[host_path]
        for folder, folder_in_container in self.container_paths.items():
            if is_below(host_path, folder):
                return folder_in_container.rstrip("/") + host_path.removeprefix(folder.rstrip("/"))
        return host_path


def find_running_container_id(hold: Hold, pod: Pod | None) -> str | None:
    """Returns the ID of the hold's container, if that can be inspected now.

    The kubelet calls a container running only after its runtime has set it up. Before that, files may be yet to come.
    """
    if pod is None or pod.deleted_at or hold.is_blocker or not hold.has_devices:
        return None
    if _SANDBOXED_RUNTIME_CLASS.search(pod.runtime_class or ""):
        return None
    for status in pod.all_statuses:
        if status.name == hold.assignment.container and status.running_since and status.container_id:
            return status.container_id.rpartition("/")[2]
    return None


def plan_check(node: NodeSnapshot, hold: Hold, container_id: str) -> ContainerCheck | None:
    """Returns None while a device of the hold has vanished or moved, which has a reason of its own."""
    if not hold.resolved or any(reason in _FILES_ARE_GONE for reason, _message in hold.faults):
        return None

    is_served = hold.assignment.resource in node.index.offers.resources
    answer = _Answer((), {}) if is_served else _find_answer(node, hold)
    files = []
    for held in {held.device.key: held for held in hold.resolved}.values():  # Replicas of a device count once.
        device = held.device
        if held.opaque:
            device_files = _list_given_files(device, answer)
        elif is_served:
            device_files = _list_served_files(hold, device)
        else:
            device_files = _list_files_of_other_plugin(device, answer)
        if not device_files and is_gpu(device.row):
            device_files = _list_gpu_files(node, device, answer)
        # A file without a number stands for a device that cannot be verified, such as a network function.
        files.extend(device_files or [WantedFile(device.row.id, ())])
    return ContainerCheck(container_id, tuple(files))


def _find_answer(node: NodeSnapshot, hold: Hold) -> _Answer:
    for allocation in node.seen.kubelet.current:
        pod_uid = node.seen.pods.mirrors.get(allocation.pod_uid, allocation.pod_uid)
        if allocation.key._replace(pod_uid=pod_uid) == hold.key:
            return _Answer(allocation.device_paths, allocation.container_paths)
    return _Answer((), {})


def _list_served_files(hold: Hold, device: HostDevice) -> list[WantedFile]:
    """devledger gives a container all nodes that the device has at that time. It may have gained others since."""
    files_at_start = hold.files.get(make_files_key(device), {})
    files = []
    for attachment in device.attachments:
        if attachment.number and attachment.host_path in files_at_start:
            number = NodeNumber(attachment.number, attachment.is_block)
            files.append(WantedFile(device.row.id, (attachment.container_path,), (number,)))
    return files


def _list_files_of_other_plugin(device: HostDevice, answer: _Answer) -> list[WantedFile]:
    """Another plugin chooses which of a device's nodes it gives, so any one of them is enough."""
    paths = []
    numbers = []
    for attachment in device.attachments:
        if attachment.number:
            # The plugin may have named the file by a link, as the spec does.
            paths += [answer.locate(attachment.container_path), answer.locate(attachment.host_path)]
            numbers.append(NodeNumber(attachment.number, attachment.is_block))
    if not numbers:
        return []
    paths += [answer.locate(path) for path in answer.device_paths]
    return [WantedFile(device.row.id, tuple(dict.fromkeys(paths)), tuple(numbers))]


def _list_given_files(device: HostDevice, answer: _Answer) -> list[WantedFile]:
    """Nothing is known of the device, but the plugin's answer names the files of all the container's devices."""
    return [WantedFile(device.row.id, (answer.locate(path),), host_path=path) for path in answer.device_paths]


def _list_gpu_files(node: NodeSnapshot, device: HostDevice, answer: _Answer) -> list[WantedFile]:
    """An NVIDIA GPU's node is listed only in its row. A MIG device needs that of its GPU."""
    paths = device.row.paths
    if device.row.parent:
        parents = [other for other in node.seen.survey.devices if other.row.id == device.row.parent]
        paths = parents[0].row.paths if parents else paths
    return [WantedFile(device.row.id, (answer.locate(path),), host_path=path) for path in paths[:1]]
