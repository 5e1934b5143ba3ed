"""Decides how a hold ended: who ended it, and whether the workload failed.

A pod's phase does not answer either question. The kubelet marks a pod as `Failed` when it evicts or refuses it, and a
pod whose container crashes may be deleted by its controller before it gets a final phase. So `ending_of` looks first
for a sign that something outside ended the pod, and then at the containers that held the device.
"""

from collections.abc import Collection
from enum import StrEnum
from typing import NamedTuple

from devledger.api.core import DISRUPTION_TARGET, KUEUE_TERMINATION_TARGET, ContainerStatus, Pod, Termination
from devledger.api.reasons import DegradedReason
from devledger.api.status import EndedBy


class Outcome(StrEnum):
    """The fixed words of a hold's `outcome`. Only `Failed` may be followed by a cause."""

    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    DELETED = "Deleted"
    EVICTED = "Evicted"
    PREEMPTED = "Preempted"
    REALLOCATED = "Reallocated"
    NODE_LOST = "NodeLost"
    UNKNOWN = "Unknown"


class Ending(NamedTuple):
    """How a hold ended. An `Assignment`, a binding's status and a `HoldRecord` have fields of the same names."""

    outcome: str
    """The ending in words, for people."""
    ended_by: EndedBy
    failed: bool = False
    exit_code: int | None = None
    preempted_by: str | None = None


PREEMPTION_TARGET = "devledger.io/PreemptionTarget"
"""The condition that the operator gives a pod before it evicts it for a pinned pod. Its message is `preempted_by`."""

REALLOCATED = Ending(Outcome.REALLOCATED, EndedBy.CLUSTER)
NODE_LOST = Ending(Outcome.NODE_LOST, EndedBy.NODE)
UNKNOWN = Ending(Outcome.UNKNOWN, EndedBy.UNKNOWN)
WRONG_DEVICE = Ending(f"Failed: {DegradedReason.WRONG_DEVICE}", EndedBy.CLUSTER)
"""The operator ended a pod that got a device which its pin does not allow. Its container never started."""
NOT_IN_CONTAINER = Ending(f"Failed: {DegradedReason.DEVICE_NOT_IN_CONTAINER}", EndedBy.CLUSTER)
"""A container crashed that had been started without its device's files. Neither it nor the device is to blame."""

DEADLINE_EXCEEDED = "DeadlineExceeded"
"""The reason of a pod or a Job that ran for longer than its `activeDeadlineSeconds`."""
BACKOFF_LIMIT_EXCEEDED = "BackoffLimitExceeded"
"""The reason of a Job whose pods failed or restarted too often."""

LOST_CONTAINER_REASONS = ("Unknown", "ContainerStatusUnknown")
"""The runtime or the kubelet found the container gone, as after a reboot, and made up an exit code for it."""

# The keys are reasons of a pod that the kubelet ends, and of the DisruptionTarget condition of one that is deleted.
_DISRUPTIONS = {
    "Evicted": Outcome.EVICTED,
    "Terminated": Outcome.EVICTED,  # The node shuts down.
    "TerminationByKubelet": Outcome.EVICTED,
    "EvictionByEvictionAPI": Outcome.EVICTED,
    "DeletionByTaintManager": Outcome.EVICTED,
    "DeletionByDeviceTaintManager": Outcome.EVICTED,
    "Preempting": Outcome.PREEMPTED,
    "PreemptionByScheduler": Outcome.PREEMPTED,
}
_KUEUE_PREEMPTION = "WorkloadEvictedDueToPreempted"
_KUEUE_DELETION = "WorkloadDeleted"
_SIGNAL_EXIT_CODES = (137, 143)  # SIGKILL and SIGTERM.


def ending_of(pod: Pod, holders: Collection[str]) -> Ending:
    """Returns how a hold ended, given the last known state of its pod. `holders` names the containers with devices."""
    if pod.phase == "Failed" and pod.reason:
        return _ending_by_the_kubelet(pod, pod.reason, holders)

    if _was_deleted_while_running(pod):
        preemptor = _find_preemptor(pod)
        if preemptor:
            exit_code = _earlier_exit_code(pod, holders)
            return Ending(Outcome.PREEMPTED, EndedBy.CLUSTER, exit_code=exit_code, preempted_by=preemptor)
        disruption = _disruption_of(pod)
        if disruption:
            return Ending(disruption, EndedBy.CLUSTER, exit_code=_earlier_exit_code(pod, holders))
        return _ending_of_deleted_pod(pod, holders)

    if pod.phase == "Succeeded":
        return Ending(Outcome.SUCCEEDED, EndedBy.WORKLOAD, exit_code=0)
    return _ending_of_failed_pod(pod, holders)


