"""A cordon keeps a card from the pods of another vendor's device plugin or DRA driver, on real kubelets."""

import json

import pytest

from devledger.api import names
from devledger.api.cordon import DeviceCordon
from devledger.controller.blocking import handover
from devledger.controller.blocking.image import BlockerImage
from devledger.sandbox.api import RefusedError
from devledger.sandbox.image import IMAGE
from tests.support import dra, plugins
from tests.support.cluster import resource
from tests.support.memory_client import merge_patch
from tests.support.pods import Pod, pod_manifest
from tests.support.waiting import consistently, eventually, until_passes

SYSTEM = names.DEFAULT_NAMESPACE
CARD = "other.example/card"
CARDS = ["card-a", "card-b", "card-c"]


def get_cordon(cluster):
    [cordon] = cluster.list("devicecordons")
    return DeviceCordon.model_validate(cordon)


def wait_for_status(cluster, timeout=30, **expected):
    def matches():
        status = get_cordon(cluster).status
        assert {field: getattr(status, field) for field in expected} == expected, status.to_json()
        return status

    return eventually(matches, timeout)


def list_own_pods(cluster):
    return [Pod(cluster.sandbox, pod) for pod in cluster.list("pods", SYSTEM, labels=names.BLOCKER_LABEL)]


def wait_for_only_blockers(cluster):
    """Waits until the cordon is in force, and no barrier or filler is left. Returns the blockers."""

    def only_blockers():
        status, pods = get_cordon(cluster).status, list_own_pods(cluster)
        assert (status.phase, sorted(pod.name for pod in pods)) == ("Cordoned", status.blockers), status.to_json()
        return pods

    return eventually(only_blockers)


def run_on_card(cluster, count=1, **manifest):
    return cluster.run_pod(resources={CARD: count}, **manifest)


def read_cards(pod):
    return sorted(pod.env(plugins.IDS_VARIABLE).split(","))


def is_unschedulable(pod):
    return any(condition.get("reason") == "Unschedulable" for condition in pod.status.get("conditions", ()))


def test_a_blocker_keeps_a_free_card_costs_no_good_one_and_leaves_no_trace(cluster):
    node = cluster.node1
    plugin = cluster.device_plugin(node, CARD, ids=CARDS)
    cluster.wait_for_inventory(node, lambda status: len(status.devices) == len(CARDS))
    printed = cluster.devledger("cordon", "card-b", "--reason", "fan").stdout
    assert "node-1/card-b is Cordoned: no pod holds it, and none gets it" in printed
    [blocker] = wait_for_only_blockers(cluster)
    assert get_cordon(cluster).status.enforced_by == "BlockerPod"
    blocker.wait_for("Running")

    both_good_cards = run_on_card(cluster, 2)
    assert read_cards(both_good_cards) == ["card-a", "card-c"]
    waiting = run_on_card(cluster)
    eventually(lambda: is_unschedulable(waiting))

    # An eviction, as by `kubectl drain`, frees the card. The waiting pod would take it at once.
    blocker.delete(wait=False)
    wait_for_status(cluster, phase="Pending")
    [successor] = wait_for_only_blockers(cluster)
    assert (successor.uid != blocker.uid, is_unschedulable(waiting)) == (True, True)

    # The scheduler would count a blocker on an unhealthy card against the two good ones.
    plugin.set_health("card-b", False)
    wait_for_status(cluster, phase="Pending", waiting_for="Plugin", blockers=[])
    cluster.wait_for_allocatable(node, 2, CARD)
    further = run_on_card(cluster)
    both_good_cards.delete(grace=0)
    assert sorted(read_cards(waiting) + read_cards(further)) == ["card-a", "card-c"]
    last = run_on_card(cluster)
    eventually(lambda: is_unschedulable(last) and list_own_pods(cluster))
    plugin.set_health("card-b", True)
    wait_for_only_blockers(cluster)
    assert is_unschedulable(last)

    status = cluster.inventory(node).status
    assert SYSTEM not in {hold.namespace for hold in status.assignments}
    assert (status.summary.in_use, cluster.list("devicebindings", SYSTEM)) == (2, [])
    assert SYSTEM not in cluster.devledger("usage", "-A", "-o", "json").stdout
    [capacity] = json.loads(cluster.devledger("free", "--select", f"resource={CARD}", "-o", "json").stdout)
    assert (capacity["used"], capacity["free"]) == (2, 0)
    assert "blocker" not in cluster.devledger("doctor", check=False).stdout
    assert "blocker" not in str(cluster.get("devicehistories", node)) + node.agent.fetch("/metrics")[1]

    cluster.devledger("uncordon", "card-b")
    assert read_cards(last) == ["card-b"]
    assert list_own_pods(cluster) == []


