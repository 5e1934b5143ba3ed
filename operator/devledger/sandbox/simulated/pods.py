"""Works out the status of a pod in which nothing really runs.

A container's command is read for `true`, `false`, `sleep` and `exit`, which say how long it would run and how it would
end. The pod's status holds enough to go on from, so a pod survives a restart of the simulated kubelet.
"""

import copy
import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from devledger.api.model import Json, format_time
from devledger.sandbox.simulated.allocation import is_sidecar
from devledger.sandbox.simulated.plugins import PluginError

KILL_ANNOTATION_PREFIX = "killed.sandbox.devledger.io/"
"""With a container's name, this annotation kills the run of that container whose restart count is its value."""

_RETRY_SECONDS = 10
_SIGKILL_EXIT_CODE = 137
_SIGTERM_EXIT_CODE = 143
_STEP = re.compile(r"\b(true|false|sleep (?:\d*\.?\d+|inf)|exit \d{1,3})")
_EXIT_IF_EQUAL = re.compile(r"\[ \$(?P<variable>\w+) = (?P<value>\S+) \] && exit (?P<code>\d{1,3})")
"""The one form of condition that is understood, with which a command can fail on a certain card."""


class PredictedRun(NamedTuple):
    seconds: float
    exit_code: int


def predict_run(container: Json, env: Mapping[str, str] | None = None) -> PredictedRun:
    """Reads a container's command. One with no `true`, `false`, `sleep` or `exit` runs for ever."""
    script = " ".join([*container.get("command", []), *container.get("args", [])])
    condition = _EXIT_IF_EQUAL.search(script)
    if condition and env and env.get(condition["variable"]) == condition["value"]:
        script = f"{script[: condition.start()]} exit {condition['code']}"
    steps = _STEP.findall(_EXIT_IF_EQUAL.sub("", script))
    if not steps:
        return PredictedRun(math.inf, 0)

    seconds = 0.0
    exit_code = 0
    for step in steps:  # As in a shell, the last step decides the exit code.
        command, _, argument = step.partition(" ")
        if command == "sleep":
            seconds += float(argument)
        if command == "exit":
            exit_code = int(argument)
        elif command == "false":
            exit_code = 1
        else:
            exit_code = 0
    return PredictedRun(seconds, exit_code)


def _format_timestamp(moment: float) -> str:
    return format_time(datetime.fromtimestamp(moment, UTC))


