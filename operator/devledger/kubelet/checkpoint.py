"""Reads the kubelet's device checkpoint: the earliest record of an allocation, and the only one with host paths.

The kubelet replaces the file about 10 ms after each Allocate. It does not rewrite it when a pod ends, so the file
never tells who still holds a device. The format has no version, so a file that does not fit the models below is an
error, and is never taken for an empty checkpoint.
"""

import base64
import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from pydantic import BaseModel, Field, StrictInt, ValidationError

from devledger.api import limits
from devledger.api.errors import describe_validation_error
from devledger.kubelet.allocation import Allocation, Registered
from devledger.kubelet.proto.deviceplugin_pb2 import ContainerAllocateResponse

FILE_NAME = "kubelet_internal_checkpoint"
_MAX_BYTES = 64 * 2**20


class CheckpointError(Exception):
    """The checkpoint cannot be read, or is not in the known format."""


@dataclass(frozen=True)
class Checkpoint:
    allocations: tuple[Allocation, ...] = ()
    registered: dict[str, Registered] = field(default_factory=dict)
    """The healthy IDs of each resource. A resource whose plugin is not running has none."""
    digest: int = field(default=0, compare=False)
    """A hash of the file's content, by which `read` avoids parsing the same content twice."""


class _PodDeviceEntry(BaseModel):
    pod_uid: str = Field(alias="PodUID")
    container: str = Field(alias="ContainerName")
    resource: str = Field(alias="ResourceName")
    ids_by_numa_node: dict[str, list[str] | None] | None = Field(alias="DeviceIDs")
    response: str | None = Field(default=None, alias="AllocResp")
    """The plugin's answer to Allocate, as a protobuf message in base64."""


class _Data(BaseModel):
    entries: list[_PodDeviceEntry] | None = Field(alias="PodDeviceEntries")
    registered: dict[str, list[str] | StrictInt | None] | None = Field(default=None, alias="RegisteredDevices")
    """A number is the length of a list that `_replace_long_lists_with_counts` has removed."""


class _File(BaseModel):
    data: _Data = Field(alias="Data")


class _Paths(NamedTuple):
    """The fields are those of an `Allocation`."""

    device_paths: tuple[str, ...]
    mount_paths: tuple[str, ...]
    container_paths: Mapping[str, str]


@lru_cache(maxsize=512)
def _decode_paths(encoded_response: str) -> _Paths:
    """Returns the paths of the devices and of the mounts in a plugin's answer to Allocate.

    The answer's environment variables are dropped, because they may hold secrets.
    """
    try:
        response = ContainerAllocateResponse.FromString(base64.b64decode(encoded_response))
    except (ValueError, DecodeError):
        return _Paths((), (), {})
    device_paths = tuple(device.host_path for device in response.devices)
    mount_paths = tuple(mount.host_path for mount in response.mounts)
    container_paths = {}
    for files in (response.devices, response.mounts):
        for file in files:
            if file.container_path and file.container_path != file.host_path:
                container_paths[file.host_path] = file.container_path
    return _Paths(device_paths, mount_paths, container_paths)


def _replace_long_lists_with_counts(content: bytes) -> bytes:
    """Replaces each very long list of registered IDs with its length, before the JSON is parsed.

    A plugin may register an ID for each mebibyte. As Python strings, those would take more memory than the agent does.
    """
    pieces: list[bytes] = []
    copied_up_to = 0
    search_from = content.rfind(b'"RegisteredDevices":')
    while True:
        list_start = content.find(b'":["', search_from)
        if list_start <= 0:
            break
        list_end = content.find(b'"]', list_start)
        if list_end <= 0:
            break
        id_count = content.count(b'","', list_start, list_end) + 1
        if id_count > limits.KUBELET_IDS_PER_RESOURCE:
            pieces.append(content[copied_up_to:list_start])
            pieces.append(b'":%d' % id_count)
            copied_up_to = list_end + len(b'"]')
        search_from = list_end
    pieces.append(content[copied_up_to:])
    return b"".join(pieces)


def _build_allocation(entry: _PodDeviceEntry, registered: Registered) -> Allocation | None:
    """Returns None for an entry without IDs. `registered` is that of the entry's resource."""
    # A device that belongs to several NUMA nodes is listed under each of them.
    ids: set[str] = set()
    for ids_of_numa_node in (entry.ids_by_numa_node or {}).values():
        ids.update(ids_of_numa_node or ())
    if not ids:
        return None
    is_only_counted = len(ids) > limits.KUBELET_IDS_PER_RESOURCE or registered.omitted
    kept_ids = heapq.nsmallest(limits.IDS_SHOWN_PER_ASSIGNMENT, ids) if is_only_counted else sorted(ids)
    paths = _decode_paths(entry.response or "")
    return Allocation(
        pod_uid=entry.pod_uid,
        container=entry.container,
        resource=entry.resource,
        ids=tuple(kept_ids),
        device_paths=paths.device_paths,
        mount_paths=paths.mount_paths,
        container_paths=paths.container_paths,
        omitted=len(ids) - len(kept_ids),
    )


def parse(content: bytes) -> Checkpoint:
    try:
        data = _File.model_validate_json(_replace_long_lists_with_counts(content)).data
    except ValidationError as error:
        raise CheckpointError(f"not in the known format: {describe_validation_error(error)}") from None

    registered = {}
    for resource, ids_or_count in (data.registered or {}).items():
        if isinstance(ids_or_count, int):
            registered[resource] = Registered(omitted=ids_or_count)
        else:
            registered[resource] = Registered.from_ids(ids_or_count or ())

    allocations = []
    for entry in data.entries or ():
        allocation = _build_allocation(entry, registered.get(entry.resource, Registered()))
        if allocation:
            allocations.append(allocation)
    return Checkpoint(tuple(allocations), registered, digest=hash(content))


def read(directory: Path, last: Checkpoint | None = None) -> Checkpoint | None:
    """Reads the checkpoint in the device plugin directory, or returns None if the kubelet has not written one yet.

    While the file's content stays the same, the result is `last` itself, so callers can skip their own work too.
    """
    path = directory / FILE_NAME
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise CheckpointError(f"larger than {_MAX_BYTES // 2**20} MiB")
        content = path.read_bytes()
        if last and last.digest == hash(content):
            return last
        return parse(content)
    except FileNotFoundError:
        if directory.is_dir():
            return None
        raise CheckpointError(f"{directory} does not exist; set --device-plugin-dir") from None
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror or error}") from None
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from None
