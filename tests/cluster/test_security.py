"""What each identity may do under the shipped roles and admission policies."""

import pytest

from devledger.api import names
from devledger.controller.blocking.image import BlockerImage
from devledger.controller.blocking.pods import build_blocker
from devledger.sandbox.api import RefusedError
from devledger.sandbox.image import IMAGE
from tests.support.cluster import resource, sim_resource
from tests.support.memory_client import merge_patch
from tests.support.pods import SIM_GPU, pod_manifest
from tests.support.waiting import consistently, eventually

SYSTEM = names.DEFAULT_NAMESPACE
NOW = "2026-01-01T00:00:00Z"
SPEC = {"resources": [sim_resource()]}
WEBHOOKS = "mutatingwebhookconfigurations"


@pytest.fixture
def here(simulated_cluster):
    return simulated_cluster


def agent_of(cluster, node):
    return cluster.sandbox.api_as(cluster.api.issue_token(SYSTEM, "devledger-agent", node))


def operator_of(cluster):
    return cluster.sandbox.api_as(cluster.api.issue_token(SYSTEM, "devledger-operator"))


def refused(why):
    return pytest.raises(RefusedError, match=why, check=lambda error: error.status == 403)


def user(cluster, role):
    """Someone who has a stock role in the test's namespace, once the API server has learnt of it."""
    api = cluster.sandbox.api_as(cluster.token(role))
    eventually(lambda: api.items("devicebindings", cluster.namespace) is not None)
    return api


def test_an_agent_writes_nothing_of_another_node(here):
    agent = agent_of(here, "node-1")
    fingerprint = here.wait_for_inventory("node-2", lambda status: status.fingerprint).status.fingerprint
    eventually(lambda: here.get("leases", "agent-node-2", SYSTEM))
    if not here.get("devicehistories", "node-2"):
        here.create(resource("DeviceHistory", "node-2"))
    only_its_own = "the agent of node-1 may write only"

    with refused(only_its_own):
        agent.patch("deviceinventories", "node-2", {"status": {"fingerprint": "forged"}}, subresource="status")
    with refused(only_its_own):
        agent.request(
            "PUT", agent.path("devicehistories", "node-2"), here.get("devicehistories", "node-2") | {"holds": []}
        )
    with refused(only_its_own):
        agent.create(resource("DeviceHistory", "node-3"))
    for lease in ("agent-node-2", names.OPERATOR_LEASE):
        with refused(only_its_own):
            agent.patch("leases", lease, {"spec": {"holderIdentity": "node-1"}}, SYSTEM)
    with refused(only_its_own):
        agent.create(resource("Lease", "agent-node-3", "coordination.k8s.io/v1"), SYSTEM)

    assert here.inventory("node-2").status.fingerprint == fingerprint


def test_an_agents_token_that_names_no_node_writes_nothing(here):
    here.inventory("node-1")
    with refused("names no node"):
        agent_of(here, None).patch("deviceinventories", "node-1", {"status": {"profiles": []}}, subresource="status")


def test_on_its_own_node_an_agent_writes_neither_the_spec_nor_the_operators_fields(here):
    agent = agent_of(here, "node-1")
    here.wait_for_condition("node-1")
    reservation = {"podUID": "1", "container": "main", "resource": SIM_GPU, "ids": ["SIM-0"]}
    fields = {"conditions": None, "handledSequence": 999, "reservations": [reservation], "lastEvictionTime": NOW}
    fields["kept"] = [
        {"namespace": "a", "workload": "StatefulSet/b", "pod": "b-0", "podUID": "1", "resource": SIM_GPU, "ids": []}
    ]

    for field, value in fields.items():
        with refused("only the operator writes"):
            agent.patch("deviceinventories", "node-1", {"status": {field: value}}, subresource="status")
    with refused("cannot patch"):
        agent.patch("deviceinventories", "node-1", {"spec": SPEC})


def test_an_agent_cannot_cause_a_binding_for_a_pod_elsewhere(here):
    local, elsewhere = (here.run_pod(on=node).wait_for("Running") for node in here.nodes)
    here.wait_for_condition("node-1")
    here.node1.agent.stop()
    agent = agent_of(here, "node-1")

    held = {"container": "main", "resource": SIM_GPU, "devices": [{"id": "X", "kubeletID": "X"}], "startedAt": NOW}
    claims = [held | {"namespace": pod.namespace, "pod": pod.name, "podUID": pod.uid} for pod in (elsewhere, local)]
    agent.patch("deviceinventories", "node-1", {"status": {"assignments": claims}}, subresource="status")

    # The local pod's binding shows that the operator has read both claims.
    here.wait_for_binding(local, device_ids="X")
    consistently(lambda: here.get("devicebindings", elsewhere) is None, seconds=2)
    spec = {"podName": elsewhere.name, "podUID": elsewhere.uid}
    with refused("cannot create"):
        agent.create(resource("DeviceBinding", elsewhere.name, spec=spec, status={"phase": "Bound"}), here.namespace)


