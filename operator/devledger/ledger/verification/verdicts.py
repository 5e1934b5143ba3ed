"""Turns an inspection into a hold's `verified`, and into the finding `DeviceNotInContainer`.

A verdict stands until a later inspection replaces it. So nothing is written when the agent restarts, nor for each run
of a container that keeps crashing.
"""

from collections.abc import Iterator

from devledger.api.core import Pod
from devledger.api.reasons import DegradedReason
from devledger.api.wording import format_short_list
from devledger.devices.container_files import Inspection, Presence
from devledger.ledger.holds import Finding, Hold
from devledger.ledger.observations import Observations
from devledger.ledger.verification import causes


def judge(inspection: Inspection) -> bool | None:
    """Returns True if the container has all files, False if it lacks one, and otherwise None."""
    if inspection.list_absent_files():
        return False
    return None if Presence.UNKNOWN in inspection.presences else True


def with_verdict(hold: Hold, pod: Pod | None, seen: Observations) -> Hold:
    """Returns the hold with its present `verified`. It stays the same object while that does not change."""
    verified = hold.assignment.verified
    has_moved = any(reason is DegradedReason.DEVICE_MOVED for reason, _message in hold.faults)
    if seen.inspections is None or has_moved:
        verified = None
    elif inspection := seen.inspections.get(hold.order):
        verified = judge(inspection)
    if verified is False and pod and _has_finished_initialising(hold, pod):
        verified = None
    return hold if verified is hold.assignment.verified else hold.with_assignment(verified=verified)


def _has_finished_initialising(hold: Hold, pod: Pod) -> bool:
    """Whether the hold is of an init container that has done its work, so that what it lacked no longer matters."""
    for container in pod.init_containers:
        if container.name == hold.assignment.container and container.restart_policy != "Always":
            return pod.phase == "Running"
    return False


def list_findings(hold: Hold, pod: Pod | None, seen: Observations, *, served: bool) -> Iterator[Finding]:
    assignment = hold.assignment
    if assignment.verified is not False:
        return
    reason = DegradedReason.DEVICE_NOT_IN_CONTAINER
    inspection = (seen.inspections or {}).get(hold.order)
    if inspection and pod:
        yield reason, _describe(hold, pod, inspection, seen, served=served)
    elif assignment.reason == reason and assignment.message:
        yield reason, assignment.message  # An earlier run of the agent made the inspection.
    else:
        yield reason, f"the container {assignment.container} lacks a file of its devices"


def _describe(hold: Hold, pod: Pod, inspection: Inspection, seen: Observations, *, served: bool) -> str:
    absent = inspection.list_absent_files()
    paths = format_short_list(list(dict.fromkeys(file.container_paths[0] for file, _presence in absent)))
    devices = format_short_list(list(dict.fromkeys(file.device for file, _presence in absent)))
    first_file, first_presence = absent[0]
    if first_presence is Presence.OTHER_DEVICE:
        cause = causes.explain_other_device(first_file.container_paths[0])
    else:
        cause = causes.explain_missing_file(hold, pod, first_file.device, seen, served=served)
    return f"the container {hold.assignment.container} lacks {paths} of {devices}; {cause}"
