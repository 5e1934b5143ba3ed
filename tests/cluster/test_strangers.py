"""Real processes that use devices without holding them, on a real kubelet: pods, host daemons and leftovers."""

import json
import sys

import pytest

from tests.support import prometheus
from tests.support.gpu_nodes import gpu_rows
from tests.support.handlers import add_handler, remove_handlers
from tests.support.nvml import pid_in_node, uuid
from tests.support.pods import SIM_GPU, container
from tests.support.receiver import Receiver
from tests.support.waiting import TIMEOUT, eventually, until_passes

SERVED, OTHERS = "example.com/gpu", "nvidia.com/gpu"
FLAGS = ["--use-period=1s", "--history-period=1s"]

# No driver answers to the sandbox's device files, so they can be opened only as paths.
_DAEMON = """
import os, pathlib, sys, time
pathlib.Path("/proc/self/comm").write_text(sys.argv[1])
descriptors = [os.open(path, os.O_PATH) for path in sys.argv[2:]]
time.sleep(600)
"""


@pytest.fixture
def gpus(cluster, install_gpus):
    return install_gpus(cluster.node1, 2)


@pytest.fixture
def node(cluster):
    """node-1, whose agent reads its devices every second."""
    cluster.node1.agent.restart(FLAGS)
    yield cluster.node1
    remove_handlers(cluster)


@pytest.fixture
def start_daemon(cluster):
    daemons = []

    def start(name, *paths):
        daemons.append(cluster.node1.spawn(name, [sys.executable, "-c", _DAEMON, name, *paths]))
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.forget()


def wait_for_strangers(cluster, expected, timeout=TIMEOUT):
    def check():
        uses = cluster.inventory(cluster.node1).status.unheld_uses
        assert {(use.device, use.kind, use.pod or use.process) for use in uses} == expected

    until_passes(check, timeout)


def ask_who(cluster, device, *arguments, env=None):
    return json.loads(cluster.devledger("who", device, "-o", "json", *arguments, env=env).stdout)


def wait_for_readings(node, count):
    """Waits for readings by watching the time that the agent has measured, which only a reading moves."""
    for _ in range(count):
        before = node.agent.metric("devledger_binding_busy_seconds_total")
        eventually(lambda before=before: node.agent.metric("devledger_binding_busy_seconds_total") > before)


def test_a_pod_on_gpus_that_it_does_not_hold_is_named_to_admins_and_to_no_other_tenant(cluster, gpus, node, tmp_path):
    """devledger serves one GPU, and another plugin the other."""
    resources = [{"name": SERVED, "groups": [{"nvml": {}}]}]
    spec = {"resources": resources, "ignore": [uuid(1)], "onChange": {"evict": True, "after": "0s"}}
    cluster.set_spec(node, spec, allocatable={SERVED: 1})
    cluster.wait_for_inventory(node, lambda status: len(gpu_rows(status)) == 2)
    cluster.device_plugin(node, OTHERS, ids={uuid(1): [f"/dev/nvidia{gpus.gpus[1]['minor']}"]})
    other_tenant = cluster.new_namespace()
    with_sidecar = [container("main", {SERVED: 1}), container("sidecar")]
    victims = [
        cluster.run_pod("victim-0", containers=with_sidecar),
        cluster.run_pod("victim-1", resources={OTHERS: 1}),
    ]
    thief = cluster.run_pod("thief", namespace=other_tenant, node_name=node)
    for pod in (*victims, thief):
        pod.wait_for("Running")

    with Receiver() as receiver:
        add_handler(cluster, "everything", webhook={"url": f"{receiver.url}/everything"})
        add_handler(cluster, "strangers", changes=["UnheldUse"], webhook={"url": f"{receiver.url}/strangers"})
        gpus.use(0, pid_in_node(node, victims[0].get(), "sidecar"))
        gpus.use(1, pid_in_node(node, victims[1].get()))
        thief_pid = pid_in_node(node, thief.get())
        for gpu in range(2):
            gpus.use(gpu, thief_pid)
        stolen = {(uuid(gpu), "Uses", "thief") for gpu in range(2)}
        wait_for_strangers(cluster, stolen)
        eventually(lambda: len(receiver.requests) == 2)

        node.agent.restart(FLAGS)
        eventually(lambda: node.agent.metric("devledger_device_unheld_uses") == 2)
        wait_for_readings(node, 3)
        wait_for_strangers(cluster, stolen)
        messages = [(request.path, request.data["unheldUse"]["pod"]) for request in receiver.requests]
        assert messages == [("/strangers", "thief")] * 2

    # What an admin sees.
    holder, stranger = ask_who(cluster, uuid(1), "-A")[:2]
    assert (holder["pod"], holder["state"], "disturbedSince" in holder) == ("victim-1", "Holds", True)
    assert (stranger["namespace"], stranger["state"], stranger["pid"]) == (other_tenant, "Uses", thief_pid)
    assert f"{other_tenant}/thief" in cluster.devledger("doctor", check=False).stdout
    firing = (
        'count by (device) (ALERTS{alertname="DevledgerDeviceUsedWithoutHold", alertstate="firing", node="node-1"})'
    )
    prometheus.check(prometheus.scrape([node.agent]), {firing: [({"device": uuid(gpu)}, 1) for gpu in range(2)]})

    # What the stranger's tenant sees.
    accusations = cluster.events(thief, "UnheldUse")
    assert [event["type"] for event in accusations] == ["Warning"] * 2
    assert "victim" not in json.dumps(accusations)

    # What the holders' tenant sees, and what anybody does.
    tenant = {"KUBECONFIG": str(cluster.kubeconfig(cluster.token("view")))}
    own = ("-n", cluster.namespace)
    cluster.devledger("ui", "--export", tmp_path / "page.html", *own)
    visible = [
        node.agent.fetch("/metrics")[1],
        json.dumps(cluster.events(node)),
        (tmp_path / "page.html").read_text(),
        json.dumps(ask_who(cluster, uuid(0), *own, env=tenant)),
        cluster.devledger("history", "-o", "json", *own, env=tenant).stdout,
        cluster.devledger("describe", uuid(0), *own, env=tenant).stdout,
    ]
    assert "DeviceDisturbed" in visible[-1]
    for victim in victims:
        binding = cluster.wait_for_binding(victim, phase="Bound")
        events = cluster.events(victim, "DeviceDisturbed")
        assert (binding.status.disturbed_since is not None, len(events), victim.phase) == (True, 1, "Running")
        visible += [binding.model_dump_json(), json.dumps(cluster.events(victim))]
    for secret in ("thief", other_tenant, thief.uid):
        assert [text for text in visible if secret in text] == []

    thief.delete()
    wait_for_strangers(cluster, set())
    (disturbance,) = cluster.wait_for_binding(victims[0], disturbed_since=None).status.disturbances
    assert (disturbance.device, disturbance.until is not None) == (uuid(0), True)


