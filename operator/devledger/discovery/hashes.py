"""From one of generic-device-plugin's SHA-1 IDs back to the paths that it was made of."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from devledger.api import limits
from devledger.discovery.host import Host

Paths = tuple[str, ...]

FEW_REPLICAS = 16
MANY_REPLICAS = 1024

_HASH = re.compile(r"[0-9a-f]{40}")
# These bound the work spent on an ID that only looks like such a hash.
_HASHES_PER_SEARCH = 40_000
_GROUPINGS = 1000
_LONGEST_GROUP = 8
_NODES_GUESSED = 2048
_NOT_HARDWARE = {"/dev/shm", "/dev/pts", "/dev/mqueue", "/dev/hugepages", "/dev/char", "/dev/block"}
_OFTEN_SHARED = re.compile(r"/dev/(net/tun|fuse|kvm|vhost-net|uinput|snd|dri|dri/[^/]+)")


def is_hash(kubelet_id: str) -> bool:
    return _HASH.fullmatch(kubelet_id) is not None


def _digest(replica: int, hashed: bytes) -> bytes:
    return hashlib.sha1(b"%d%b" % (replica, hashed), usedforsecurity=False).digest()


def _encode(paths: Paths) -> bytes:
    return "".join(paths).encode(errors="replace")


def _merges(devices: Paths, mounts: Paths) -> Iterator[Paths]:
    """The checkpoint keeps the order within each list, but not how the group had them interleaved."""
    size = len(devices) + len(mounts)
    for places in itertools.combinations(range(size), len(devices)):
        device, mount = iter(devices), iter(mounts)
        yield tuple(next(device if place in places else mount) for place in range(size))


def _runs(paths: Paths, size: int) -> list[Paths]:
    return [paths[start : start + size] for start in range(len(paths) - size + 1)] if size else [()]


def _groupings(devices: Paths, mounts: Paths, siblings: int) -> Iterator[Paths]:
    """What one ID's share of a container's paths may be, the likeliest first."""
    if len(devices) % siblings == 0 and len(mounts) % siblings == 0:
        each_device, each_mount = len(devices) // siblings, len(mounts) // siblings
        for n in range(siblings):
            share = devices[n * each_device : (n + 1) * each_device], mounts[n * each_mount : (n + 1) * each_mount]
            yield from _merges(*share)
    if siblings == 1:
        return
    for size in range(1, _LONGEST_GROUP + 1):
        for mounted in range(size + 1):
            for run in itertools.product(_runs(devices, size - mounted), _runs(mounts, mounted)):
                yield from _merges(*run)


def recompute(kubelet_id: str, device_paths: Paths, mount_paths: Paths, siblings: int) -> Paths | None:
    """Those of a container's paths that give this hash, in their group's order."""
    wanted = bytes.fromhex(kubelet_id)
    likely = itertools.islice(_groupings(device_paths, mount_paths, max(siblings, 1)), _GROUPINGS)
    groupings = {_encode(paths): paths for paths in likely if paths}
    replicas = min(_HASHES_PER_SEARCH // max(len(groupings), 1), limits.REPLICAS_PER_DEVICE)
    for replica in range(replicas):
        for hashed, paths in groupings.items():
            if _digest(replica, hashed) == wanted:
                return paths
    return None


class Guesses:
    """Hashes computed ahead, for IDs that come without paths."""

    def __init__(self) -> None:
        self._by_start: dict[bytes, Paths] = {}
        self._replicas: dict[Paths, int] = {}

    def add(self, paths: Paths, replicas: int) -> None:
        done, hashed = self._replicas.get(paths, 0), _encode(paths)
        self._by_start.update((_digest(replica, hashed)[:8], paths) for replica in range(done, replicas))
        self._replicas[paths] = max(done, replicas)

    def get(self, kubelet_id: str) -> Paths | None:
        return self._by_start.get(bytes.fromhex(kubelet_id)[:8])


def host_nodes(host: Host) -> list[str]:
    """The paths below /dev, the shallow ones first."""
    nodes: list[str] = []
    directories = ["/dev"]
    for directory in directories:
        try:
            nodes += (f"{directory}/{name}" for name in sorted(host.names(directory)))
            below = [f"{directory}/{name}" for name in sorted(host.subdirectories(directory))]
        except OSError:
            continue
        if len(nodes) >= _NODES_GUESSED:
            break
        directories += (each for each in below if each not in _NOT_HARDWARE)
    return nodes[:_NODES_GUESSED]


def likely_shared(nodes: Iterable[str], resource: str) -> Sequence[str]:
    """The few nodes that are worth trying with a high `count`."""
    name = resource.rpartition("/")[2]
    named = (node for node in nodes if _OFTEN_SHARED.fullmatch(node) or name in node.removeprefix("/dev/").lower())
    return list(itertools.islice(named, FEW_REPLICAS))
