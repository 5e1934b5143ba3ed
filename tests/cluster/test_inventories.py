"""An inventory's life, and that of the node's history."""

from tests.support.cluster import resource, sim_resource
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually


def test_an_inventory_comes_and_goes_with_its_node_unless_somebody_wrote_to_it(simulated_cluster):
    cluster = simulated_cluster
    cluster.apply(resource("DeviceInventory", "from-git", spec={"ignore": ["x"]}))
    cluster.wait_for_condition("from-git", "Ready", "False", "NodeNotFound")
    for name in ("from-git", "plain"):
        cluster.create(resource("Node", name, "v1"))
        cluster.wait_for_condition(name, "Ready", "False", "WaitingForAgent")
    made = cluster.get("deviceinventories", "plain")
    assert "spec" not in made
    assert not {"finalizers", "annotations", "labels"} & made["metadata"].keys()

    for name in ("from-git", "plain"):
        cluster.delete("nodes", name)
    eventually(lambda: cluster.get("deviceinventories", "plain") is None)
    cluster.wait_for_condition("from-git", "Ready", "False", "NodeNotFound")
    assert cluster.get("deviceinventories", "from-git")["spec"] == {"ignore": ["x"]}


def test_a_deleted_inventory_changes_no_binding_and_its_spec_serves_until_it_is_back(simulated_cluster):
    cluster, node = simulated_cluster, simulated_cluster.node1
    cluster.serve_cards(node)
    pod = cluster.run_pod(resources={SIM_GPU: 1})
    before = cluster.wait_for_binding(pod, phase="Bound")

    cluster.operator.stop()
    cluster.delete("deviceinventories", node)
    meanwhile = cluster.run_pod(resources={SIM_GPU: 1}).wait_for("Running")
    cluster.operator.start()

    cluster.wait_for_binding(meanwhile, phase="Bound", device_ids=",".join(meanwhile.cards()))
    cluster.wait_for_condition(node)
    assert cluster.binding(pod) == before


def test_a_silent_agent_is_reported_and_its_pods_still_end(simulated_cluster):
    cluster, node = simulated_cluster, simulated_cluster.node1
    cluster.set_spec(node, {"resources": [sim_resource()], "expect": [{"count": 8}]}, allocatable={SIM_GPU: 8})
    staying, ending = (cluster.run_pod(resources={SIM_GPU: 1}, command=each) for each in ("sleep inf", "sleep 4"))
    for pod in (staying, ending):
        cluster.wait_for_binding(pod.wait_for("Running"), phase="Bound")

    node.agent.stop(force=True)
    cluster.wait_for_condition(node, "Ready", "False", "AgentSilent")
    cluster.wait_for_condition(node, "AsExpected", "Unknown")
    cluster.wait_for_binding(ending, phase="Released", device_ids=",".join(ending.cards()))
    assert cluster.binding(staying).status.phase == "Bound"

    node.agent.start()
    cluster.wait_for_condition(node)


def test_the_history_of_a_node_is_deleted_thirty_days_after_the_node(simulated_cluster):
    cluster = simulated_cluster
    cluster.create(resource("DeviceHistory", "just-gone"))
    cluster.create(resource("DeviceHistory", "long-gone", nodeGoneAt="2020-01-01T00:00:00Z"))
    cluster.create(resource("Node", "newcomer", "v1"))

    eventually(lambda: cluster.get("devicehistories", "long-gone") is None)
    eventually(lambda: cluster.get("devicehistories", "just-gone")["nodeGoneAt"])
