"""The commands to run next. Each works with the `view` role in the namespace, unless it is marked for an admin."""

import shlex
from datetime import timedelta

from devledger.api.model import format_time
from devledger.devices.identity import is_unique
from devledger.history.records import HoldRecord
from devledger.history.why.case import Case, NextStep, Verdict
from devledger.history.why.failures import Failure, find_peer_that_left_before


def _build_step(purpose: str, *words: str, needs_admin: bool = False) -> NextStep:
    return NextStep(purpose=purpose, command=shlex.join(words), needs_admin=needs_admin)


def _build_action(purpose: str, *words: str) -> NextStep:
    return _build_step(purpose, *words, needs_admin=True).replace(changes_cluster=True)


def _name_hardware(hold: HoldRecord, device: str) -> str:
    """Prefers a name that no other card can have taken since. A MIG device's trouble is that of its GPU."""
    for use in hold.uses:
        if use.id == device and use.parent:
            return f"{hold.node}/{use.parent}"
        if use.id == device and use.serial and not is_unique(use.id):
            return f"{hold.node}/{use.serial}"
    return f"{hold.node}/{device}"


def suggest_cordon(hold: HoldRecord, device: str, reason: str) -> NextStep:
    """The reason names no pod, since a cordon's reason is shown to the device's other holders."""
    purpose = "Take the device out of service, or ask an admin to"
    name = _name_hardware(hold, device)
    return _build_action(purpose, "devledger", "cordon", name, "--reason", reason)


def suggest_description(hold: HoldRecord, device: str) -> NextStep:
    purpose = "See whether the device has failed before, or ask an admin to"
    return _build_step(purpose, "devledger", "describe", _name_hardware(hold, device), needs_admin=True)


def suggest_node_cordon(node: str) -> NextStep:
    return _build_action("Take the node out of service, or ask an admin to", "kubectl", "cordon", node)


def suggest_history(case: Case) -> NextStep:
    selection = ("--pod", case.pod.pod) if case.pod else ("--owner", case.name)
    return _build_step("See each pod with its devices", "devledger", "history", "-n", case.namespace, *selection)


def suggest_reading(case: Case, failure: Failure, verdict: Verdict) -> list[NextStep]:
    """Returns where to learn more about a failure. kubectl is suggested only while the pod exists."""
    hold = failure.hold
    in_namespace = ("-n", case.namespace)
    steps = []
    if case.pod and hold.owner and find_peer_that_left_before(failure, case.holds):
        steps.append(_build_step("Ask about all of its pods", "devledger", "why", hold.owner, *in_namespace))

    exists = hold.pod_uid in case.live_pods
    if exists and verdict is Verdict.CLUSTER:
        steps.append(_build_step("Read the cluster's reason", "kubectl", "describe", "pod", hold.pod, *in_namespace))
    elif exists:
        container = ("-c", hold.containers[0]) if len(hold.containers) == 1 and failure.exit_code else ()
        previous = ("--previous",) if failure.is_restart else ()
        steps.append(_build_step("Read its log", "kubectl", "logs", hold.pod, *in_namespace, *container, *previous))
    else:
        steps.append(suggest_history(case))

    if verdict is Verdict.UNKNOWN and hold.devices:
        purpose = "Run it again on other devices, and then compare them"
        steps.append(_build_step(purpose, "devledger", "suspects", *in_namespace))
    return steps


def suggest_earlier_run(case: Case) -> list[NextStep]:
    """Returns the question about the latest earlier use of the name that had a failure, if there is one."""
    failed_holds = [hold for hold in case.earlier_holds if hold.failed and hold.ended_at]
    if not failed_holds:
        return []
    latest = max(failed_holds, key=lambda hold: hold.started_at)
    selection: tuple[str, ...] = (f"Pod/{latest.pod_uid}",)
    if case.pod is None:
        selection = (case.name, "--until", format_time(latest.started_at + timedelta(seconds=1)))
    return [_build_step("Ask about the earlier failure", "devledger", "why", *selection, "-n", case.namespace)]
