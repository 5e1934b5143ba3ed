"""Devices that another plugin hands out."""

import pytest

from tests.support.cluster import sim_resource
from tests.support.plugins import IDS_VARIABLE, gdp_hash
from tests.support.pods import container
from tests.support.waiting import eventually


def rows(status, resource):
    return {row.id: row for row in status.devices if row.resource == resource}


def test_hashes_resolve_with_no_configuration_and_can_be_renamed(any_cluster):
    cluster, node, name = any_cluster, any_cluster.node2, "hashes.example/card"
    cluster.device_plugin(node, name)
    pod = cluster.run_pod(resources={name: 2})

    binding = cluster.wait_for_binding(pod, phase="Bound")
    paths = sorted(pod.devices())
    assert [(each.id, each.kubelet_id, each.paths) for each in binding.status.devices] == [
        (path.removeprefix("/dev/"), gdp_hash(path), [path]) for path in paths
    ]
    assert sorted(pod.env(IDS_VARIABLE).split(",")) == sorted(map(gdp_hash, paths))
    assert sorted(rows(cluster.inventory(node).status, name)) == [f"sim{index}" for index in range(8)]

    cluster.set_spec(node, {"resources": [sim_resource(name, serve=False)]})
    renamed = cluster.wait_for_binding(pod, phase="Bound", device_ids=",".join(pod.cards()))
    assert set(renamed.metadata.labels) == {f"device.devledger.io/{card}" for card in pod.cards()}
    status = cluster.inventory(node).status
    assert [(each.served_by, each.capacity, each.allocated) for each in status.resources if each.name == name] == [
        ("Other", 8, 2)
    ]

    node.remove_card(int(pod.cards()[0][-1]))
    cluster.wait_for_binding(pod, phase="Degraded", reason="DeviceRemoved", device_ids=",".join(pod.cards()))


def test_an_id_of_any_shape_gets_a_binding(any_cluster):
    cluster, name = any_cluster, "shapes.example/thing"
    ids = ["0000:03:02.3", "wörd with/space", "x" * 63]
    cluster.device_plugin(cluster.node1, name, ids=ids, numa={ids[0]: [1]})
    pod = cluster.run_pod(resources={name: 3})

    binding = cluster.wait_for_binding(pod, phase="Bound")
    assert [(each.id, each.kubelet_id, each.paths) for each in binding.status.devices] == [
        (one, one, []) for one in ids
    ]
    assert sorted(pod.env(IDS_VARIABLE).split(",")) == ids
    assert len(binding.metadata.labels) == 3
    eventually(lambda: cluster.binding(pod).status.devices[0].numa_node == 1)


@pytest.mark.parametrize("number", [0, 1], ids=["with-health-in-pod-status", "without"])
def test_the_plugins_verdict_on_health_degrades_a_binding_until_it_recovers(cluster, number):
    node, name = cluster.nodes[number], f"health{number}.example/card"
    plugin = cluster.device_plugin(node, name, ids=["a", "b", "c"])
    pod = cluster.run_pod(resources={name: 1})
    held = pod.env(IDS_VARIABLE)
    cluster.wait_for_binding(pod, phase="Bound", device_ids=held)

    plugin.set_health(held, False)
    cluster.wait_for_binding(pod, phase="Degraded", reason="DeviceUnhealthy")
    assert {key: row.health for key, row in rows(cluster.inventory(node).status, name).items()} == {
        each: "Unhealthy" if each == held else "Healthy" for each in "abc"
    }
    plugin.set_health(held, True)
    cluster.wait_for_binding(pod, phase="Bound", reason=None)


def test_a_pod_that_ran_while_the_agent_was_down_is_recovered_from_its_status(cluster):
    node, name = cluster.node1, "missed.example/card"
    cluster.device_plugin(node, name, ids=["a", "b"])
    node.agent.stop(force=True)
    missed = cluster.run_pod(resources={name: 2}, command="sleep 1").wait_for("Succeeded")
    checkpoint = node.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")
    checkpoint.write_text('{"Data": {"PodDeviceEntries": null}}')
    node.agent.start()

    cluster.wait_for_binding(missed, phase="Released", device_ids="a,b")


