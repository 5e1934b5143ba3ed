"""DeviceHandlers, with a real agent's changes and a receiver of the test's own."""

import base64
import hmac
import json
import re

import pytest
import yaml

from devledger.api import names
from devledger.sandbox.api import RefusedError
from tests.support import certificates
from tests.support.cluster import resource
from tests.support.handlers import add_handler, cron_job, remove_handlers, secret_value, wait_for_handler
from tests.support.manual import PAGES, blocks
from tests.support.pods import SIM_GPU, container
from tests.support.receiver import HANG, Receiver
from tests.support.waiting import eventually

HOME = names.DEFAULT_NAMESPACE
REMOVALS = ["DeviceRemoved"]
TOKEN = "xq7Zk9wv_secret_path"


@pytest.fixture
def receiver():
    with Receiver() as started:
        yield started


@pytest.fixture
def cluster(simulated_cluster):
    """With its cards served, and nothing left to handle."""
    simulated_cluster.serve_cards()
    for node in simulated_cluster.nodes:
        wait_until_handled(simulated_cluster, node)
    yield simulated_cluster
    remove_handlers(simulated_cluster)


def wait_until_handled(cluster, node, timeout=30):
    def is_handled(status):
        return status.handled_sequence == status.changes[-1].sequence

    return cluster.wait_for_inventory(node, is_handled, timeout).status


def remove(cluster, node, index):
    """Returns once the agent has reported it."""
    node.remove_card(index)
    cluster.wait_for_inventory(node, lambda status: status.changes[-1].message == f"SIM-{index} is gone")


def devices(requests):
    return [each.data["device"] for each in requests]


def findings(cluster):
    report = json.loads(cluster.devledger("doctor", "-o", "json", check=False).stdout)
    return {(each["level"], each.get("subject")): each["message"] for each in report if each["check"] == "Handlers"}


def test_a_receiver_gets_a_signed_cloud_event_over_tls_and_a_dead_one_holds_back_only_itself(
    cluster, receiver, tmp_path
):
    node, authority = cluster.node1, certificates.issue("authority", authority=True)
    holder = cluster.run_pod(resources={SIM_GPU: 1}, annotations={names.USE_ANNOTATION: "SIM-3"}, on=node)
    cluster.wait_for_binding(holder, phase="Bound")
    receiver.answer = lambda request: HANG if request.path == "/dead" else 200
    add_handler(cluster, "dead", webhook={"url": f"{receiver.url}/dead", "timeout": "1h"})
    add_handler(cluster, "picky", select="id=SIM-4", webhook={"url": f"{receiver.url}/picky"})
    add_handler(cluster, "far", nodeSelector={"rack": "7"}, webhook={"url": f"{receiver.url}/far"})
    cluster.create(resource("DeviceHandler", "tenant", spec={"webhook": {"url": f"{receiver.url}/tenant"}}))
    with Receiver(certificates.issue("receiver", authority).save(tmp_path / "tls")) as secure:
        key = secret_value(cluster, "key", "whsec_" + base64.b64encode(b"shared").decode())
        add_handler(cluster, "signed", webhook={"url": secure.url, "ca": authority.pem, "signingKeyFrom": key})
        remove(cluster, node, 3)
        [request] = eventually(lambda: secure.requests)
        wait_for_handler(cluster, "signed", delivered=1, failed=0)
        cluster.delete("devicehandlers", "signed", HOME)

    signed = f"{request.json['id']}.{request.headers['webhook-timestamp']}.".encode() + request.body
    assert (
        request.headers["webhook-signature"]
        == "v1," + base64.b64encode(hmac.digest(b"shared", signed, "sha256")).decode()
    )
    assert request.headers["Content-Type"] == "application/cloudevents+json"
    shown = json.loads(blocks(PAGES["reference/handlers.md"], "json")[0])
    own = {"id": request.headers["webhook-id"], "time": request.json["time"]}
    data = (
        shown["data"] | own | {"sequence": request.data["sequence"], "holders": [f"{holder.namespace}/{holder.name}"]}
    )
    assert request.json == shown | own | {"data": data}

    add_handler(cluster, "late", webhook={"url": f"{receiver.url}/late"})
    cluster.patch("devicehandlers", "dead", {"spec": {"cordon": True}}, HOME)
    eventually(lambda: "handler/dead/cordon" in cluster.inventory(node).status.cursors)
    assert not cluster.list("devicecordons")
    remove(cluster, node, 4)
    eventually(lambda: len(cluster.events(node, "DeviceRemoved")) == 2)
    cluster.wait_for_binding(holder, phase="Degraded")
    cluster.delete("devicehandlers", "dead", HOME)
    assert not wait_until_handled(cluster, node).cursors
    assert {each.path: devices(receiver.at(each.path)) for each in receiver.requests} == {
        "/dead": ["SIM-3", "SIM-3"],  # The edit has ended the first attempt.
        "/picky": ["SIM-4"],
        "/late": ["SIM-4"],
    }


