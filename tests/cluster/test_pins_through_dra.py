"""Under DRA a pin becomes a claim, which the stock scheduler keeps. Only node-1's kubelet can share a device."""

import json

import pytest

from devledger.api import names
from devledger.sandbox.api import RefusedError
from tests.support import dra
from tests.support.cluster import resource, sim_resource
from tests.support.dra import DRA_GPU, dra_resource, sims
from tests.support.pods import container, pod_manifest
from tests.support.waiting import eventually

ONE, IDS, CLASS = {DRA_GPU: 1}, names.ids_variable(DRA_GPU), "dra-gpu.example.com"
USE, AVOID, EXCLUSIVE = names.USE_ANNOTATION, names.AVOID_ANNOTATION, names.EXCLUSIVE_ANNOTATION


def kept(cluster, pod, name=None):
    """The cards of a container, once its pod's binding says that the pin holds and gives it the same."""
    __tracebackhide__ = True
    status = cluster.wait_for_binding(pod, phase="Bound", pin="Satisfied").status
    bound = sorted(each.id for each in status.devices if (name or "main") in each.containers)
    assert pod.cards(name) == bound == pod.env(names.ids_variable(status.resources), name).split(",")
    return bound


def tainted(cluster, node):
    return {name: each["taints"][0]["value"] for name, each in dra.published(cluster, node).items() if "taints" in each}


def cpus(cluster, node):
    return cluster.get("nodes", node)["status"]["allocatable"]["cpu"]


def test_each_kind_of_pin_is_kept_by_a_claim_that_goes_with_its_pod(cluster):
    node = cluster.node2
    dra.serve(cluster, node, dra_resource(topology={"islands": [[0, 1, 2], [3, 4, 5, 6, 7]]}))
    pins = [
        ({USE: "node-2/SIM-1"}, 1, {}, sims(1)),
        ({"nvidia.com/use-gpuuuid": "SIM-0,SIM-2", AVOID: "SIM-0"}, 1, {}, sims(2)),
        ({names.ORDINAL_ANNOTATION: "SIM-7; SIM-3"}, 1, {"apps.kubernetes.io/pod-index": "1"}, sims(3)),
        ({names.SELECT_ANNOTATION: "model=*a100, index<6", names.TOGETHER_ANNOTATION: "island"}, 2, {}, sims(4, 5)),
    ]
    for pin, count, labels, cards in pins:
        pod = cluster.run_pod(resources={DRA_GPU: count}, annotations=pin, labels=labels)
        assert kept(cluster, pod) == cards
        assert not {"schedulingGates", "affinity"} & pod.get()["spec"].keys()

    waiting = {
        "CardUuidMismatch": {USE: "SIM-12"},
        "CardTypeMismatch": {"example.com/use-gputype": "H100"},
        "DeviceBusy": {USE: "SIM-1"},
    }
    pods = {reason: cluster.run_pod(resources=ONE, annotations=pin) for reason, pin in waiting.items()}
    for reason, pod in pods.items():
        cluster.wait_for_binding(pod, phase="Pending", reason=reason, resources=DRA_GPU)
    explained = cluster.devledger("explain", pod.name, "-n", cluster.namespace, "-o", "json", check=False)
    assert json.loads(explained.stdout)["reason"] == "DeviceBusy"
    claim = pod.created["spec"]["resourceClaims"][0]["resourceClaimName"]
    assert cluster.get("resourceclaims", claim)["metadata"]["ownerReferences"][0]["uid"] == pod.uid
    pod.delete()
    eventually(lambda: not cluster.get("resourceclaims", claim))
    node.add_device("/dev/sim12", 12)
    cluster.wait_for_binding(pods["CardUuidMismatch"], phase="Bound", device_ids="SIM-12")
    assert pods["CardUuidMismatch"].devices() == {"/dev/sim12": node.device_number("/dev/sim12")}

    with pytest.raises(RefusedError, match="a pod with nodeName gets none"):
        cluster.run_pod(resources=ONE, node_name=node, annotations={USE: "SIM-6"})
    with pytest.raises(RefusedError, match=r"did you mean devledger\.io/use"):
        cluster.run_pod(resources=ONE, annotations={"devledger.io/uses": "SIM-6"})
    odd = pod_manifest("odd", resources=ONE, annotations={AVOID: "SIM-66", "devledger.io/colour": "red"})
    warned = cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(odd)).stderr
    assert ("avoids SIM-66" in warned, "devledger.io/colour is unknown" in warned) == (True, True), warned


