"""The agent's readings of what uses the devices, on a real node with real processes."""

from devledger.api.measuring import Measure
from tests.support import nvml
from tests.support.cluster import SIM_GPU, sim_resource
from tests.support.gpu_nodes import gpu_rows
from tests.support.waiting import consistently, eventually

GPU = "nvidia.com/gpu"
OFTEN = ["--use-period=0.5s"]


def test_a_node_says_what_it_measures_and_a_hung_reading_delays_no_binding(cluster, install_gpus):
    node = cluster.node2
    gpus = install_gpus(node, 1)
    node.agent.restart(OFTEN)
    cluster.set_spec(node, {"resources": [sim_resource()]}, allocatable={SIM_GPU: 8})
    cluster.wait_for_inventory(node, gpu_rows)
    cluster.device_plugin(node, GPU, ids={nvml.uuid(0): ["/dev/nvidia2"]})
    pod = cluster.run_pod(resources={GPU: 1}, node_name=node).wait_for("Running")
    cluster.wait_for_binding(pod, verified=True)
    gpus.use(0, nvml.pid_in_node(node, pod.get()), memory_mib=300)

    def read_metric(name):
        return [sample.value for sample in node.agent.metrics(name) if sample.labels["pod"] == pod.name]

    eventually(lambda: read_metric("devledger_binding_memory_used_bytes") == [300 * 2**20])
    before = cluster.wait_for_inventory(node, lambda status: status.handled_sequence == status.changes[-1].sequence)
    measured = {(entry.method, *entry.resources): entry.measured for entry in before.status.measuring}
    assert measured == {("NVML", GPU): list(Measure), ("OpenFiles", SIM_GPU): [Measure.PROCESSES]}
    report = cluster.devledger("doctor", check=False).stdout
    assert f"{GPU}: measures processes, activity, activity for each process, memory, energy\n" in report

    # Neither the readings nor a restart write anything.
    node.agent.restart(OFTEN)
    eventually(lambda: any(read_metric("devledger_binding_busy_seconds_total")))
    consistently(lambda: cluster.inventory(node).status.measuring == before.status.measuring, 1)
    assert cluster.inventory(node).status.to_json() == before.status.to_json()
    assert cluster.inventory(node).metadata.resource_version == before.metadata.resource_version

    gpus.change(0, processes=nvml.HANG)
    late_pod = cluster.run_pod(resources={SIM_GPU: 1}, node_name=node)
    cluster.wait_for_binding(late_pod, phase="Bound")
    hung = cluster.wait_for_inventory(node, lambda status: status.measuring[0].failed).status
    assert "did not answer" in hung.measuring[0].message
    assert gpu_rows(hung)[nvml.uuid(0)].health == "Healthy"

    gpus.change(0, processes=nvml.WORKS)
    cluster.wait_for_inventory(node, lambda status: status.measuring == before.status.measuring)
