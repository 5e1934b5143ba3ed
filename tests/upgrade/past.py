"""Holds whose outcome or device is easy to record wrongly. Each pod is named for its case."""

from itertools import count

from devledger.api import names
from tests.support.cluster import resource, sim_resource
from tests.support.machine import Machine
from tests.support.pods import container
from tests.support.waiting import eventually

NAMESPACE = "team-a"
CARD, ZIGBEE, RADIO = "example.com/card", "example.com/zigbee", "example.com/radio"
TRAVELLING_STICK = "usb-10c4-ea60-0001A7"

_HOST_ROOT = "/run/host"
# Long enough for the hold to count in `usage`, whose times are whole seconds.
_WORK = "sleep 2"


class UsbHost(Machine):
    """Lets a test plug USB devices into a real node.

    A real node shares the machine's sysfs. So its agent reads another root, as it does in a pod. That root has a
    made-up sysfs, and the node's own /dev and NVIDIA driver.
    """

    def __init__(self, node):
        for folder in ("/dev", "/run/nvidia"):
            node.run("mkdir", "-p", folder, _HOST_ROOT + folder)
            node.run("mount", "--bind", folder, _HOST_ROOT + folder)
        super().__init__(node.path(_HOST_ROOT))
        self._node = node
        self._minors = count(400)
        self._due_device_files = []
        self.plug("1-9", vendor="1d6b", product="0002", interfaces=[])
        node.agent.restart([f"--host-root={_HOST_ROOT}"])
        node.agent.wait_until_ready()

    def touch(self, *paths):
        for path in paths:
            if path.startswith("/dev/"):
                self._due_device_files.append(path)
            else:
                super().touch(path)

    def plug(self, port, **facts):
        """Makes the device files last, since they are what makes the agent look at sysfs."""
        super().plug(port, **facts)
        while self._due_device_files:
            self._node.add_device(self._due_device_files.pop(), next(self._minors))


class Past:
    """Brings the cases about. It needs nodes on which nothing else runs yet, since it reboots one."""

    def __init__(self, cluster):
        self.cluster = cluster
        cluster.new_namespace(NAMESPACE)
        self._hosts = {node.name: UsbHost(node) for node in cluster.nodes}
        self._serve_devices()
        self._reboot_under_a_pod()
        self._end_pods_in_every_way()
        self._move_a_stick_to_another_node()
        self._swap_two_sticks_under_one_id()

    def _serve_devices(self):
        for node in self.cluster.nodes:
            node.add_device("/dev/card0", 500)
            node.add_device("/dev/card1", 501)
        resources = [
            sim_resource(CARD, path="/dev/card[01]", group={"id": "CARD-{number}"}, env="CARD"),
            {"name": ZIGBEE, "groups": [{"usb": [{"vendor": "10c4", "product": "ea60"}]}]},
            {"name": RADIO, "groups": [{"usb": [{"vendor": "0403", "product": "6001"}], "id": "radio-{port}"}]},
        ]
        self.cluster.create(resource("DeviceProfile", "past", spec={"resources": resources}))
        for node in self.cluster.nodes:
            self.cluster.wait_for_allocatable(node, 2, CARD, timeout=60)

    def _run(self, name, node, wanted=CARD, **manifest):
        return self.cluster.run_pod(name, namespace=NAMESPACE, resources={wanted: 1}, node_name=node, **manifest)

    def _run_until_bound(self, name, node, **manifest):
        pod = self._run(name, node, **manifest).wait_for("Running", timeout=90)
        self.cluster.wait_for_binding(pod, phase="Bound")
        return pod

    def _run_to_its_end(self, name, node, wanted=CARD, **manifest):
        pod = self._run(name, node, wanted, **manifest).wait_for("Succeeded", "Failed", timeout=90)
        self.cluster.wait_for_binding(pod, phase="Released")
        return pod

    def _reboot_under_a_pod(self):
        """After a reboot no container runs, and the kubelet is back before the agent is."""
        node = self.cluster.node2
        pod = self._run_until_bound("rebooted", node)
        eventually(lambda: pod.uid in node.path("/var/lib/devledger/state.json").read_text())
        node.agent.stop()
        node.kubelet.stop()
        tasks = ("ctr", "--namespace=k8s.io", "tasks")
        for task in node.run(*tasks, "list", "--quiet").split():
            node.run(*tasks, "kill", "--signal=KILL", task)
        eventually(lambda: "RUNNING" not in node.run(*tasks, "list"))
        node.kubelet.start()
        assert pod.wait_for("Failed", timeout=90).status["reason"] == "UnexpectedAdmissionError"
        node.agent.start()
        self.cluster.wait_for_binding(pod, phase="Released", timeout=90)

    def _end_pods_in_every_way(self):
        cluster, node = self.cluster, self.cluster.node1
        pin = {names.USE_ANNOTATION: "CARD-1"}
        deleted = self._run_until_bound("deleted", node, annotations=pin)
        # Its node is named, so the kubelet admits it at once, with the one card that is left.
        refused = self._run_to_its_end("wrong-device", node, annotations=pin)
        cluster.wait_for_binding(refused, reason="WrongDevice")

        evicted = self._run_until_bound("evicted", node)
        self._run_to_its_end("exits-3", cluster.node2, command=f"{_WORK}; exit 3")
        eviction = resource("Eviction", evicted.name, "policy/v1")
        cluster.api.request("POST", f"/api/v1/namespaces/{NAMESPACE}/pods/{evicted.name}/eviction", eviction)
        eventually(lambda: evicted.get() is None)
        deleted.delete()

        containers = [container("main", {CARD: 1}, _WORK), container("helper", command="sleep 3; exit 143")]
        self._run_to_its_end("helper-exits-143", node, containers=containers)

    def _hold_stick(self, pod_name, node, wanted):
        self.cluster.wait_for_allocatable(node, 1, wanted, timeout=60)
        self._run_to_its_end(pod_name, node, wanted, command=_WORK)

    def _unplug(self, node, port, served_as):
        self._hosts[node.name].unplug(port)
        self.cluster.wait_for_allocatable(node, 0, served_as, timeout=60)

    def _move_a_stick_to_another_node(self):
        first, second = self.cluster.nodes
        self._hosts[first.name].plug("1-1", serial="0001A7")
        self._hold_stick("stick-on-node-1", first, ZIGBEE)
        self._unplug(first, "1-1", ZIGBEE)
        self._hosts[second.name].plug("1-3", serial="0001A7")
        self._hold_stick("stick-on-node-2", second, ZIGBEE)

    def _swap_two_sticks_under_one_id(self):
        node = self.cluster.node1
        radio = {"vendor": "0403", "product": "6001", "interfaces": [["ttyUSB1"]]}
        self._hosts[node.name].plug("1-2", serial="OLD111", **radio)
        self._hold_stick("before-swap", node, RADIO)
        self._unplug(node, "1-2", RADIO)
        self._hosts[node.name].plug("1-2", serial="NEW222", **radio)
        self._hold_stick("after-swap", node, RADIO)