def test_init_containers_get_the_pods_own_devices_and_a_copy_gets_a_claim_of_its_own(cluster):
    dra.serve(cluster, cluster.node2, dra_resource())
    pod = cluster.run_pod(
        init=[container("flash", ONE, "true")],
        containers=[container("main", {DRA_GPU: 2}), container("other", ONE)],
        annotations={AVOID: "SIM-0,SIM-1"},
    )
    (flash,), main, other = (kept(cluster, pod, name) for name in ("flash", "main", "other"))
    assert flash in main
    assert len({*main, *other} - {"SIM-0", "SIM-1"}) == 3

    metadata = {"name": "copy", "annotations": pod.created["metadata"]["annotations"]}
    cluster.create(pod.created | {"metadata": metadata})
    copy = next(each for each in cluster.pods() if each.name == "copy")
    assert {*kept(cluster, copy), *kept(cluster, copy, "other")} == set(sims()[2:]) - {*main, *other}
    with pytest.raises(RefusedError, match="a pin cannot be added, changed or removed"):
        cluster.patch("pods", pod, {"metadata": {"annotations": {names.CLAIMED_ANNOTATION: "{}"}}})


def test_on_a_kunlun_node_a_pod_gets_an_acceptable_set_or_waits(cluster):
    dra.serve(cluster, cluster.node2, dra_resource(topology="kunlun-p800"))
    holders = [cluster.run_pod(claims=dra.claim(cluster, dra.request(*ids))) for ids in (sims(0, 1, 6), sims(7))]
    for holder in holders:
        cluster.wait_for_binding(holder, phase="Bound")
    four, three = (cluster.run_pod(resources={DRA_GPU: size}, annotations={EXCLUSIVE: "true"}) for size in (4, 3))

    # 2, 3, 4 and 5 are free, but no link joins them.
    cluster.wait_for_binding(four, phase="Pending", reason="NumaNotFit")
    assert "never accepts 3" in cluster.wait_for_binding(three, reason="NumaNotFit").status.message
    holders[0].delete()
    assert kept(cluster, four) == sims(0, 1, 2, 3)
    assert kept(cluster, cluster.run_pod(resources={DRA_GPU: 2}, annotations={AVOID: "SIM-4"})) == sims(5, 6)


def test_pods_share_a_card_by_memory_until_it_is_full_or_one_wants_it_alone(cluster):
    group = {"attributes": {"memoryMiB": 81920}}
    dra.serve(cluster, cluster.node1, dra_resource(path="/dev/sim[01]", group=group, shareMemory=True), ids=sims(0, 1))

    def asking(memory, **pin):
        pin = {f"devledger.io/{key}": value for key, value in pin.items()}
        return cluster.run_pod(resources=ONE, annotations={names.MEMORY_ANNOTATION: memory, **pin})

    alone, sharers = (
        asking("1Gi", avoid="SIM-0", exclusive="true"),
        [asking(gi, use="SIM-0") for gi in ("50Gi", "30Gi")],
    )
    assert [kept(cluster, pod) for pod in (alone, *sharers)] == [["SIM-1"], ["SIM-0"], ["SIM-0"]]
    assert [pod.env(names.memory_variable(DRA_GPU)) for pod in sharers] == ["51200", "30720"]
    assert [cluster.binding(pod).status.devices[0].memory_mib for pod in sharers] == [51200, 30720]
    full, beside = asking("10Gi", use="SIM-0"), asking("10Gi", use="SIM-1")
    cluster.wait_for_binding(full, phase="Pending", reason="CardInsufficientMemory")
    cluster.wait_for_binding(beside, phase="Pending", reason="ExclusiveDeviceAllocateConflict")
    sharers[1].delete()
    assert kept(cluster, full) == ["SIM-0"]


