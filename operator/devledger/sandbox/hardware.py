"""What can happen to a simulated device: it fails, is pulled out of its node, and is plugged in again.

A pulled device's files wait in a hidden folder of the node's /dev. They keep their device numbers there, and tell which
IDs can be plugged in, since an inventory forgets a device that has left.
"""

import shutil
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from devledger.api.core import ContainerStatus, Pod
from devledger.api.kinds import DeviceInventory
from devledger.api.status import Device
from devledger.sandbox.cluster import Sandbox
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.nodes import SHELF, Node
from devledger.sandbox.simulated.pods import KILL_ANNOTATION_PREFIX

MEMORY_ERROR_XID = 48


class _Holder(NamedTuple):
    namespace: str
    pod: str
    container: ContainerStatus


def _escape(text: str) -> str:
    """Turns an ID or a path into one file name."""
    return quote(text, safe="").replace(".", "%2E")


def _get_shelf_folder(node: Node, device_id: str) -> Path:
    return node.path(SHELF) / _escape(device_id)


def _get_own_file(node: Node, row: Device) -> str:
    """Returns the device's main file. It must be in /dev, since a real node shares most others with the host."""
    path = row.paths[0] if row.paths else ""
    if not path.startswith("/dev/") or ".." in path.split("/"):
        raise SandboxError(f"{row.id} has no file in the node's own /dev, so the sandbox cannot pull it")
    return path


def list_pulled(node: Node) -> list[str]:
    """Returns the IDs of the node's devices that wait to be plugged in."""
    return sorted(unquote(folder.name) for folder in node.path(SHELF).glob("*"))


def pull(node: Node, row: Device) -> None:
    path = _get_own_file(node, row)
    if not node.path(path).exists():
        raise SandboxError(f"{row.id} is not in {node.name}: {path} does not exist")
    folder = _get_shelf_folder(node, row.id)
    folder.mkdir(parents=True, exist_ok=True)
    node.path(path).replace(folder / _escape(path))


def plug(node: Node, device_id: str) -> None:
    folder = _get_shelf_folder(node, device_id)
    for file in folder.iterdir():
        file.replace(node.path(unquote(file.name)))
    shutil.rmtree(folder)


def fail(sandbox: Sandbox, node: Node, row: Device) -> list[str]:
    """Logs an uncorrectable memory error, and kills the containers that have the device, as such an error does.

    Returns their pods as NAMESPACE/NAME.
    """
    holders = _list_running_holders(sandbox, node, row)
    node.kernel_log.log_xid(row, MEMORY_ERROR_XID)
    for holder in holders:
        _kill_container(sandbox, node, holder)
    return sorted({f"{holder.namespace}/{holder.pod}" for holder in holders})


def _kill_container(sandbox: Sandbox, node: Node, holder: _Holder) -> None:
    if not node.real:
        annotations = {KILL_ANNOTATION_PREFIX + holder.container.name: str(holder.container.restart_count)}
        sandbox.api.patch("pods", holder.pod, {"metadata": {"annotations": annotations}}, holder.namespace)
        return
    _runtime, _, container_id = (holder.container.container_id or "").partition("://")
    # The container may have ended by itself in the meantime.
    node.run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=SIGKILL", container_id, check=False)


def _list_running_holders(sandbox: Sandbox, node: Node, row: Device) -> list[_Holder]:
    inventory = DeviceInventory.model_validate(sandbox.api.get("deviceinventories", node.name))
    holders = []
    for assignment in inventory.status.assignments:
        if assignment.ended_at or row.id not in [device.id for device in assignment.devices]:
            continue
        stored_pod = sandbox.api.get("pods", assignment.pod, assignment.namespace)
        statuses = Pod.model_validate(stored_pod).all_statuses if stored_pod else []
        for status in statuses:
            if status.name == assignment.container and status.running_since:
                holders.append(_Holder(assignment.namespace, assignment.pod, status))
    return holders
