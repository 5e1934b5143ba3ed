"""Decides who is at fault for a failure, and never claims more than the evidence shows.

The verdict is about the latest incident, and within it about the pod that failed first. `_judge` tries the kinds of
evidence from the most direct to the least: how the pod was ended, what its devices logged, how the workload did on
other devices, and how other workloads did on these. Whatever was seen but proves nothing is told as well.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from devledger.history.outcomes import Outcome
from devledger.history.records import HoldRecord
from devledger.history.trials import Scope, Suspect
from devledger.history.why import advice, sentences
from devledger.history.why.alike import find_alike_failures
from devledger.history.why.case import Case, Diagnosis, FailedPod, NextStep, Verdict
from devledger.history.why.failures import (
    CLOCK_TOLERANCE,
    Failure,
    FailureKind,
    find_peer_that_left_before,
    list_failures,
    list_fallen_peers,
    trace_incident,
    was_peer_at,
)
from devledger.history.why.trouble import Bearing, Sign, list_signs

_MOST_TOLD = 4
"""How many sentences of one kind are given. A large job may have hundreds."""


@dataclass(frozen=True)
class _Judgement:
    verdict: Verdict
    summary: str
    devices: list[str]
    evidence: list[str] = field(default_factory=list)
    next_steps: list[NextStep] = field(default_factory=list)


def diagnose(case: Case) -> Diagnosis:
    failures = list_failures(case.holds, case.live_pods)
    own_failures = [failure for failure in failures if case.pod is None or failure.hold is case.pod]
    if not own_failures:
        return _build_diagnosis(case, _judge_without_failure(case), None)

    incident = trace_incident(own_failures, case.own_holds)
    first = _pick_first(incident)
    # A question about one pod is answered from its own devices, since its owner's other pods may be unrelated to it.
    peers = list_fallen_peers(first, case.own_holds)
    signs = list_signs(first.hold, first.exact_time)
    for peer in peers:
        signs += [sign for sign in list_signs(peer, first.exact_time) if sign.concerns_hardware]
    judgement = _judge(case, first, signs, failures)

    evidence = [sentences.describe_failure(first, is_first_of_several=bool(peers) or len(incident) > 1)]
    evidence += _describe_signs(signs, first)
    evidence += judgement.evidence
    if judgement.verdict in (Verdict.UNKNOWN, Verdict.WORKLOAD):
        evidence += sentences.describe_checks(first.hold, has_signs=any(sign.hold is first.hold for sign in signs))
    evidence += _describe_peers(case, first, peers)
    evidence += _describe_other_pods(case, first, peers, own_failures, judgement.verdict)
    next_steps = judgement.next_steps + advice.suggest_reading(case, first, judgement.verdict)
    return _build_diagnosis(case, replace(judgement, evidence=evidence, next_steps=next_steps), first)


def _pick_first(incident: Sequence[Failure]) -> Failure:
    """Returns the earliest failure. Of those that are too close to be ordered, one with a known cause is preferred."""
    earliest = incident[0]
    for failure in incident:
        if failure.earliest_time - earliest.earliest_time <= CLOCK_TOLERANCE and _has_direct_cause(failure):
            return failure
    return earliest


def _has_direct_cause(failure: Failure) -> bool:
    if failure.kind not in (FailureKind.CRASH, FailureKind.DISAPPEARANCE):
        return True
    bearings = {sign.bearing for sign in list_signs(failure.hold, failure.exact_time)}
    return not bearings.isdisjoint((Bearing.BLAMES_HARDWARE, Bearing.BLAMES_WORKLOAD))


def _judge(case: Case, failure: Failure, signs: Sequence[Sign], failures: Sequence[Failure]) -> _Judgement:
    devices = failure.hold.devices
    if failure.kind is FailureKind.OUT_OF_MEMORY:
        return _Judgement(Verdict.WORKLOAD, "The workload is at fault: it ran out of memory.", devices)
    if failure.kind is FailureKind.PREEMPTION:
        return _Judgement(Verdict.CLUSTER, "The cluster ended it, to make room for another pod.", devices)
    if failure.kind is FailureKind.DISAPPEARANCE:
        return _Judgement(Verdict.UNKNOWN, "devledger cannot tell whether it failed.", devices)
    if failure.kind is FailureKind.CRASH and failure.exit_code == 0:
        return _build_unknown(failure, "The container that had the devices exited with 0, so they are not the cause.")

    # This comes before the cluster, because a device's failure is a common reason for an eviction or a reboot.
    faults = [sign for sign in signs if sign.bearing is Bearing.BLAMES_HARDWARE]
    if faults:
        return _blame_faulty_devices(failure, faults)
    if failure.kind is FailureKind.DISRUPTION and failure.hold.lacks_files:
        return _Judgement(Verdict.CLUSTER, "The cluster is at fault: the container never had its device.", devices)
    if failure.kind is FailureKind.DISRUPTION:
        return _Judgement(Verdict.CLUSTER, "The cluster ended it.", devices)
    return _judge_crash(case, failure, signs, failures)


def _blame_faulty_devices(failure: Failure, faults: Sequence[Sign]) -> _Judgement:
    own_faults = [sign for sign in faults if sign.hold is failure.hold]
    culprit = min(own_faults or faults, key=lambda sign: sign.time)
    devices = list(dict.fromkeys(sign.event.device for sign in (culprit, *faults)))
    summary = f"The hardware is at fault: {culprit.event.device} on {culprit.hold.node}."
    reason = sentences.name_event(culprit.event)
    next_steps = [
        advice.suggest_cordon(culprit.hold, culprit.event.device, reason),
        advice.suggest_description(culprit.hold, culprit.event.device),
    ]
    return _Judgement(Verdict.HARDWARE, summary, devices, next_steps=next_steps)


def _judge_crash(case: Case, failure: Failure, signs: Sequence[Sign], failures: Sequence[Failure]) -> _Judgement:
    """Judges a crash that no fault of a device explains, by comparing it with other runs."""
    hold = failure.hold
    rows = _list_accused_hardware(case, hold)
    evidence = [sentences.describe_suspect(row) for row in rows[:_MOST_TOLD]]
    suspect = next((row for row in rows if row.suspect), None)

    unexplained = [other for other in failures if other is not failure and _is_on_sound_hardware(case, other)]
    alike = find_alike_failures(failure, unexplained, case.holds)
    if alike and _is_on_sound_hardware(case, failure):
        devices = _list_devices([witness.hold for witness in alike])
        summary = "The workload is at fault: it fails in the same way on different devices."
        return _Judgement(Verdict.WORKLOAD, summary, devices, [sentences.describe_alike(alike)])

    own_errors = [sign.event.device for sign in signs if sign.bearing is Bearing.BLAMES_WORKLOAD]
    if own_errors and rows:
        return _build_unknown(failure, *evidence, "A bad device can cause an application's error too.")
    if own_errors:
        summary = "The workload is at fault: it caused an error on its device."
        return _Judgement(Verdict.WORKLOAD, summary, list(dict.fromkeys(own_errors)))
    if suspect and alike:
        return _build_unknown(failure, *evidence, sentences.describe_alike(alike))
    if suspect:
        return _blame_suspect(hold, suspect, evidence)
    if not rows and hold.devices:
        evidence.append(sentences.describe_lack_of_comparison(hold, has_others=len(failures) > 1))
    return _build_unknown(failure, *evidence)


def _blame_suspect(hold: HoldRecord, suspect: Suspect, evidence: list[str]) -> _Judgement:
    if suspect.scope is Scope.NODE:
        summary = f"The hardware is probably at fault: jobs fail unusually often on {hold.node}."
        return _Judgement(Verdict.HARDWARE, summary, hold.devices, evidence, [advice.suggest_node_cordon(hold.node)])
    devices = _list_held_ids(hold, suspect)
    summary = f"The hardware is probably at fault: jobs fail unusually often on {devices[0]} on {hold.node}."
    next_steps = [] if suspect.gone else [advice.suggest_cordon(hold, devices[0], "jobs fail on it")]
    return _Judgement(Verdict.HARDWARE, summary, devices, evidence, next_steps)


def _build_unknown(failure: Failure, *evidence: str) -> _Judgement:
    return _Judgement(Verdict.UNKNOWN, "devledger cannot tell what is at fault.", failure.hold.devices, list(evidence))


def _list_held_ids(hold: HoldRecord, row: Suspect) -> list[str]:
    """Returns the IDs under which the pod had the row's device, or MIG devices of it."""
    ids = []
    for use in hold.uses:
        if use.hardware_id == row.hardware_id or (hold.node, use.parent) == (row.node, row.device):
            ids.append(use.id)
    return ids


