"""Opens holds and changes that were stored before 0.2.0, which have neither hardware IDs nor typed outcomes.

This is the only code that reads a fact out of the words of an outcome or a message. The histories are read through it,
and so is the archive when it is migrated.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment, Change, ChangeType, Device, EndedBy, HeldDevice
from devledger.devices.identity import infer_hardware_id
from devledger.history import outcomes
from devledger.history.outcomes import Ending, Outcome
from devledger.history.records import DeviceUse

_CONTAINER_FAILURE = re.compile(r"Failed: (?P<reason>.*), exit code (?P<exit_code>-?[0-9]{1,10})")
_REPLACEMENT = re.compile(r".* has replaced (?P<device>\S+) at \S+")
_ENDED_BY: dict[str, EndedBy] = {
    Outcome.SUCCEEDED: EndedBy.WORKLOAD,
    Outcome.DELETED: EndedBy.USER,
    Outcome.EVICTED: EndedBy.CLUSTER,
    Outcome.PREEMPTED: EndedBy.CLUSTER,
    Outcome.REALLOCATED: EndedBy.CLUSTER,
    Outcome.NODE_LOST: EndedBy.NODE,
}


def parse_outcome(outcome: str | None, exit_code: int | None, *, wrong_device: bool = False) -> Ending:
    """Returns the ending that a stored outcome describes. Its words stay as they are.

    `wrong_device` says that the pod got a device which its pin does not allow, so that the operator ended it.
    """
    if outcome is None:
        return outcomes.UNKNOWN
    if not outcome.startswith(Outcome.FAILED):
        return Ending(outcome, _ENDED_BY.get(outcome, EndedBy.UNKNOWN), exit_code=exit_code)

    if failure := _CONTAINER_FAILURE.fullmatch(outcome):
        if failure["reason"] in outcomes.LOST_CONTAINER_REASONS:
            return Ending(outcome, EndedBy.NODE)
        return Ending(outcome, EndedBy.WORKLOAD, failed=True, exit_code=exit_code or int(failure["exit_code"]))

    # Any other cause is the reason that the kubelet gave the pod.
    pod_reason = outcome.removeprefix(Outcome.FAILED).removeprefix(": ")
    if not pod_reason or (pod_reason == outcomes.DEADLINE_EXCEEDED and not wrong_device):
        return Ending(outcome, EndedBy.WORKLOAD, failed=True, exit_code=exit_code)
    return Ending(outcome, EndedBy.CLUSTER)


def ending_of_assignment(assignment: Assignment) -> Ending:
    """Returns how an ended assignment ended, whichever release wrote it."""
    if assignment.ended_by is None:
        wrong_device = DegradedReason.WRONG_DEVICE in assignment.reasons
        return parse_outcome(assignment.outcome, assignment.exit_code, wrong_device=wrong_device)
    return Ending(assignment.outcome or Outcome.UNKNOWN, assignment.ended_by, assignment.failed, assignment.exit_code)


def with_hardware_ids(node: str, change: Change) -> Change:
    """Returns the change with the hardware IDs of its devices. A stored change has no serial number to go by."""
    if change.hardware_id or not change.device:
        return change
    change = change.replace(hardware_id=infer_hardware_id(node, change.resource, change.device))
    replacement = _REPLACEMENT.fullmatch(change.message) if change.type is ChangeType.REPLACED else None
    if replacement is None:
        return change
    old_device = replacement["device"]
    return change.replace(
        replaced=old_device, replaced_hardware_id=infer_hardware_id(node, change.resource, old_device)
    )


class DeviceFacts(NamedTuple):
    """All that a stored hold says of one device."""

    resource: str
    id: str
    model: str | None
    serial: str | None
    parent: str | None

    @classmethod
    def of(cls, resource: str | None, device: HeldDevice | Device | DeviceUse) -> "DeviceFacts":
        return cls(resource or "", device.id, device.model, device.serial, device.parent)

    @property
    def name_and_serial(self) -> tuple[str, str, str | None]:
        """What must be equal for a stored device to be the one that the agent has identified since."""
        return self.resource, self.id, self.serial

    def inferred_hardware_ids(self, node: str) -> tuple[str, str]:
        """Returns the hardware ID that the facts suggest, and the one to use if their serial number is not unique."""
        serial = None if self.parent else self.serial  # A partition repeats its card's serial number.
        by_serial = infer_hardware_id(node, self.resource, self.id, self.model, serial)
        return by_serial, infer_hardware_id(node, self.resource, self.id)


class Sighting(NamedTuple):
    """A time in which a device was held or listed."""

    facts: DeviceFacts
    since: datetime
    until: datetime


class HardwareGuesser:
    """Gives hardware IDs to the stored devices of one node.

    Where the agent has since identified a device of the same name and serial number, that is the answer, so that a
    card's past does not break in two at the upgrade. Otherwise the ID is inferred from the stored facts.
    """

    def __init__(self, node: str, identified: Iterable[tuple[DeviceFacts, str]], sightings: Iterable[Sighting]) -> None:
        """`identified` has devices with their hardware IDs, oldest first. `sightings` are of those without."""
        self._node = node
        self._identified: dict[tuple[str, str, str | None], str] = {}
        for facts, known_id in identified:
            self._identified.setdefault(facts.name_and_serial, known_id)
        self._ambiguous_ids = self._find_ambiguous_ids(sightings)

    def guess(self, facts: DeviceFacts) -> str:
        if known_id := self._identified.get(facts.name_and_serial):
            return known_id
        by_serial, by_name = facts.inferred_hardware_ids(self._node)
        return by_name if by_serial in self._ambiguous_ids else by_serial

    def _find_ambiguous_ids(self, sightings: Iterable[Sighting]) -> set[str]:
        """Returns the IDs, inferred from serial numbers, that several devices would share.

        One serial number under two names is one renamed device only if the two names were not in use at the same time.
        """
        spans: defaultdict[str, dict[str, tuple[datetime, datetime]]] = defaultdict(dict)
        for facts, since, until in sightings:
            if facts.serial:
                by_serial, _ = facts.inferred_hardware_ids(self._node)
                span_by_name = spans[by_serial]
                first, last = span_by_name.get(facts.id, (since, until))
                span_by_name[facts.id] = min(first, since), max(last, until)

        ambiguous = set()
        for inferred_id, span_by_name in spans.items():
            for (earlier_start, earlier_end), (later_start, _) in pairwise(sorted(span_by_name.values())):
                if later_start < earlier_end or later_start == earlier_start:
                    ambiguous.add(inferred_id)
        return ambiguous