def test_a_pinned_pod_is_its_cards_next_holder_before_a_backlog_and_in_order_of_priority(cluster):
    node = cluster.node2
    dra.serve(cluster, node, dra_resource(path="/dev/sim0"), ids=sims(0))
    cluster.create(resource("PriorityClass", cluster.namespace, "scheduling.k8s.io/v1", value=1000))
    any_card = dra.template(cluster, dra.request())
    holder = cluster.run_pod(claims=any_card).wait_for("Running")
    backlog = [cluster.run_pod(claims=any_card) for _ in range(5)]
    low = cluster.run_pod(resources=ONE, annotations={USE: "SIM-0"})
    eventually(lambda: tainted(cluster, node) == {"SIM-0": low.uid})
    high = cluster.run_pod(resources=ONE, annotations={USE: "SIM-0"}, spec={"priorityClassName": cluster.namespace})

    for before, pod in ((holder, high), (high, low)):
        eventually(lambda pod=pod: tainted(cluster, node) == {"SIM-0": pod.uid})
        before.delete()
        assert kept(cluster, pod) == ["SIM-0"]
    eventually(lambda: not tainted(cluster, node))
    assert {pod.phase for pod in backlog} == {"Pending"}


@pytest.mark.parametrize("via", ["DRA", "DevicePlugin"])
def test_a_pod_runs_on_the_allowed_node_that_has_cpu_left(cluster, via):
    name = DRA_GPU if via == "DRA" else "example.com/sim-gpu"
    if via == "DRA":
        for node in cluster.nodes:
            dra.serve(cluster, node, dra_resource())
    else:
        cluster.serve_cards()
    cluster.run_pod(resources={"cpu": cpus(cluster, cluster.node1)}, node_name=cluster.node1)

    pins = [{USE: "node-1/SIM-5,node-2/SIM-5"}, {AVOID: "SIM-5"}]
    pods = [cluster.run_pod(resources={name: 1, "cpu": "100m"}, annotations=pin) for pin in pins]
    assert [(kept(cluster, pod) == ["SIM-5"], pod.node.name) for pod in pods] == [(True, "node-2"), (False, "node-2")]


@pytest.mark.long
def test_a_set_that_the_pod_cannot_use_is_given_up_and_its_claim_names_another(cluster):
    for node in cluster.nodes:
        dra.serve(cluster, node, dra_resource(topology="kunlun-p800"))
    ports = [{"containerPort": 4711}]  # Only the scheduler knows that two pods cannot have it on one node.
    cluster.run_pod(containers=[container(ports=ports)], node_name=cluster.node1)
    pod = cluster.run_pod(containers=[container("main", {DRA_GPU: 2}, ports=ports)], annotations={USE: "SIM-1,SIM-5"})

    eventually(lambda: tainted(cluster, cluster.node1) == dict.fromkeys(sims(1, 5), pod.uid))
    assert "free ports" in cluster.wait_for_binding(pod, phase="Pending", reason="Unschedulable").status.message
    assert (kept(cluster, pod), pod.node) == (sims(1, 5), cluster.node2)
    eventually(lambda: not tainted(cluster, cluster.node1))


def test_a_pod_with_devices_of_both_ways_has_a_claim_and_passes_the_gate(cluster):
    stick = sim_resource("example.com/stick", path="/dev/sim[67]", env="STICKS")
    dra.serve(cluster, cluster.node2, dra_resource(path="/dev/sim[01]"), stick, ids=sims(0, 1))
    cluster.wait_for_allocatable(cluster.node2, 2, stick["name"])
    pod = cluster.run_pod(resources=ONE | {stick["name"]: 1}, annotations={USE: "SIM-1,SIM-7"})

    status = cluster.wait_for_binding(pod, phase="Bound", pin="Satisfied", device_ids="SIM-1,SIM-7").status
    assert (pod.cards(), [bool(each.claim) for each in status.devices]) == (sims(1, 7), [True, False])


def test_where_nodes_differ_a_pod_takes_the_way_of_the_node_that_its_pin_names(cluster):
    name = "example.com/mixed-gpu"
    cluster.serve_cards(cluster.node1, name=name)
    dra.serve(cluster, cluster.node2, dra_resource(name))
    pods = [cluster.run_pod(resources={name: 1}, annotations={USE: f"{node.name}/SIM-3"}) for node in cluster.nodes]

    assert [(kept(cluster, pod), pod.node) for pod in pods] == [(["SIM-3"], node) for node in cluster.nodes]
    assert [bool(pod.created["spec"].get("resourceClaims")) for pod in pods] == [False, True]