def ending_in_failed_job(job_reason: str, exit_code: int | None) -> Ending | None:
    """Returns how a hold ended whose running pod the Job controller deleted because the Job had failed.

    `exit_code` is that of the container's last run that ended by itself. The result is None for a pod that only went
    down with the others of its Job.
    """
    if job_reason == DEADLINE_EXCEEDED:
        return Ending(f"Failed: {DEADLINE_EXCEEDED}", EndedBy.WORKLOAD, failed=True, exit_code=exit_code)
    if job_reason == BACKOFF_LIMIT_EXCEEDED and exit_code:
        outcome = f"Failed: {BACKOFF_LIMIT_EXCEEDED}, exit code {exit_code}"
        return Ending(outcome, EndedBy.WORKLOAD, failed=True, exit_code=exit_code)
    return None


def ending_without_files(ending: Ending, restarts: int) -> Ending:
    """Corrects the ending of a hold whose container lacked its device's files, so that its crashes blame no device."""
    has_failed = ending.failed and ending.exit_code != 0
    was_deleted_while_crashing = ending.ended_by is EndedBy.USER and restarts > 0 and bool(ending.exit_code)
    if has_failed or was_deleted_while_crashing:
        return NOT_IN_CONTAINER._replace(exit_code=ending.exit_code)
    return ending


def restarts_of(pod: Pod, holders: Collection[str]) -> int:
    """Returns how often the kubelet has restarted the containers in place."""
    return sum(status.restart_count for status in _statuses_of(pod.all_statuses, holders))


def last_exit_code_of_running_pod(pod: Pod, holders: Collection[str]) -> int | None:
    """Returns the exit code of the run before the containers' last restart."""
    for status in _statuses_of(pod.all_statuses, holders):
        if status.last_terminated and not _was_lost(status.last_terminated):
            return status.last_terminated.exit_code
    return None


def _statuses_of(statuses: list[ContainerStatus], containers: Collection[str]) -> list[ContainerStatus]:
    return [status for status in statuses if status.name in containers]


def _was_lost(run: Termination) -> bool:
    return run.reason in LOST_CONTAINER_REASONS


def _was_killed(run: Termination) -> bool:
    """Returns whether somebody stopped the container with a signal. Running out of memory is its own failure."""
    return run.exit_code in _SIGNAL_EXIT_CODES and run.reason != "OOMKilled"


def _describe_failure(run: Termination) -> str:
    return f"Failed: {run.reason or 'Error'}, exit code {run.exit_code}"


def _was_deleted_while_running(pod: Pod) -> bool:
    """Returns whether a deletion ended the pod. Its phase then tells only how its containers took the signal."""
    if not pod.ended:
        return True
    if pod.phase == "Succeeded":
        return pod.grace_seconds > 0  # A pod that has already ended is deleted without a grace period.
    # The garbage collector marks a running pod of a lost node as failed just before it deletes it.
    collected = any(condition.reason == "DeletionByPodGC" for condition in pod.conditions)
    return collected or pod.deleted_at is not None


def _disruption_of(pod: Pod) -> Outcome | None:
    """Reads the conditions by which Kubernetes and Kueue announce that they end a pod."""
    for condition in pod.conditions:
        if condition.status != "True":
            continue
        if condition.type == DISRUPTION_TARGET:
            return _DISRUPTIONS.get(condition.reason or "", Outcome.DELETED)
        if condition.type == KUEUE_TERMINATION_TARGET and condition.reason != _KUEUE_DELETION:
            return Outcome.PREEMPTED if condition.reason == _KUEUE_PREEMPTION else Outcome.EVICTED
    return None


def _find_preemptor(pod: Pod) -> str | None:
    """Returns the pinned pod for which the operator evicted this one. Its mark alone does not mean that it did."""
    conditions = {condition.type: condition for condition in pod.conditions if condition.status == "True"}
    if PREEMPTION_TARGET not in conditions or DISRUPTION_TARGET not in conditions:
        return None
    was_evicted = conditions[DISRUPTION_TARGET].reason == "EvictionByEvictionAPI"
    return conditions[PREEMPTION_TARGET].message if was_evicted else None