@pytest.mark.long
def test_a_host_daemon_that_has_a_device_open_is_named_within_a_minute_and_until_it_stops(cluster, start_daemon):
    """devledger serves one card, and another plugin the other. The agent reads them at its default period."""
    node = cluster.node1
    node.agent.restart(["--allow-process=site-monitor"])
    cluster.serve_cards(node, path="/dev/sim0", offered=1)
    plugin = cluster.device_plugin(node, "vendor.example/stick", paths=["/dev/sim7"])
    holders = [cluster.run_pod(resources={name: 1}) for name in (SIM_GPU, plugin.resource)]
    device_ids = [cluster.wait_for_binding(pod, phase="Bound").status.device_ids for pod in holders]

    for name in ("site-monitor", "nv-hostengine"):
        start_daemon(name, "/dev/sim0", "/dev/sim7")
    daemon = start_daemon("ModemManager", "/dev/sim0", "/dev/sim7")
    wait_for_strangers(cluster, {(device_id, "HostProcess", "ModemManager") for device_id in device_ids}, 60)
    for pod in holders:
        eventually(lambda pod=pod: cluster.binding(pod).status.disturbed_since)
    (row,) = [row for row in ask_who(cluster, "node-1/dev/sim7", "-A") if row["state"] == "HostProcess"]
    assert node.run("cat", f"/proc/{row['pid']}/comm").strip() == "ModemManager"
    assert "ModemManager" in cluster.devledger("who", "node-1/dev/sim0").stdout

    daemon.stop()
    wait_for_strangers(cluster, set(), 60)


@pytest.mark.long
def test_a_process_that_outlives_its_deleted_pod_is_a_leftover_until_the_kubelet_kills_it(cluster, gpus, node):
    cluster.set_spec(node, {"resources": [{"name": SERVED, "groups": [{"nvml": {}}]}]}, allocatable={SERVED: 2})
    pod = cluster.run_pod("stuck", resources={SERVED: 2}).wait_for("Running")
    pid = pid_in_node(node, pod.get())
    gpus.use(0, pid)
    wait_for_readings(node, 2)
    wait_for_strangers(cluster, set())

    node.kubelet.stop()
    pod.delete(grace=0)
    wait_for_strangers(cluster, {(uuid(0), "Leftover", "stuck")})
    (row,) = ask_who(cluster, uuid(0), "-n", cluster.namespace)
    assert (row["pod"], row["state"], row["pid"], row["containers"]) == ("stuck", "Leftover", pid, ["main"])

    node.kubelet.start()
    wait_for_strangers(cluster, set())
