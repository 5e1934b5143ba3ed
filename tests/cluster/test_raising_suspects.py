"""DeviceSuspect, from the stored histories through the operator's child process and the agents to a handler."""

import json
from datetime import timedelta

from benchmarks.failing_fleet import Fleet, Shape
from devledger.api.model import now
from devledger.sandbox.nodes import STATE_DIR
from tests.support.archive import every, install
from tests.support.cluster import resource
from tests.support.handlers import add_handler, wait_for_handler
from tests.support.receiver import Receiver
from tests.support.waiting import eventually


def test_each_suspect_reaches_a_handler_once_with_and_without_the_archive(new_cluster, tmp_path):
    cluster = new_cluster(kind="simulated", pins=False)
    cluster.serve_cards()
    fleet = Fleet(Shape(nodes=2, holds=60, sizes=(1,), broken=0, bad=2), seed=1, start=now() - timedelta(days=40))
    for node, history in zip(cluster.nodes, fleet.histories(), strict=True):
        node.agent.stop()
        node.path(f"{STATE_DIR}/history.json").unlink(missing_ok=True)  # Or the agent would put its own back.
        cluster.delete("devicehistories", node.name)
        cluster.create(history.to_json() | resource("DeviceHistory", node.name))
        node.agent.start()
        cluster.wait_for_condition(node)

    ranking = json.loads(cluster.devledger("suspects", "-A", "-o", "json").stdout)
    assert {(row["node"], row["device"]) for row in ranking if row["suspect"] and not row.get("gone")} == fleet.bad

    def list_raised():
        raised = []
        for node in cluster.nodes:
            changes = cluster.inventory(node).status.changes
            raised += [(node.name, change.device) for change in changes if change.type == "DeviceSuspect"]
        return sorted(raised)

    with Receiver() as receiver:
        add_handler(cluster, "tell", changes=["DeviceSuspect"], webhook={"url": receiver.url})
        cluster.wait_for_inventory(min(fleet.bad)[0], lambda status: status.suspects)
        eventually(lambda: list_raised() == sorted(fleet.bad))
        wait_for_handler(cluster, "tell", delivered=2)

        install(cluster, f"sqlite:///{tmp_path}/archive.db")
        eventually(lambda: len(every(cluster.api, "deviceholds")) == len(fleet.trials))
        as_operator = cluster.devledger("suspects", "-A", "--kubeconfig", cluster.operator.kubeconfig)
        assert as_operator.stderr.startswith("From the archive.")

        # One suspect is forgotten, so that there is something to wait for. The other must not be raised again.
        node_name, device = min(fleet.bad)
        entries = [entry.to_json() for entry in cluster.inventory(node_name).status.suspects if entry.device != device]
        cluster.patch("deviceinventories", node_name, {"status": {"suspects": entries}}, subresource="status")
        for node in cluster.nodes:
            node.agent.restart()
        cluster.operator.restart()
        eventually(lambda: list_raised() == sorted([*fleet.bad, (node_name, device)]), timeout=60)
        wait_for_handler(cluster, "tell", delivered=3)