def test_a_pin_does_not_lift_a_pod_out_of_a_quota(cluster):
    dra.serve(cluster, cluster.node2, dra_resource())
    line = f"{CLASS}.deviceclass.resource.k8s.io/devices"
    cluster.create(resource("ResourceQuota", "team", "v1", spec={"hard": {f"requests.{DRA_GPU}": "1"}}))
    with pytest.raises(RefusedError, match=f'add this line to its spec.hard: {line}: "1"'):
        cluster.run_pod(resources=ONE, annotations={USE: "SIM-0"})

    cluster.patch("resourcequotas", "team", {"spec": {"hard": {line: "1"}}})
    eventually(lambda: line in cluster.get("resourcequotas", "team")["status"].get("used", {}))
    first = cluster.run_pod(resources=ONE, annotations={USE: "SIM-0"})
    assert kept(cluster, first) == ["SIM-0"]
    second = cluster.run_pod(resources=ONE, annotations={USE: "SIM-1"})
    assert "exceeded quota" in cluster.wait_for_binding(second, phase="Pending", reason="ClaimRefused").status.message
    cluster.patch("resourcequotas", "team", {"spec": {"hard": {line: "2", f"requests.{DRA_GPU}": "2"}}})
    assert kept(cluster, second) == ["SIM-1"]


def test_a_class_lasts_while_a_node_serves_it_or_a_claim_names_it(cluster):
    needed, unneeded, users = (f"classes.example/{name}" for name in ("needed", "unneeded", "users"))
    own = cluster.create(resource("DeviceClass", "users.classes.example", dra.API, spec={}))
    served = [dra_resource(name, path=f"/dev/sim{index}") for index, name in enumerate((needed, unneeded, users))]
    dra.serve(cluster, cluster.node2, *served, ids=sims(0, 1, 2))
    assert cluster.get("deviceclasses", "needed.classes.example")["spec"]["extendedResourceName"] == needed
    (claim,) = dra.claim(cluster, dra.request(of=needed))

    cluster.set_spec(cluster.node2, {})
    eventually(lambda: not cluster.get("deviceclasses", "unneeded.classes.example"))
    assert cluster.get("deviceclasses", "needed.classes.example")
    cluster.delete("resourceclaims", claim)
    eventually(lambda: not cluster.get("deviceclasses", "needed.classes.example"))
    assert cluster.get("deviceclasses", "users.classes.example") == own


def test_limits_claims_and_pins_get_a_device_beside_the_vendors_class(cluster):
    node, name, own_class = cluster.node1, "amd.com/gpu", "gpu.amd.com.devledger.io"
    selectors = [{"cel": {"expression": "device.driver == 'gpu.amd.com'"}}]
    vendors = cluster.create(resource("DeviceClass", "gpu.amd.com", dra.API, spec={"selectors": selectors}))
    cluster.set_spec(node, {"resources": [dra_resource(name)]})
    eventually(lambda: cluster.get("deviceclasses", own_class))
    dra.wait_for_published(cluster, node, sims())

    pinned = cluster.run_pod(resources={name: 1}, annotations={USE: "SIM-5"})
    assert kept(cluster, pinned) == ["SIM-5"]
    request = dra.request("SIM-6", of=name)
    request["exactly"]["deviceClassName"] = own_class
    assert cluster.run_pod(claims=dra.claim(cluster, request)).cards() == ["SIM-6"]
    assert cluster.run_pod(resources={name: 1}).cards() == ["SIM-0"]
    assert (cluster.inventory(node).status.problems, cluster.get("deviceclasses", "gpu.amd.com")) == ([], vendors)

    cluster.create(resource("ResourceQuota", "team", "v1", spec={"hard": {f"requests.{name}": "8"}}))
    with pytest.raises(RefusedError, match=f"{own_class}.deviceclass.resource.k8s.io/devices"):
        cluster.run_pod(resources={name: 1}, annotations={USE: "SIM-1"})

    cluster.patch("deviceclasses", "gpu.amd.com", {"spec": {"extendedResourceName": name}})
    cluster.wait_for_inventory(
        node, lambda status: [each.reason for each in status.problems] == ["DeviceClassConflict"]
    )
