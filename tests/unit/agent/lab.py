"""An agent's picture over a host of plain files, a checkpoint file, and pods as the API server sends them."""

import asyncio
import contextlib
import itertools
from datetime import timedelta

from devledger.agent import report, specs, state
from devledger.agent.picture import Picture
from devledger.agent.saver import Saver
from devledger.agent.serving import Serving
from devledger.agent.settings import AgentSettings
from devledger.api.core import Node
from devledger.api.model import format_time, now
from devledger.cluster.kinds import PODS
from devledger.cluster.watch import Watch
from devledger.controller import wanted_bindings
from devledger.kubelet import checkpoint
from tests.support.machine import Machine
from tests.unit.kubelet import checkpoints

NAME = "lab-1"
CARD = "example.com/card"
STICK = "example.com/stick"


def cards(name=CARD, path="/dev/sim[0-9]*", serve=True, **group):
    groups = [{"paths": [{"path": path}], "id": "SIM-{number}", **group}]
    return {"name": name, "serve": serve, "groups": groups}


def sticks(**fields):
    return {"name": STICK, "groups": [{"usb": [{"vendor": "10c4", "product": "ea60"}]}], **fields}


def uid(name):
    return f"uid-{name}"


def ago(seconds):
    return format_time(now() - timedelta(seconds=seconds))


def pod_json(name, limits, annotations=None, phase="Pending", age=0, spec=None, **status):
    """`limits` has each container's resources."""
    containers = [{"name": each, "resources": {"limits": wants}} for each, wants in limits.items()]
    return {
        "metadata": {"name": name, "namespace": "default", "uid": uid(name), "annotations": annotations},
        "spec": {"nodeName": NAME, "containers": containers, **(spec or {})},
        "status": {"phase": phase, "startTime": ago(age), **status},
    }


class Lab:
    def __init__(self, directory):
        self.machine = Machine(directory / "host")
        self.settings = AgentSettings(
            node_name=NAME,
            host_root=self.machine.root,
            device_plugin_dir=directory / "device-plugins",
            kubelet_root=directory,
            state_dir=directory / "state",
        )
        self.settings.device_plugin_dir.mkdir()
        self.spec, self.pods, self.entries, self.registered, self.capacity = {}, {}, [], {}, {}
        self._generations = itertools.count(1)
        self._tasks = []

    async def start(self, *, api=True):
        """Without `api`, nothing has been listed yet, and the agent has only its saved state."""
        self.picture = picture = Picture(self.settings, state.load(self.settings.state_dir, NAME))
        self.serving = Serving(picture, self.settings.device_plugin_dir)
        self.log = report.ChangeLog()
        saver = Saver(picture, self.settings.state_dir)
        self._tasks = [asyncio.create_task(saver.run()), asyncio.create_task(picture.hardware.run())]
        await self._until(picture.hardware.surveyed.is_set)
        picture.drawn.set()
        if api:
            await self.connect()
        else:
            self.refresh()

    async def connect(self):
        watch = self.picture.pod_watch = Watch(None, PODS, self.picture.pods, silence=90)
        for name, pod in self.pods.items():
            self.picture.pods.put(f"default/{name}", pod)
        watch.synced.set()
        watch.connected = True
        self.set_capacity(self.capacity)
        await self.rescan()

    async def stop(self):
        for task in self._tasks:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def restart(self, *, keep_state=True, api=True):
        await self.stop()
        if not keep_state:
            (self.settings.state_dir / state.FILE_NAME).unlink()
        await self.start(api=api)

    async def _until(self, condition):
        async with asyncio.timeout(20):
            while not condition():
                assert not any(task.done() and task.exception() for task in self._tasks), self._tasks
                await asyncio.sleep(0.001)

    async def apply(self, *resources, **fields):
        self.spec = {"resources": list(resources), **fields}
        await self.rescan()

    async def rescan(self):
        hardware = self.picture.hardware
        hardware.configure(specs.configure(self.spec, next(self._generations), {}, {}, hardware.configuration.spec))
        await self._until(lambda: hardware.current)
        self.refresh()

    def refresh(self):
        path = self.settings.device_plugin_dir / checkpoint.FILE_NAME
        path.write_bytes(checkpoints.content(self.entries, self.registered))
        self.picture.records.read_checkpoint()
        self.picture.refresh()

    def set_capacity(self, capacity):
        self.capacity = capacity
        self.picture.node = Node.model_validate({"metadata": {"name": NAME}, "status": {"capacity": capacity}})

    def register(self, resource, healthy, capacity=None):
        """As another plugin does."""
        self.registered[resource] = healthy
        self.set_capacity(self.capacity | {resource: capacity or len(healthy)})
        self.refresh()

    def put(self, pod):
        self.pods[pod["metadata"]["name"]] = pod
        self.picture.pods.put(f"default/{pod['metadata']['name']}", pod)

    def admit(self, name, resource, ids, paths=(), **pod):
        """As the kubelet does: it drops ended pods from its checkpoint, asks the plugin, and writes the answer down."""
        if resource in self.picture.listings:
            paths = [host_path for host_path, *_ in self.serving.allocate(resource, ids).devices]
        live = {uid(each) for each, it in self.pods.items() if it["status"]["phase"] in ("Pending", "Running")}
        self.entries = [each for each in self.entries if each["PodUID"] in live]
        self.entries.append(checkpoints.entry(uid(name), resource, ids, devices=paths))
        self.put(pod_json(name, {"main": {resource: len(ids)}}, **pod))
        self.refresh()

    def set_status(self, name, **status):
        self.put(self.pods[name] | {"status": self.pods[name]["status"] | status})
        self.refresh()

    def run(self, name):
        running = {"name": "main", "containerID": "containerd://1", "state": {"running": {"startedAt": ago(0)}}}
        self.set_status(name, phase="Running", containerStatuses=[running])

    def finish(self, name):
        self.set_status(name, phase="Succeeded", containerStatuses=[])

    def delete(self, name):
        self.picture.pods.drop(f"default/{name}", self.pods.pop(name))
        self.refresh()

    def status(self):
        self.log.observe(self.picture.catalog.devices)
        return report.status(self.picture, self.log, [])

    def rows(self):
        return {row.id: row for row in self.status().devices}

    def bindings(self):
        """The status of each binding that the operator would make, by pod."""
        pods = wanted_bindings.by_pod(self.status().assignments).values()
        return {each[0].pod: wanted_bindings.bound(NAME, each).status for each in pods}

    def shown(self, name):
        binding = self.bindings()[name]
        return binding.device_ids, binding.phase, binding.reason

    def offered(self, resource=CARD):
        """The IDs that the kubelet may hand out."""
        return sorted(each for one in self.picture.listings.get(resource, ()) if one.healthy for each in one.ids)