def test_failures_are_shown_everywhere_and_a_secret_url_nowhere(cluster, receiver):
    def refuse_one(request):
        return (400, {}, f"no {receiver.url}{request.path}") if request.data["device"] == "SIM-1" else 200

    answers = iter([(307, {"Location": f"{receiver.url}/elsewhere/{TOKEN}"}, ""), (429, {"Retry-After": 1}, "")])
    receiver.answer = lambda request: next(answers, None) or refuse_one(request)
    source = {"secretKeyRef": {"name": "hook", "key": "value"}}
    status = add_handler(cluster, "hook", "BrokenReference", webhook={"urlFrom": source})
    assert status.last_error == f"webhook: {HOME} has no Secret hook"
    cluster.create(resource("DeviceHandler", "astray", spec={"cordon": True}))
    assert findings(cluster) == {
        ("problem", f"{HOME}/hook"): f"BrokenReference: {status.last_error}",
        ("warning", f"{cluster.namespace}/astray"): "handlers in this namespace are ignored",
    }
    secret_value(cluster, "hook", f"{receiver.url}/{TOKEN}\r\n")
    for index in (1, 2):
        remove(cluster, cluster.node1, index)
    seen = [wait_for_handler(cluster, "hook", "Failing", waiting=1)]
    eventually(lambda: cluster.operator.metric("devledger_handler_failing", handler="hook", reason="Failing"))

    seen.append(wait_for_handler(cluster, "hook", delivered=1, dropped=1, waiting=0, last_error=""))
    assert seen[-1].last_dropped == "webhook: DeviceRemoved of SIM-1 on node-1: the receiver answered 400 Bad Request"
    *attempts, taken = receiver.requests
    assert (devices([taken]), len({each.json["id"] for each in attempts})) == (["SIM-2"], 1)
    assert {each.path for each in receiver.requests} == {f"/{TOKEN}"}
    assert attempts[2].time - attempts[1].time >= 1
    assert cluster.operator.metric("devledger_handler_attempts_total", handler="hook", outcome="dropped") == 1

    receiver.answer = lambda request: (404, {}, "channel_not_found")
    tried = cluster.devledger("handler", "test", "hook", check=False)
    assert (tried.returncode, receiver.requests[-1].data["test"]) == (1, True)
    assert "the receiver answered 404 Not Found: channel_not_found" in tried.stdout
    everything = [seen, tried, cluster.operator.log(), cluster.operator.fetch("/metrics"), cluster.list("events", "")]
    assert not re.search(f"{TOKEN}|{receiver.url}", str(everything))


def test_a_job_runs_once_on_the_node_and_a_blip_starts_none(cluster):
    node = cluster.node2
    cluster.patch("nodes", node, {"spec": {"unschedulable": True}})
    cluster.create(cron_job("look", on=cluster.node1, command="true"), HOME)
    add_handler(cluster, "look", changes=REMOVALS, job={"fromCronJob": "look"}, **{"for": "2s"})
    before = cluster.inventory(node).status.handled_sequence
    remove(cluster, node, 1)
    node.restore_card(1)
    remove(cluster, node, 2)
    [pod] = eventually(lambda: [each for each in cluster.list("pods", HOME) if each["spec"].get("nodeName")])
    variables = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
    assert (pod["spec"]["nodeName"], variables["DEVLEDGER_DEVICE"]) == (node.name, "SIM-2")

    wait_until_handled(cluster, node)
    cluster.patch("deviceinventories", node, {"status": {"handledSequence": before}}, subresource="status")
    wait_for_handler(cluster, "look", delivered=2, failed=0)
    assert len(cluster.list("jobs", HOME)) == 1


