"""Two operator replicas. The leader is killed, and then its successor freezes and wakes up again."""

import base64
import signal
import ssl
from collections import Counter

import urllib3

from devledger.api import names
from tests.support.pods import SIM_GPU, pod_manifest
from tests.support.waiting import consistently, eventually

FAILOVER_SECONDS = 20


def leaders(operators):
    return [each for each in operators if each.metric("devledger_leader")]


def writes_of(operator):
    """How many it has sent, its Lease aside. The audit log cannot tell the replicas apart."""
    requests = operator.metrics("devledger_api_requests_total")
    reads = ("get", "list", "watch")
    return sum(one.value for one in requests if one.labels["verb"] not in reads and one.labels["resource"] != "leases")


def webhook_patch(cluster, operator):
    """What this replica's webhook does to a pinned pod, asked as the API server would."""
    configuration = cluster.get("mutatingwebhookconfigurations", names.WEBHOOK_CONFIGURATION)
    authority = base64.b64decode(configuration["webhooks"][0]["clientConfig"]["caBundle"]).decode()
    request = {
        "uid": "review",
        "operation": "CREATE",
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        "userInfo": {"username": "admin"},
        "object": pod_manifest("asked", resources={SIM_GPU: 1}, annotations={names.USE_ANNOTATION: "SIM-0"}),
    }
    review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}
    service = f"{names.WEBHOOK_SERVICE}.{names.DEFAULT_NAMESPACE}.svc"
    port = cluster.sandbox.state.ports[f"{operator.name}-webhook"]
    with urllib3.PoolManager(ssl_context=ssl.create_default_context(cadata=authority), server_hostname=service) as pool:
        answer = pool.request("POST", f"https://127.0.0.1:{port}/{names.WEBHOOK_PATH}", json=review).json()
    return base64.b64decode(answer["response"]["patch"]).decode()


def test_standby_takes_over_from_a_killed_and_from_a_frozen_leader_and_nothing_is_written_twice(new_cluster):
    cluster = new_cluster(kind="simulated", nodes=1, operators=2, audit=True)
    operators = cluster.sandbox.operators
    cluster.serve_cards()
    [first] = eventually(lambda: leaders(operators))
    [second] = [each for each in operators if each is not first]
    for operator in operators:
        assert "schedulingGates" in webhook_patch(cluster, operator)
    standby_writes = writes_of(second)
    early = cluster.run_pod("early", resources={SIM_GPU: 1})
    untouched = cluster.wait_for_binding(early, phase="Bound")
    assert writes_of(second) == standby_writes

    first.stop(force=True)
    # The API server may still try its connection to the replica that has just died.
    pin = {names.USE_ANNOTATION: "SIM-5"}
    pinned = eventually(lambda: cluster.run_pod("pinned", resources={SIM_GPU: 1}, annotations=pin))
    eventually(lambda: leaders([second]), FAILOVER_SECONDS)
    first.start()
    cluster.wait_for_binding(pinned, phase="Bound", device_ids="SIM-5", pin="Satisfied")
    assert pinned.cards() == ["SIM-5"]
    first.wait_until_ready()
    cluster.wait_for_inventory(cluster.node1, lambda status: not status.reservations)
    assert leaders(operators) == [second]

    # What happens meanwhile waits in the frozen one's sockets, and looks to it like work that is still to do.
    written_before_freezing = writes_of(second)
    second.send(signal.SIGSTOP)
    late = cluster.run_pod("late", resources={SIM_GPU: 1})
    pinned.delete(wait=False)
    cluster.node1.remove_card(7)
    eventually(lambda: leaders([first]), FAILOVER_SECONDS)
    assert [cluster.wait_for_binding(late, phase="Bound").status.device_ids] == late.cards()
    eventually(lambda: cluster.events(cluster.node1, "DeviceRemoved"))
    second.send(signal.SIGCONT)
    consistently(lambda: leaders(operators) == [first] and writes_of(second) == written_before_freezing)

    assert cluster.binding(early) == untouched
    writes = [each for each in cluster.sandbox.writes() if each.account == "devledger-operator"]
    created = Counter((each.resource, each.name) for each in writes if each.verb == "create")
    assert [created["devicebindings", pod.name] for pod in (early, pinned, late)] == [1, 1, 1]
    assert {count for (resource, _), count in created.items() if resource == "events"} == {1}
    changed = Counter((each.resource, each.name) for each in writes if each.verb != "create")
    assert [changed["devicebindings", pod.name] for pod in (early, late)] == [0, 0]
    assert changed["pods", "pinned"] == 1
