"""Tells what a record of the kernel log says about a device.

NVIDIA's driver names the GPU in the text of its messages. Any other driver's message has the device as a property.
Drivers log errors for many harmless reasons, so such an error has an unknown cause unless `_DRIVER_ERRORS` knows it.

The kernel quotes what a pod chooses, such as the name of a process, in many messages. Every pattern is therefore
anchored at the start of the text, where no pod has a say.
"""

import re
from typing import NamedTuple

from devledger.api.device_errors import ErrorCause
from devledger.devices.logged_errors import DriverLoaded, Effect, ErrorKind, Place
from devledger.sources.kernel_log import xids
from devledger.sources.kernel_log.records import Record

_ERROR_LEVEL = 3  # KERN_ERR. A lower level is more severe.

_ADDRESS = r"(?:PCI:)?(?P<domain>[0-9a-fA-F]{4,8}):(?P<slot>[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.(?P<function>[0-7]))?"
_XID = re.compile(
    rf"NVRM: Xid \({_ADDRESS}(?: GPU-I:(?P<instance>[0-9]{{1,3}}))?[^)]*\): (?P<number>[0-9]{{1,4}})\b"
    r"(?:, pid=(?P<pid>[0-9]{1,8})\b)?"
)
_NVLINK_SEVERITY = re.compile(r"\b(?:Fatal|Nonfatal)\b")
_FALLEN_OFF_THE_BUS = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?{_ADDRESS}.*fallen off the bus")
_GPU_UUID = re.compile(rf"NVRM: GPU at {_ADDRESS}: (?P<uuid>GPU-[0-9a-f-]{{36}})")
_DRIVER_LOADED = "NVRM: loading NVIDIA UNIX"

_DEVICE_NUMBER = re.compile(r"(?P<type>[bc])(?P<number>[0-9]+:[0-9]+)")
_DEVICE_NAME = re.compile(r"\+(?P<subsystem>[^:]+):(?P<name>.+)")
_USB_BUS_NODES = "c189:"
_USB_PORT = re.compile(r"usb (?P<port>[0-9]+-[0-9.]+): ")
# The kernel puts the names of the driver and the device in front of a driver's message.
_DRIVER_PREFIX = r"\S* \S+: (?:AER: |amdgpu: )?"
_PCIE_ERROR = "PCIe Bus Error: severity="

# The first pattern that matches decides. None stands for a line that is no error, whatever its level.
_DRIVER_ERRORS = {
    rf"{_PCIE_ERROR}Uncorrect\w+ \(Fatal\)": ErrorKind(
        "PCIeFatal", ErrorCause.HARDWARE, "a fatal error on its PCIe link", Effect.UNTIL_QUIET
    ),
    rf"{_PCIE_ERROR}Uncorrect": ErrorKind(
        "PCIeNonFatal", ErrorCause.UNKNOWN, "an error on its PCIe link that is not fatal"
    ),
    rf"{_PCIE_ERROR}Correct": None,
    r" ": None,  # An indented line continues the message before it.
    r"(?:\{\d+\} ?)?(?:socket: \d+(?:, die: \d+)?,? )?(?:[1-9]\d* (?:new )?)?uncorrectable hardware error": ErrorKind(
        "UncorrectableError", ErrorCause.HARDWARE, "an uncorrectable hardware error", Effect.UNTIL_QUIET
    ),
    r"\[gfxhub\d*\] (?:(?:no-)?retry )?page fault": ErrorKind(
        "PageFault", ErrorCause.APPLICATION, "an access to an invalid memory address"
    ),
}
_DRIVER_PATTERNS = [(re.compile(_DRIVER_PREFIX + pattern), kind) for pattern, kind in _DRIVER_ERRORS.items()]
_OTHER_DRIVER_ERROR = ErrorKind("DriverError", ErrorCause.UNKNOWN, "the node's kernel log has the driver's message")


class ErrorLine(NamedTuple):
    kind: ErrorKind
    place: Place
    pid: int | None = None
    """The process that the driver names, by its ID on the host."""
    may_be_echo: bool = False
    """The driver may have reported the same event just before, in other words."""


class GpuNamed(NamedTuple):
    """NVIDIA's driver tells a GPU's UUID once, before its first Xid."""

    pci_address: str
    uuid: str


def interpret(record: Record) -> ErrorLine | GpuNamed | DriverLoaded | None:
    """Returns what the record says, or None if it is of no interest."""
    if not record.is_from_kernel:
        return None
    if record.text.startswith("NVRM: "):
        return _interpret_nvidia(record)
    place = _parse_device(record)
    if place is None:
        return None
    for pattern, kind in _DRIVER_PATTERNS:
        if pattern.match(record.text):
            return ErrorLine(kind, place) if kind else None
    return ErrorLine(_OTHER_DRIVER_ERROR, place) if record.level <= _ERROR_LEVEL else None


def _interpret_nvidia(record: Record) -> ErrorLine | GpuNamed | DriverLoaded | None:
    text = record.text
    if match := _XID.match(text):
        return _interpret_xid(record, match)
    if match := _FALLEN_OFF_THE_BUS.match(text):
        kind = xids.classify_xid(xids.FALLEN_OFF_THE_BUS)
        assert kind
        return ErrorLine(kind, Place(pci_address=_format_address(match)), may_be_echo=True)
    if match := _GPU_UUID.match(text):
        return GpuNamed(_format_address(match), match["uuid"])
    return DriverLoaded() if text.startswith(_DRIVER_LOADED) else None


def _interpret_xid(record: Record, match: re.Match[str]) -> ErrorLine | None:
    number = int(match["number"])
    nonfatal = False
    if number in xids.NVLINK_XIDS:
        # The last such word is the driver's. An earlier one may be part of the process's name.
        nonfatal = _NVLINK_SEVERITY.findall(record.text)[-1:] == ["Nonfatal"]
    kind = xids.classify_xid(number, nonfatal=nonfatal)
    if kind is None:
        return None
    instance = int(match["instance"]) if match["instance"] else None
    place = _parse_device(record) or Place(pci_address=_format_address(match), gpu_instance=instance)
    return ErrorLine(kind, place, pid=int(match["pid"] or 0) or None)


def _format_address(match: re.Match[str]) -> str:
    """Returns the address as sysfs writes it. The driver leaves out the function, which is 0 for a GPU."""
    return f"{int(match['domain'], 16):04x}:{match['slot'].lower()}.{match['function'] or 0}"


def _parse_device(record: Record) -> Place | None:
    device = record.device
    if device is None:
        return None
    if device.startswith(_USB_BUS_NODES) and (match := _USB_PORT.match(record.text)):
        return Place(usb_port=match["port"])  # A pod may have the device's serial port, and not its node on the bus.
    if match := _DEVICE_NUMBER.fullmatch(device):
        return Place(number=match["number"], is_block=match["type"] == "b")
    match = _DEVICE_NAME.fullmatch(device)
    if match is None:
        return None
    if match["subsystem"] == "pci":
        return Place(pci_address=match["name"])
    if match["subsystem"] == "usb":
        port, _, _interface = match["name"].partition(":")
        return Place(usb_port=port)
    return Place(name=match["name"])