def _parse_timestamp(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def _build_initial_status(container: Json) -> Json:
    return {
        "name": container["name"],
        "image": container["image"],
        "imageID": "",
        "ready": False,
        "started": False,
        "restartCount": 0,
        "state": {"waiting": {"reason": "ContainerCreating"}},
    }


def _has_ever_started(status: Json) -> bool:
    return "waiting" not in status["state"] or status["restartCount"] > 0


class SimulatedPod:
    """One pod's status, which `advance` moves on to a given time. Times are seconds since the epoch."""

    def __init__(self, pod: Json, start_container: Callable[[Json, Json, int], Mapping[str, str]]) -> None:
        """`start_container` takes pod, container and restart count. It returns the variables, or raises PluginError."""
        self.pod = pod
        self._start_container = start_container
        # These three are by container name.
        self._not_before: dict[str, float] = {}
        self._started_at: dict[str, float] = {}  # The status has this too, but only in whole seconds.
        self._env: dict[str, Mapping[str, str]] = {}
        stored = copy.deepcopy(pod.get("status", {}))
        self.status: Json = {key: stored[key] for key in ("phase", "startTime", "reason", "message") if key in stored}
        for status_field, spec_field in (
            ("initContainerStatuses", "initContainers"),
            ("containerStatuses", "containers"),
        ):
            initial = [_build_initial_status(container) for container in pod["spec"].get(spec_field, [])]
            self.status[status_field] = stored.get(status_field) or initial

    @property
    def ended(self) -> bool:
        return self.status.get("phase") in ("Succeeded", "Failed")

    @property
    def container_statuses(self) -> list[Json]:
        return [*self.status["initContainerStatuses"], *self.status["containerStatuses"]]

    def _terminate(self, status: Json, code: int, now: float) -> None:
        ended = {"exitCode": code, "reason": "Error" if code else "Completed", "finishedAt": _format_timestamp(now)}
        status.update(ready=False, started=False, state={"terminated": status["state"]["running"] | ended})

    def end(self, phase: str, now: float, **reason_and_message: str) -> None:
        """Puts the pod into a final phase, and terminates the containers that still run."""
        for status in self.container_statuses:
            if "running" in status["state"]:
                self._terminate(status, _SIGTERM_EXIT_CODE, now)
        self.status.update(phase=phase, **reason_and_message)

    def _end_container_if_due(self, container: Json, status: Json, restart_policy: str, now: float) -> None:
        name = container["name"]
        run = predict_run(container, self._env.get(name))
        annotations = self.pod["metadata"].get("annotations", {})
        if annotations.get(KILL_ANNOTATION_PREFIX + name) == str(status["restartCount"]):
            run = PredictedRun(0, _SIGKILL_EXIT_CODE)
        started_at = self._started_at.get(name, _parse_timestamp(status["state"]["running"]["startedAt"]))
        if now < started_at + run.seconds:
            return
        self._terminate(status, run.exit_code, now)
        if restart_policy == "Always" or (restart_policy == "OnFailure" and run.exit_code):
            status.update(lastState=status["state"], state={"waiting": {"reason": "CrashLoopBackOff"}})
            self._not_before[name] = now + _RETRY_SECONDS * status["restartCount"]
            status["restartCount"] += 1

    def _start_container_if_due(self, container: Json, status: Json, now: float) -> None:
        name = container["name"]
        if now < self._not_before.get(name, 0):
            return
        try:
            self._env[name] = self._start_container(self.pod, container, status["restartCount"])
        except PluginError as error:
            status["state"] = {"waiting": {"reason": "CreateContainerConfigError", "message": str(error)}}
            self._not_before[name] = now + _RETRY_SECONDS
        else:
            status.update(ready=True, started=True, state={"running": {"startedAt": _format_timestamp(now)}})
            self._started_at[name] = now

    def _advance_container(self, container: Json, status: Json, restart_policy: str, now: float) -> int | None:
        """Moves one container on. Returns its exit code once it has ended and will not be restarted."""
        if "running" in status["state"]:
            self._end_container_if_due(container, status, restart_policy, now)
        elif "waiting" in status["state"]:
            self._start_container_if_due(container, status, now)
        if "terminated" in status["state"]:
            return int(status["state"]["terminated"]["exitCode"])
        return None

    def _advance_init_containers(self, now: float) -> bool:
        """Moves the init containers on, in order. Returns whether the other containers may start."""
        spec = self.pod["spec"]
        init_policy = "Never" if spec["restartPolicy"] == "Never" else "OnFailure"
        for container, status in zip(spec.get("initContainers", []), self.status["initContainerStatuses"], strict=True):
            restart_policy = "Always" if is_sidecar(container) else init_policy
            exit_code = self._advance_container(container, status, restart_policy, now)
            if exit_code:
                self.end("Failed", now)
            lets_next_start = status["started"] if is_sidecar(container) else exit_code == 0
            if not lets_next_start:
                return False
        return True

    def _advance_main_containers(self, now: float) -> None:
        spec = self.pod["spec"]
        statuses = self.status["containerStatuses"]
        exit_codes = []
        for container, status in zip(spec["containers"], statuses, strict=True):
            exit_codes.append(self._advance_container(container, status, spec["restartPolicy"], now))
        if None not in exit_codes:
            self.end("Failed" if any(exit_codes) else "Succeeded", now)
        elif all(_has_ever_started(status) for status in statuses):
            self.status["phase"] = "Running"

    def advance(self, now: float) -> None:
        if self.ended:
            return
        spec = self.pod["spec"]
        start_time = _parse_timestamp(self.status.setdefault("startTime", _format_timestamp(now)))
        if self.pod["metadata"].get("deletionTimestamp"):
            self.end("Failed", now)
        elif now >= start_time + spec.get("activeDeadlineSeconds", math.inf):
            message = "Pod was active on the node longer than the specified deadline"
            self.end("Failed", now, reason="DeadlineExceeded", message=message)
        elif self._advance_init_containers(now):
            self._advance_main_containers(now)

    def build_status(self) -> Json:
        """Returns a copy of the status with its conditions, to send to the API server."""
        ready = str(all(status["ready"] for status in self.status["containerStatuses"]))
        conditions = [{"type": kind, "status": ready} for kind in ("Ready", "ContainersReady")]
        return copy.deepcopy(self.status) | {"conditions": conditions}
