"""From the string that another plugin gave the kubelet to the physical device."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from functools import cached_property

from devledger.api.reasons import Trouble
from devledger.api.spec import PathSpec
from devledger.api.status import Device, Health
from devledger.discovery import hashes, ids
from devledger.discovery.device import Found
from devledger.discovery.hashes import Paths
from devledger.discovery.host import Host
from devledger.discovery.path_groups import Match, describe
from devledger.discovery.scan import Scan
from devledger.discovery.usb import Bus

_REPLICA = re.compile(r"(.+)::[0-9]+")
_OLD_MIG = re.compile(r"MIG-(GPU-[^/]+)/([0-9]{1,9})/([0-9]{1,9})")
_GKE = re.compile(r"(?P<whole>(?P<gpu>nvidia(?P<minor>[0-9]{1,9}))(/gi(?P<instance>[0-9]{1,9}))?)(/vgpu[0-9]+)?")
_INDEX = re.compile(r"[0-9]{1,9}")
_HAMI = re.compile(r"(GPU-.+)-[0-9]{1,4}")
_UUID = re.compile(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_HAMI_KEY = re.compile(r"hami\.io/.+-devices-allocated")


class Resolver:
    """Answers for one survey, and remembers its answers."""

    def __init__(self, host: Host, devices: Sequence[Found]) -> None:
        self._host = host
        self._devices = devices
        self._by_key = {found.key: found for found in devices}
        self._gpus = {found.row.id: found for found in devices if found.row.source == "nvml"}
        self._scan = Scan(host, Bus(host, devices), set(), served=False)
        self._answers: dict[tuple[str, str, Paths, Paths, int], Found | None] = {}
        self._unnamed: dict[tuple[str, Paths], Found] = {}
        self._guesses = hashes.Guesses()
        self._guessed_for: set[str] = set()

    def resolve(
        self,
        resource: str,
        kubelet_id: str,
        device_paths: Sequence[str] = (),
        mount_paths: Sequence[str] = (),
        siblings: int = 1,
    ) -> Found | None:
        """The device as a row of `resource`, or None for an opaque ID.

        The paths are those of the container, which got them for `siblings` IDs together.
        """
        question = resource, kubelet_id, tuple(device_paths), tuple(mount_paths), siblings
        if question not in self._answers:
            self._answers[question] = self._resolve(*question)
        return self._answers[question]

    def _resolve(self, resource: str, kubelet_id: str, devices: Paths, mounts: Paths, siblings: int) -> Found | None:
        whole = match[1] if (match := _REPLICA.fullmatch(kubelet_id)) else kubelet_id
        if named := self._by_key.get((resource, kubelet_id)) or self._by_key.get((resource, whole)):
            return named
        if hashes.is_hash(kubelet_id) and (found := self._by_hash(resource, kubelet_id, devices, mounts, siblings)):
            return found
        if gpu := self._gpu(resource, whole):
            return self._by_key.get((resource, gpu.row.id)) or gpu.with_row(
                resource=resource, replicas=None, withheld=False
            )
        if siblings == 1 and (sole := self._sole(resource, devices + mounts)):
            return sole
        return _without_nvml(resource, whole, kubelet_id)

    def _named(self, resource: str) -> list[Found]:
        return [found for found in self._devices if found.row.resource == resource]

    def _sole(self, resource: str, paths: Paths) -> Found | None:
        """The one device of the resource whose main file is among `paths`."""
        reached = [
            found
            for found in self._named(resource)
            if any(
                path in paths for path in (*found.row.paths[:1], *(each.host_path for each in found.attachments[:1]))
            )
            or found.hashed in paths
        ]
        return reached[0] if len(reached) == 1 else None

    def _gpu(self, resource: str, name: str) -> Found | None:
        if name in self._gpus:
            return self._gpus[name]
        if match := _OLD_MIG.fullmatch(name):
            return self._mig(match[1], (int(match[2]), int(match[3])))
        whole = [found for found in self._gpus.values() if found.row.type == "gpu"]
        # A lost GPU is remembered under numbers that a working one may have taken since.
        whole.sort(key=lambda found: found.row.health != Health.HEALTHY)
        if match := _GKE.fullmatch(name):
            gpu = next((found for found in whole if found.row.minor == int(match["minor"])), None)
            return self._mig(gpu.row.id, (int(match["instance"]),)) if gpu and match["instance"] else gpu
        # Any plugin may number its devices, so a bare number is a GPU's index only in a resource of GPUs.
        if _INDEX.fullmatch(name) and (
            resource.startswith("nvidia.com/") or any(found.row.source == "nvml" for found in self._named(resource))
        ):
            return next((found for found in whole if found.row.index == int(name)), None)
        return self._gpus.get(match[1]) if (match := _HAMI.fullmatch(name)) else None

    def _mig(self, parent: str, instance: tuple[int, ...]) -> Found | None:
        children = (found for found in self._gpus.values() if found.row.parent == parent)
        return next((found for found in children if (found.instance or ())[: len(instance)] == instance), None)

    @cached_property
    def _nodes(self) -> list[str]:
        return hashes.host_nodes(self._host)

    def _guess(self, resource: str, kubelet_id: str) -> Paths | None:
        if resource not in self._guessed_for:
            self._guessed_for.add(resource)
            named = self._named(resource)
            # A resource that only names devices need not repeat the plugin's `count`.
            spare = max(hashes.MANY_REPLICAS * 8 // max(len(named), 8), hashes.FEW_REPLICAS)
            for found in named:
                self._guesses.add((found.hashed or "",), max(found.row.replicas or 1, spare))
            for node in self._nodes:
                self._guesses.add((node,), hashes.FEW_REPLICAS)
            for node in hashes.likely_shared(self._nodes, resource):
                self._guesses.add((node,), hashes.MANY_REPLICAS)
        return self._guesses.get(kubelet_id)

    def _by_hash(self, resource: str, kubelet_id: str, devices: Paths, mounts: Paths, siblings: int) -> Found | None:
        paths = hashes.recompute(kubelet_id, devices, mounts, siblings) or self._guess(resource, kubelet_id)
        if paths is None:
            return None
        hashed = "".join(paths)
        named = next((found for found in self._named(resource) if found.hashed == hashed), None)
        if named := named or self._sole(resource, paths):
            return named
        if (resource, paths) not in self._unnamed:
            main = next((position for position, path in enumerate(paths) if path not in mounts), 0)
            self._unnamed[resource, paths] = self._describe(paths, main).with_row(source="kubelet", resource=resource)
        return self._unnamed[resource, paths]

    def _describe(self, paths: Paths, main: int) -> Found:
        with contextlib.suppress(OSError):
            if entry := self._host.look(paths[main]):
                match = Match(PathSpec.model_construct(path=paths[main]), paths[main], entry)
                found = describe(self._scan, [match], 0).found
                listed = list(dict.fromkeys((paths[main], *paths)))
                return found.with_row(id=ids.bounded(found.row.id), paths=listed).replace(hashed="".join(paths))
        row = Device(
            id=ids.path_id(paths[main]), source="kubelet", health=Health.HEALTHY, index=ids.index_of(paths[main])
        )
        # The agent sees the host's /dev, but not every directory that another plugin may mount.
        if paths[main].startswith("/dev/") and not self._host.exists(paths[main]):
            row = row.replace(health=Health.UNHEALTHY, reason=Trouble.DEVICE_REMOVED.value)
        return Found(row=row.replace(paths=list(paths)), hardware=f"path:{paths[main]}", hashed="".join(paths))


def _without_nvml(resource: str, whole: str, kubelet_id: str) -> Found | None:
    """What the ID's shape alone tells: that replicas are one GPU, and whose MIG device it is."""
    parent = None
    if match := _OLD_MIG.fullmatch(whole):
        parent = match[1]
    elif match := _GKE.fullmatch(whole):
        whole, parent = match["whole"], match["gpu"] if match["instance"] else None
    elif (match := _HAMI.fullmatch(whole)) and _UUID.fullmatch(match[1]):
        whole = match[1]
    elif not whole.startswith(("GPU-", "MIG-")):
        return None
    if whole == kubelet_id and parent is None:
        return None
    row = Device(id=whole, source="kubelet", resource=resource, health=Health.HEALTHY, parent=parent)
    return Found(row=row, hardware=f"nvml:{whole}")


def hami_devices(annotations: Mapping[str, str], containers: Sequence[str]) -> dict[str, list[str]]:
    """The devices that HAMi's scheduler chose for each container. `containers` has the init containers first."""
    chosen: dict[str, list[str]] = {}
    for key in sorted(filter(_HAMI_KEY.fullmatch, annotations)):
        for container, devices in zip(containers, annotations[key].split(";"), strict=False):
            for device in devices.split(":"):
                # A MIG slice follows its GPU's UUID in brackets.
                uuid = device.partition(",")[0].partition("[")[0].strip()
                if uuid and "," in device:
                    chosen.setdefault(container, []).append(uuid)
    return chosen
