"""Works out what a pod's security settings mean for devices.

A privileged pod, or one that mounts a host path, can open devices that it never requested. A pod that runs without root
may be unable to open the device that it holds. `SecuredPod` parses the fields that decide both.
"""

import posixpath
import stat
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from pydantic import AliasPath, Field

from devledger.api.core import CoreModel, NamedObject, Pod
from devledger.api.status import Device

_GROUP_READ_WRITE = stat.S_IRGRP | stat.S_IWGRP
_OTHERS_READ_WRITE = stat.S_IROTH | stat.S_IWOTH


class SecurityContext(CoreModel):
    """The securityContext of a pod or of a container."""

    privileged: bool = False
    run_as_non_root: bool | None = None
    run_as_user: int | None = None
    run_as_group: int | None = None
    fs_group: int | None = None
    supplemental_groups: list[int] = Field(default_factory=list)


class Mount(NamedObject):
    sub_path: str = ""


class SecuredContainer(NamedObject):
    security_context: SecurityContext = Field(default_factory=SecurityContext)
    volume_mounts: list[Mount] = Field(default_factory=list)


class Volume(NamedObject):
    host_path: str | None = Field(default=None, validation_alias=AliasPath("hostPath", "path"))


class SecuredSpec(CoreModel):
    security_context: SecurityContext = Field(default_factory=SecurityContext)
    init_containers: list[SecuredContainer] = Field(default_factory=list)
    containers: list[SecuredContainer] = Field(default_factory=list)
    ephemeral_containers: list[SecuredContainer] = Field(default_factory=list)
    volumes: list[Volume] = Field(default_factory=list)

    @property
    def all_containers(self) -> list[SecuredContainer]:
        return self.init_containers + self.containers + self.ephemeral_containers


class SecuredPod(Pod):
    """A pod with its security settings and its mounts, which `Pod` does not parse."""

    spec: SecuredSpec = Field(default_factory=SecuredSpec)


class UnrequestedAccess(NamedTuple):
    """How a pod can open a device without requesting it."""

    method: str
    """`Privileged` or `HostPath`."""
    containers: list[str]


def find_unrequested_access(pod: SecuredPod, paths: Iterable[str]) -> UnrequestedAccess | None:
    """Returns how the pod can open the device that has these host paths, or None if it cannot."""
    containers = pod.spec.all_containers
    privileged = [container.name for container in containers if container.security_context.privileged]
    if privileged:
        return UnrequestedAccess("Privileged", privileged)

    device_files = [PurePosixPath(path) for path in paths]
    host_path_by_volume = {volume.name: volume.host_path for volume in pod.spec.volumes if volume.host_path}

    def exposes_device(mount: Mount) -> bool:
        if mount.name not in host_path_by_volume:
            return False
        mounted_path = posixpath.normpath(posixpath.join(host_path_by_volume[mount.name], mount.sub_path))
        return any(file.is_relative_to(mounted_path) for file in device_files)

    mounting = []
    for container in containers:
        if any(exposes_device(mount) for mount in container.volume_mounts):
            mounting.append(container.name)
    return UnrequestedAccess("HostPath", mounting) if mounting else None


def suggest_permission_fix(pod: SecuredPod, container_name: str, device: Device) -> str | None:
    """Returns a remedy if the container is declared to run without root and cannot open the device's file."""
    # A container's own setting overrides the pod's.
    pod_context = pod.spec.security_context
    context = _find_container_context(pod, container_name)
    user = pod_context.run_as_user if context.run_as_user is None else context.run_as_user
    group = pod_context.run_as_group if context.run_as_group is None else context.run_as_group
    non_root = pod_context.run_as_non_root if context.run_as_non_root is None else context.run_as_non_root

    may_be_root = user == 0 or (user is None and not non_root)
    if may_be_root or device.mode is None:
        return None
    mode = int(device.mode, 8)
    if mode & _OTHERS_READ_WRITE == _OTHERS_READ_WRITE:
        return None
    if mode & _GROUP_READ_WRITE != _GROUP_READ_WRITE:
        return f"Its file has mode {device.mode}. Give it a group and mode 0660 with a udev rule on the node."
    file_group = device.group_id or 0
    if file_group in (group or 0, pod_context.fs_group, *pod_context.supplemental_groups):
        return None
    return f"Add `supplementalGroups: [{file_group}]` to the pod's securityContext."


def _find_container_context(pod: SecuredPod, container_name: str) -> SecurityContext:
    for container in pod.spec.all_containers:
        if container.name == container_name:
            return container.security_context
    return SecurityContext()
