"""Finds the host paths behind one of generic-device-plugin's IDs.

Such an ID is the SHA-1 of a replica's number followed by the paths of a group. A hash cannot be reversed, so this
module hashes candidates until one matches. There are two sources of candidates:

- For an ID that a container holds, `recover_paths` tries the paths that the container got.
- For any other ID, `guess_paths` consults tables of hashes that are computed ahead from the node's device files.
"""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from devledger.api import limits

Paths = tuple[str, ...]
HashTable = Mapping[bytes, str]
"""Maps the first bytes of a hash to the text that was hashed after the replica's number."""

_HASH = re.compile(r"[0-9a-f]{40}")
_PREFIX_BYTES = 8  # A table keeps only this much of each hash, to save memory.
_FEW_REPLICAS = 16
_MANY_REPLICAS = 1024
_DEVICES_WITH_MANY_REPLICAS = 8  # A resource with more devices than this has fewer replicas tried for each.
_MAX_SHARED_NODES = 16
_OFTEN_SHARED = re.compile(r"/dev/(net/tun|fuse|kvm|vhost-net|uinput|snd|dri|dri/[^/]+)")

# These bound the work spent on an ID that only looks like such a hash.
_MAX_HASHES_PER_SEARCH = 40_000
_MAX_CANDIDATE_GROUPS = 1000
_MAX_PATHS_PER_GROUP = 8


def is_hash(kubelet_id: str) -> bool:
    return _HASH.fullmatch(kubelet_id) is not None


def _hash_replica(replica: int, encoded_paths: bytes) -> bytes:
    return hashlib.sha1(b"%d%b" % (replica, encoded_paths), usedforsecurity=False).digest()


def _encode(paths: Paths) -> bytes:
    return "".join(paths).encode(errors="replace")


@lru_cache(maxsize=1024)
def recover_paths(kubelet_id: str, device_paths: Paths, mount_paths: Paths, id_count: int) -> Paths | None:
    """Returns those of a container's paths that give this hash, in the order of their group.

    The container got the paths for `id_count` IDs together, and the checkpoint does not say which came with which.
    """
    wanted_hash = bytes.fromhex(kubelet_id)
    all_candidates = _list_candidate_groups(device_paths, mount_paths, max(id_count, 1))
    likeliest = itertools.islice(all_candidates, _MAX_CANDIDATE_GROUPS)
    candidates = {_encode(paths): paths for paths in likeliest if paths}
    replicas = min(_MAX_HASHES_PER_SEARCH // max(len(candidates), 1), limits.REPLICAS_PER_DEVICE)
    for replica in range(replicas):
        for encoded_paths, paths in candidates.items():
            if _hash_replica(replica, encoded_paths) == wanted_hash:
                return paths
    return None


def _list_candidate_groups(devices: Paths, mounts: Paths, id_count: int) -> Iterator[Paths]:
    """Yields the groups of paths that may have come with one of a container's IDs, the likeliest first."""
    # Usually every ID brings equally many paths.
    if len(devices) % id_count == 0 and len(mounts) % id_count == 0:
        devices_per_id = len(devices) // id_count
        mounts_per_id = len(mounts) // id_count
        for position in range(id_count):
            own_devices = devices[position * devices_per_id : (position + 1) * devices_per_id]
            own_mounts = mounts[position * mounts_per_id : (position + 1) * mounts_per_id]
            yield from _interleave(own_devices, own_mounts)
    if id_count == 1:
        return
    # Otherwise a group is some run of consecutive devices together with some run of consecutive mounts.
    for group_size in range(1, _MAX_PATHS_PER_GROUP + 1):
        for mount_count in range(group_size + 1):
            device_runs = _list_runs(devices, group_size - mount_count)
            mount_runs = _list_runs(mounts, mount_count)
            for own_devices, own_mounts in itertools.product(device_runs, mount_runs):
                yield from _interleave(own_devices, own_mounts)


def _list_runs(paths: Paths, length: int) -> list[Paths]:
    """Returns every run of so many consecutive paths."""
    if length == 0:
        return [()]
    return [paths[start : start + length] for start in range(len(paths) - length + 1)]


def _interleave(devices: Paths, mounts: Paths) -> Iterator[Paths]:
    """Yields every way to merge the two lists.

    The checkpoint keeps the order within each list, but not how the group mixed devices and mounts.
    """
    for device_positions in itertools.combinations(range(len(devices) + len(mounts)), len(devices)):
        merged = list(mounts)
        for position, device in zip(device_positions, devices, strict=True):
            merged.insert(position, device)
        yield tuple(merged)


def build_hash_tables(resource: str, listed_replicas: Mapping[str, int], device_nodes: Paths) -> list[HashTable]:
    """Hashes the likely devices of a resource, for the IDs that come without paths.

    `listed_replicas` has, for each device that the spec lists, the text that is hashed and the number of replicas.
    `device_nodes` are the host's files below /dev.
    """
    # A resource that only names devices need not repeat the plugin's `count`, so more replicas are tried than it says.
    hash_budget = _MANY_REPLICAS * _DEVICES_WITH_MANY_REPLICAS
    affordable_replicas = hash_budget // max(len(listed_replicas), _DEVICES_WITH_MANY_REPLICAS)
    replicas = max(affordable_replicas, _FEW_REPLICAS, *listed_replicas.values())
    return [
        _build_hash_table(tuple(listed_replicas), replicas),
        _build_hash_table(_pick_likely_shared_nodes(device_nodes, resource), _MANY_REPLICAS),
        _build_hash_table(device_nodes, _FEW_REPLICAS),
    ]


@lru_cache(maxsize=16)
def _build_hash_table(paths: Paths, replicas: int) -> HashTable:
    table = {}
    for path in paths:
        encoded_path = _encode((path,))
        for replica in range(replicas):
            table[_hash_replica(replica, encoded_path)[:_PREFIX_BYTES]] = path
    return table


@lru_cache(maxsize=64)
def _pick_likely_shared_nodes(device_nodes: Paths, resource: str) -> Paths:
    """Returns the files worth trying with a high `count`: well-known ones, and those named like the resource."""
    resource_name = resource.rpartition("/")[2]
    likely = []
    for path in device_nodes:
        if _OFTEN_SHARED.fullmatch(path) or resource_name in path.removeprefix("/dev/").lower():
            likely.append(path)
    return tuple(likely[:_MAX_SHARED_NODES])


def guess_paths(kubelet_id: str, tables: Sequence[HashTable]) -> Paths | None:
    prefix = bytes.fromhex(kubelet_id)[:_PREFIX_BYTES]
    for table in tables:
        if prefix in table:
            return (table[prefix],)
    return None
