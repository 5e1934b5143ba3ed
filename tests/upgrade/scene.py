"""Two nodes with as much on them as an upgrade could lose."""

from devledger.api import names
from tests.support.cluster import resource, sim_resource
from tests.support.nvml import Nvml, uuid
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually

SHARED, SPARE, GPU = "example.com/shared", "example.com/spare", "example.com/gpu"
FOREIGN, MIG = "squat.ai/card", "nvidia.com/mig-1g.10gb"
ONE = {SIM_GPU: 1}
SPARES = "/dev/spare[0-9]"


def _spares(id_template):
    """Nothing expects these devices and nobody is evicted from them, so they may fail without a disruption."""
    return sim_resource(SPARE, path=SPARES, group={"id": id_template}, env="SPARE", onChange={"evict": False})


def _has_settled(status):
    """A waiting pod's reservation names no container, and stays for as long as the pod waits."""
    is_pod_on_its_way = any(reservation.container for reservation in status.reservations)
    return not is_pod_on_its_way and status.handled_sequence == status.changes[-1].sequence


class Scene:
    def __init__(self, cluster):
        self.cluster = cluster
        self.standing = {}
        """By name: the pods that are left alone."""
        self.holders, self.waiters = {}, {}
        """By node: the pod that has SIM-0, and the pinned one that waits for it."""
        self.gone = []
        """The pods that held a device and were deleted."""
        self._serve()
        self._start_pods()
        self._age()

    def _serve(self):
        cluster, (node1, node2) = self.cluster, self.cluster.nodes
        gpus, minors = Nvml(node1.path("/run").parent, 3), iter(range(200, 300))
        gpus.add_nodes(lambda path: node1.add_device(f"/dev/{path.name}", next(minors)))
        slices = gpus.partition(2, [7, 8])
        for number in range(4):
            node2.add_device(f"/dev/spare{number}", 300 + number)
        spec = {
            "resources": [
                sim_resource(path="/dev/sim[0-3]", group={"controlPaths": ["/dev/simctl"]}),
                sim_resource(SHARED, path="/dev/sim[45]", group={"count": 3}, env="SHARED", allowExclusive=True),
            ],
            "expect": [{"resource": SIM_GPU, "count": 4}],
            "onChange": {"taint": True, "evict": True},
        }
        cluster.create(resource("DeviceProfile", "cards", spec=spec))
        own_spec = {
            "resources": [{"name": GPU, "groups": [{"nvml": {}}]}],
            "ignore": [uuid(1)],
            "fingerprintPeriod": "2s",
        }
        cluster.set_spec(node1, own_spec, allocatable={SIM_GPU: 4, SHARED: 6, GPU: 1})
        cluster.set_spec(node2, {"resources": [_spares("OLD-{number}")]}, allocatable={SIM_GPU: 4, SPARE: 4})
        cluster.device_plugin(node1, FOREIGN, paths=["/dev/sim6", "/dev/sim7"])
        cluster.device_plugin(node1, MIG, ids={mig: [f"/dev/nvidia{gpus.gpus[2]['minor']}"] for mig in slices})

    def _pinned(self, node, device, name=None, wanted=SIM_GPU):
        pin = {names.USE_ANNOTATION: f"{node.name}/{device}"}
        return self.cluster.run_pod(name, resources={wanted: 1}, annotations=pin)

    def _start_pods(self):
        cluster, (node1, node2) = self.cluster, self.cluster.nodes
        for node in cluster.nodes:
            self.holders[node] = self._pinned(node, "SIM-0", f"first-on-{node.name}")
            cluster.wait_for_binding(self.holders[node], phase="Bound")
            assert self.holders[node].cards() == ["SIM-0"]
        running = [
            self._pinned(node1, "SIM-1", "pinned"),
            self._pinned(node2, "OLD-0", "earlier-spec", SPARE),
            self._pinned(node2, "OLD-1", "unplugged", SPARE),
            cluster.run_pod("plain", resources=ONE, on=node2),
            cluster.run_pod("replicas", resources={SHARED: 4}, on=node1),
            cluster.run_pod("gpu", resources={GPU: 1}),
            cluster.run_pod("mig", resources={MIG: 1}),
            cluster.run_pod("foreign", resources={FOREIGN: 1}),
        ]
        for pod in running:
            cluster.wait_for_binding(pod.wait_for("Running", timeout=60), phase="Bound")
        ended = [
            cluster.run_pod("succeeded", resources=ONE, on=node1, command="true"),
            cluster.run_pod("failed", resources=ONE, on=node1, command="exit 3"),
        ]
        for pod in ended:
            cluster.wait_for_binding(pod, phase="Released")
        hopeless = self._pinned(node1, "SIM-99", "hopeless")
        cluster.wait_for_binding(hopeless, phase="Pending", reason="CardUuidMismatch")
        self.standing = {pod.name: pod for pod in (*running, *ended, hopeless)}
        self._queue_up()

    def _age(self):
        """Leaves one device held under an ID that the spec no longer gives, and one held and unplugged."""
        cluster, node2 = self.cluster, self.cluster.node2
        node2.path("/dev/spare1").unlink()
        cluster.wait_for_binding(self.standing["unplugged"], phase="Degraded")
        cluster.set_spec(node2, {"resources": [_spares("NEW-{number}")]}, allocatable={SPARE: 3})
        self.turn_over()
        for node in cluster.nodes:
            cluster.wait_for_condition(node, "AsExpected")

    def _queue_up(self):
        self.waiters = {node: self._pinned(node, "SIM-0") for node in self.cluster.nodes}
        for pod in self.waiters.values():
            self.cluster.wait_for_binding(pod, phase="Pending", reason="DeviceBusy")

    def run_a_short_pod(self):
        """Runs a pod on another plugin's device to its end, and deletes it."""
        pod = self.cluster.run_pod(resources={FOREIGN: 1}, command="true")
        binding = self.cluster.wait_for_binding(pod, phase="Released")
        assert [path for device in binding.status.devices for path in device.paths] == list(pod.devices())
        pod.delete()
        self.gone.append(pod)

    def turn_over(self):
        """Ends and starts pods on each node, and returns once bindings and histories tell of it."""
        cluster = self.cluster
        for pod in self.holders.values():
            pod.delete(wait=False, grace=1)
        self.run_a_short_pod()
        for pod in self.waiters.values():
            cluster.wait_for_binding(pod, phase="Bound", pin="Satisfied", device_ids="SIM-0", timeout=60)
            assert pod.cards() == ["SIM-0"]
        self.gone += self.holders.values()
        self.holders = self.waiters
        self._queue_up()
        eventually(lambda: {pod.uid for pod in self.gone} <= {hold["podUID"] for hold in self.past_holds()})
        for node in cluster.nodes:
            cluster.wait_for_inventory(node, _has_settled)

    def past_holds(self):
        return [hold for history in self.cluster.list("devicehistories") for hold in history.get("holds", ())]