def test_view_in_one_namespace_reads_its_bindings_and_nothing_of_other_tenants(here):
    here.serve_cards(here.node1, path="/dev/sim0", group={"count": 2}, offered=2)
    own = here.run_pod("own", resources={SIM_GPU: 1})
    neighbour = here.run_pod("neighbour", resources={SIM_GPU: 1}, namespace=here.new_namespace())
    for pod in (own, neighbour):
        here.wait_for_binding(pod, phase="Bound", device_ids="SIM-0")
    viewer = user(here, "view")

    seen = viewer.items("devicebindings", here.namespace)

    assert [binding["spec"]["podUID"] for binding in seen] == [own.uid]
    assert not any(secret in str(seen) for secret in (neighbour.name, neighbour.namespace, neighbour.uid))
    for namespace in (neighbour.namespace, None):
        with refused("cannot list"):
            viewer.items("devicebindings", namespace)
    for kind in ("deviceinventories", "deviceprofiles", "devicehistories"):
        with refused("cannot list"):
            viewer.items(kind)


def test_only_a_metrics_reader_gets_the_series_that_name_pods_and_it_can_do_nothing_else(here):
    here.serve_cards(here.node1)
    pod = here.run_pod("secret-project", resources={SIM_GPU: 1})
    here.wait_for_binding(pod, phase="Bound")
    agent = here.node1.agent
    here.create(resource("ServiceAccount", "scraper", "v1"))
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "devledger-metrics-reader"}
    subject = {"kind": "ServiceAccount", "name": "scraper", "namespace": here.namespace}
    here.create(resource("ClusterRoleBinding", "scraper", f"{role['apiGroup']}/v1", roleRef=role, subjects=[subject]))
    token = here.api.issue_token(here.namespace, "scraper")

    for component in (agent, here.operator):
        status, text = component.fetch("/metrics")
        assert (status, pod.name in text, here.namespace in text) == (200, False, False)
    assert {"devledger_series_withheld 1.0", "# TYPE devledger_device_healthy gauge"} <= set(
        agent.fetch("/metrics")[1].splitlines()
    )
    assert agent.fetch("/metrics", "made-up")[0] == 401
    assert agent.fetch("/metrics", here.token("admin"))[0] == 403
    eventually(lambda: 'pod="secret-project"' in agent.fetch("/metrics", token)[1])

    scraper = here.api_as(token)
    with refused("cannot list"):
        scraper.items("devicebindings", here.namespace)
    with refused("cannot get"):
        scraper.text("/metrics")


def test_no_stock_role_but_cluster_admin_writes_any_of_devledgers_kinds(here):
    user(here, "admin")
    writers = {
        role["metadata"]["name"]
        for role in here.list("clusterroles")
        for rule in role.get("rules") or []
        if {names.GROUP, "*"} & set(rule.get("apiGroups", [])) and set(rule["verbs"]) - {"get", "list", "watch"}
    }
    # The control plane's own controllers collect garbage and scale any kind.
    people = {name for name in writers if not name.startswith("system:")}
    unbound = {"devledger-spec-writer", "devledger-cordoner"}
    assert people == {"cluster-admin", "devledger-agent", "devledger-operator", *unbound}
    bound = {binding["roleRef"]["name"] for binding in here.list("clusterrolebindings")}
    assert not bound & {*unbound, "devledger-cluster-reader"}


def test_the_operator_neither_writes_nor_deletes_a_spec(here):
    operator = operator_of(here)
    here.create(resource("DeviceInventory", "from-git", spec=SPEC))

    with refused("only inventories that have no spec"):
        operator.create(resource("DeviceInventory", "node-3", spec=SPEC))
    with refused("only inventories that have no spec"):
        operator.delete("deviceinventories", "from-git")
    with refused("cannot patch"):
        operator.patch("deviceinventories", "from-git", {"spec": None})
    with refused("cannot create"):
        operator.create(resource("DeviceProfile", "all", spec=SPEC))


def test_on_a_node_the_operator_changes_only_its_taint(here):
    operator = operator_of(here)
    foreign, own = {"key": "team", "effect": "NoSchedule"}, {"key": names.TAINT_KEY, "effect": "NoSchedule"}
    here.patch("nodes", "node-1", {"spec": {"taints": [foreign]}})

    for patch in ({"metadata": {"labels": {"a": "b"}}}, {"spec": {"unschedulable": True}}, {"spec": {"taints": [own]}}):
        with refused("only its own taint"):
            operator.patch("nodes", "node-1", patch)
    with refused("must be NoSchedule"):
        operator.patch("nodes", "node-1", {"spec": {"taints": [foreign, own | {"effect": "NoExecute"}]}})
    for taints in ([foreign, own], [foreign]):
        assert operator.patch("nodes", "node-1", {"spec": {"taints": taints}})["spec"]["taints"] == taints