def test_every_replica_of_a_time_sliced_card_is_taken_as_its_holders_end(cluster):
    cluster.device_plugin(cluster.node1, CARD, paths=["/dev/sim0", "/dev/sim1"], count=2)
    holder = run_on_card(cluster, 4)
    cluster.wait_for_binding(holder, phase="Bound")
    waiting = [run_on_card(cluster) for _ in range(3)]
    bad_card = cluster.inventory(cluster.node1).status.devices[1].id

    done = cluster.devledger("cordon", f"node-1/{bad_card}", "--reason", "fan", "--timeout", "3s", check=False)
    assert done.returncode == 1
    wait_for_status(cluster, phase="Pending", waiting_for="Holder")
    assert holder.phase == "Running"

    printed = cluster.devledger("cordon", f"node-1/{bad_card}", "--reason", "fan", "--drain").stdout
    assert f"{holder.name} has ended" in printed
    assert len(wait_for_only_blockers(cluster)) == 2
    eventually(lambda: sum(pod.has_started() for pod in waiting) == 2)
    assert [pod.cards() for pod in waiting if pod.has_started()] == [["SIM-0"], ["SIM-0"]]


def test_a_test_pod_gets_the_kept_card_and_no_waiting_pod_gets_it_afterwards(cluster):
    cluster.device_plugin(cluster.node1, CARD, ids=CARDS)
    cluster.create(resource("DeviceCordon", "rma", spec={"node": "node-1", "device": "card-b"}))
    wait_for_only_blockers(cluster)

    annotations = {names.RETEST_ANNOTATION: "rma"}
    manifest = pod_manifest("burn", resources={CARD: 1}, annotations=annotations, command="sleep 3")
    prepared = handover.prepare_test_pod(manifest, get_cordon(cluster).metadata.uid, "node-1", BlockerImage(IMAGE))
    test_pod = Pod(cluster.sandbox, cluster.create(prepared, SYSTEM))
    assert read_cards(test_pod) == ["card-b"]
    others = [run_on_card(cluster) for _ in range(3)]
    eventually(lambda: sum(pod.has_started() for pod in others) == 2)

    test_pod.wait_for("Succeeded")
    test_pod.delete()
    wait_for_only_blockers(cluster)
    assert sorted(read_cards(pod) for pod in others if pod.has_started()) == [["card-a"], ["card-c"]]
    assert SYSTEM not in cluster.devledger("usage", "-A", "-o", "json").stdout


