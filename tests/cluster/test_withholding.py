"""The agent keeps new pods off a device that is cordoned or flapping."""

import asyncio
import time

from devledger.agent.main import Agent
from devledger.api import names
from devledger.cluster.client import connect
from devledger.sandbox.credentials import write_kubeconfig
from devledger.sandbox.nodes import STATE_DIR
from tests.cluster.test_fingerprints import wait_until_handled
from tests.cluster.test_outages import offered_to_kubelet
from tests.cluster.test_serving_through_dra import is_unschedulable, runs_again
from tests.support import dra
from tests.support.cluster import resource
from tests.support.dra import DRA_GPU, dra_resource, request
from tests.support.pods import SIM_GPU, container, name_of
from tests.support.proxy import fault_proxy
from tests.support.waiting import eventually
from tests.unit.agent.lab import NAME, Lab, cards

ONE = {SIM_GPU: 1}


def cordon(cluster, node, device):
    spec = {"node": name_of(node), "device": device, "reason": "RMA-1"}
    return cluster.create(resource("DeviceCordon", f"{cluster.namespace}-{device.lower()}", spec=spec))


def cordoned(status):
    return [row.id for row in status.devices if row.cordoned]


def restartable(cluster, node, **wants):
    """A pod, and the file whose making ends its container's first run."""
    signals = node.path(f"/var/lib/{cluster.namespace}")
    signals.mkdir()
    script = "test -e /signals/end && sleep inf; until test -e /signals/end; do sleep 0.1; done"
    main = container(command=script, volumeMounts=[{"name": "s", "mountPath": "/signals"}], **wants)
    spec = {"restartPolicy": "Always", "volumes": [{"name": "s", "hostPath": {"path": f"/var/lib/{signals.name}"}}]}
    pod = cluster.run_pod(containers=[main], claims=wants.get("claims"), spec=spec)
    return pod.wait_for("Running"), signals / "end"


def test_a_cordon_holds_through_the_device_plugin_whatever_restarts(cluster):
    node = cluster.node1
    cluster.serve_cards(node, path="/dev/sim[0-2]", offered=3)
    holder, end = restartable(cluster, node, resources=ONE)
    (card,) = holder.cards()
    others = sorted({"SIM-0", "SIM-1", "SIM-2"} - {card})
    made = cordon(cluster, node, card)
    cluster.wait_for_inventory(node, lambda status: cordoned(status) == [card])
    assert card in node.path(f"{STATE_DIR}/state.json").read_text().partition('"cordons"')[2].partition('"holds"')[0]
    eventually(lambda: offered_to_kubelet(node) == others)

    node.agent.stop(force=True)
    cordon(cluster, node, others[0])
    node.kubelet.restart(force=True)
    node.agent.start()
    node.agent.wait_until_ready()
    cluster.wait_for_inventory(node, lambda status: len(cordoned(status)) == 2)
    eventually(lambda: offered_to_kubelet(node) == others[1:])

    end.touch()
    eventually(lambda: runs_again(holder, 1))
    assert cluster.binding(holder).status.phase == "Bound"
    holder.delete(grace=0)
    assert cluster.run_pod(resources=ONE).cards() == others[1:]
    cluster.delete("devicecordons", made["metadata"]["name"])
    cluster.wait_for_allocatable(node, 2)
    assert cluster.run_pod(resources=ONE).cards() == [card]


def test_a_cordon_holds_through_dra_also_against_a_claim_that_was_just_too_late(cluster):
    node = cluster.node1
    dra.serve(cluster, node, dra_resource(group={"count": 3}))
    holder, end = restartable(cluster, node, claims=dra.claim(cluster, request("SIM-3")))

    node.agent.stop(force=True)  # So the slices stay as they are.
    made = cordon(cluster, node, "SIM-3")
    late = cluster.run_pod(claims=dra.claim(cluster, request("SIM-3")))
    assert late.node.name == node.name
    node.agent.start()
    dra.wait_for_published(cluster, node, dra.sims(0, 1, 2, 4, 5, 6, 7))
    cluster.wait_for_binding(late, phase="Degraded", reason="DeviceCordoned")
    dra.nudged_until(
        cluster, late, lambda: any("DeviceCordoned: SIM-3" in it["message"] for it in cluster.events(late))
    )
    waiting = cluster.run_pod(claims=dra.claim(cluster, request("SIM-3")))
    eventually(lambda: is_unschedulable(waiting))

    end.touch()
    assert eventually(lambda: runs_again(holder, 1)).env[names.ids_variable(DRA_GPU)] == "SIM-3"
    assert (cluster.binding(holder).status.phase, late.has_started()) == ("Bound", False)
    late.delete(grace=0)
    cluster.delete("devicecordons", made["metadata"]["name"])
    assert waiting.cards() == ["SIM-3"]


