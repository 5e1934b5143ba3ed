"""An agent over a host of plain files, a checkpoint file, and objects as its watches would hand them in."""

import asyncio
import contextlib
import itertools
from datetime import timedelta

from devledger.agent.main import Agent
from devledger.agent.observers.dra_objects import list_pod_claims, parse_own_claim
from devledger.agent.settings import AgentSettings
from devledger.agent.state import file, saver
from devledger.api.core import Pod
from devledger.api.model import format_time, now
from devledger.controller.bindings import plan
from devledger.devices import dra
from devledger.kubelet import checkpoint
from devledger.kubelet.claim import ClaimUse
from devledger.ledger import report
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
            cdi_dir=directory / "cdi",
            state_dir=directory / "state",
        )
        self.settings.device_plugin_dir.mkdir()
        self.spec, self.pods, self.entries, self.registered, self.capacity = {}, {}, [], {}, {}
        self.cordons = {}
        self.client = None
        self.container_runtime = "containerd://2.1.4"
        self.inventory = {"uid": "inventory", "status": {}}
        self._versions = itertools.count(1)
        self._tasks = []

    @property
    def node(self):
        return self.agent.loop.snapshot

    async def start(self, *, api=True):
        """Without `api`, nothing has been listed yet, and the agent has only its saved state."""
        self.agent = agent = Agent(self.settings, self.client)
        self.observers, self.allocator = agent.observers, agent.allocator
        watcher = self.observers.host.watcher
        saving = saver.run(agent.loop, self.settings.state_dir, self.observers.inbox)
        self._tasks = [asyncio.create_task(saving), asyncio.create_task(watcher.run())]
        await self._until(watcher.first_scan_done.is_set)
        if api:
            await self.connect()
        else:
            self.refresh()

    async def connect(self):
        for name, pod in self.pods.items():
            self.observers.pods.put(f"default/{name}", pod)
        for watch in self.observers.watches.values():
            watch.synced.set()
            watch.connected = True
        self.set_capacity(self.capacity)
        for name, cordon in self.cordons.items():
            self.observers.cordons.store.put(name, cordon)
        self.observers.cordons.on_listed()
        await self.rescan()
        for watch in self.observers.watches.values():
            watch.connection_changed_at -= 60  # What happens from here on is no backlog.

    async def stop(self):
        await asyncio.sleep(0)
        for task in self._tasks:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def restart(self, *, keep_state=True, api=True):
        await self.stop()
        if not keep_state:
            (self.settings.state_dir / file.FILE_NAME).unlink()
        await self.start(api=api)

    async def _until(self, condition):
        async with asyncio.timeout(20):
            while not condition():
                assert not any(task.done() and task.exception() for task in self._tasks), self._tasks
                await asyncio.sleep(0.001)

    async def apply(self, *resources, **fields):
        self.spec = {"resources": list(resources), **fields}
        await self.rescan()

    def put_inventory(self, version=None, **status):
        self.inventory["status"] |= status
        number = version or next(self._versions)
        metadata = {"uid": self.inventory["uid"], "generation": number, "resourceVersion": str(number)}
        self.observers.inventory.put(
            NAME, {"metadata": metadata, "spec": self.spec, "status": self.inventory["status"]}
        )

    async def rescan(self):
        self.put_inventory()
        self.refresh()
        await self._until(lambda: self.observers.host.is_current)
        self.refresh()

    def refresh(self):
        path = self.settings.device_plugin_dir / checkpoint.FILE_NAME
        path.write_bytes(checkpoints.content(self.entries, self.registered))
        self.agent.loop.catch_up()

    def set_capacity(self, capacity):
        self.capacity = capacity
        status = {"capacity": capacity, "nodeInfo": {"containerRuntimeVersion": self.container_runtime}}
        self.observers.nodes.put(NAME, {"metadata": {"name": NAME}, "status": status})

    def register(self, resource, healthy, capacity=None):
        """As another plugin does."""
        self.registered[resource] = healthy
        self.set_capacity(self.capacity | {resource: capacity or len(healthy)})
        self.refresh()

    def cordon(self, device, name=None, age=0):
        metadata = {"name": (name := name or device), "creationTimestamp": ago(age)}
        self.cordons[name] = {"metadata": metadata, "spec": {"node": NAME, "device": device, "reason": "RMA-1"}}
        self.observers.cordons.store.put(name, self.cordons[name])
        self.refresh()

    def uncordon(self, name):
        self.observers.cordons.store.drop(name, self.cordons.pop(name))
        self.refresh()

    def put(self, pod):
        self.pods[pod["metadata"]["name"]] = pod
        self.observers.pods.put(f"default/{pod['metadata']['name']}", pod)

    def admit(self, name, resource, ids, paths=(), **pod):
        """As the kubelet does: it drops ended pods from its checkpoint, asks the plugin, and writes the answer down."""
        if resource in self.node.listings:
            paths = [host_path for host_path, *_ in self.allocator.prepare(resource, ids).devices]
        live = {uid(each) for each, it in self.pods.items() if it["status"]["phase"] in ("Pending", "Running")}
        self.entries = [each for each in self.entries if each["PodUID"] in live]
        self.entries.append(checkpoints.entry(uid(name), resource, ids, devices=paths))
        self.put(pod_json(name, {"main": {resource: len(ids)}}, **pod))
        self.refresh()

    def claim(self, name, *results, resource=CARD):
        """An allocated ResourceClaim. A result is a request, a device's ID, and any further fields."""
        results = [
            {"request": request, "driver": dra.DRIVER, "pool": NAME, "device": dra.device_name(resource, device)}
            | dict(*more)
            for request, device, *more in results
        ]
        metadata = {"name": name, "uid": uid(name)}
        return parse_own_claim({"metadata": metadata, "status": {"allocation": {"devices": {"results": results}}}})

    def schedule(self, name, *claims, takes=None, late=False, **pod):
        """Binds a pod. `takes` has each container's claims, as a claim or a claim and a request."""
        takes = takes or {"main": claims}
        wanted = [{"name": claim.name, "resourceClaimName": claim.name} for claim in claims]
        obj = pod_json(name, dict.fromkeys(takes, ()), spec={"resourceClaims": wanted}, **pod)
        for container, taken in zip(obj["spec"]["containers"], takes.values(), strict=True):
            pairs = (each if isinstance(each, tuple) else (each, None) for each in taken)
            container["resources"] = {"claims": [{"name": claim.name, "request": only} for claim, only in pairs]}
        self.put(obj)
        users = dict(list_pod_claims(Pod.model_validate(obj)))
        self.observers.claims.put(uid(name), [], [ClaimUse(uid(name), each, users[each.name], late) for each in claims])
        self.refresh()

    async def prepare(self, claim):
        prepared = await self.agent.dra.preparer.prepare(self.allocator, claim.uid)
        self.refresh()
        return prepared

    def keep_specs(self, clock=0):
        self.agent.dra.preparer.reconcile(self.allocator, self.node, clock, thoroughly=True)
        self.refresh()

    def published(self):
        return sorted(entry.offer.device.row.id for entry in self.node.pool)

    def set_status(self, name, **status):
        self.put(self.pods[name] | {"status": self.pods[name]["status"] | status})
        self.refresh()

    def run(self, name):
        running = {"name": "main", "containerID": "containerd://1", "state": {"running": {"startedAt": ago(0)}}}
        self.set_status(name, phase="Running", containerStatuses=[running])

    def finish(self, name):
        self.set_status(name, phase="Succeeded", containerStatuses=[])

    def delete(self, name):
        self.observers.pods.drop(f"default/{name}", self.pods.pop(name))
        self.refresh()

    def status(self):
        return report.build_agent_status(self.node, self.agent.publisher.update_change_log(self.node))

    def rows(self):
        return {row.id: row for row in self.status().devices}

    def bindings(self):
        """The status of each binding that the operator would make, by pod."""
        pods = plan.group_by_pod(self.status().assignments).values()
        return {each[0].pod: plan.build_binding(NAME, each).status for each in pods}

    def shown(self, name):
        binding = self.bindings()[name]
        return binding.device_ids, binding.phase, binding.reason

    def offered(self, resource=CARD):
        """The IDs that the kubelet may hand out."""
        return sorted(each for one in self.node.listings.get(resource, ()) if one.healthy for each in one.ids)
