"""Devices that a DRA driver hands out. Only node-1's kubelet has the gates that are on from Kubernetes 1.36."""

import json

from devledger.api.model import format_time, now
from tests.support.cluster import resource
from tests.support.dra import API, taint_rule
from tests.support.pods import container
from tests.support.vendor_slices import XID
from tests.support.waiting import eventually


def seen_ids(pod, container=None):
    return sorted(value for name, value in pod.inside(container).env.items() if name.startswith("DRA_CARD_"))


def test_claims_become_bindings_with_the_slices_uuid_or_the_devices_name(cluster):
    driver = cluster.dra_driver(cluster.node2)
    shared = driver.claim("shared", index=2)
    sharers = [cluster.run_pod(claims=shared) for _ in range(2)]
    unnamed = cluster.run_pod(claims=driver.claim("plain", index=3))

    for pod, expected in (*((pod, driver.uuids["card-2"]) for pod in sharers), (unnamed, "card-3")):
        binding = cluster.wait_for_binding(pod, phase="Bound", device_ids=expected)
        assert seen_ids(pod) == [expected]
        assert pod.cards() == [f"SIM-{expected[-1]}"]
        assert [(each.resource, each.containers) for each in binding.status.devices] == [(driver.name, ["main"])]

    short = cluster.run_pod(claims=driver.template("short", count=2), command="true").wait_for("Succeeded")
    eventually(lambda: len(cluster.list("resourceclaims")) == 2)
    cluster.wait_for_binding(short, phase="Released", device_ids=",".join(seen_ids(short)))
    assert [cluster.binding(pod).status.phase for pod in sharers] == ["Bound", "Bound"]
    assert sum(row.resource == driver.name for row in cluster.inventory(cluster.node2).status.devices) == 8


def test_a_plain_limit_that_a_device_class_answers_gets_a_binding(cluster):
    driver = cluster.dra_driver(cluster.node1, extended_resource="x.example/card")
    limits = {
        # Kubernetes 1.34 runs this container but gives it nothing, so the binding must not either.
        "by-class": {f"deviceclass.resource.kubernetes.io/{driver.name}": 1},
        "two": {"x.example/card": 2},
        "one": {"x.example/card": 1},
    }
    pod = cluster.run_pod(containers=[container(*each) for each in limits.items()]).wait_for("Running")

    seen = {device: [name] for name in limits for device in seen_ids(pod, name)}
    assert sorted(seen.values()) == [["one"], ["two"], ["two"]]
    binding = cluster.wait_for_binding(pod, phase="Bound", resources=driver.name)
    assert {each.id: each.containers for each in binding.status.devices} == seen
    assert {each.claim for each in binding.status.devices} == {
        pod.status["extendedResourceClaimStatus"]["resourceClaimName"]
    }


def test_pods_that_share_a_device_by_its_capacity_are_both_bound_to_it(cluster):
    driver = cluster.dra_driver(cluster.node1, memory="80Gi")
    # One after the other, since the scheduler counts a share twice while it writes the claim.
    claims = [driver.claim(f"share-{gi}", index=2, memory=f"{gi}Gi") for gi in (50, 30)]
    pods = [cluster.run_pod(claims=claim).wait_for("Running") for claim in claims]

    for pod in pods:
        assert (seen_ids(pod), pod.cards()) == ([driver.uuids["card-2"]], ["SIM-2"])
        cluster.wait_for_binding(pod, phase="Bound", device_ids=driver.uuids["card-2"])
    assert [cluster.binding(pod).status.phase for pod in pods] == ["Bound", "Bound"]
    assert cluster.inventory(cluster.node1).status.summary.in_use == 1