def test_the_operators_rights_for_pins_reach_no_further_than_pins(here):
    operator = operator_of(here)
    pod = here.run_pod()

    swap = [{"op": "replace", "path": "/spec/containers/0/image", "value": "other"}]
    with refused("only its own gate"):
        operator.patch("pods", pod.name, swap, pod.namespace, how="json")
    widen = [{"op": "remove", "path": "/webhooks/0/matchConditions"}]
    with refused("only caBundle"):
        operator.patch(WEBHOOKS, names.WEBHOOK_CONFIGURATION, widen, how="json")
    with refused("only the Secret that holds its certificate"):
        operator.create(resource("Secret", "other", "v1"), SYSTEM)
    with refused("cannot list"):
        operator.items("secrets", SYSTEM)


def blocker_manifest(**container):
    owner = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "name": names.BLOCKER_CLASS, "uid": "1"}
    blocker = build_blocker("node-1", SIM_GPU, BlockerImage(IMAGE), owner)
    blocker["spec"]["containers"] = [merge_patch(blocker["spec"]["containers"][0], container)]
    return blocker | {"apiVersion": "v1", "kind": "Pod"}


def test_a_blocker_pod_of_the_operator_can_only_sleep(here):
    def try_to_create(pod, namespace=SYSTEM):
        return operator.request("POST", f"/api/v1/namespaces/{namespace}/pods?dryRun=All", pod)

    operator = operator_of(here)
    assert try_to_create(blocker_manifest())["spec"]["preemptionPolicy"] == "Never"
    with refused("cannot create"):
        try_to_create(blocker_manifest(), here.namespace)
    for spec in (
        {"volumes": [{"name": "scratch", "emptyDir": {}}]},
        {"hostNetwork": True},
        {"nodeName": "node-1"},
        {"automountServiceAccountToken": True},
        {"priorityClassName": "system-node-critical"},
    ):
        with refused("no volume, token, host namespace"):
            try_to_create(merge_patch(blocker_manifest(), {"spec": spec}))
    from_secret = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "some", "key": "key"}}}
    for container in (
        {"command": ["true"]},
        {"livenessProbe": {"exec": {"command": ["true"]}}},
        {"env": [from_secret]},
    ):
        with refused("which only sleeps"):
            try_to_create(blocker_manifest(**container))
    for context in ({"runAsNonRoot": None}, {"capabilities": {"add": ["CHOWN"]}}, {"allowPrivilegeEscalation": True}):
        with refused("may have no privileges"):
            try_to_create(blocker_manifest(securityContext=context))


def test_the_operator_nominates_only_gated_pods_and_creates_only_stand_ins_and_blockers(here):
    operator = operator_of(here)
    plain = here.run_pod(spec={"schedulerName": "none"}, namespace=SYSTEM)
    gated = here.run_pod(resources={SIM_GPU: 1}, annotations={names.USE_ANNOTATION: "SIM-55"})

    with refused("a pod without its gates"):
        operator.patch("pods", plain.name, {"status": {"nominatedNodeName": "node-1"}}, SYSTEM, subresource="status")
    with refused("only the condition devledger.io/PreemptionTarget"):
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        operator.patch("pods", plain.name, ready, SYSTEM, subresource="status")
    for status in ({"phase": "Failed"}, {"conditions": None}):
        with refused("only nominatedNodeName and message"):
            operator.patch("pods", gated.name, {"status": status}, gated.namespace, subresource="status")
    with refused("only pods with the gate"):
        operator.create(merge_patch(blocker_manifest(), {"metadata": {"labels": None}}), SYSTEM)
    with refused("only pods with the gate"):
        operator.delete("pods", plain.name, SYSTEM)

    stand_in = pod_manifest("stand-in", spec={"schedulingGates": [{"name": "devledger.io/stand-in"}]})
    with refused("cannot create"):
        operator.create(stand_in, here.namespace)
    operator.create(stand_in, SYSTEM)
    with refused("only its own gate"):
        operator.patch("pods", "stand-in", {"spec": {"schedulingGates": None}}, SYSTEM)
    operator.delete("pods", "stand-in", SYSTEM)


