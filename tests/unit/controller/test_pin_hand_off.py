"""The Node labels with which a pod is left to its scheduler, and the choice of a node for a pod that is steered."""

import pytest

from devledger.api import limits, names
from devledger.api.core import Node, Pod
from devledger.api.model import format_time
from devledger.cluster.errors import ForbiddenError
from devledger.cluster.kinds import BINDINGS, NODES
from devledger.placement.node_constraints import find_obstacle
from tests.unit.controller.pin_cluster import PinCluster, manifest
from tests.unit.placement.builders import GPU, cards, hold, mixed_cards

H100 = "model=*H100*"
H100S, A100S = cards(2, model="H100"), cards(2, model="A100")
REFUSED = {"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}}


@pytest.fixture
async def operator():
    async with PinCluster().running() as running:
        yield running


def list_open_nodes(operator, name="pod"):
    """Returns the nodes that the pod's affinity lets the scheduler choose."""
    assert not operator.is_gated(name)
    pod = Pod.model_validate(operator.pod(name))
    nodes = [Node.model_validate(stored) for stored in operator.client.every(NODES)]
    return sorted(node.name for node in nodes if not find_obstacle(pod, node.name, node))


def list_labels(operator, node):
    return [key for key in operator.client.stored(NODES, node)["metadata"]["labels"] if names.GROUP in key]


async def test_the_other_nodes_are_labelled_before_the_gate_is_lifted_and_only_once(operator):
    await operator.add_node("a100", devices=A100S)
    await operator.add_node("h100", devices=H100S)
    await operator.create_pod(manifest(select=H100))
    await operator.create_pod(manifest("second", select=H100))
    assert list_open_nodes(operator) == list_open_nodes(operator, "second") == ["h100"]
    assert [write.plural for write in operator.client.writes] == ["nodes", "pods", "pods"]


async def test_the_gate_stays_while_a_node_cannot_be_labelled(operator):
    await operator.add_node("a100", devices=A100S)
    operator.client.fail("patch", NODES, ForbiddenError("no right"), times=100)
    await operator.create_pod(manifest(select=H100))
    await operator.pass_time(5)
    assert operator.is_gated()
    assert operator.why_pending() == "Unschedulable: its gate stays until the nodes that do not suit it are labelled"


@pytest.mark.parametrize(("devices", "open_nodes"), [(H100S, ["new"]), (A100S, [])])
async def test_a_node_that_joins_is_closed_to_the_pod_until_it_reports_devices_that_suit(operator, devices, open_nodes):
    await operator.create_pod(manifest(select=H100))
    await operator.change_pod("pod", REFUSED)
    await operator.pass_time(3600)
    await operator.restart_operator()
    metadata = {"name": "new", "labels": {}, "creationTimestamp": format_time(operator.clock.now())}
    operator.client.put(NODES, {"metadata": metadata})
    await operator.settle()
    assert list_open_nodes(operator) == []

    await operator.report_devices("new", devices, foreign=[GPU])
    assert list_open_nodes(operator) == open_nodes


async def test_an_old_node_without_the_resource_gets_no_label_and_one_that_offers_it_unreported_does(operator):
    for name, capacity in (("cpu-only", {}), ("unreported", {GPU: "8"}), ("plugin-has-left", {GPU: "0"})):
        metadata = {"name": name, "labels": {}, "creationTimestamp": "2001-01-01T00:00:00Z"}
        operator.client.put(NODES, {"metadata": metadata, "status": {"capacity": capacity}})
    await operator.create_pod(manifest(select=H100))
    assert list_open_nodes(operator) == ["cpu-only"]


async def test_a_node_that_stops_suiting_a_pin_still_matches_the_affinity_of_the_pod_that_runs_there(operator):
    await operator.add_node(devices=H100S)
    await operator.create_pod(manifest("running", select=H100))
    await operator.change_pod("running", {"spec": {"nodeName": "node-1"}, "status": {"phase": "Running"}})
    binding = {
        "metadata": {"name": "running", "namespace": "default"},
        "spec": {"podName": "running", "podUID": "running", "nodeName": "node-1"},
        "status": {"phase": "Bound", "pin": "Satisfied"},
    }
    operator.client.put(BINDINGS, binding)
    await operator.report_devices("node-1", A100S)
    await operator.create_pod(manifest("later", select=H100))
    for _ in range(4):
        await operator.pass_time(300)
    assert (list_open_nodes(operator, "running"), list_open_nodes(operator, "later")) == (["node-1"], [])


async def test_a_label_is_removed_ten_minutes_after_its_last_pod(operator):
    await operator.add_node(devices=A100S)
    await operator.create_pod(manifest(select=H100))
    for _ in range(3):
        await operator.pass_time(300)
    await operator.delete_pod("pod")
    await operator.pass_time(300)
    assert list_labels(operator, "node-1")
    await operator.pass_time(300)
    assert not list_labels(operator, "node-1")


async def test_pins_beyond_the_limit_on_labels_are_steered(operator):
    await operator.add_node(devices=A100S)
    operator.leading.clear()
    for number in range(limits.EXCLUSION_LABELS + 1):
        await operator.create_pod(manifest(f"pod-{number}", select=f"model=H{number}"))
    operator.leading.set()
    for _ in range(5):
        await operator.settle()
    assert len(list_labels(operator, "node-1")) == limits.EXCLUSION_LABELS
    assert operator.is_gated(f"pod-{limits.EXCLUSION_LABELS}")


async def test_a_mixed_node_is_opened_to_one_handed_off_pod_for_each_device_that_suits(operator):
    await operator.add_node("h100", devices=H100S, held=[hold("SIM-0", "SIM-1")])
    await operator.add_node("both", devices=mixed_cards(), held=[hold("SIM-2", "SIM-3")])
    for name in ("first", "second"):
        await operator.create_pod(manifest(name, select=H100))
        await operator.change_pod(name, REFUSED)
    await operator.report_holds("both", hold("SIM-2"))
    assert operator.reserved("both")["first"] == ["SIM-3"]
    assert (list_open_nodes(operator, "first"), list_open_nodes(operator, "second")) == (["both", "h100"], ["h100"])

    await operator.report_holds("both", hold("SIM-2"), hold("SIM-3", pod="intruder"))
    assert list_open_nodes(operator, "first") == ["h100"]


async def test_steered_pods_keep_to_their_topology_spread(operator):
    for node in ("node-1", "node-2"):
        await operator.add_node(node, devices=4)
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {names.PINNED_LABEL: "true"}},
    }
    for name in "abcd":
        await operator.create_pod(manifest(name, avoid="SIM-0", spec={"topologySpreadConstraints": [spread]}))
    assert [operator.node_sent_to(name) for name in "abcd"] == ["node-1", "node-2", "node-1", "node-2"]


@pytest.mark.parametrize(("namespace", "ending"), [("default", "; held by default/holder"), ("other", f"of {GPU}")])
async def test_a_binding_names_the_holder_only_within_its_own_namespace(operator, namespace, ending):
    await operator.add_node(held=[hold("SIM-0", namespace=namespace)])
    await operator.create_pod(manifest(use="SIM-0"))
    assert operator.why_pending().endswith(ending)
