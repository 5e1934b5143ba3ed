"""Handles on other vendors' programs, which run on a node from `programs/`. They share no code with devledger's."""

import hashlib
import json
import re
import secrets
import sys
from pathlib import Path

from devledger.sandbox.nodes import CARDS, DEVICE_PLUGIN_DIR
from tests.support.waiting import eventually

PROGRAMS = Path(__file__).parent / "programs"
IDS_VARIABLE = "TEST_PLUGIN_IDS"
DRA_DRIVER = "dra.example.com"


def gdp_hash(*paths, replica=0):
    """The ID that generic-device-plugin gives a group of host paths."""
    return hashlib.sha1(f"{replica}{''.join(paths)}".encode()).hexdigest()


class DevicePlugin:
    """Hands out `ids`, or else generic-device-plugin's hashes for `paths`, by default the simulated cards.

    `ids` is a list, or a mapping from an ID to its host paths. An entry of `paths` is a path or a tuple of them.
    `numa` maps an ID to its NUMA nodes. A container finds its IDs in `variable`.
    """

    def __init__(
        self,
        node,
        resource,
        *,
        ids=None,
        paths=None,
        count=1,
        numa=None,
        give_paths=True,
        allocate_seconds=0,
        variable=IDS_VARIABLE,
    ):
        if ids is None:
            paths = paths or [f"/dev/sim{index}" for index in range(CARDS)]
            groups = [[each] if isinstance(each, str) else list(each) for each in paths]
            ids = {gdp_hash(*group, replica=replica): group for group in groups for replica in range(count)}
        self.resource = resource
        self.paths = dict(ids) if isinstance(ids, dict) else {each: [] for each in ids}
        name = f"plugin-{secrets.token_hex(3)}"
        self._file = node.folder / f"{name}.json"
        self._settings = {"resource": resource, "variable": variable, "unhealthy": [], "numa": numa or {}}
        self.configure(devices=self.paths, give_paths=give_paths, allocate_seconds=allocate_seconds)
        socket = f"{node.inner_path(DEVICE_PLUGIN_DIR)}/{name}.sock"
        self.process = node.spawn(name, [sys.executable, str(PROGRAMS / "device_plugin.py"), str(self._file), socket])

    @property
    def healthy_count(self):
        return len(set(self._settings["devices"]) - set(self._settings["unhealthy"]))

    def configure(self, **settings):
        """Changes `devices` (ID to paths), `unhealthy`, `numa`, `give_paths` or `allocate_seconds` while it runs."""
        self._settings |= settings
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps(self._settings))
        draft.replace(self._file)

    def set_health(self, device, healthy):
        others = [each for each in self._settings["unhealthy"] if each != device]
        self.configure(unhealthy=others if healthy else [*others, device])

    def allocations(self):
        """The IDs of each Allocate that has begun."""
        return [json.loads(ids) for ids in re.findall(r"^allocating (.*)$", self.process.log(), re.MULTILINE)]

    def stop(self):
        self.process.stop()


class DraDriver:
    """Offers a real node's cards as `card-0` to `card-7`, of the class `dra.example.com`. Even ones have a `uuid`,
    and `card-7` has a `parentUUID`.

    A container gets the card's device file, and `DRA_CARD_<n>` set to the ID that its binding should show.
    `extended_resource` names them for a plain limit, by a second class. With `memory`, claims may share a card.
    """

    name = DRA_DRIVER

    def __init__(self, cluster, node, *, extended_resource=None, memory=None):
        self._cluster = cluster
        self._node = node
        self._sharing = {"allowMultipleAllocations": True, "capacity": {"memory": {"value": memory}}} if memory else {}
        self.parents = {"card-7": f"GPU-dra-{node.name}-parent"}
        self.uuids = {f"card-{index}": f"GPU-dra-{node.name}-{index}" for index in range(0, CARDS, 2)}
        cards = [f"card-{index}" for index in range(CARDS)]
        edits = {
            card: {
                "env": [f"DRA_CARD_{index}={self.uuids.get(card, card)}"],
                "deviceNodes": [{"path": f"/dev/sim{index}"}],
            }
            for index, card in enumerate(cards)
        }
        devices = [{"name": card, "containerEdits": edit} for card, edit in edits.items()]
        cdi = {"cdiVersion": "0.5.0", "kind": f"{self.name}/card", "devices": devices}
        node.path(f"/run/cdi/{self.name}.json").write_text(json.dumps(cdi))
        state = cluster.sandbox.state
        name = f"dra-{secrets.token_hex(3)}"
        # The kubelet backs off from a path that has failed to register, for up to two minutes. So the path is new.
        socket = f"{state.options.kubelet_root}/plugins_registry/{name}.sock"
        self.socket = node.path(socket)
        arguments = [self.name, socket, state.inner_server, str(cluster.sandbox.authority)]
        command = [sys.executable, str(PROGRAMS / "dra_driver.py"), *arguments]
        self.process = node.spawn(name, command, {"TOKEN": state.admin_token})
        # A pod that comes before the registration waits for over a minute.
        eventually(lambda: "registered True" in self.process.log())
        selector = {"cel": {"expression": f'device.driver == "{self.name}"'}}
        self._apply("DeviceClass", self.name, {"selectors": [selector]})
        if extended_resource:
            self._apply("DeviceClass", "extended", {"selectors": [selector], "extendedResourceName": extended_resource})
        self.publish("cards", self.uuids, generation=2)

    def publish(self, name, uuids, *, generation):
        """Writes a slice that is the whole of the node's pool in this generation."""

        def device(index):
            card = f"card-{index}"
            texts = {"uuid": uuids.get(card), "parentUUID": self.parents.get(card)}
            attributes = {key: {"string": text} for key, text in texts.items() if text}
            return {"name": card, "attributes": {"index": {"int": index}, **attributes}, **self._sharing}

        node = self._node.name
        pool = {"name": node, "generation": generation, "resourceSliceCount": 1}
        spec = {"driver": self.name, "nodeName": node, "pool": pool, "devices": list(map(device, range(CARDS)))}
        self._apply("ResourceSlice", f"{node}-{name}", spec)

    def _apply(self, kind, name, spec):
        self._cluster.apply(
            {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        )

    def _request(self, count, index, memory=None):
        selectors = [{"cel": {"expression": f'device.attributes["{self.name}"].index == {index}'}}]
        exactly = {"deviceClassName": self.name, "count": count, "selectors": [] if index is None else selectors}
        share = {"capacity": {"requests": {"memory": memory}}} if memory else {}
        return {"devices": {"requests": [{"name": "card", "exactly": exactly | share}]}}

    def claim(self, name="cards", *, count=1, index=None, memory=None):
        """Makes a ResourceClaim, and returns the `claims` argument of `run_pod` for it."""
        self._apply("ResourceClaim", name, self._request(count, index, memory))
        return {name: {"resourceClaimName": name}}

    def template(self, name="cards", *, count=1, index=None):
        """As `claim`, but each pod gets a claim of its own, which goes when the pod ends."""
        self._apply("ResourceClaimTemplate", name, {"spec": self._request(count, index)})
        return {name: {"resourceClaimTemplateName": name}}


def list_pod_resources(node, kubelet_root):
    socket = node.path(f"{kubelet_root}/pod-resources")
    listed = json.loads(node.run(sys.executable, PROGRAMS / "list_pod_resources.py", socket))
    return {tuple(pod.split("/")): containers for pod, containers in listed.items()}
