"""Finds the hardware that each entry in the ResourceSlices of another DRA driver stands for.

An entry's name identifies nothing: NVIDIA's `gpu-1` and AMD's `gpu-1-129` come from numbers that the kernel hands out
anew when a driver is bound. So an entry is joined to the hardware by its UUID, its serial number or its PCI address,
and goes by its name only if it has none of them.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from devledger.api.status import Health
from devledger.devices.device import HostDevice
from devledger.devices.identity import REPORTED, is_gpu
from devledger.ledger.missing import mark_removed
from devledger.ledger.plugin_ids.dra import EntryKind, SliceDevice
from devledger.ledger.plugin_ids.node_devices import make_reported_device

_AMD_NAME = re.compile(r"gpu-[0-9]+-(?P<render_minor>[0-9]+)")
_PARTITION_TYPES = ("mig", "partition")


def format_address_id(address: str) -> str:
    """Returns the ID of a device that is known only by its PCI address. The sources `pci` and `drm` use the same."""
    return f"pci-{address.replace(':', '-')}"


def is_entire_device(device: HostDevice) -> bool:
    return device.row.type not in _PARTITION_TYPES


class SliceJoiner:
    """Finds the hardware behind the entries of one driver, during one step of the ledger."""

    def __init__(
        self,
        driver: str,
        entries: Mapping[str, SliceDevice],
        on_host: Sequence[HostDevice],
        previous: Sequence[HostDevice],
    ) -> None:
        """`previous` are the driver's devices of the last step. They include those that a VM hides from the host."""
        self._driver = driver
        self._previous_by_id = {device.row.id: device for device in previous}
        self._previous_by_address = _index_by_address(previous)
        # A vendor's source knows more of a card than `pci` does, so its devices come first.
        cards = [device for device in on_host if device.row.source in ("nvml", "drm", "pci")]
        cards.sort(key=lambda device: device.row.source == "pci")
        self._cards = cards
        self._cards_by_address = _index_by_address(cards)
        self._cards_by_hardware = {device.hardware: device for device in cards}
        self._gpus_by_uuid = {device.row.id: device for device in cards if is_gpu(device.row)}

        self._entries_by_address: defaultdict[str | None, list[tuple[str, SliceDevice]]] = defaultdict(list)
        self._passthrough_addresses = set()
        for kubelet_id, entry in entries.items():
            if entry.kind is EntryKind.DEVICE:
                self._entries_by_address[entry.pci_address].append((kubelet_id, entry))
            elif entry.kind is EntryKind.PASSTHROUGH:
                self._passthrough_addresses.add(entry.pci_address)

    def identify(self, kubelet_id: str, entry: SliceDevice) -> HostDevice:
        """Returns the entry's device, without the driver's verdict on its health."""
        if entry.kind is EntryKind.PASSTHROUGH:
            # The entry's UUID is no help, since NVIDIA's driver makes it up from the PCI address.
            siblings = self._entries_by_address[entry.pci_address]
            if entry.pci_address and len(siblings) == 1:
                return self.identify(*siblings[0])
        if device := self._find_on_host(entry):
            device = self._adopt(device)
            # The host gives an AMD GPU's partitions the model of the entire GPU.
            if entry.kind is EntryKind.PARTITION and entry.model and not (is_gpu(device.row) and device.row.model):
                return device.replace_in_row(model=entry.model)
            return device
        if previous := self._find_previous(entry):
            return self.recall(previous, may_be_in_vm=entry.pci_address in self._passthrough_addresses)
        return self._describe(kubelet_id, entry)

    def recall(self, previous: HostDevice, *, may_be_in_vm: bool) -> HostDevice:
        """Returns a device of an earlier step as it is now, without the driver's verdict on its health."""
        if device := self._cards_by_hardware.get(previous.hardware):
            return self._adopt(device).replace_in_row(id=previous.row.id, model=previous.row.model)
        # NVML's source remembers a GPU for as long as it is on the bus. `drm` loses a card that is bound to vfio-pci.
        if is_gpu(previous.row) or (previous.hardware.startswith("drm:") and not may_be_in_vm):
            return mark_removed(previous)
        return previous.replace_in_row(health=Health.HEALTHY, reason=None, message=None, withheld=False)

    def find_gpu(self, uuid: str) -> HostDevice | None:
        gpu = self._gpus_by_uuid.get(uuid)
        return self._adopt(gpu) if gpu else None

    def _adopt(self, device: HostDevice) -> HostDevice:
        """Makes a host's device a row of the driver. Unless NVML lists it, the row lasts only as long as its entry."""
        source = device.row.source if is_gpu(device.row) else REPORTED
        return device.replace_in_row(source=source, resource=self._driver, replicas=None, withheld=False, same_as=[])

    def _get_own_address(self, entry: SliceDevice) -> str | None:
        """Returns the entry's PCI address, unless other devices have it too, as the ports of one adapter may."""
        if entry.kind is EntryKind.PARTITION or len(self._entries_by_address[entry.pci_address]) > 1:
            return None
        return entry.pci_address

    def _find_on_host(self, entry: SliceDevice) -> HostDevice | None:
        if entry.uuid in self._gpus_by_uuid:
            return self._gpus_by_uuid[entry.uuid]
        if entry.kind is EntryKind.PARTITION:
            return self._find_amd_partition(entry)
        if entry.serial:
            matching = [card for card in self._cards if card.row.serial == entry.serial and is_entire_device(card)]
            if len({card.hardware for card in matching}) == 1:
                return matching[0]
        card = self._cards_by_address.get(self._get_own_address(entry))
        if card is None:
            return None
        # The slice may be older than the replacement of the card at that address.
        has_other_uuid = is_gpu(card.row) and entry.uuid and entry.kind is EntryKind.DEVICE
        has_other_serial = entry.serial and card.row.serial and entry.serial != card.row.serial
        return None if has_other_uuid or has_other_serial else card

    def _find_amd_partition(self, entry: SliceDevice) -> HostDevice | None:
        """AMD's driver tells the partitions of one GPU apart only by the render node in their names."""
        match = _AMD_NAME.fullmatch(entry.name)
        if match is None:
            return None
        render_node = f"/dev/dri/renderD{match['render_minor']}"
        for card in self._cards:
            if card.row.pci_bus_id == entry.pci_address and render_node in card.row.paths:
                return card
        return None

    def _find_previous(self, entry: SliceDevice) -> HostDevice | None:
        """Finds the device that the entry stood for, if that is better known than the entry alone would make it."""
        if entry.uuid and entry.kind is not EntryKind.PASSTHROUGH:
            previous = self._previous_by_id.get(entry.uuid)
            return previous if previous and is_gpu(previous.row) else None
        previous = self._previous_by_address.get(self._get_own_address(entry))
        if previous and (entry.kind is EntryKind.PASSTHROUGH or previous.hardware.startswith("drm:")):
            return previous
        return None

    def _describe(self, kubelet_id: str, entry: SliceDevice) -> HostDevice:
        """Describes a device that the host does not show, as its entry does."""
        address = self._get_own_address(entry)
        has_made_up_uuid = entry.kind is EntryKind.PASSTHROUGH and address
        if entry.uuid and not has_made_up_uuid:
            device_id, hardware = entry.uuid, f"{self._driver}/{entry.uuid}"
        elif address:
            device_id, hardware = format_address_id(address), f"pci:{address}"
        else:
            device_id, hardware = entry.name, f"{self._driver}/{kubelet_id}"

        parent = entry.parent
        if parent is None and not address and entry.pci_address in self._cards_by_address:
            parent = self._cards_by_address[entry.pci_address].row.id
        device = make_reported_device(self._driver, device_id, hardware, parent)
        serial = None if entry.kind is EntryKind.PARTITION else entry.serial
        return device.replace_in_row(model=entry.model, pci_bus_id=address, serial=serial)


def _index_by_address(devices: Iterable[HostDevice]) -> dict[str | None, HostDevice]:
    """Returns the first entire device at each PCI address."""
    by_address: dict[str | None, HostDevice] = {}
    for device in devices:
        if device.row.pci_bus_id and is_entire_device(device):
            by_address.setdefault(device.row.pci_bus_id, device)
    return by_address