def test_a_pods_owner_cannot_edit_its_pin_or_lift_the_gate(here):
    pin = {names.USE_ANNOTATION: "SIM-55", "nvidia.com/nouse-gpuuuid": "GPU-a", "hami.io/gpu-scheduler-policy": "mutex"}
    pod = here.run_pod(resources={SIM_GPU: 1}, annotations=pin)
    here.wait_for_binding(pod, phase="Pending")
    owner = user(here, "admin")

    edits = [{key: value} for key in pin for value in ("spread", None)] + [{names.EXCLUSIVE_ANNOTATION: "true"}]
    for annotations in edits:
        with refused("a pin cannot be added, changed or removed"):
            owner.patch("pods", pod.name, {"metadata": {"annotations": annotations}}, pod.namespace)
    with refused("only devledger sets the label"):
        owner.patch("pods", pod.name, {"metadata": {"labels": {names.PINNED_LABEL: None}}}, pod.namespace)
    with refused("only devledger lifts the gate"):
        owner.patch("pods", pod.name, {"spec": {"schedulingGates": None}}, pod.namespace)

    harmless = {"metadata": {"annotations": {"note": "mine"}, "labels": {"team": "a"}}}
    edited = owner.patch("pods", pod.name, harmless, pod.namespace)
    assert edited["metadata"]["annotations"] == pin | {"note": "mine"}
    assert edited["spec"]["schedulingGates"] == [{"name": names.SCHEDULING_GATE}]


def test_not_even_an_administrator_adds_a_pin_to_a_pod_that_exists(here):
    pod = here.run_pod(spec={"schedulerName": "none"})
    pin = {"annotations": {names.USE_ANNOTATION: "SIM-0"}}

    for subresource in ("", "status"):
        with refused("a pin cannot be added"):
            here.patch("pods", pod, {"metadata": pin}, subresource=subresource)
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": pod.name} | pin,
        "target": {"name": "node-1"},
    }
    for path in (f"pods/{pod.name}/binding", "bindings"):
        with refused("a pin cannot be added"):
            here.api.request("POST", f"/api/v1/namespaces/{pod.namespace}/{path}", binding)

    assert not pod.get()["metadata"].get("annotations")
    pod.delete(grace=0)


def test_the_ordinal_that_a_pin_reads_is_as_fixed_as_the_pin(here):
    index = "apps.kubernetes.io/pod-index"
    pin = {names.ORDINAL_ANNOTATION: "SIM-0; SIM-1"}
    pinned, plain = (here.run_pod(resources={SIM_GPU: 1}, labels={index: "0"}, annotations=each) for each in (pin, {}))
    another = {"metadata": {"labels": {index: "1"}}}

    with refused("the ordinal of a pod"):
        here.patch("pods", pinned, another)
    with refused("a pin cannot be added"):
        here.patch("pods", plain, {"metadata": {"annotations": {"devledger.io/uses": "SIM-1"}}})
    assert here.patch("pods", plain, another)["metadata"]["labels"] == {index: "1"}


@pytest.mark.parametrize(
    ("annotations", "is_pin"),
    [
        ({}, False),
        ({"example.com/use": "SIM-0", "hami.io/gpu-scheduler-policy": "spread"}, False),
        ({names.USE_ANNOTATION: " ", names.AVOID_ANNOTATION: ",", names.EXCLUSIVE_ANNOTATION: "False"}, False),
        ({names.USE_ANNOTATION: "false"}, True),
        ({names.AVOID_ANNOTATION: "SIM-0"}, True),
        ({names.EXCLUSIVE_ANNOTATION: "yes"}, True),
        ({"nvidia.com/use-gpuuuid": "GPU-a"}, True),
        ({"baidu.com/nouse-gpuuuid": "0"}, True),
        ({"hami.io/no-use-xpu-uuid": "0"}, True),
        ({"hami.io/gpu-scheduler-policy": "binpack,mutex"}, True),
        ({names.SELECT_ANNOTATION: " ", "nvidia.com/numa-bind": "false"}, False),
        ({names.MEMORY_ANNOTATION: "1Gi"}, True),
        ({names.CLAIMED_ANNOTATION: "{}"}, True),
        ({"devledger.io/Uses": "SIM-0"}, True),
        ({"nvidia.com/nouse-gputype": "A100"}, True),
        ({"nvidia.com/numa-bind": "true"}, True),
    ],
)
def test_while_no_operator_answers_only_pods_with_a_pin_are_refused(bare_cluster, annotations, is_pin):
    def is_refused(annotations):
        path = bare_cluster.api.path("pods", namespace=bare_cluster.namespace)
        try:
            bare_cluster.api.request("POST", f"{path}?dryRun=All", pod_manifest(annotations=annotations))
        except RefusedError as error:
            if "failed calling webhook" not in str(error):
                raise
            return True
        return False

    eventually(lambda: is_refused({names.USE_ANNOTATION: "SIM-0"}), what="the API server knows the webhook")
    assert is_refused(annotations) == is_pin