def test_cordons_spend_the_budget_and_what_is_uncordoned_stays_so(cluster):
    def cordoned():
        return [(each["spec"]["node"], each["spec"]["device"]) for each in cluster.list("devicecordons")]

    add_handler(cluster, "fence", cordon=True)
    before = cluster.inventory(cluster.node1).status.handled_sequence
    remove(cluster, cluster.node1, 5)
    eventually(lambda: cordoned() == [("node-1", "SIM-5")])
    for index in (3, 4, 5, 6):
        remove(cluster, cluster.node2, index)
    wait_for_handler(cluster, "fence", "DisruptionBudgetExceeded", waiting=1, held_back=2)
    assert cluster.events(cluster.node2, "DisruptionBudgetExceeded")
    assert cluster.operator.metric("devledger_disruption_devices_used", resource=SIM_GPU) == 3
    cluster.node2.restore_card(5)
    cluster.wait_for_inventory(cluster.node2, lambda status: status.changes[-1].type == "DeviceAdded")
    assert sorted(cordoned()) == [("node-1", "SIM-5"), ("node-2", "SIM-3"), ("node-2", "SIM-4")]

    for cordon in cluster.list("devicecordons"):
        cluster.delete("devicecordons", cordon["metadata"]["name"])
    eventually(lambda: cordoned() == [("node-2", "SIM-6")])
    cluster.patch("deviceinventories", cluster.node1, {"status": {"handledSequence": before}}, subresource="status")
    for node in cluster.nodes:
        wait_until_handled(cluster, node)
    assert cordoned() == [("node-2", "SIM-6")]


def test_the_operator_may_make_only_harmless_jobs_and_only_at_home(bare_cluster):
    cluster = bare_cluster
    operator = cluster.api_as(cluster.api.issue_token(HOME, "devledger-operator"))

    def refusal(kind, namespace, body):
        try:
            operator.request("POST", f"{cluster.api.path(kind, None, namespace)}?dryRun=All", body)
        except RefusedError as error:
            return str(error)
        return ""

    def job(namespace=HOME, labels=None, **pod):
        spec = cron_job("job", **pod)["spec"]["jobTemplate"]["spec"]
        spec["template"]["metadata"] = {"labels": labels or {}}
        return refusal("jobs", namespace, resource("Job", "job", "batch/v1", spec=spec))

    def cordon(**spec):
        body = resource("DeviceCordon", "it", spec={"node": "node-1", "device": "SIM-0", **spec})
        body["metadata"]["labels"] = {names.HANDLER_LABEL: "fence"}
        return refusal("devicecordons", None, body)

    def having(**context):
        return [container("other", securityContext=context)]

    powerful = [
        {"containers": having(privileged=True)},
        {"init": having(capabilities={"add": ["SYS_ADMIN"]})},
        {"spec": {"hostPID": True}},
        {"spec": {"securityContext": {"seccompProfile": {"type": "Unconfined"}}}},
        {"spec": {"volumes": [{"name": "root", "hostPath": {"path": "/"}}]}},
        {"spec": {"serviceAccountName": "devledger-agent"}},
        {"labels": {"app.kubernetes.io/name": "devledger"}},
    ]
    eventually(lambda: all("devledger.io/privileged-jobs=true" in job(**each) for each in powerful))
    modest = having(
        privileged=False, runAsUser=1, capabilities={"drop": ["ALL"]}, seccompProfile={"type": "RuntimeDefault"}
    )
    assert job() == job(containers=modest, spec={"volumes": [{"name": "scratch", "emptyDir": {}}]}) == ""
    assert "cannot create" in job(cluster.namespace)
    for kind in ("secrets", "cronjobs", "devicehandlers"):
        with pytest.raises(RefusedError, match="cannot get"):
            operator.get(kind, "any", cluster.namespace)
    assert [
        bool(each) for each in (cordon(by="handler/fence"), cordon(by="alice"), cordon(by="handler/fence", drain=True))
    ] == [False, True, True]

    try:
        cluster.patch("namespaces", HOME, {"metadata": {"labels": {"devledger.io/privileged-jobs": "true"}}})
        eventually(lambda: not any(job(**each) for each in powerful))
    finally:
        cluster.patch("namespaces", HOME, {"metadata": {"labels": {"devledger.io/privileged-jobs": None}}})


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("{changes: [DeviceAdded], cordon: false}", "set webhook, job or cordon"),
        ("{webhook: {format: Slack}}", "set url or urlFrom"),
        ("{webhook: {url: example.com}}", "a URL that starts with https://"),
        ("{cordon: true, for: soon}", "a duration, like 30s"),
        ("{cordon: true, changes: [Removed]}", '"DeviceRemoved"'),
    ],
)
def test_a_wrong_handler_is_refused_in_words(bare_cluster, spec, words):
    with pytest.raises(RefusedError, match=words):
        bare_cluster.create(resource("DeviceHandler", "wrong", spec=yaml.safe_load(spec)), HOME)