def _list_accused_hardware(case: Case, hold: HoldRecord) -> list[Suspect]:
    """Returns the rows of the pod's node and devices that are suspects, or undecided."""
    rows = []
    for row in case.suspects:
        is_own_node = row.scope is Scope.NODE and row.node == hold.node and bool(hold.uses)
        if is_own_node or _list_held_ids(hold, row):
            rows.append(row)
    return [row for row in rows if row.suspect or row.undecided]


def _is_on_sound_hardware(case: Case, failure: Failure) -> bool:
    """Returns whether nothing casts doubt on the pod's devices, even if it would not suffice to blame them."""
    signs = list_signs(failure.hold, failure.exact_time)
    has_doubt = any(sign.concerns_hardware and sign.bearing is not Bearing.LONG_BEFORE for sign in signs)
    return not has_doubt and not _list_accused_hardware(case, failure.hold)


def _list_devices(holds: Sequence[HoldRecord]) -> list[str]:
    return list(dict.fromkeys(device for hold in holds for device in hold.devices))


def _describe_signs(signs: Sequence[Sign], failure: Failure) -> Iterator[str]:
    """Yields the signs that count first. A loss of health is left out if a hardware error at that time tells more."""
    told: list[Sign] = []
    for sign in signs:
        if not any(sentences.is_repetition(sign, earlier) for earlier in told):
            told.append(sign)
    told.sort(key=lambda sign: (sign.bearing.value, sign.hold is not failure.hold))
    for sign in told[:_MOST_TOLD]:
        yield sentences.describe_sign(sign, failure)
    if len(told) > _MOST_TOLD:
        yield f"Further errors and losses of health that are not shown: {len(told) - _MOST_TOLD}."


