"""The disruption budget when an entire fleet reports a fault at once. The test plays the agents."""

from concurrent.futures import ThreadPoolExecutor

from devledger.api import names
from devledger.api.model import format_lease_time_now, format_time, now
from tests.support.archive import findings
from tests.support.cluster import resource
from tests.support.handlers import add_handler, wait_for_handler
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually
from tests.unit.placement.builders import cards

NODES = [f"lab-{number}" for number in range(100)]


def add_node(cluster, name):
    lease = {"leaseDurationSeconds": 3600, "renewTime": format_lease_time_now()}
    lease_name = names.AGENT_LEASE_PREFIX + name
    cluster.create(resource("Lease", lease_name, "coordination.k8s.io/v1", spec=lease), names.DEFAULT_NAMESPACE)
    cluster.create(resource("DeviceInventory", name, spec={"nodeLabels": False}))
    cluster.create(resource("Node", name, "v1"))
    cluster.patch("deviceinventories", name, {"status": {"fingerprint": "a", "devices": cards()}}, subresource="status")


def fail_every_card(cluster, name):
    rows = cards(health="Unhealthy")
    fault = {"time": format_time(now()), "type": "DeviceUnhealthy", "resource": SIM_GPU, "message": "false alarm"}
    changes = [fault | {"sequence": sequence, "device": row["id"]} for sequence, row in enumerate(rows, 1)]
    status = {"fingerprint": "b", "devices": rows, "changes": changes}
    cluster.patch("deviceinventories", name, {"status": status}, subresource="status")


def test_a_tenth_of_the_cards_is_cordoned_and_the_handler_says_how_many_wait(new_cluster):
    cluster = new_cluster(kind="simulated", nodes=1, pins=False)  # Without nodes it would have no garbage collector.
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: add_node(cluster, name), NODES))
        add_handler(cluster, "fence", cordon=True)
        list(threads.map(lambda name: fail_every_card(cluster, name), NODES))

    def wait_until_the_rest_is_held_back(held_back):
        eventually(lambda: len(cluster.operator.metrics("devledger_disruption_blocked")) == held_back, timeout=60)
        return wait_for_handler(cluster, "fence", "DisruptionBudgetExceeded", held_back=held_back)

    status = wait_until_the_rest_is_held_back(720)
    cordons = cluster.list("devicecordons")
    assert (len(cordons), status.delivered) == (80, 80)
    [finding] = findings(cluster, "Handlers")
    assert finding["message"].endswith("and 715 more")

    # A new leader knows what has been spent.
    cluster.operator.restart()
    wait_until_the_rest_is_held_back(720)
    assert len(cluster.list("devicecordons")) == 80

    # A node that is deleted takes its cordons along, and its eight cards out of the total.
    deleted = cordons[0]["spec"]["node"]
    cluster.delete("nodes", deleted)

    def list_cordoned_nodes():
        return [cordon["spec"]["node"] for cordon in cluster.list("devicecordons")]

    eventually(lambda: deleted not in list_cordoned_nodes(), timeout=60)
    eventually(lambda: len(list_cordoned_nodes()) == 79)
