"""What takes minutes to show, or a kubelet in distress. Each test has a sandbox of its own."""

import pytest
import yaml

from devledger.ledger.flapping import STEADY_SECONDS
from devledger.sandbox.options import DRA_GATES
from tests.cluster.test_fingerprints import wait_until_handled
from tests.cluster.test_withholding import flap_a_held_card
from tests.support import dra
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.real_node,
    pytest.mark.timeout(0),  # Each wait has a limit.
    pytest.mark.skipif("not config.getoption('--soak-rounds')", reason="`make soak` runs it"),
]

FORGETTING_SECONDS = 300  # For so long the kubelet keeps a resource whose plugin has left.


def test_a_plain_limit_works_again_once_a_resource_has_moved_to_dra(new_cluster):
    cluster = new_cluster(kind="real", nodes=1, feature_gates=dict.fromkeys(DRA_GATES, True))
    node = cluster.node1

    def is_stale(status):
        return any(problem.reason in ("PluginRemembered", "StaleAllocatable") for problem in status.problems)

    cluster.serve_cards(node)
    cluster.wait_for_binding(cluster.run_pod(resources={SIM_GPU: 1}, command="true"), phase="Released")
    dra.serve(cluster, node, dra.dra_resource(SIM_GPU))
    cluster.wait_for_inventory(node, is_stale)
    pod = cluster.run_pod(resources={SIM_GPU: 1})

    cluster.wait_for_inventory(node, lambda status: not is_stale(status), FORGETTING_SECONDS + 60)
    (device,) = cluster.wait_for_binding(pod.wait_for("Running", timeout=90), phase="Bound").status.devices
    assert (pod.cards(), device.claim) == ([device.id], pod.status["extendedResourceClaimStatus"]["resourceClaimName"])
    listed = cluster.get("nodes", node)["status"]
    assert SIM_GPU not in listed["capacity"] | listed["allocatable"]


def test_a_hundred_flaps_in_a_minute_make_ten_events_with_the_recovery(new_cluster, record_property):
    cluster = new_cluster(kind="real", nodes=1)
    pod, told = flap_a_held_card(cluster, [0.3] * 100)
    cluster.wait_for_binding(pod, phase="Bound", timeout=STEADY_SECONDS + 10)
    cluster.wait_for_allocatable(cluster.node1, 1)
    wait_until_handled(cluster, cluster.node1)
    record_property("Events of 100 flaps", len(told()))
    assert told().count("DeviceUnhealthy") == 2
    assert len(told()) <= 10


def test_a_pod_that_a_node_under_pressure_evicts_has_not_failed(new_cluster):
    cluster = new_cluster(kind="real", nodes=1)
    node = cluster.node1
    cluster.serve_cards(node)
    pod = cluster.run_pod(resources={SIM_GPU: 1}).wait_for("Running")

    config = node.folder / "kubelet.yaml"
    always_short = {"evictionHard": {"nodefs.inodesFree": "99.999%"}}
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | always_short))
    node.kubelet.restart()

    eventually(lambda: pod.status.get("reason") == "Evicted", 120)
    cluster.wait_for_binding(pod, phase="Released", outcome="Evicted")
    assert [each.exit_code for each in cluster.inventory(node).status.assignments] == [None]
