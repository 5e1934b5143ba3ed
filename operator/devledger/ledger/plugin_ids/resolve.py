"""Tries each plugin's reading of a kubelet ID against the node's devices."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

from devledger.api.reasons import DegradedReason
from devledger.api.status import Device, Health
from devledger.devices import ids
from devledger.devices.device import HostDevice
from devledger.devices.identity import REPORTED, gpu_hardware, is_gpu
from devledger.ledger.holds import Hold
from devledger.ledger.inquiry import Inquiry
from devledger.ledger.plugin_ids import gdp, gke, gpus, hami, nvidia
from devledger.ledger.plugin_ids.dra import SliceDevice
from devledger.ledger.plugin_ids.functions import Functions
from devledger.ledger.plugin_ids.gdp import Paths


def _reported(resource: str, device_id: str, hardware: str, parent: str | None = None) -> HostDevice:
    return HostDevice(
        Device(id=device_id, source=REPORTED, resource=resource, health=Health.HEALTHY, parent=parent), hardware
    )


def opaque_device(resource: str, kubelet_id: str) -> HostDevice:
    return _reported(resource, kubelet_id, f"{resource}/{kubelet_id}")


class Resolver:
    """It lasts for one step, and indexes the devices only once an ID needs that."""

    def __init__(self, devices: Sequence[HostDevice], inquiry: Inquiry, detected: Sequence[HostDevice] = ()) -> None:
        self.inquiry = inquiry
        self._devices = devices
        self._detected = detected
        self._functions_of: dict[str, Functions] = {}
        self._guesses: dict[str, list[Mapping[bytes, str]]] = {}
        self._by_paths: dict[tuple[str, Paths], HostDevice] = {}

    @cached_property
    def hardware(self) -> frozenset[str]:
        return frozenset(device.hardware for device in self._devices)

    @cached_property
    def _by_resource(self) -> Mapping[str | None, Mapping[str, HostDevice]]:
        devices: dict[str | None, dict[str, HostDevice]] = defaultdict(dict)
        for device in self._devices:
            devices[device.row.resource][device.row.id] = device
        return devices

    @cached_property
    def _gpus(self) -> Mapping[str, HostDevice]:
        return {device.row.id: device for device in self._devices if is_gpu(device.row)}

    @cached_property
    def _of_gpus(self) -> frozenset[str | None]:
        return frozenset(device.row.resource for device in self._devices if is_gpu(device.row))

    @cached_property
    def _functions(self) -> Functions:
        return Functions((*self._detected, *self._devices), numbered=False)

    def named(self, resource: str) -> list[HostDevice]:
        """The devices that the spec lists under a resource."""
        return list(self._by_resource[resource].values())

    def resolve(self, resource: str, kubelet_id: str, hold: Hold | None = None) -> HostDevice | None:
        """The device as a row of `resource`, or None for an opaque ID. A hold adds the paths that its container got."""
        named, whole = self._by_resource[resource], nvidia.without_replica(kubelet_id)
        if device := named.get(kubelet_id) or named.get(whole):
            return device
        if resource not in self._functions_of:
            self._functions_of[resource] = Functions(named.values(), numbered=True)
        if device := self._functions_of[resource].find(kubelet_id):
            return device
        paths = hold.device_paths + hold.mount_paths if hold else ()
        if gdp.is_hash(kubelet_id) and (device := self._by_hash(resource, kubelet_id, hold)):
            return device
        name = hami.gpu_name(whole) or gke.gpu_name(whole)
        if not name and not any(path.startswith("/dev/vfio/") for path in paths):
            name = nvidia.gpu_name(resource, whole, of_gpus=resource in self._of_gpus)
        if name and (gpu := gpus.find(name, self._gpus)):
            return named.get(gpu.row.id) or gpu.with_row(resource=resource, replicas=None, withheld=False)
        if hold and hold.size == 1 and (sole := self._sole(resource, paths)):
            return sole
        # What the ID's shape alone tells: that replicas are one GPU, and whose MIG device it is.
        if name and name.text and (name.text != kubelet_id or name.parent):
            return _reported(resource, name.text, gpu_hardware(name.text), name.parent)
        return None

    def unasked(self, resource: str, kubelet_id: str) -> HostDevice | None:
        """A PCI function or a GPU that the spec does not list under `resource`.

        Its row has no source or type of its own, since the previous release would refuse the one and misread the other.
        """
        device = self._functions.find(kubelet_id)
        return device and device.with_row(source=REPORTED, type=None, resource=resource, withheld=False, same_as=[])

    def in_slice(self, driver: str, kubelet_id: str, listed: SliceDevice) -> HostDevice:
        if listed.uuid and (gpu := self.resolve(driver, listed.uuid)):
            return gpu
        device = _reported(driver, listed.uuid or listed.name, f"{driver}/{kubelet_id}", listed.parent)
        return device.with_row(model=listed.model)

    def _sole(self, resource: str, paths: Paths) -> HostDevice | None:
        """The one device of the resource whose main file is among `paths`."""

        def is_reached(device: HostDevice) -> bool:
            main = *device.row.paths[:1], *(each.host_path for each in device.attachments[:1]), device.hashed
            return any(path in paths for path in main)

        reached = list(filter(is_reached, self.named(resource)))
        return reached[0] if len(reached) == 1 else None

    def _by_hash(self, resource: str, kubelet_id: str, hold: Hold | None) -> HostDevice | None:
        paths = gdp.recompute(kubelet_id, hold.device_paths, hold.mount_paths, hold.size) if hold else None
        if paths is None and resource not in self._guesses:
            named = {device.hashed or "": device.row.replicas or 1 for device in self.named(resource)}
            self._guesses[resource] = gdp.guesses(resource, named, self.inquiry.nodes())
        if (paths := paths or gdp.guess(kubelet_id, self._guesses[resource])) is None:
            return None
        if (resource, paths) not in self._by_paths:
            same = (device for device in self.named(resource) if device.hashed == "".join(paths))
            main = next((path for path in paths if not (hold and path in hold.mount_paths)), paths[0])
            device = next(same, None) or self._sole(resource, paths) or self._unnamed(resource, main, paths)
            self._by_paths[resource, paths] = device
        return self._by_paths[resource, paths]

    def _unnamed(self, resource: str, main: str, paths: Paths) -> HostDevice:
        if device := self.inquiry.file(main):
            device = device.with_row(source=REPORTED, resource=resource, paths=list(dict.fromkeys((main, *paths))))
        else:
            device = _reported(resource, ids.path_id(main), f"path:{main}")
            device = device.with_row(index=ids.index_of(main), paths=list(paths))
            if self.inquiry.has_vanished(main):
                device = device.with_row(health=Health.UNHEALTHY, reason=DegradedReason.DEVICE_REMOVED.value)
        return device.replace(hashed="".join(paths))
