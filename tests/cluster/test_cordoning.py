"""One card is taken out of service, drained and put back, by someone who may do nothing else."""

import json

import pytest

from devledger.api import names
from devledger.api.cordon import DeviceCordon
from devledger.sandbox.api import RefusedError
from tests.cluster.test_fingerprints import EXPECT, tainted
from tests.support import dra
from tests.support.cluster import resource
from tests.support.manual import PAGES, examples, shell
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually

PINNED = {"resources": {SIM_GPU: 1}, "annotations": {names.USE_ANNOTATION: "SIM-3"}}


def cordons(cluster):
    return [DeviceCordon.model_validate(each) for each in cluster.list("devicecordons")]


def messages(cluster, pod):
    return sorted(event["message"].rpartition("; ")[2] for event in cluster.events(pod, "DeviceCordoned"))


def test_the_how_to(simulated_cluster, tmp_path):
    cluster, node = simulated_cluster, simulated_cluster.node1
    cluster.serve_cards(node, spec={"expect": EXPECT, "onChange": {"taint": True, "after": "0s"}})
    holder = cluster.run_pod("train-0", **PINNED)
    cluster.wait_for_binding(holder, phase="Bound")
    cordon, look, drain, uncordon = examples("tasks/cordon-a-device.md")
    printed, env = (
        PAGES["tasks/cordon-a-device.md"].read_text().replace("team-a", cluster.namespace),
        cluster.sandbox.environment(),
    )

    assert shell(cordon, tmp_path, env).partition(" created\n")[2] + "```" in printed
    assert (holder.phase, messages(cluster, holder)) == ("Running", ["the pod keeps running"])
    (made,) = cordons(cluster)
    assert shell(f"{{\n{look}}} 2>&1", tmp_path, env).count("RMA-123") == 3
    waiting = cluster.run_pod(**PINNED)
    assert f"by {made.spec.by} since" in cluster.wait_for_binding(waiting, reason="DeviceCordoned").status.message
    assert "RMA-123" in cluster.devledger("explain", waiting.name, "-n", cluster.namespace, check=False).stdout
    assert "RMA-123" in cluster.devledger("explain", holder.name, "-n", cluster.namespace).stderr

    assert shell(drain, tmp_path, env).partition(" configured\n")[2] + "```" in printed
    assert messages(cluster, holder) == ["the pod is to be evicted", "the pod keeps running"]
    node.remove_card(3)
    status = cluster.wait_for_inventory(node, lambda status: status.devices[3].missing_since).status
    assert (status.expected, status.condition("AsExpected").status) == ("7+1/8", "True")
    assert (tainted(cluster), status.evicted_for) == ([], {})

    node.restore_card(3)
    assert "node-1/SIM-3 is no longer cordoned" in shell(uncordon, tmp_path, env)
    cluster.wait_for_binding(waiting, phase="Bound", device_ids="SIM-3")


def on_call(cluster):
    """The token of a user with the role devledger-cordoner, and the user's name."""
    token = cluster.token()
    (account,) = {each["metadata"]["name"] for each in cluster.list("serviceaccounts")} - {"default"}
    group, subject = "rbac.authorization.k8s.io", {"kind": "ServiceAccount", "name": account}
    role = {"apiGroup": group, "kind": "ClusterRole", "name": "devledger-cordoner"}
    subjects = [subject | {"namespace": cluster.namespace}]
    cluster.create(resource("ClusterRoleBinding", account, f"{group}/v1", subjects=subjects, roleRef=role))
    return token, f"system:serviceaccount:{cluster.namespace}:{account}"


def test_whoever_is_on_call_lifts_a_taint_and_drains_as_a_disruption_budget_allows(simulated_cluster):
    cluster, node = simulated_cluster, simulated_cluster.node1
    token, user = on_call(cluster)
    env = {"KUBECONFIG": str(cluster.kubeconfig(token))}
    cluster.serve_cards(node, spec={"expect": EXPECT, "onChange": {"taint": True, "after": "0s"}})
    holder = cluster.run_pod(**PINNED, labels={"app": "web"}).wait_for("Running")
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}}
    cluster.create(resource("PodDisruptionBudget", "keep-web", "policy/v1", spec=budget))
    node.remove_card(3)
    eventually(lambda: tainted(cluster))

    drain = ("cordon", "/dev/sim3", "--reason", "fan", "--drain")
    cluster.devledger(*drain, "--timeout", "0s", env=env)
    eventually(lambda: "keep-web" in (cordons(cluster)[0].status.message or ""))
    blocked = cluster.devledger(*drain, "--timeout", "1s", env=env, check=False)
    assert (blocked.returncode, "timed out" in blocked.stderr) == (1, True)
    assert f"{holder.name} is not evicted" in blocked.stdout
    (made,) = cordons(cluster)
    assert (made.spec.by, made.status.phase, made.status.holders[0].state) == (user, "Draining", "Blocked")
    assert "keep-web" in blocked.stdout
    eventually(lambda: not tainted(cluster))

    cluster.delete("poddisruptionbudgets", "keep-web")
    assert "unchanged" in cluster.devledger(*drain, env=env).stdout
    assert not cordons(cluster)[0].status.holders
    eventually(lambda: holder.get() is None)

    assert f"also cordoned by {user}" in cluster.devledger("cordon", "SIM-3", "--reason", "dust").stderr
    assert cluster.devledger("uncordon", "SIM-3", env=env).stdout.count("is no longer cordoned") == 2
    assert cordons(cluster) == []