def test_a_pod_that_ran_while_the_agent_was_down_is_billed_although_the_kubelet_has_forgotten_it(cluster):
    node, name = cluster.node1, "forgotten.example/card"
    cluster.device_plugin(node, name, ids=["a", "b"])
    cluster.wait_for_inventory(node, lambda status: any(row.resource == name for row in status.devices))
    node.agent.stop()
    missed = cluster.run_pod(resources={name: 2}, command="sleep 1").wait_for("Succeeded")
    successor = cluster.run_pod(resources={name: 2}).wait_for("Running")
    node.agent.start()

    cluster.wait_for_binding(successor, phase="Bound", device_ids="a,b")
    status = cluster.wait_for_binding(missed, phase="Released", outcome="Succeeded").status
    # Whether the pod's status still names its devices depends on when the kubelet last wrote it.
    assert (status.device_ids, status.omitted) in (("unknown", 1), ("a,b", 0))


def test_a_pod_that_was_also_deleted_while_the_agent_was_down_reaches_the_history_without_a_gap(cluster):
    node, name = cluster.node1, "deleted.example/card"
    cluster.device_plugin(node, name, ids=["a"])
    cluster.wait_for_inventory(node, lambda status: any(row.resource == name for row in status.devices))
    before = eventually(lambda: cluster.get("devicehistories", node))
    eventually(node.path("/var/lib/devledger/last-run.json").exists)
    node.agent.stop()
    missed = cluster.run_pod(resources={name: 1}, command="sleep 1").wait_for("Succeeded")
    missed.delete()
    cluster.run_pod(resources={name: 1}).wait_for("Running")  # The kubelet's checkpoint drops the first pod.
    node.agent.start()

    def find_holds():
        holds = cluster.get("devicehistories", node).get("holds", ())
        return [hold for hold in holds if hold["podUID"] == missed.uid]

    [hold] = eventually(find_holds, 60)
    assert (hold["outcome"], hold.get("endEstimated")) == ("Succeeded", None)
    assert cluster.get("devicehistories", node).get("outages") == before.get("outages")


def test_without_checkpoint_or_saved_state_pod_resources_tells(cluster):
    node, name = cluster.node2, "fallback.example/card"
    cluster.device_plugin(node, name, ids=["a", "b", "c"])
    node.agent.stop()
    pod = cluster.run_pod(resources={name: 2}).wait_for("Running")
    checkpoint = node.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")
    good = checkpoint.read_bytes()
    checkpoint.write_text('{"Format": "of a later kubelet"}')
    node.agent.start()

    cluster.wait_for_binding(pod, phase="Bound", device_ids=",".join(sorted(pod.env(IDS_VARIABLE).split(","))))
    assert "PodResources is used instead" in cluster.wait_for_condition(node, "Ready", "False", "SourceFailed").message
    checkpoint.write_bytes(good)
    cluster.wait_for_condition(node)


@pytest.mark.parametrize("exporter", [True, False], ids=["another-program-lists", "only-devledger-watches"])
def test_a_list_during_a_slow_allocate_is_the_only_cause_of_a_double_allocation(cluster, exporter):
    node, name = cluster.node2, f"slow-{str(exporter).lower()}.example/card"
    # The later pod gets one of all that the kubelet thinks free, so the slow pod holds nearly all of them.
    plugin = cluster.device_plugin(node, name, ids=[f"id-{number}" for number in range(900)])
    deaf = container("main", {name: 1}) | {"command": ["sleep", "inf"]}
    holder = cluster.run_pod(containers=[deaf]).wait_for("Running")
    plugin.configure(allocate_seconds=6)
    holder.delete(grace=2, wait=False)
    slow = cluster.run_pod(resources={name: 899}, node_name=node)
    eventually(lambda: len(plugin.allocations()) == 2)
    plugin.configure(allocate_seconds=0)

    def slow_pod_is_admitted():
        if exporter:
            cluster.list_pod_resources(node)
        return slow.status.get("startTime")

    eventually(slow_pod_is_admitted)
    later = cluster.run_pod(resources={name: 1})

    doubled = later.env(IDS_VARIABLE) in slow.env(IDS_VARIABLE).split(",")
    assert doubled == exporter
    for pod in (slow, later):
        cluster.wait_for_binding(
            pod, **{"phase": "Degraded", "reason": "DoubleAllocated"} if doubled else {"phase": "Bound"}
        )
    status = cluster.inventory(node).status
    assert not rows(status, name), "so many opaque IDs are only counted"
    assert [each.capacity for each in status.resources if each.name == name] == [900]
