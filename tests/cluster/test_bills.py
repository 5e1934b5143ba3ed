"""No hour leaves a bill unmarked when a node joins or is deleted, or when its history is restored."""

import json
from datetime import datetime, timedelta

from devledger.api import names
from devledger.api.model import format_time
from devledger.sandbox import installation
from tests.support.cluster import resource, sim_resource
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually


def find_hold(cluster, node, pod):
    holds = cluster.get("devicehistories", node).get("holds", ())
    return next((hold for hold in holds if hold["podUID"] == pod.uid), None)


def get_lease(cluster, node):
    return cluster.get("leases", names.AGENT_LEASE_PREFIX + node.name, names.DEFAULT_NAMESPACE)


def test_a_bill_outlasts_a_restored_history_and_a_node_that_is_deleted_while_no_operator_runs(new_cluster):
    cluster = new_cluster(kind="simulated", nodes=1, agent_flags=["--lease-period=1s", "--history-period=1s"])
    node = cluster.node1
    cluster.create(resource("DeviceProfile", "cards", spec={"resources": [sim_resource()]}))
    cluster.wait_for_allocatable(node, 8)
    backup = eventually(lambda: cluster.get("devicehistories", node))
    joined_at = cluster.get("nodes", node)["metadata"]["creationTimestamp"]

    def is_bill_marked(*period):
        return "may be missing" in cluster.devledger("usage", "--since", "30d", *period).stderr

    assert backup["nodeJoinedAt"] == joined_at
    assert (is_bill_marked("--until", joined_at), is_bill_marked()) == (False, True)

    brief = cluster.run_pod(resources={SIM_GPU: 1}, command="true")
    recorded = eventually(lambda: find_hold(cluster, node, brief))
    brief.delete()
    del backup["metadata"]["resourceVersion"]
    cluster.kubectl("replace", "-f", "-", stdin=json.dumps(backup))
    assert eventually(lambda: find_hold(cluster, node, brief)) == recorded

    lasting = cluster.run_pod(resources={SIM_GPU: 1})
    late_enough = cluster.wait_for_binding(lasting, phase="Bound").status.bound_at + timedelta(seconds=3)
    cluster.operator.stop()
    eventually(lambda: datetime.fromisoformat(get_lease(cluster, node)["spec"]["renewTime"]) > late_enough)
    for process in (node.agent, node.kubelet):
        process.stop(force=True)
    last_heard = datetime.fromisoformat(get_lease(cluster, node)["spec"]["renewTime"])
    cluster.delete("nodes", node)

    def garbage_collector_has_been_there():
        lease = get_lease(cluster, node)
        return lease is None or all(owner["kind"] != "Node" for owner in lease["metadata"]["ownerReferences"])

    eventually(garbage_collector_has_been_there)
    cluster.operator.start()
    lost = eventually(lambda: find_hold(cluster, node, lasting))
    assert (lost["outcome"], lost["endedAt"], lost["endEstimated"]) == ("NodeLost", format_time(last_heard), True)
    eventually(lambda: get_lease(cluster, node) is None)

    node.kubelet.start()
    eventually(lambda: cluster.get("nodes", node))
    installation.renew_agent_token(cluster.api, node)
    node.agent.start()
    eventually(lambda: "nodeGoneAt" not in cluster.get("devicehistories", node))
    assert cluster.get("devicehistories", node)["nodeJoinedAt"] == joined_at
