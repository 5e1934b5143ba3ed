"""Decides how a run has ended. This module does no I/O.

A Job's success is not enough. The pod's binding must name the device, and the device must have stayed healthy.
"""

from datetime import datetime, timedelta
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.api.kinds import DeviceBinding
from devledger.api.model import Json
from devledger.api.retest import RetestRun, RunResult
from devledger.api.status import Health

START_MINUTES = 10
"""How long a pod may take to be scheduled and to pull its image."""
_BINDING_SECONDS = 60
"""How long after a Job's end its pod's binding may take to tell how the device has fared."""
_SUCCESS_CONDITIONS = ("Complete",)
# Kubernetes sets `Failed` only once the pod has stopped, which one that hangs in a driver never does.
_FAILURE_CONDITIONS = ("Failed", "FailureTarget")


class Ending(NamedTuple):
    result: RunResult
    message: str
    """It continues "the test NAME"."""


class Evidence(NamedTuple):
    """What the API server has of a run."""

    job: Json | None
    pod: Pod | None = None
    binding: DeviceBinding | None = None


def judge_run(run: RetestRun, evidence: Evidence, now: datetime) -> Ending | None:
    """Returns None while the run goes on."""
    job, pod, binding = evidence
    if job is None:
        return Ending(RunResult.CANCELLED, "was cancelled, since its Job was deleted")
    if binding and binding.status.devices and not _names_device(binding, run):
        return Ending(RunResult.WRONG_DEVICE, f"does not count, since its pod got {binding.status.device_ids}")
    if binding and binding.status.verified is False:
        return Ending(RunResult.WRONG_DEVICE, "does not count, since its container lacked the device's files")

    if success := _find_condition(job, _SUCCESS_CONDITIONS):
        return _judge_success(binding, now - datetime.fromisoformat(success["lastTransitionTime"]))
    if failure := _find_condition(job, _FAILURE_CONDITIONS):
        return _judge_failure(job, failure, pod)
    has_started = pod is not None and pod.phase != "Pending"
    if not has_started and now - run.started_at > timedelta(minutes=START_MINUTES):
        return Ending(RunResult.NOT_STARTED, f"did not start within {START_MINUTES}m: {_explain_wait(pod)}")
    return None


def _names_device(binding: DeviceBinding, run: RetestRun) -> bool:
    return {(device.resource, device.id) for device in binding.status.devices} == {(run.resource, run.device)}


def _find_condition(job: Json, types: tuple[str, ...]) -> Json | None:
    conditions: list[Json] = job.get("status", {}).get("conditions", [])
    for condition in conditions:
        if condition["type"] in types and condition["status"] == "True":
            return condition
    return None


def _judge_success(binding: DeviceBinding | None, since_end: timedelta) -> Ending | None:
    if binding is None or not binding.status.devices or binding.status.released_at is None:
        if since_end <= timedelta(seconds=_BINDING_SECONDS):
            return None
        return Ending(RunResult.WRONG_DEVICE, "does not count, since no binding confirms its run on the device")
    status = binding.status
    if status.health_changes or any(device.health is Health.UNHEALTHY for device in status.devices):
        return Ending(RunResult.FAILED, "failed: it exited with 0, but the device did not stay healthy")
    return Ending(RunResult.PASSED, "passed")


def _judge_failure(job: Json, failure: Json, pod: Pod | None) -> Ending:
    if failure.get("reason") == "DeadlineExceeded":
        return Ending(RunResult.TIMED_OUT, f"did not end within {job['spec']['activeDeadlineSeconds']}s")
    if pod is None or pod.deleted_at:
        return Ending(RunResult.CANCELLED, "was cancelled, since its pod was deleted")
    if pod.reason:  # The kubelet has refused or evicted the pod, which says nothing about the device.
        return Ending(RunResult.NOT_STARTED, f"could not run: {pod.reason}")
    for status in (*pod.statuses, *pod.init_statuses):
        if status.terminated and status.terminated.exit_code:
            return Ending(RunResult.FAILED, f"failed with exit code {status.terminated.exit_code}")
    return Ending(RunResult.FAILED, "failed")


def _explain_wait(pod: Pod | None) -> str:
    if pod is None:
        return "its Job has no pod; the Job's Events say why"
    for condition in pod.conditions:
        if condition.type == "PodScheduled" and condition.status != "True" and condition.message:
            return condition.message
    return f"the Events of the pod {pod.name} say why"
