"""Puts the evidence into plain sentences. Nothing here decides anything."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from devledger.api.device_errors import DeviceError, ErrorProcess, HealthChange, HoldHealth, LogCoverage
from devledger.api.model import format_time
from devledger.api.status import EndedBy
from devledger.api.wording import format_short_list
from devledger.history.outcomes import Outcome
from devledger.history.records import UNKNOWN, HoldRecord
from devledger.history.trials import Scope, Suspect
from devledger.history.why.case import Case
from devledger.history.why.failures import CLOCK_TOLERANCE, Failure, FailureKind
from devledger.history.why.trouble import Bearing, Sign

_MOST_DISTURBANCES_TOLD = 2
_SECONDS_PER_UNIT = {"day": 86_400, "hour": 3600, "minute": 60}
_REMARK_BY_BEARING = {
    Bearing.AFTER_FAILURE: "That is too late to count as the cause.",
    Bearing.LONG_BEFORE: "The pod ran on, and that fault was over when it failed.",
    Bearing.ORDER_UNKNOWN: "Whether that was before the failure is not known.",
    Bearing.OTHER_PROCESS: "That was in a process outside the pod.",
    Bearing.PROCESS_UNKNOWN: "That is an application's error, but it may have been another pod's.",
    Bearing.CAUSE_UNKNOWN: "Both hardware and software can cause that.",
}


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _format_duration(duration: timedelta) -> str:
    seconds = int(duration.total_seconds())
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return _format_count(seconds // unit_seconds, unit)
    return _format_count(seconds, "second")


def _format_relative_time(time: datetime, failure: Failure) -> str:
    failed_at = failure.exact_time
    if failed_at is None:
        return f"at {format_time(time)}"
    if time == failed_at:
        return "in the second of the failure"
    return f"{_format_duration(abs(time - failed_at))} {'before' if time < failed_at else 'after'} the failure"


def describe_place(hold: HoldRecord) -> str:
    if not hold.devices:
        return f"on {hold.node}, with no recorded device"
    names = ["an unidentified device" if device == UNKNOWN else device for device in hold.devices]
    return f"with {format_short_list(names, 8)} on {hold.node}"


def _describe_end(hold: HoldRecord) -> str:
    """Returns what happened to a pod that did not succeed, as a predicate."""
    _, _, cause = (hold.outcome or "").partition(": ")
    if hold.failed:
        return f"failed ({cause})" if cause else "failed"
    if hold.ended_by is EndedBy.NODE:
        return "was lost with its node"
    if hold.ended_by is EndedBy.UNKNOWN:
        return "disappeared unobserved"
    if cause and hold.lacks_files:
        return "was started without its device's files, and crashed"
    if cause:
        return f"was refused ({cause})"
    return f"was {(hold.outcome or 'ended').lower()}"


def _describe_restarts(failure: Failure) -> str:
    hold = failure.hold
    restarts = f"{hold.pod} ran {describe_place(hold)}, and was restarted {_format_count(hold.restarts, 'time')}."
    if failure.kind is FailureKind.OUT_OF_MEMORY:
        ending = "was killed for lack of memory"
    elif hold.lacks_files:
        ending = "lacked its device's files, and ended"
    elif failure.kind is FailureKind.DISRUPTION:
        ending = "was lost with its node"
    elif failure.exit_code is None:
        ending = "ended"
    else:
        ending = f"exited with {failure.exit_code}"
    when = f"at {format_time(failure.time)}" if failure.time else "at a time that is not recorded"
    return f"{restarts} Before the latest restart, its container {ending} {when}."


def describe_failure(failure: Failure, *, is_first_of_several: bool = False) -> str:
    hold = failure.hold
    if failure.is_restart:
        return _describe_restarts(failure)
    when = f"{'at' if failure.exact_time else 'at about'} {format_time(failure.earliest_time)}"
    if is_first_of_several:
        return f"The first pod to fail was {hold.pod}, {describe_place(hold)}. It {_describe_end(hold)} {when}."
    return f"{hold.pod} {_describe_end(hold)} {when}, {describe_place(hold)}."


def name_event(event: DeviceError | HealthChange) -> str:
    return event.code if isinstance(event, DeviceError) else str(event.health)


def _describe_event(event: DeviceError | HealthChange) -> str:
    if isinstance(event, DeviceError):
        return f"logged {event.code}"
    return "vanished" if event.health is HoldHealth.REMOVED else "became unhealthy"


def _describe_details(event: DeviceError | HealthChange) -> str:
    """Returns the end of a sentence about the event."""
    repeats = f" ({event.count} times in all)" if isinstance(event, DeviceError) and event.count > 1 else ""
    return f"{repeats}: {event.message.rstrip('.')}." if event.message else f"{repeats}."


def is_repetition(sign: Sign, earlier: Sign) -> bool:
    """Returns whether the sign only says that a hardware error, which is told already, made the device unhealthy."""
    event, error = sign.event, earlier.event
    if not isinstance(event, HealthChange) or not isinstance(error, DeviceError):
        return False
    is_same_device = sign.hold is earlier.hold and event.device == error.device
    is_same_time = abs(event.time - error.time) <= CLOCK_TOLERANCE
    return event.health is HoldHealth.UNHEALTHY and earlier.concerns_hardware and is_same_device and is_same_time


def describe_sign(sign: Sign, failure: Failure) -> str:
    event = sign.event
    device = event.device
    if sign.hold is not failure.hold:
        device += f" on {sign.hold.node}, which {sign.hold.pod} had,"
    sentence = f"{device} {_describe_event(event)} {_format_relative_time(sign.time, failure)}"
    sentence += _describe_details(event)
    if sign.bearing is Bearing.BLAMES_WORKLOAD and isinstance(event, DeviceError):
        proof = (
            "it was in a process of this pod" if event.process is ErrorProcess.OWN else "no other pod had the device"
        )
        return f"{sentence} That is an application's error, and {proof}."
    remark = _REMARK_BY_BEARING.get(sign.bearing)
    return f"{sentence} {remark}" if remark else sentence


def describe_harmless_sign(sign: Sign) -> str:
    """Describes trouble on the device of a pod that has not failed."""
    hold, event = sign.hold, sign.event
    device = f"{event.device} on {hold.node}, which {hold.pod} had,"
    return f"{device} {_describe_event(event)} at {format_time(sign.time)}{_describe_details(event)}"


def describe_checks(hold: HoldRecord, *, has_signs: bool) -> Iterator[str]:
    """Yields what was checked on the pod's devices without proving anything, and what could not be checked."""
    if not hold.devices:
        return
    for disturbance in hold.disturbances[-_MOST_DISTURBANCES_TOLD:]:
        until = f"until {format_time(disturbance.until)}" if disturbance.until else "on"
        yield (
            f"A process that did not hold {disturbance.device} used it from {format_time(disturbance.since)} {until}. "
            "That can make a job fail, for example for lack of device memory."
        )
    if hold.kernel_log is None:
        yield f"The kernel log of {hold.node} was not read for this pod, so errors of its devices would not show."
    elif hold.kernel_log is not LogCoverage.COMPLETE:
        yield f"Part of the kernel log of {hold.node} was missed, so errors of its devices may be missing."
    elif not has_signs:
        yield "The kernel log shows no error of its devices while it ran, and none was reported unhealthy."