def test_a_cordon_outlasts_the_inventory_and_the_api_server(simulated_cluster):
    cluster, node = simulated_cluster, simulated_cluster.node1
    cluster.serve_cards(node)
    cordon(cluster, node, "SIM-7")
    cluster.wait_for_inventory(node, cordoned)
    cluster.delete("deviceinventories", node)
    cluster.wait_for_allocatable(node, 0)
    cluster.serve_cards(node, offered=7)

    node.agent.stop(force=True)
    node.remove_card(6)
    with fault_proxy(cluster.sandbox) as proxy, proxy.refuse(503, "ServiceUnavailable"):
        node.agent.restart(server=proxy.url)
        eventually(lambda: offered_to_kubelet(node) == dra.sims(*range(6)))


async def test_a_restarting_agent_offers_nothing_before_it_has_asked_for_cordons(bare_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("devledger.agent.observers.cordons._PATIENCE_SECONDS", 60)
    lab, sandbox = Lab(tmp_path), bare_cluster.sandbox
    lab.machine.touch("/dev/sim0", "/dev/sim1")
    await lab.start()
    await lab.apply(cards())
    await lab.stop()
    cordon(bare_cluster, NAME, "SIM-1")
    cordon(bare_cluster, "another-node", "SIM-0")
    with fault_proxy(sandbox) as proxy:
        kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", proxy.url, sandbox.authority, sandbox.api.token)
        async with connect(kubeconfig) as client, asyncio.TaskGroup() as tasks, asyncio.timeout(30):
            lab.agent = agent = Agent(lab.settings, client)
            with proxy.stall():
                running = [tasks.create_task(each.run()) for each in (agent.observers, agent.loop)]
                await agent.observers.host.watcher.first_scan_done.wait()
                assert agent.loop.step().listings == {}
            await agent.loop.started.wait()
            assert lab.offered() == ["SIM-0"]
            for task in running:
                task.cancel()


def flap_a_held_card(cluster, pauses):
    """Returns its holder, and a function that gives the reasons of the Events since, on that and on the inventory."""
    node = cluster.node1
    cluster.serve_cards(node, path="/dev/sim0", offered=1)
    pod = cluster.run_pod(resources=ONE)
    cluster.wait_for_binding(pod, phase="Bound")
    wait_until_handled(cluster, node)

    def told():
        events = (*cluster.events(node), *cluster.events(pod))
        return {it["metadata"]["uid"]: it["reason"] for it in events if it["reason"].startswith("Device")}

    earlier = told()
    for seconds in pauses:
        for move in (node.remove_card, node.restore_card):
            move(0)
            time.sleep(seconds)
    return pod, lambda: [reason for uid, reason in told().items() if uid not in earlier]


def test_a_flapping_card_makes_few_events(simulated_cluster):
    cluster, node = simulated_cluster, simulated_cluster.node1
    # At the pace of 100 a minute each flap can be seen. The rest are faster, to be over soon.
    pod, told = flap_a_held_card(cluster, [0.3] * 4 + [0.005] * 96)

    cluster.wait_for_binding(pod, phase="Degraded", reason="DeviceUnhealthy")
    eventually(lambda: told().count("DeviceUnhealthy") == 2)
    status = cluster.inventory(node).status
    assert (status.devices[0].reason, status.changes[-1].holders) == ("Flapping", [f"{pod.namespace}/{pod.name}"])
    assert len(told()) <= 8  # Its recovery will make two more.
    cluster.wait_for_allocatable(node, 0)
