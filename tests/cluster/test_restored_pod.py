"""A restore of etcd brings back a pod that had been deleted."""

import json

import pytest

from tests.support.etcd import copy_etcd
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually


@pytest.mark.real_node
@pytest.mark.long
def test_a_pod_that_comes_back_runs_with_a_binding_and_a_new_hold(new_cluster):
    cluster = new_cluster(kind="real", nodes=1, pins=False)
    cluster.node1.agent.restart(["--history-period=1s"])
    cluster.serve_cards()
    pod = cluster.run_pod("train", resources={SIM_GPU: 1}, spec={"restartPolicy": "Always"}).wait_for("Running")
    first_run = cluster.wait_for_binding(pod, phase="Bound").status
    first_container = pod.status["containerStatuses"][0]["containerID"]
    copy_etcd(cluster, "etcd", "backup")

    pod.delete()
    eventually(lambda: cluster.get("devicehistories", cluster.node1)["holds"], 90)
    copy_etcd(cluster, "backup", "etcd")
    cluster.node1.kubelet.restart()  # Kubernetes' own guide asks for this after a restore.

    def runs_in_a_new_container():
        [container] = pod.status["containerStatuses"]
        return container["containerID"] != first_container and "running" in container["state"]

    eventually(runs_in_a_new_container, 90)
    status = cluster.wait_for_inventory(
        cluster.node1, lambda status: any(hold.started_at > first_run.bound_at for hold in status.assignments)
    ).status
    [second_run] = [hold for hold in status.assignments if hold.ended_at is None]
    assert second_run.start_estimated
    cluster.wait_for_binding(pod, phase="Bound", device_ids=second_run.devices[0].id)
    [holder] = json.loads(cluster.devledger("who", second_run.devices[0].id, "-o", "json").stdout)
    assert (holder["pod"], holder["state"]) == ("train", "Holds")