def test_whoever_is_on_call_can_neither_edit_a_spec_nor_cordon_in_anothers_name(bare_cluster):
    cluster = bare_cluster
    token, user = on_call(cluster)
    api, env = cluster.api_as(token), {"KUBECONFIG": str(cluster.kubeconfig(token))}
    cluster.create(resource("DeviceInventory", "gpu-07"))
    spec = {"node": "gone", "device": "GPU-8a2f"}
    cluster.create(resource("DeviceCordon", "alices", spec=spec | {"by": "alice"}))
    eventually(lambda: api.create(resource("DeviceCordon", "own", spec=spec | {"by": user})))

    def policy_is_in_force():
        """The API server loads a new admission policy a moment after it is created."""
        try:
            api.create(resource("DeviceCordon", "probe", spec=spec | {"by": "alice"}))
        except RefusedError:
            return True
        cluster.delete("devicecordons", "probe")
        return False

    eventually(policy_is_in_force)
    for refused, write in [
        ("cannot patch", lambda: api.patch("deviceinventories", "gpu-07", {"spec": {"ignore": ["x"]}})),
        ("cannot create", lambda: api.create(resource("DeviceProfile", "mine"))),
        ("cannot patch", lambda: api.patch("devicecordons", "own", {"status": {}}, subresource="status")),
        ("your own name", lambda: api.create(resource("DeviceCordon", "x", spec=spec | {"by": "alice"}))),
        ("your own name", lambda: api.create(resource("DeviceCordon", "x", spec=spec | {"by": "handler/x"}))),
        ("your own name", lambda: api.patch("devicecordons", "alices", {"spec": {"drain": True}})),
        ("cannot move", lambda: api.patch("devicecordons", "own", {"spec": {"device": "GPU-0000"}})),
    ]:
        with pytest.raises(RefusedError, match=refused):
            write()
    assert cluster.devledger("uncordon", "GPU-8", env=env).stdout.count("gone/GPU-8a2f is no longer cordoned") == 2


def test_a_cordon_says_when_it_is_not_in_force(simulated_cluster):
    cluster, name = simulated_cluster, "other.example/card"
    cluster.create(resource("DeviceCordon", "lost", spec={"node": "gone", "device": "x"}))
    eventually(lambda: cordons(cluster)[0].status.phase == "NotFound")
    cluster.device_plugin(cluster.node1, name, ids=["card-a"])
    holder = cluster.run_pod(resources={name: 1})
    cluster.wait_for_binding(holder, phase="Bound")
    is_blocker = f"object.metadata.namespace == '{names.DEFAULT_NAMESPACE}'"
    cluster.refuse("no-blockers", "", "pods", "CREATE", when=is_blocker)
    trial = ["run", "trial", "--image=none", "--dry-run=server", f"--namespace={names.DEFAULT_NAMESPACE}"]
    eventually(lambda: "no-blockers" in cluster.kubectl(*trial, check=False).stderr)

    done = cluster.devledger("cordon", "card-a", "--reason", "fan", "--drain", check=False)
    assert (done.returncode, "is NotEnforced: a blocker pod is refused: " in done.stderr) == (1, True)
    eventually(lambda: holder.get() is None)
    late = cluster.run_pod(resources={name: 1})
    cluster.wait_for_binding(late, phase="Degraded", reason="DeviceCordoned")
    eventually(lambda: [one.state for each in cordons(cluster) for one in each.status.holders] == ["Holds"])
    assert "deletionTimestamp" not in late.get()["metadata"]


def test_under_dra_a_shared_card_is_drained_and_its_pinned_pod_waits_for_the_uncordon(cluster):
    served = dra.dra_resource(path="/dev/sim[01]", group={"attributes": {"memoryMiB": 81920}}, shareMemory=True)
    dra.serve(cluster, cluster.node1, served, ids=dra.sims(0, 1))

    def asking(memory):
        pin = {names.USE_ANNOTATION: "SIM-0", names.MEMORY_ANNOTATION: memory}
        return cluster.run_pod(resources={dra.DRA_GPU: 1}, annotations=pin, spec={"terminationGracePeriodSeconds": 1})

    def shown(command, *keys):
        row = json.loads(cluster.devledger(command, "--select", f"resource={dra.DRA_GPU}", "-o", "json").stdout)[0]
        return [row[key] for key in keys]

    sharers = [asking(memory) for memory in ("50Gi", "10Gi")]
    for pod in sharers:
        cluster.wait_for_binding(pod, phase="Bound")
    memory = ("free", "memoryUsedMiB", "memoryFreeMiB", "largestShareMiB")
    assert shown("free", *memory) == [1, 61440, 102400, 81920]
    assert sorted(each["memoryMiB"] for each in shown("devices", "holders")[0]) == [10240, 51200]

    assert cluster.devledger("cordon", "SIM-0", "--reason", "fan", "--drain").stdout.count("has ended") == 2
    assert shown("free", *memory) == [1, 0, 81920, 81920]
    waiting = asking("1Gi")
    cluster.wait_for_binding(waiting, phase="Pending", reason="DeviceCordoned")
    cluster.devledger("uncordon", "SIM-0")
    assert waiting.cards() == ["SIM-0"]
