import pytest

from devledger.api.status import Device
from devledger.devices.device import Attachment, HostDevice
from devledger.devices.logged_errors import Place
from devledger.ledger.device_errors.places import find_devices


def device(device_id, path=None, number=None, *, is_block=False, **facts):
    paths = [path] if path else []
    row = Device(id=device_id, hardware_id=device_id, source="paths", health="Healthy", paths=paths, **facts)
    attachments = tuple(Attachment(path, path, number=number, is_block=is_block) for path in paths)
    return HostDevice(row, device_id, attachments)


DEVICES = [
    device("tpm", "/dev/tpm0", "253:0"),
    device("disk", "/dev/vda", "253:0", is_block=True),
    device("stick", "/dev/ttyUSB0", "188:0", port="1-2"),
    device("gpu", "/dev/nvidia0", pci_bus_id="0000:3b:00.0", resource="example.com/gpu"),
    device("gpu", "/dev/nvidia0", pci_bus_id="0000:3b:00.0", resource="example.com/shared-gpu"),
    device("gpu-by-file", "/dev/nvidia0", "195:0"),
    device("its-audio", pci_bus_id="0000:3b:00.1"),
    device("successor", pci_bus_id="0000:5e:00.0"),
    device("amd", pci_bus_id="0000:03:00.0"),
    device("amd-p1", pci_bus_id="0000:03:00.0", parent="amd"),
]


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        (Place(number="253:0"), ["tpm"]),
        (Place(number="253:0", is_block=True), ["disk"]),
        (Place(number="8:0", is_block=True), []),
        (Place(usb_port="1-2"), ["stick"]),
        (Place(name="ttyUSB0"), ["stick"]),
        (Place(pci_address="0000:3b:00.0"), ["gpu", "gpu-by-file"]),
        (Place(pci_address="0000:03:00.0"), ["amd"]),
        (Place(pci_address="0000:5e:00.0", gpu_uuid="amd"), ["amd"]),
    ],
)
def test_an_error_concerns_each_device_at_its_place_once(place, expected):
    assert [match.row.id for match in find_devices(place, DEVICES)] == expected
