"""A binding through its whole life, for devices that devledger serves."""

import pytest

from tests.support.pods import SIM_GPU, container
from tests.support.waiting import eventually, until_passes

ONE = {SIM_GPU: 1}
VARIABLE = "DEVLEDGER_EXAMPLE_COM_SIM_GPU_IDS"


def test_a_binding_shows_what_the_container_sees_and_goes_with_its_pod(any_cluster):
    cluster = any_cluster
    group = {"controlPaths": ["/dev/simctl"], "attributes": {"memoryMiB": 40960}}
    cluster.serve_cards(cluster.node1, group=group)
    labels = {"job-name": "train", "app.kubernetes.io/instance": "tracked-by-argo"}
    pod = cluster.run_pod("render", resources={SIM_GPU: 2}, labels=labels)

    binding = cluster.wait_for_binding(pod, phase="Bound")
    cards = pod.cards()
    assert len(cards) == 2
    assert binding.status.device_ids == ",".join(cards) == pod.env(VARIABLE) == pod.env("SIM_VISIBLE_DEVICES")
    paths = [path for device in binding.status.devices for path in device.paths]
    assert sorted(pod.devices()) == [*paths, "/dev/simctl"]
    assert (binding.spec.node_name, binding.status.pin) == ("node-1", None)
    assert {(each.model, each.health, *each.containers) for each in binding.status.devices} == {
        ("Simulated A100", "Healthy", "main")
    }
    assert binding.metadata.labels == {"job-name": "train"} | {f"device.devledger.io/{card}": "" for card in cards}

    table = cluster.kubectl(
        "get", "dbind", f"-l=device.devledger.io/{cards[0]}", "--field-selector=spec.nodeName=node-1"
    )
    header, row = (line.split() for line in table.stdout.splitlines())
    assert header == ["NAME", "NODE", "RESOURCE", "DEVICES", "PHASE", "AGE"]
    assert row[:5] == ["render", "node-1", SIM_GPU, ",".join(cards), "Bound"]
    held = cluster.node1.agent.metrics("devledger_binding_info", pod="render")
    assert sorted(sample.labels["device"] for sample in held) == cards

    pod.delete()
    eventually(lambda: cluster.binding(pod) is None)


def test_a_finished_pod_is_released_and_the_next_one_gets_its_device(any_cluster):
    cluster = any_cluster
    cluster.serve_cards(cluster.node1, path="/dev/sim3", offered=1)
    before = len(cluster.sandbox.writes())
    first = cluster.run_pod("first", resources=ONE, command="sleep 1")
    released = cluster.wait_for_binding(first, phase="Released", device_ids="SIM-3")
    written = [write.resource for write in cluster.sandbox.writes()[before:]]
    second = cluster.run_pod(resources=ONE)

    cluster.wait_for_binding(second, phase="Bound", device_ids="SIM-3")
    assert first.cards() == second.cards() == ["SIM-3"]
    assert released.status.bound_at <= released.status.released_at
    assert cluster.binding(first).status == released.status
    status = cluster.inventory(cluster.node1).status
    assert status.summary.in_use == 1
    assert [each.allocated for each in status.resources if each.name == SIM_GPU] == [1]
    assert written.count("devicebindings") <= (3 if released.status.verified else 2)


def test_init_containers_and_sidecars_are_named(any_cluster):
    cluster = any_cluster
    cluster.serve_cards(cluster.node2)
    only_init = cluster.run_pod(init=[container("flash", ONE, "true")])
    mixed = cluster.run_pod(
        init=[container("side", ONE, restartPolicy="Always"), container("warm", ONE, "true")], resources=ONE
    )

    binding = cluster.wait_for_binding(only_init, phase="Bound")
    assert [(each.id, each.containers) for each in binding.status.devices] == [(*only_init.cards("flash"), ["flash"])]
    (side,), (main,) = mixed.cards("side"), mixed.cards("main")
    assert mixed.cards("warm") == [main]

    def shows_all_three():
        devices = cluster.wait_for_binding(mixed).status.devices
        assert {each.id: each.containers for each in devices} == {side: ["side"], main: ["main", "warm"]}

    until_passes(shows_all_three)


def test_a_pod_made_again_under_its_name_has_one_binding_with_its_new_device(any_cluster):
    cluster = any_cluster
    cluster.serve_cards()
    old = cluster.run_pod("db-0", resources=ONE, on=cluster.node1)
    cluster.wait_for_binding(old, phase="Bound")
    cluster.operator.stop()
    old.delete(grace=0)
    new = cluster.run_pod("db-0", resources={SIM_GPU: 2}, on=cluster.node2)
    cluster.operator.start()

    binding = cluster.wait_for_binding(new, phase="Bound", device_ids=",".join(new.cards()))
    assert binding.spec.node_name == "node-2"
    assert [each.spec.pod_uid for each in cluster.bindings()] == [new.uid]


def test_a_binding_that_is_edited_or_deleted_comes_back(simulated_cluster):
    cluster = simulated_cluster
    cluster.serve_cards(cluster.node1)
    pod = cluster.run_pod(resources=ONE)
    true = cluster.wait_for_binding(pod, phase="Bound")

    cluster.patch("devicebindings", pod, {"status": {"deviceIDs": "forged", "reason": "Forged"}})
    eventually(lambda: cluster.binding(pod).status == true.status)
    cluster.delete("devicebindings", pod)
    again = cluster.wait_for_binding(pod, phase="Bound")
    assert again.status == true.status
    assert again.metadata.uid != true.metadata.uid


@pytest.mark.long
def test_fifty_pods_that_exit_at_once_are_all_recorded(cluster):
    cluster.serve_cards(group={"count": 2})
    # The kubelet of node-2 does not report devices in the pod's status, so the checkpoint is the only witness there.
    plugin = cluster.device_plugin(cluster.node2, "quick.example/card", count=2)
    pods = [
        cluster.run_pod(resources={plugin.resource if number % 2 else SIM_GPU: 1}, command="true")
        for number in range(50)
    ]

    for pod in pods:
        binding = cluster.wait_for_binding(pod, phase="Released", timeout=120)
        (card,) = pod.cards()
        (device,) = binding.status.devices
        assert device.id == (card if device.resource == SIM_GPU else card.replace("SIM-", "sim"))
        assert binding.spec.node_name == pod.node.name
    assert not [event for pod in pods for event in cluster.events(pod, "DoubleAllocated")]