def test_a_rule_keeps_a_drivers_card_under_any_name(cluster):
    driver = cluster.dra_driver(cluster.node1)
    bad_card = driver.uuids["card-2"]
    cluster.wait_for_inventory(cluster.node1, lambda status: bad_card in {row.id for row in status.devices})

    def list_tainted_names():
        return [rule["spec"]["deviceSelector"]["device"] for rule in cluster.list("devicetaintrules")]

    assert "is Cordoned" in cluster.devledger("cordon", bad_card, "--reason", "fan").stdout
    assert (get_cordon(cluster).status.enforced_by, list_tainted_names()) == ("DeviceTaintRule", ["card-2"])
    on_second = cluster.run_pod(claims=driver.template("second", index=2))
    eventually(lambda: is_unschedulable(on_second))

    swapped = driver.uuids | {"card-2": driver.uuids["card-4"], "card-4": bad_card}
    driver.publish("cards", swapped, generation=3)
    eventually(lambda: list_tainted_names() == ["card-4"])
    wait_for_status(cluster, phase="Cordoned")
    on_fourth = cluster.run_pod(claims=driver.template("fourth", index=4))
    eventually(lambda: is_unschedulable(on_fourth))

    template = cluster.get("resourceclaimtemplates", "fourth")["spec"]["spec"]
    template["devices"]["requests"][0]["exactly"]["tolerations"] = [handover.CLAIM_TOLERATION]
    cluster.create(resource("ResourceClaim", "test", "resource.k8s.io/v1", spec=template))
    assert cluster.run_pod(claims={"test": {"resourceClaimName": "test"}}).cards() == ["SIM-4"]

    operator = cluster.api_as(cluster.api.issue_token(SYSTEM, "devledger-operator"))
    [rule] = cluster.list("devicetaintrules")
    rule["metadata"] = {"name": "wider", "labels": rule["metadata"]["labels"]}
    for spec in ({"taint": {"effect": "NoExecute"}}, {"deviceSelector": {"device": None}}):
        with pytest.raises(RefusedError, match="NoSchedule on one device"):
            operator.request(
                "POST", f"{operator.path('devicetaintrules')}?dryRun=All", merge_patch(rule, {"spec": spec})
            )
    foreign_rule = dra.taint_rule(cluster, driver="none.example.com")
    with pytest.raises(RefusedError, match="that have its label"):
        operator.delete("devicetaintrules", foreign_rule["metadata"]["name"])
    cluster.delete("devicetaintrules", foreign_rule["metadata"]["name"])

    cluster.devledger("uncordon", bad_card)
    eventually(lambda: list_tainted_names() == [])


@pytest.mark.long
@pytest.mark.timeout(0)  # Each of its waits has a limit.
@pytest.mark.real_node
def test_no_pod_of_a_backlog_gets_the_card_across_restarts_and_an_uninstall_frees_it(new_cluster):
    cluster = new_cluster(kind="real", nodes=1, pins=False)
    node = cluster.node1
    plugin = cluster.device_plugin(node, CARD, ids=[f"card-{letter}" for letter in "abcdefgh"])
    backlog = [run_on_card(cluster, command="sleep 1") for _ in range(200)]

    def list_names(fields):
        return {pod["metadata"]["name"] for pod in cluster.list("pods", fields=fields)}

    def wait_for_more_pods_to_start(count):
        started = len(plugin.allocations())
        eventually(lambda: len(plugin.allocations()) >= started + count, 90)

    wait_for_more_pods_to_start(8)
    cluster.create(resource("DeviceCordon", "rma", spec={"node": "node-1", "device": "card-a"}))
    wait_for_status(cluster, timeout=60, phase="Cordoned")
    scheduled_earlier = list_names("spec.nodeName=node-1")
    [blocker] = wait_for_only_blockers(cluster)
    blocker.wait_for("Running")
    cordon_version = get_cordon(cluster).metadata.resource_version

    for process in (cluster.operator, node.agent):
        process.restart(force=True)
        wait_for_more_pods_to_start(16)
    assert list_names("status.phase=Failed") == set()
    # The kubelet fails the pods that it must admit while it has no plugin, so none may be on its way.
    cluster.kubectl("cordon", "node-1")
    eventually(lambda: not list_names("spec.nodeName=node-1,status.phase!=Succeeded"))
    for process in (plugin.process, node.kubelet):
        process.restart(force=True)
        consistently(lambda: get_cordon(cluster).status.phase == "Cordoned", 12)
        cluster.wait_for_allocatable(node, 8, CARD)
    cluster.kubectl("uncordon", "node-1")
    for pod in backlog:
        pod.wait_for("Succeeded", "Failed", timeout=400)

    assert list_names("status.phase=Failed") == set()
    assert get_cordon(cluster).metadata.resource_version == cordon_version
    later_pods = [pod for pod in backlog if pod.name not in scheduled_earlier]
    assert len(later_pods) > 100
    assert {card for pod in later_pods for card in read_cards(pod)} == {f"card-{letter}" for letter in "bcdefgh"}

    cluster.operator.stop()
    cluster.delete("priorityclasses", names.BLOCKER_CLASS)

    def blocker_is_gone():
        assert list_own_pods(cluster) == []

    until_passes(blocker_is_gone, 60)
