"""The kinds of Xid, the numbered errors of NVIDIA's driver.

The classes follow the two actions that NVIDIA's Xid catalogue gives for each number. An Xid is the hardware's if its
immediate action is more than a restart of the application. It is the application's if the catalogue says to debug the
application. Every other Xid has an unknown cause and leaves its GPU healthy, and so does one that is newer than these
tables.
"""

from functools import lru_cache

from devledger.api.device_errors import ErrorCause
from devledger.devices.logged_errors import Effect, ErrorKind

FALLEN_OFF_THE_BUS = 79

_HARDWARE_UNTIL_RESET = {
    46: "the GPU has stopped processing",
    48: "a double-bit memory error",
    62: "an internal microcontroller has halted",
    64: "a faulty memory row could not be remapped",
    95: "a memory error that the GPU could not contain",
    110: "a security fault",
    119: "the GPU's system processor did not answer",
    120: "an error in the GPU's system processor",
    136: "a link could not be trained",
    140: "a memory error from which the GPU did not recover",
    143: "the GPU could not be initialised",
    155: "an NVLink error",
    156: "a faulty part of the GPU was retired",
    158: "a fatal timeout",
}
_HARDWARE_UNTIL_QUIET = {
    54: "the auxiliary power is not connected",
    74: "an NVLink error",
    FALLEN_OFF_THE_BUS: "the GPU has fallen off the bus",
    142: "an error in a video encoder",
    151: "an encryption key could not be rotated",
    159: "an error on the link to the CPU",
    167: "a fatal PCIe timeout",
    168: "errors in the GPU's write-protected memory",
    169: "an internal microcontroller has halted",
}
# The memory is at fault, but only the application that touched it has to be restarted.
_HARDWARE_CONTAINED = {94: "a memory error, which the GPU has contained"}
_APPLICATION = {
    11: "an invalid stream of commands",
    13: "an exception in a kernel, such as an illegal address or instruction",
    25: "an invalid stream of commands",
    31: "an access to an invalid memory address",
    32: "an invalid stream of commands",
    43: "the GPU has stopped an application after a fault in it",
    69: "an invalid command to the graphics engine",
    80: "corrupted data was sent to the GPU",
}
_UNKNOWN = {
    8: "the GPU has stopped processing an application's work",
    45: "the driver has cleaned up after an application that was killed, or after an earlier error",
    63: "a faulty memory row was marked for remapping",
    92: "a high rate of corrected memory errors",
    # The catalogue asks for a reset, but NVIDIA's own device plugin blames the application.
    109: "a context switch has timed out",
}
_CLASSES = (
    (_HARDWARE_UNTIL_RESET, ErrorCause.HARDWARE, Effect.UNTIL_RESET),
    (_HARDWARE_UNTIL_QUIET, ErrorCause.HARDWARE, Effect.UNTIL_QUIET),
    (_HARDWARE_CONTAINED, ErrorCause.HARDWARE, Effect.NONE),
    (_APPLICATION, ErrorCause.APPLICATION, Effect.NONE),
    (_UNKNOWN, ErrorCause.UNKNOWN, Effect.NONE),
)
# These are test messages, notices about power smoothing, and details that accompany another Xid.
_NOTICES = frozenset({106, 107, 154, 162, 163, 164, 165, 171, 172})

NVLINK_XIDS = range(144, 151)
"""The text of these Xids says whether they are `Fatal` or `Nonfatal`."""


@lru_cache(maxsize=256)
def classify_xid(number: int, *, nonfatal: bool = False) -> ErrorKind | None:
    """Returns the kind of error that an Xid stands for, or None if it is only a notice."""
    if number in _NOTICES:
        return None
    code = f"Xid {number}"
    if number in NVLINK_XIDS:
        if nonfatal:
            return ErrorKind(code, ErrorCause.UNKNOWN, "an NVLink error that is not fatal", is_xid=True)
        return ErrorKind(code, ErrorCause.HARDWARE, "a fatal NVLink error", Effect.UNTIL_QUIET, is_xid=True)
    for descriptions, cause, effect in _CLASSES:
        if number in descriptions:
            return ErrorKind(code, cause, descriptions[number], effect, is_xid=True)
    return ErrorKind(code, ErrorCause.UNKNOWN, "see NVIDIA's Xid catalogue", is_xid=True)
