"""The life of a pod in which nothing runs. All of its state is in its status, so it outlasts a restart."""

import copy
import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from devledger.api.model import Json, format_time
from devledger.sandbox.simulated.allocation import is_sidecar
from devledger.sandbox.simulated.plugins import PluginError

_RETRY_SECONDS = 10
_KILLED = 143
_STEP = re.compile(r"\b(true|false|sleep (?:\d*\.?\d+|inf)|exit \d{1,3})")

_TEST = re.compile(r"\[ \$(\w+) = (\S+) \] && exit (\d{1,3})")


def outcome(container: Json, env: Mapping[str, str] | None = None) -> tuple[float, int]:
    """How long the command would run, and its exit status. One with no `true`, `false`, `sleep` or `exit` stays."""
    script = " ".join([*container.get("command", []), *container.get("args", [])])
    if (test := _TEST.search(script)) and env and env.get(test[1]) == test[2]:
        script = f"{script[: test.start()]} exit {test[3]}"
    steps = _STEP.findall(_TEST.sub("", script))
    if not steps:
        return math.inf, 0
    seconds = sum(float(step.split()[1]) for step in steps if step.startswith("sleep"))
    return seconds, int(steps[-1].split()[1]) if steps[-1].startswith("exit") else int(steps[-1] == "false")


def _stamp(moment: float) -> str:
    return format_time(datetime.fromtimestamp(moment, UTC))


def _seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def _waiting(container: Json) -> Json:
    state = {"waiting": {"reason": "ContainerCreating"}}
    fixed = {"name": container["name"], "image": container["image"], "imageID": ""}
    return fixed | {"ready": False, "started": False, "restartCount": 0, "state": state}


class Life:
    def __init__(self, pod: Json, start_container: Callable[[Json, Json, int], Mapping[str, str]]) -> None:
        """`start_container` takes pod, container and restart count. It returns the variables, or raises PluginError."""
        self.pod = pod
        self._start_container = start_container
        self._not_before: dict[str, float] = {}
        self._started: dict[str, float] = {}
        self._env: dict[str, Mapping[str, str]] = {}
        known = copy.deepcopy(pod.get("status", {}))
        self.status: Json = {key: known[key] for key in ("phase", "startTime", "reason", "message") if key in known}
        for field, listed in (("initContainerStatuses", "initContainers"), ("containerStatuses", "containers")):
            self.status[field] = known.get(field) or [_waiting(each) for each in pod["spec"].get(listed, [])]

    @property
    def ended(self) -> bool:
        return self.status.get("phase") in ("Succeeded", "Failed")

    @property
    def container_statuses(self) -> list[Json]:
        return [*self.status["initContainerStatuses"], *self.status["containerStatuses"]]

    def _terminate(self, status: Json, code: int, now: float) -> None:
        ended = {"exitCode": code, "reason": "Error" if code else "Completed", "finishedAt": _stamp(now)}
        status.update(ready=False, started=False, state={"terminated": status["state"]["running"] | ended})

    def end(self, phase: str, now: float, **why: str) -> None:
        for status in self.container_statuses:
            if "running" in status["state"]:
                self._terminate(status, _KILLED, now)
        self.status.update(phase=phase, **why)

    def _advance(self, container: Json, status: Json, policy: str, now: float) -> int | None:
        """Moves one container on. Returns its exit status once it has ended for good."""
        name = container["name"]
        if "running" in status["state"]:
            seconds, code = outcome(container, self._env.get(name))
            if now >= self._started.get(name, _seconds(status["state"]["running"]["startedAt"])) + seconds:
                self._terminate(status, code, now)
                if policy == "Always" or (policy == "OnFailure" and code):
                    status.update(lastState=status["state"], state={"waiting": {"reason": "CrashLoopBackOff"}})
                    self._not_before[name] = now + _RETRY_SECONDS * status["restartCount"]
                    status["restartCount"] += 1
        elif "waiting" in status["state"] and now >= self._not_before.get(name, 0):
            try:
                self._env[name] = self._start_container(self.pod, container, status["restartCount"])
            except PluginError as error:
                status["state"] = {"waiting": {"reason": "CreateContainerConfigError", "message": str(error)}}
                self._not_before[name] = now + _RETRY_SECONDS
            else:
                status.update(ready=True, started=True, state={"running": {"startedAt": _stamp(now)}})
                self._started[name] = now
        return int(status["state"]["terminated"]["exitCode"]) if "terminated" in status["state"] else None

    def _initialize(self, now: float) -> bool:
        spec = self.pod["spec"]
        policy = "Never" if spec["restartPolicy"] == "Never" else "OnFailure"
        for container, status in zip(spec.get("initContainers", []), self.status["initContainerStatuses"], strict=True):
            code = self._advance(container, status, "Always" if is_sidecar(container) else policy, now)
            if code:
                self.end("Failed", now)
            if not (status["started"] if is_sidecar(container) else code == 0):
                return False
        return True

    def advance(self, now: float) -> None:
        if self.ended:
            return
        spec = self.pod["spec"]
        began = _seconds(self.status.setdefault("startTime", _stamp(now)))
        if self.pod["metadata"].get("deletionTimestamp"):
            self.end("Failed", now)
        elif now >= began + spec.get("activeDeadlineSeconds", math.inf):
            message = "Pod was active on the node longer than the specified deadline"
            self.end("Failed", now, reason="DeadlineExceeded", message=message)
        elif self._initialize(now):
            statuses = self.status["containerStatuses"]
            pairs = zip(spec["containers"], statuses, strict=True)
            codes = [self._advance(container, status, spec["restartPolicy"], now) for container, status in pairs]
            if None not in codes:
                self.end("Failed" if any(codes) else "Succeeded", now)
            elif all("waiting" not in status["state"] or status["restartCount"] for status in statuses):
                self.status["phase"] = "Running"

    def report(self) -> Json:
        ready = str(all(status["ready"] for status in self.status["containerStatuses"]))
        conditions = [{"type": kind, "status": ready} for kind in ("Ready", "ContainersReady")]
        return copy.deepcopy(self.status) | {"conditions": conditions}
