"""Every reason that a condition, a binding or an Event can give. The troubleshooting page has their remedies."""

from enum import StrEnum


class ConditionType(StrEnum):
    READY = "Ready"  # True: the agent is alive, every source answers, and all of the spec is in force.
    AS_EXPECTED = "AsExpected"  # True: the node has as many healthy devices as `expect` asks for.


class InventoryReason(StrEnum):
    READY = "Ready"
    WAITING_FOR_AGENT = "WaitingForAgent"
    AGENT_SILENT = "AgentSilent"
    NODE_NOT_FOUND = "NodeNotFound"
    INVALID_SPEC = "InvalidSpec"
    TOO_MANY_DEVICES = "TooManyDevices"
    STATUS_TOO_LARGE = "StatusTooLarge"
    STATUS_NOT_WRITTEN = "StatusNotWritten"
    STATUS_UNREADABLE = "StatusUnreadable"
    SOURCE_FAILED = "SourceFailed"
    AS_EXPECTED = "AsExpected"
    DEVICES_MISSING = "DevicesMissing"
    BUDGET_EXCEEDED = "DisruptionBudgetExceeded"


class DegradedReason(StrEnum):
    """Why a binding is `Degraded`, from the most severe reason to the least."""

    WRONG_DEVICE = "WrongDevice"
    DOUBLE_ALLOCATED = "DoubleAllocated"
    DEVICE_REMOVED = "DeviceRemoved"
    DEVICE_UNHEALTHY = "DeviceUnhealthy"
    DEVICE_MOVED = "DeviceMoved"
    DEVICE_NOT_IN_CONTAINER = "DeviceNotInContainer"
    PIN_VIOLATED = "PinViolated"
    DEVICE_CORDONED = "DeviceCordoned"
    DEVICE_FULL = "DeviceFull"


class Waiting(StrEnum):
    """Why a binding is `Pending`. If nodes give different reasons, `placement/waiting.py` picks one."""

    CARD_UUID_MISMATCH = "CardUuidMismatch"
    CARD_TYPE_MISMATCH = "CardTypeMismatch"
    DEVICE_UNHEALTHY = "DeviceUnhealthy"
    DEVICE_CORDONED = "DeviceCordoned"
    EXCLUSIVE_CONFLICT = "ExclusiveDeviceAllocateConflict"
    DEVICE_BUSY = "DeviceBusy"
    INSUFFICIENT_MEMORY = "CardInsufficientMemory"
    NUMA_NOT_FIT = "NumaNotFit"
    NOT_STEERABLE = "NotSteerable"
    NO_ELIGIBLE_NODE = "NoEligibleNode"
    INVALID_PIN = "InvalidPin"
    OTHER_GATES = "SchedulingGated"
    UNSCHEDULABLE = "Unschedulable"
    CLAIM_REFUSED = "ClaimRefused"