def _ending_by_the_kubelet(pod: Pod, reason: str, holders: Collection[str]) -> Ending:
    """Returns the ending of a pod that the kubelet ended or refused. Only a missed deadline is the pod's own fault."""
    if reason == DEADLINE_EXCEEDED:
        final_runs = [status.terminated for status in _statuses_of(pod.all_statuses, holders) if status.terminated]
        exit_code = final_runs[0].exit_code if final_runs else None
        return Ending(f"Failed: {reason}", EndedBy.WORKLOAD, failed=True, exit_code=exit_code)
    outcome = _DISRUPTIONS.get(reason, f"Failed: {reason}")
    return Ending(outcome, EndedBy.CLUSTER, exit_code=_earlier_exit_code(pod, holders))


def _statuses_before_deletion(pod: Pod) -> list[ContainerStatus]:
    """Returns the containers' statuses without the exits that the stopping of the pod caused."""
    if pod.statuses_before_deletion is not None:
        return pod.statuses_before_deletion
    # Nobody saw the deletion happen, so only an exit that plainly came before it counts as the container's own.
    statuses = []
    for status in pod.all_statuses:
        run = status.terminated
        came_before = run and run.finished_at and pod.deletion_began_at and run.finished_at < pod.deletion_began_at
        if run is None or (came_before and not _was_killed(run)):
            statuses.append(status)
        else:
            statuses.append(status.replace(terminated=None))
    return statuses


def _earlier_exit_code(pod: Pod, holders: Collection[str]) -> int | None:
    """Returns the exit code of the holders' last run that ended by itself, in a pod that was ended from outside."""
    for status in _statuses_of(_statuses_before_deletion(pod), holders):
        run = status.terminated or status.last_terminated
        if run and not _was_lost(run):
            return run.exit_code
    return None


def _ending_of_deleted_pod(pod: Pod, holders: Collection[str]) -> Ending:
    """Returns the ending of a pod that somebody deleted while it ran.

    The holder may have crashed or finished before that, while a helper container kept the pod running.
    """
    statuses = _statuses_of(_statuses_before_deletion(pod), holders)
    for status in statuses:
        # A container that waits to be restarted has the run that crashed as its last state.
        run = status.terminated or (status.last_terminated if status.waiting else None)
        if run and run.exit_code and not _was_lost(run):
            return Ending(_describe_failure(run), EndedBy.WORKLOAD, failed=True, exit_code=run.exit_code)

    if pod.restart_policy != "Always" and _have_finished(pod, statuses):
        return Ending(Outcome.SUCCEEDED, EndedBy.WORKLOAD, exit_code=0)
    return Ending(Outcome.DELETED, EndedBy.USER, exit_code=_earlier_exit_code(pod, holders))


def _have_finished(pod: Pod, holder_statuses: list[ContainerStatus]) -> bool:
    """Returns whether the holders did the pod's work and exited with 0. An init container only prepares that work."""
    main_containers = {container.name for container in pod.containers}
    for status in holder_statuses:
        if status.name not in main_containers or status.terminated is None or status.terminated.exit_code:
            return False
    return bool(holder_statuses)


def _ending_of_failed_pod(pod: Pod, holders: Collection[str]) -> Ending:
    """Returns the ending of a pod whose phase is `Failed` because one of its containers exited with an error."""
    # The kubelet stops a sidecar with a signal once the other containers have ended, which fails no pod.
    sidecars = {container.name for container in pod.init_containers if container.restart_policy == "Always"}
    statuses = [status for status in pod.all_statuses if status.name not in sidecars]
    holder_statuses = _statuses_of(statuses, holders)

    # The holders come first, so that the outcome describes a holder's failure if there is one.
    failed_runs = []
    for status in sorted(statuses, key=lambda status: status.name not in holders):
        if status.terminated and status.terminated.exit_code:
            failed_runs.append(status.terminated)
    if not failed_runs:
        return Ending(Outcome.FAILED, EndedBy.WORKLOAD, failed=True)

    # Argo Workflows, for one, kills its helper containers once the main one is done.
    if _have_finished(pod, holder_statuses) and all(_was_killed(run) for run in failed_runs):
        return Ending(Outcome.SUCCEEDED, EndedBy.WORKLOAD, exit_code=0)

    real_failures = [run for run in failed_runs if not _was_lost(run)]
    if not real_failures:
        return Ending(_describe_failure(failed_runs[0]), EndedBy.NODE)

    # The exit code is 0 only if no holder failed. `suspects` then does not count the failure against the device.
    holder_runs = [status.terminated for status in holder_statuses if status.terminated]
    exit_code = max((run.exit_code for run in holder_runs if not _was_lost(run)), key=abs, default=None)
    return Ending(_describe_failure(real_failures[0]), EndedBy.WORKLOAD, failed=True, exit_code=exit_code)
