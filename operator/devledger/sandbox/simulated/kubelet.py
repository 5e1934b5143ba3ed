"""The main loop of a simulated node.

One thread watches the node's pods. The main thread admits them one at a time, moves them on, and reports their status
and the Node's. Dictionaries that another thread reads are replaced and never changed, so they need no lock.
"""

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
from devledger.sandbox.simulated.pods import SimulatedPod

_TICK_SECONDS = 0.1
_HEARTBEAT_SECONDS = 10
_CAPACITY = {"cpu": "64", "memory": "256Gi", "ephemeral-storage": "100Gi", "pods": "250"}


def _admission_order(pod: Json) -> tuple[bool, str]:
    """Sorts pods by age. After a restart, those that were running come first, to keep their devices from new ones."""
    is_new = "startTime" not in pod["status"]
    return is_new, pod["metadata"]["creationTimestamp"]


class Kubelet:
    def __init__(self, api: Api, name: str, host_root: Path, root_dir: str, *, reports_health: bool) -> None:
        self._api = api
        self._name = name
        self._host_root = host_root
        self._pod_resources_socket = host_root / root_dir.lstrip("/") / "pod-resources/kubelet.sock"
        self._reports_health = reports_health
        folder = host_root / "var/lib/kubelet/device-plugins"
        self._registry = Registry(folder, self._on_devices_changed)
        self._allocator = Allocator(self._registry, folder / "kubelet_internal_checkpoint")
        self._wake = threading.Event()
        self._pods_listed = threading.Event()
        # These three are by pod UID.
        self._pods: dict[str, Json] = {}
        self._simulated_pods: dict[str, SimulatedPod] = {}
        self._reported_pod_statuses: dict[str, Json] = {}
        self._reported_node_status: Json = {}
        self._node_reported_at = 0.0

    def _on_devices_changed(self) -> None:
        self._allocator.save()
        self._wake.set()

    @tenacity.retry(retry=tenacity.retry_always, wait=tenacity.wait_fixed(0.3))
    def _watch_pods(self) -> None:
        """Lists and watches the node's pods. The decorator repeats this for ever, whether it returns or raises."""
        fields = f"spec.nodeName={self._name}"
        listed = self._api.request("GET", f"/api/v1/pods?fieldSelector={fields}")
        self._pods = {pod["metadata"]["uid"]: pod for pod in listed["items"]}
        self._pods_listed.set()
        for event in self._api.watch("pods", fields=fields, since=listed["metadata"]["resourceVersion"]):
            uid = event["object"]["metadata"]["uid"]
            pods = self._pods | {uid: event["object"]}
            if event["type"] == "DELETED":
                del pods[uid]
            self._pods = pods
            self._wake.set()

    def _active_pods(self) -> list[Json]:
        return [simulated.pod for simulated in self._simulated_pods.values() if not simulated.ended]

    def _read_device_number(self, host_path: str) -> int:
        """Returns a device file's number. A simulated card is a plain file that holds its number as text."""
        try:
            file = self._host_root / host_path.lstrip("/")
            content = file.read_bytes() if file.is_file() else b""
            return int(content) if content.isdigit() else file.stat().st_rdev
        except OSError as error:
            raise PluginError(f"failed to generate spec: lstat {host_path}: {error.strerror}") from error

    def _start_container(self, pod: Json, container: Json, restart_count: int) -> dict[str, str]:
        """Does what the kubelet does before a container starts, and returns the container's variables."""
        env: dict[str, str] = {}
        devices: dict[str, int] = {}
        for allocation in self._allocator.allocations_of(pod["metadata"]["uid"], container["name"]):
            self._allocator.get_connected_plugin(allocation.resource).pre_start(allocation.ids)
            env.update(allocation.response.envs)
            for device in allocation.response.devices:
                devices[device.container_path] = self._read_device_number(device.host_path)
        for variable in container.get("env", []):
            env[variable["name"]] = variable.get("value", "")
        self._write_container_log(pod, container, restart_count, format_report(env, devices))
        return env

    def _write_container_log(self, pod: Json, container: Json, restart_count: int, lines: list[str]) -> None:
        """Writes a log in the place and the format that containerd would."""
        metadata = pod["metadata"]
        # A file's name has 255 bytes at most, and a pod's alone may have 253.
        name = f"{metadata['namespace']}_{metadata['name']}"[:200]
        logs = self._host_root / "var/log/pods" / f"{name}_{metadata['uid']}"
        log = logs / container["name"] / f"{restart_count}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text("".join(f"{format_time(now())} stdout F {line}\n" for line in lines))

    def _admit(self, pod: Json) -> None:
        simulated = SimulatedPod(pod, self._start_container)
        self._simulated_pods = self._simulated_pods | {pod["metadata"]["uid"]: simulated}
        was_admitted_before = "startTime" in simulated.status
        if simulated.ended or was_admitted_before or pod["metadata"].get("deletionTimestamp"):
            return
        active_pod_uids = {active_pod["metadata"]["uid"] for active_pod in self._active_pods()}
        try:
            self._allocator.admit(pod, active_pod_uids)
        except PluginError as error:
            message = f"Pod was rejected: Allocate failed due to {error}, which is unexpected"
            simulated.end("Failed", time.time(), reason="UnexpectedAdmissionError", message=message)

    def _get_health(self, resource: str, device: str) -> str:
        plugin = self._registry.plugins.get(resource)
        if plugin is None or device not in plugin.devices:
            return "Unknown"
        return "Healthy" if device in plugin.healthy_ids else "Unhealthy"

    def _describe_device_health(self, pod_uid: str, container: str) -> list[Json]:
        """Builds a container's `allocatedResourcesStatus`, which the gate ResourceHealthStatus adds."""
        described = []
        for allocation in self._allocator.allocations_of(pod_uid, container):
            devices = []
            for device_id in allocation.ids:
                devices.append({"resourceID": device_id, "health": self._get_health(allocation.resource, device_id)})
            described.append({"name": allocation.resource, "resources": devices})
        return described

    def _report_pod(self, uid: str, simulated: SimulatedPod) -> None:
        """Writes the pod's status if it has changed, and completes a graceful deletion."""
        if self._reports_health and not simulated.ended:
            for container_status in simulated.container_statuses:
                container_status["allocatedResourcesStatus"] = self._describe_device_health(
                    uid, container_status["name"]
                )
        metadata = simulated.pod["metadata"]
        name = metadata["name"]
        namespace = metadata["namespace"]
        status = simulated.build_status()
        if status != self._reported_pod_statuses.get(uid):
            patch = {"metadata": {"uid": uid}, "status": status}
            self._api.patch("pods", name, patch, namespace, subresource="status", how="strategic")
            self._reported_pod_statuses[uid] = status
        if metadata.get("deletionTimestamp") and metadata.get("deletionGracePeriodSeconds"):
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
            self._api.request("DELETE", self._api.path("pods", name, namespace), options)

    def _sync_pods(self) -> None:
        pods = self._pods
        self._simulated_pods = {uid: simulated for uid, simulated in self._simulated_pods.items() if uid in pods}
        self._reported_pod_statuses = {
            uid: status for uid, status in self._reported_pod_statuses.items() if uid in pods
        }
        new_pods = [pod for uid, pod in pods.items() if uid not in self._simulated_pods]
        for pod in sorted(new_pods, key=_admission_order):
            self._admit(pod)
        for uid, simulated in self._simulated_pods.items():
            simulated.pod = pods[uid]
            simulated.advance(time.time())
            try:
                self._report_pod(uid, simulated)
            except RefusedError as error:
                print(f"pod {simulated.pod['metadata']['name']}: {error}")

    def _sync_node(self) -> None:
        """Registers the Node if need be, and writes its status on a change or when a heartbeat is due."""
        plugins = self._registry.plugins
        # As in the kubelet, a resource whose plugin is gone stays on the Node with a count of 0.
        base = _CAPACITY | dict.fromkeys(self._allocator.resources, "0")
        status: Json = {
            "capacity": base | {name: str(len(plugin.devices)) for name, plugin in plugins.items()},
            "allocatable": base | {name: str(len(plugin.healthy_ids)) for name, plugin in plugins.items()},
            "nodeInfo": {"kubeletVersion": f"v{KUBERNETES_VERSION}-simulated", "operatingSystem": "linux"},
        }
        is_heartbeat_due = time.monotonic() >= self._node_reported_at + _HEARTBEAT_SECONDS
        if status == self._reported_node_status and not is_heartbeat_due:
            return
        if self._api.get("nodes", self._name) is None:
            labels = {"kubernetes.io/hostname": self._name, "kubernetes.io/os": "linux"}
            self._api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": self._name, "labels": labels}})
        ready = {"type": "Ready", "status": "True", "reason": "KubeletReady", "lastHeartbeatTime": format_time(now())}
        self._api.patch("nodes", self._name, {"status": status | {"conditions": [ready]}}, subresource="status")
        self._reported_node_status = status
        self._node_reported_at = time.monotonic()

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
                    if self._pods_listed.is_set():
                        self._sync_pods()
                except (ConnectionError, RefusedError) as error:
                    print(error)
                self._wake.wait(_TICK_SECONDS)
