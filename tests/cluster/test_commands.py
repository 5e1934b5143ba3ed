"""The commands that read a cluster, as a user runs them."""

import json

from devledger.api import names
from devledger.api.model import format_time, now
from tests.support.cluster import resource
from tests.support.pods import SIM_GPU, container, pod_manifest
from tests.support.waiting import eventually
from tests.unit.placement.builders import cards, hold

ONE_CARD = {SIM_GPU: 1}


def answer(cluster, *arguments):
    done = cluster.devledger(*arguments, "-o", "json", check=False)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def test_who_names_a_deleted_pod_after_agent_and_operator_have_restarted(cluster):
    cluster.serve_cards(cluster.node1)
    pod = cluster.run_pod(resources=ONE_CARD)
    (card,) = pod.cards()
    cluster.wait_for_binding(pod, phase="Bound")

    def states(*options):
        return [one["state"] for one in answer(cluster, "who", card, *options) if one["podUID"] == pod.uid]

    assert states() == ["Holds"]
    held = [one for one in answer(cluster, "devices") if one["holders"]]
    assert [(one["id"], one["holders"][0]["pod"]) for one in held] == [(card, pod.name)]
    assert [one["free"] for one in answer(cluster, "free") if one["resource"] == SIM_GPU] == [7]
    assert answer(cluster, "explain", pod.name, "-n", pod.namespace) == {"node": "node-1", "devices": [card]}

    pod.delete()
    cluster.wait_for_inventory(cluster.node1, lambda status: all(one.ended_at for one in status.assignments))
    for process in (cluster.node1.agent, cluster.operator):
        process.restart()
        process.wait_until_ready()
    # The agent writes its history at most once a minute.
    eventually(lambda: states("--since", "1h") == ["Deleted"], timeout=90)
    assert states() == []


def test_doctor_passes_a_sound_installation_and_names_a_silent_agent(simulated_cluster):
    cluster = simulated_cluster
    cluster.serve_cards()
    cluster.devledger("doctor")

    cluster.node2.agent.stop()
    cluster.wait_for_condition(cluster.node2, status="False", reason="AgentSilent")
    done = cluster.devledger("doctor", check=False)
    assert done.returncode == 1
    assert "deviceinventory/node-2: AgentSilent" in done.stdout


def report_cards(cluster, held=()):
    """An inventory of a node that has no agent, with the status that one would write."""
    cluster.create(resource("DeviceInventory", "lab-1"))
    rows = cards(2, changed={n: {"paths": [f"/dev/sim{n}"]} for n in range(2)})
    status = {"devices": rows, "resources": [{"name": SIM_GPU, "servedBy": "Devledger"}], "assignments": list(held)}
    cluster.patch("deviceinventories", "lab-1", {"status": status}, subresource="status")


def test_who_names_present_and_past_holders_and_privileged_pods(bare_cluster):
    cluster = bare_cluster
    report_cards(cluster, [hold("SIM-1", pod="render")])
    past = hold("SIM-1", pod="gone", endedAt="2026-01-02T00:00:00Z", outcome="Deleted")
    cluster.create(resource("DeviceHistory", "lab-1", holds=[past]))
    cluster.run_pod("debug", node_name="lab-1", containers=[container(securityContext={"privileged": True})])

    found = [(one["pod"], one["state"]) for one in answer(cluster, "who", "/dev/sim1", "--since", "99999d")]
    assert found == [("render", "Holds"), ("gone", "Deleted"), ("debug", "Privileged")]
    assert cluster.devledger("who", "NO-SUCH-CARD", check=False).returncode == 1
    assert cluster.devledger("devices").stdout.splitlines()[2].split()[-1] == "default/render"
    assert [(one["used"], one["free"]) for one in answer(cluster, "free")] == [(1, 1)]
    completing = {"_DEVLEDGER_COMPLETE": "complete_bash", "COMP_WORDS": "devledger who SI", "COMP_CWORD": "2"}
    assert cluster.devledger(env=completing).stdout.split() == ["SIM-0", "SIM-1"]


def test_explain_holds_a_file_against_the_cluster(bare_cluster):
    report_cards(bare_cluster, [hold("SIM-1")])

    def explain(use):
        manifest = json.dumps(pod_manifest(resources=ONE_CARD, annotations={names.USE_ANNOTATION: use}))
        done = bare_cluster.devledger("explain", "-f", "-", "-o", "json", stdin=manifest, check=False)
        return done.returncode, json.loads(done.stdout)

    assert explain("SIM-0") == (0, {"node": "lab-1", "devices": ["SIM-0"]})
    status, refused = explain("SIM-1")
    assert (status, refused["reason"]) == (1, "DeviceBusy")
    assert bare_cluster.devledger("explain", "no-such-pod", check=False).returncode == 1


def test_a_viewer_of_one_namespace_learns_what_its_bindings_tell(bare_cluster):
    cluster = bare_cluster
    report_cards(cluster, [hold("SIM-0", pod="other-tenant")])
    device = {"id": "SIM-1", "kubeletID": "SIM-1", "resource": SIM_GPU, "containers": ["main"]}
    spec = {"podName": "mine", "podUID": "mine", "nodeName": "lab-1"}
    status = {"phase": "Bound", "boundAt": format_time(now()), "devices": [device]}
    cluster.create(resource("DeviceBinding", "mine", spec=spec, status=status))
    viewer = "--kubeconfig", cluster.kubeconfig(cluster.token("devledger-binding-reader")), "-n", cluster.namespace

    assert [one["id"] for one in eventually(lambda: answer(cluster, "devices", *viewer))] == ["SIM-1"]
    assert [one["pod"] for one in answer(cluster, "who", "SIM", "--since", "1h", *viewer)] == ["mine"]
    refused = cluster.devledger("free", *viewer, check=False)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)


def test_cleanup_and_doctor_work_after_the_crds_are_gone(new_cluster):
    cluster = new_cluster(nodes=0, devledger=False)
    cluster.kubectl("delete", "validatingadmissionpolicybindings,crds", "--all")
    ours, theirs = ({"key": key, "effect": "NoSchedule"} for key in (names.TAINT_KEY, "example.com/theirs"))
    cluster.create(resource("Node", "lab-1", "v1", spec={"taints": [ours, theirs]}))
    gate = {"schedulingGates": [{"name": names.SCHEDULING_GATE}]}
    eventually(lambda: cluster.run_pod("held", spec=gate))

    def taints():
        return {taint["key"] for taint in cluster.get("nodes", "lab-1")["spec"]["taints"]}

    cluster.devledger("cleanup", "--dry-run")
    assert names.TAINT_KEY in taints()
    left = {one["name"]: one["state"] for one in answer(cluster, "cleanup")}
    assert left == {"lab-1": "TaintRemoved", "held": "Gated", names.WEBHOOK_CONFIGURATION: "Installed"}
    assert taints() & {ours["key"], theirs["key"]} == {theirs["key"]}

    problems = {one["check"] for one in answer(cluster, "doctor") if one["level"] == "problem"}
    assert problems == {"CRDs", "Operator", "Pins"}
    assert "install devledger first" in cluster.devledger("devices", check=False).stderr