def describe_suspect(row: Suspect) -> str:
    name = f"The node {row.node}" if row.scope is Scope.NODE else f"{row.device} on {row.node}"
    return f"{name} {'is a suspect' if row.suspect else 'may be bad'}: {row.evidence}"


def describe_alike(failures: Sequence[Failure]) -> str:
    places = sorted(f"{failure.hold.node}/{failure.hold.devices[0]}" for failure in failures)
    return (
        f"{len(failures)} pods exited with {failures[0].exit_code}, each on different devices: "
        f"{format_short_list(places)}."
    )


def describe_lack_of_comparison(hold: HoldRecord, *, has_others: bool) -> str:
    if UNKNOWN in hold.devices:
        return "Its devices are not all identified, so they cannot be compared with others."
    if has_others:
        return "The other failures do not rule out one bad device or node, and none of its devices is a known suspect."
    return "There is no other failure of this workload to compare with, and none of its devices is a known suspect."


def describe_departed_peer(peer: HoldRecord, failure: Failure) -> str:
    when = _format_relative_time(peer.ended_at or peer.started_at, failure)
    return f"{peer.pod} of the same {peer.owner} {_describe_end(peer)} {when}, which may have taken this pod down."


def describe_fallen_peers(peers: Sequence[HoldRecord], failure: Failure) -> str:
    last = max(peers, key=lambda peer: peer.ended_at or peer.started_at)
    when = _format_relative_time(last.ended_at or last.started_at, failure)
    if len(peers) == 1:
        return f"{last.pod} ran beside it on {last.node}, and {_describe_end(last)} {when}."
    return f"{len(peers)} pods that ran beside it failed or were ended too, the last of them {when}."


def describe_other_failure(failure: Failure, signs: Sequence[Sign]) -> str:
    sentence = f"Apart from that, {describe_failure(failure)}"
    for sign in signs:
        if sign.bearing in (Bearing.BLAMES_HARDWARE, Bearing.BLAMES_WORKLOAD):
            return f"{sentence} {describe_sign(sign, failure)}"
    return sentence


def describe_outcomes(holds: Sequence[HoldRecord]) -> str:
    """Sums up pods of which none has failed."""
    if len(holds) > 1:
        counts = Counter((hold.outcome or "running").lower() for hold in holds)
        parts = [f"{count} {outcome}" for outcome, count in counts.most_common()]
        return f"{len(holds)} pods had devices: {', '.join(parts)}."
    (hold,) = holds
    if hold.ended_at is None:
        return f"{hold.pod} has run since {format_time(hold.started_at)}, {describe_place(hold)}."
    ending = "succeeded" if hold.outcome == Outcome.SUCCEEDED else _describe_end(hold)
    return f"{hold.pod} {ending} at {format_time(hold.ended_at)}, {describe_place(hold)}."


def describe_limits(case: Case) -> Iterator[str]:
    """Yields what the verdict does not cover."""
    if case.may_lack_failures:
        yield "The record of this period is incomplete, so a failure may be missing from it."
    if case.recreated_at:
        created_at = format_time(case.recreated_at)
        yield f"This is about an earlier {case.name}. The one that was created at {created_at} has had no device."
    if case.earlier_holds:
        failed_count = sum(hold.failed for hold in case.earlier_holds)
        pods = _format_count(len(case.earlier_holds), "pod")
        yield f"The name was used before, by {pods} of which {failed_count} failed. That is not counted here."
