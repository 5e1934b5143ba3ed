"""The API server goes away, or only seems to be there."""

import asyncio
import json
import time
from types import SimpleNamespace

import aiohttp
import pytest

from devledger.agent.main import Agent
from devledger.agent.settings import AgentSettings
from devledger.api import names
from devledger.cluster import kinds, retry, watch
from devledger.cluster.client import connect
from devledger.cluster.errors import ApiError
from devledger.controller import kopf_app
from devledger.controller.main import Operator
from devledger.controller.settings import OperatorSettings
from devledger.kubelet import checkpoint
from devledger.sandbox.credentials import write_kubeconfig
from devledger.sandbox.host import find_free_ports
from devledger.sandbox.nodes import DEVICE_PLUGIN_DIR
from tests.support.pods import SIM_GPU, container
from tests.support.proxy import fault_proxy
from tests.support.waiting import eventually


def offered_to_kubelet(node):
    recorded = json.loads(node.path(f"{DEVICE_PLUGIN_DIR}/{checkpoint.FILE_NAME}").read_text())
    return sorted(recorded["Data"]["RegisteredDevices"][SIM_GPU])


@pytest.mark.long
def test_agent_that_restarts_while_the_api_server_is_down_serves_from_its_saved_spec(cluster):
    node = cluster.node1
    cluster.serve_cards(node)
    signals = node.path(f"/var/lib/{cluster.namespace}")
    signals.mkdir()
    script = "test -e /signals/end && echo second run && sleep inf; until test -e /signals/end; do sleep 0.2; done"
    pod = cluster.run_pod(
        on=node,
        annotations={names.USE_ANNOTATION: "SIM-2"},
        containers=[container("main", {SIM_GPU: 1}, script, volumeMounts=[{"name": "s", "mountPath": "/signals"}])],
        spec={"restartPolicy": "Always", "volumes": [{"name": "s", "hostPath": {"path": f"/var/lib/{signals.name}"}}]},
    )
    pod.wait_for("Running")
    before = cluster.wait_for_binding(pod, phase="Bound", device_ids="SIM-2")

    cluster.sandbox.api_server.stop(force=True)
    node.agent.stop(force=True)
    node.remove_card(7)
    node.agent.start()
    eventually(lambda: offered_to_kubelet(node) == [f"SIM-{index}" for index in range(7)])
    # No container starts without the agent's leave.
    (signals / "end").touch()
    eventually(lambda: "second run" in pod.log())
    assert node.card_numbers(2)[0] in node.inside(pod.created, "main").devices.values()
    assert node.agent.fetch("/healthz")[0] == 200

    cluster.sandbox.api_server.start()
    eventually(cluster.api.ready, 90)
    cluster.wait_for_inventory(node, lambda status: status.summary.healthy == 7)
    after = cluster.wait_for_binding(pod, restarts=1)
    assert (after.metadata.uid, after.status) == (before.metadata.uid, before.status.replace(restarts=1, exit_code=0))


@pytest.mark.long
def test_watches_that_go_silent_without_closing_are_renewed(simulated_cluster):
    cluster, node = simulated_cluster, simulated_cluster.node1
    # With no sweep to speak of, only a watch can bring news.
    flags = {cluster.operator: ["--watch-timeout=2s", "--sweep-period=1h"], node.agent: ["--watch-timeout=2s"]}
    with fault_proxy(cluster.sandbox) as proxy:
        proxy.route(flags, flags.get)
        watched_by_both = {"nodes", "pods", "deviceinventories"}
        eventually(lambda: all(proxy.watches()[resource] >= 2 for resource in watched_by_both))
        processes = [component.pid for component in flags]

        assert proxy.silence_watches() >= watched_by_both
        cluster.serve_cards(node)
        proxy.silence_watches()
        pod = cluster.run_pod(resources={SIM_GPU: 1}, annotations={names.USE_ANNOTATION: "node-1/SIM-3"})

        cluster.wait_for_binding(pod, phase="Bound", device_ids="SIM-3")
        assert pod.cards() == ["SIM-3"]
        eventually(lambda: not proxy.watches(silent=True))
        assert [component.pid for component in flags] == processes
        assert [component.fetch("/healthz")[0] for component in flags] == [200, 200]


async def test_watch_that_is_needed_at_once_does_not_sit_out_its_pause(simulated_cluster, tmp_path, monkeypatch):
    sandbox = simulated_cluster.sandbox
    monkeypatch.setattr(retry, "_BACKOFF", lambda _: 3600)
    nodes = watch.Cache(dict, lambda *_: None)
    with fault_proxy(sandbox) as proxy:
        kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", proxy.url, sandbox.authority, sandbox.api.token)
        async with connect(kubeconfig) as client, asyncio.TaskGroup() as tasks:
            following = watch.Watch(client, kinds.NODES, nodes, idle_timeout=90)
            with proxy.refuse(503, "ServiceUnavailable"):
                running = tasks.create_task(following.run())
                await following.reconnect(30)
            assert not following.connected

            await following.reconnect(30)
            assert following.connected
            assert sorted(nodes.items) == ["node-1", "node-2"]
            running.cancel()


async def test_a_search_that_timed_out_is_given_longer(bare_cluster, tmp_path, monkeypatch):
    sandbox, waits = bare_cluster.sandbox, []
    with fault_proxy(sandbox) as proxy:
        kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", proxy.url, sandbox.authority, sandbox.api.token)
        async with connect(kubeconfig) as client:
            monkeypatch.setattr("devledger.cluster.client.REQUEST_SECONDS", 0.1)
            with proxy.stall():
                for _ in range(4):
                    started = time.monotonic()
                    with pytest.raises(ApiError, match="cannot reach"):
                        await anext(client.pages(kinds.PODS, labels=names.PINNED_LABEL))
                    waits.append(time.monotonic() - started)
    assert waits[-1] >= 0.75


def run_agent(client, folder, listen):
    folders = dict.fromkeys(("host_root", "device_plugin_dir", "kubelet_root", "state_dir"), folder)
    return Agent(AgentSettings(node_name="node-1", listen=listen, **folders), client).run()


def run_operator(client, folder, listen):
    return Operator(OperatorSettings(listen=listen), client, folder).run(lambda: None)


async def liveness(listen):
    async with asyncio.timeout(30), aiohttp.ClientSession() as session:
        while True:
            try:
                async with session.get(f"http://{listen}/healthz") as response:
                    return response.status, await response.text()
            except aiohttp.ClientConnectionError:
                await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    ("run", "timekeeper", "resource"),
    [(run_agent, watch, "nodes"), (run_operator, watch, "nodes"), (run_operator, kopf_app, "deviceinventories")],
    ids=["agent", "operator", "kopf"],
)
async def test_liveness_probe_fails_when_a_watch_is_stuck(
    simulated_cluster, tmp_path, monkeypatch, run, timekeeper, resource
):
    async def hang(*_):
        await asyncio.Future()

    monkeypatch.setattr(watch.Watch, "run", hang)
    monkeypatch.setattr(kopf_app.KopfApp, "run", hang)
    listen = f"127.0.0.1:{find_free_ports(['probes'])['probes']}"
    async with connect(simulated_cluster.sandbox.kubeconfig) as client, asyncio.TaskGroup() as tasks:
        running = tasks.create_task(run(client, tmp_path, listen))
        assert await liveness(listen) == (200, "ok\n")

        monkeypatch.setattr(timekeeper, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 300))
        assert await liveness(listen) == (503, f"the watch on {resource} is stuck\n")
        running.cancel()
