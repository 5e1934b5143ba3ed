"""Joins the parts. One thread watches the node's pods; the main thread admits them one at a time and reports."""

import contextlib
import os
import threading
import time
from pathlib import Path

import tenacity

from devledger.api.model import Json, format_time, now
from devledger.sandbox.api import Api, RefusedError
from devledger.sandbox.inside import format_report
from devledger.sandbox.programs import KUBERNETES_VERSION
from devledger.sandbox.simulated.allocation import Allocator
from devledger.sandbox.simulated.plugins import PluginError, Registry
from devledger.sandbox.simulated.pod_resources import PodResources
from devledger.sandbox.simulated.pods import Life

_TICK = 0.1
_HEARTBEAT = 10
_CAPACITY = {"cpu": "64", "memory": "256Gi", "ephemeral-storage": "100Gi", "pods": "250"}


class Kubelet:
    def __init__(self, api: Api, name: str, host_root: Path, root_dir: str, *, reports_health: bool) -> None:
        self._api = api
        self._name = name
        self._host_root = host_root
        self._pod_resources_socket = host_root / root_dir.lstrip("/") / "pod-resources/kubelet.sock"
        self._reports_health = reports_health
        folder = host_root / "var/lib/kubelet/device-plugins"
        self._registry = Registry(folder, self._devices_changed)
        self._allocator = Allocator(self._registry, folder / "kubelet_internal_checkpoint")
        self._wake = threading.Event()
        self._listed = threading.Event()
        self._pods: dict[str, Json] = {}
        self._lives: dict[str, Life] = {}
        self._reported: dict[str, Json] = {}
        self._node_reported: tuple[Json, float] = ({}, 0)

    def _devices_changed(self) -> None:
        self._allocator.save()
        self._wake.set()

    @tenacity.retry(retry=tenacity.retry_always, wait=tenacity.wait_fixed(0.3))
    def _watch_pods(self) -> None:
        fields = f"spec.nodeName={self._name}"
        listed = self._api.request("GET", f"/api/v1/pods?fieldSelector={fields}")
        self._pods = {pod["metadata"]["uid"]: pod for pod in listed["items"]}
        self._listed.set()
        for event in self._api.watch("pods", fields=fields, since=listed["metadata"]["resourceVersion"]):
            pods = self._pods | {(uid := event["object"]["metadata"]["uid"]): event["object"]}
            if event["type"] == "DELETED":
                del pods[uid]
            self._pods = pods
            self._wake.set()

    def _active_pods(self) -> list[Json]:
        return [life.pod for life in self._lives.values() if not life.ended]

    def _device_number(self, host_path: str) -> int:
        """A simulated card is a plain file that holds its number."""
        try:
            file = self._host_root / host_path.lstrip("/")
            content = file.read_bytes() if file.is_file() else b""
            return int(content) if content.isdigit() else file.stat().st_rdev
        except OSError as error:
            raise PluginError(f"failed to generate spec: lstat {host_path}: {error.strerror}") from error

    def _start_container(self, pod: Json, container: Json, restarts: int) -> dict[str, str]:
        metadata = pod["metadata"]
        env: dict[str, str] = {}
        devices: dict[str, int] = {}
        for entry in self._allocator.of(metadata["uid"], container["name"]):
            self._allocator.plugin(entry.resource).pre_start(entry.ids)
            env |= dict(entry.response.envs)
            devices |= {each.container_path: self._device_number(each.host_path) for each in entry.response.devices}
        env |= {each["name"]: each.get("value", "") for each in container.get("env", [])}
        # A file's name has 255 bytes at most, and a pod's alone may have 253.
        name = f"{metadata['namespace']}_{metadata['name']}"[:200]
        logs = self._host_root / "var/log/pods" / f"{name}_{metadata['uid']}"
        log = logs / container["name"] / f"{restarts}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text("".join(f"{format_time(now())} stdout F {line}\n" for line in format_report(env, devices)))
        return env

    def _admit(self, pod: Json) -> None:
        life = Life(pod, self._start_container)
        self._lives = self._lives | {pod["metadata"]["uid"]: life}
        if life.ended or "startTime" in life.status or pod["metadata"].get("deletionTimestamp"):
            return
        try:
            self._allocator.admit(pod, {each["metadata"]["uid"] for each in self._active_pods()})
        except PluginError as error:
            message = f"Pod was rejected: Allocate failed due to {error}, which is unexpected"
            life.end("Failed", time.time(), reason="UnexpectedAdmissionError", message=message)

    def _health(self, resource: str, device: str) -> str:
        plugin = self._registry.plugins.get(resource)
        if plugin is None or device not in plugin.devices:
            return "Unknown"
        return "Healthy" if device in plugin.healthy else "Unhealthy"

    def _report_pod(self, uid: str, life: Life) -> None:
        for status in life.container_statuses if self._reports_health and not life.ended else ():
            status["allocatedResourcesStatus"] = [
                {
                    "name": entry.resource,
                    "resources": [
                        {"resourceID": each, "health": self._health(entry.resource, each)} for each in entry.ids
                    ],
                }
                for entry in self._allocator.of(uid, status["name"])
            ]
        metadata, report = life.pod["metadata"], life.report()
        path = self._api.path("pods", metadata["name"], metadata["namespace"])
        if report != self._reported.get(uid):
            patch = {"metadata": {"uid": uid}, "status": report}
            self._api.patch(
                "pods", metadata["name"], patch, metadata["namespace"], subresource="status", how="strategic"
            )
            self._reported[uid] = report
        if metadata.get("deletionTimestamp") and metadata.get("deletionGracePeriodSeconds"):
            self._api.request("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}})

    def _sync_pods(self) -> None:
        pods = self._pods
        self._lives = {uid: life for uid, life in self._lives.items() if uid in pods}
        self._reported = {uid: report for uid, report in self._reported.items() if uid in pods}
        # After a restart, the pods that were running must hold their devices before a new one chooses.
        new = sorted(pods.keys() - self._lives.keys(), key=lambda uid: pods[uid]["metadata"]["creationTimestamp"])
        for uid in sorted(new, key=lambda uid: "startTime" not in pods[uid]["status"]):
            self._admit(pods[uid])
        for uid, life in self._lives.items():
            life.pod = pods[uid]
            life.advance(time.time())
            try:
                self._report_pod(uid, life)
            except RefusedError as error:
                print(f"pod {life.pod['metadata']['name']}: {error}")

    def _sync_node(self) -> None:
        plugins = self._registry.plugins
        base = _CAPACITY | dict.fromkeys(self._allocator.resources, "0")
        status: Json = {
            "capacity": base | {name: str(len(plugin.devices)) for name, plugin in plugins.items()},
            "allocatable": base | {name: str(len(plugin.healthy)) for name, plugin in plugins.items()},
            "nodeInfo": {"kubeletVersion": f"v{KUBERNETES_VERSION}-simulated", "operatingSystem": "linux"},
        }
        if status == self._node_reported[0] and time.monotonic() < self._node_reported[1] + _HEARTBEAT:
            return
        if self._api.get("nodes", self._name) is None:
            labels = {"kubernetes.io/hostname": self._name, "kubernetes.io/os": "linux"}
            self._api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": self._name, "labels": labels}})
        ready = {"type": "Ready", "status": "True", "reason": "KubeletReady", "lastHeartbeatTime": format_time(now())}
        self._api.patch("nodes", self._name, {"status": status | {"conditions": [ready]}}, subresource="status")
        self._node_reported = (status, time.monotonic())

    def run(self) -> None:
        threading.Thread(target=self._watch_pods, daemon=True).start()
        pod_resources = PodResources(self._registry, self._allocator, self._active_pods)
        with contextlib.ExitStack() as servers:
            servers.callback(self._registry.start().stop, None)
            servers.callback(pod_resources.start(self._pod_resources_socket).stop, None)
            print(f"simulating {self._name} as process {os.getpid()}")
            while True:
                self._wake.clear()
                try:
                    self._sync_node()
                    if self._listed.is_set():
                        self._sync_pods()
                except (ConnectionError, RefusedError) as error:
                    print(error)
                self._wake.wait(_TICK)