def test_a_binding_has_the_parent_and_the_uuid_that_the_pools_newest_generation_gives(cluster):
    driver = cluster.dra_driver(cluster.node1)
    for name in ("a-outdated", "z-outdated"):  # One on each side of the present slice, in any order of names.
        driver.publish(name, dict.fromkeys(driver.uuids, "GPU-outdated"), generation=1)
    whole, part = (cluster.run_pod(claims=driver.claim(f"card-{index}", index=index)) for index in (4, 7))

    for pod, device, parent in ((whole, driver.uuids["card-4"], None), (part, "card-7", driver.parents["card-7"])):
        assert seen_ids(pod) == [device]
        (bound,) = cluster.wait_for_binding(pod, phase="Bound").status.devices
        assert (bound.id, bound.parent) == (device, parent)
    assert "GPU-outdated" not in {row.id for row in cluster.inventory(cluster.node1).status.devices}


def test_a_hold_outlasts_a_renaming_and_taints_count_but_admin_access_does_not(cluster):
    node = cluster.node1
    driver = cluster.dra_driver(node)
    held, other = driver.uuids["card-0"], driver.uuids["card-2"]
    holder = cluster.run_pod(claims=driver.claim(index=0))
    cluster.wait_for_binding(holder, phase="Bound", device_ids=held)

    allowed = {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
    cluster.patch("namespaces", holder.namespace, allowed)
    everything = {"deviceClassName": driver.name, "allocationMode": "All", "adminAccess": True}
    requests = [{"name": "all", "exactly": everything}]
    cluster.create(resource("ResourceClaim", "monitor", API, spec={"devices": {"requests": requests}}))
    monitor = cluster.run_pod(claims={"monitor": {"resourceClaimName": "monitor"}}).wait_for("Running")
    status = cluster.wait_for_inventory(node, lambda status: status.admin_access).status
    assert (len(status.admin_access[0].devices), status.summary.in_use) == (8, 1)
    users = json.loads(cluster.devledger("who", held, "-o", "json").stdout)
    assert [(user["pod"], user["state"]) for user in users] == [(holder.name, "Holds"), (monitor.name, "AdminAccess")]

    [published] = cluster.list("resourceslices", fields=f"spec.driver={driver.name}")
    devices = published["spec"]["devices"]
    devices[0]["attributes"]["uuid"] = {"string": other}
    devices[2]["attributes"]["uuid"] = {"string": held}
    devices[2]["taints"] = [XID]
    cluster.patch("resourceslices", published["metadata"]["name"], {"spec": {"devices": devices}})
    cluster.wait_for_binding(holder, phase="Degraded", reason="DeviceUnhealthy", device_ids=held)

    taint_rule(cluster, driver=driver.name, device="card-5")
    cluster.wait_for_inventory(node, lambda status: [row.id for row in status.devices if row.taints] == ["card-5"])
    rows = json.loads(cluster.devledger("free", "-o", "json").stdout)
    [row] = [row for row in rows if row["resource"] == driver.name]
    assert (row["capacity"], row["used"], row["free"]) == (8, 1, 5)


def test_a_device_that_is_renamed_after_its_pod_started_in_one_outage_is_unknown(cluster):
    node = cluster.node1
    driver = cluster.dra_driver(node)
    cluster.wait_for_inventory(node, lambda status: any(row.resource == driver.name for row in status.devices))
    node.agent.stop()
    holder = cluster.run_pod(claims=driver.claim(index=0)).wait_for("Running")
    eventually(lambda: format_time(now()) > holder.status["startTime"])  # Both times are in whole seconds.

    [published] = cluster.list("resourceslices", fields=f"spec.driver={driver.name}")
    devices = published["spec"]["devices"]
    devices[0]["attributes"]["uuid"] = {"string": driver.uuids["card-2"]}
    devices[2]["attributes"]["uuid"] = {"string": driver.uuids["card-0"]}
    cluster.patch("resourceslices", published["metadata"]["name"], {"spec": {"devices": devices}})
    node.agent.start()
    cluster.wait_for_binding(holder, phase="Bound", device_ids="unknown")