def _describe_peers(case: Case, first: Failure, peers: Sequence[HoldRecord]) -> Iterator[str]:
    departed = find_peer_that_left_before(first, case.holds)
    if departed and departed not in peers:
        yield sentences.describe_departed_peer(departed, first)
    if peers:
        yield sentences.describe_fallen_peers(peers, first)

    # A pod that hangs on a broken device may outlive the peers that it takes down.
    for hold in case.own_holds:
        if hold.ended_at is None and first.time and was_peer_at(hold, first.hold, first.time):
            faults = [sign for sign in list_signs(hold, first.time) if sign.bearing is Bearing.BLAMES_HARDWARE]
            if faults:
                yield f"{sentences.describe_sign(faults[0], first)} That pod still runs."
                break


def _describe_other_pods(
    case: Case, first: Failure, peers: Sequence[HoldRecord], failures: Sequence[Failure], verdict: Verdict
) -> Iterator[str]:
    """Yields the failures that have causes of their own, and a later success."""
    peer_uids = {peer.pod_uid for peer in peers}
    others = [failure for failure in failures if failure is not first and failure.hold.pod_uid not in peer_uids]
    # If nothing explains the first failure, a peer's own cause is worth knowing too.
    candidates = failures if verdict is Verdict.UNKNOWN else others
    explained = [failure for failure in candidates if failure is not first and _has_direct_cause(failure)]
    for failure in explained[-_MOST_TOLD:]:
        yield sentences.describe_other_failure(failure, list_signs(failure.hold, failure.exact_time))
    if others:
        yield f"In all, {len(failures)} of the {len(case.holds)} pods failed or restarted."

    for hold in case.own_holds:
        is_later = hold is first.hold or hold.started_at >= first.earliest_time
        if is_later and hold.outcome == Outcome.SUCCEEDED:
            yield f"Afterwards, {hold.pod} succeeded {sentences.describe_place(hold)}."
            break


def _judge_without_failure(case: Case) -> _Judgement:
    evidence = [sentences.describe_outcomes(case.own_holds)]
    signs = [sign for hold in case.own_holds for sign in list_signs(hold, None) if sign.concerns_hardware]
    evidence += [sentences.describe_harmless_sign(sign) for sign in signs[:_MOST_TOLD]]
    devices = _list_devices(case.own_holds)
    next_steps = [advice.suggest_history(case)]
    if case.may_lack_failures:
        summary = "No failure is recorded, but the record is incomplete."
        return _Judgement(Verdict.UNKNOWN, summary, devices, evidence, next_steps)
    return _Judgement(Verdict.NO_FAILURE, "Nothing failed or restarted.", devices, evidence, next_steps)


def _build_diagnosis(case: Case, judgement: _Judgement, first: Failure | None) -> Diagnosis:
    failed_pod = None
    if first:
        hold = first.hold
        failed_pod = FailedPod(
            pod=hold.pod, pod_uid=hold.pod_uid, node=hold.node, devices=hold.devices, time=first.time
        )
    return Diagnosis(
        verdict=judgement.verdict,
        summary=judgement.summary,
        namespace=case.namespace,
        name=case.name,
        evidence=[*judgement.evidence, *sentences.describe_limits(case)],
        devices=judgement.devices,
        first_failure=failed_pod,
        next_steps=[*judgement.next_steps, *advice.suggest_earlier_run(case)],
    )
