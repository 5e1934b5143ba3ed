"""An edit of a profile: what `plan` says before, and what the agents and the profile's status say after."""

import json

import pytest
import yaml

from tests.support.cluster import resource, sim_resource
from tests.support.manual import PAGES, examples, shell
from tests.support.pods import SIM_GPU
from tests.support.waiting import consistently, eventually

EIGHT = [{"resource": SIM_GPU, "count": 8}]


def cards(spec=None, **fields):
    return resource("DeviceProfile", "cards", spec={"resources": [sim_resource(**fields)], **(spec or {})})


def wait_for_profile(cluster, reason="Ready", **counts):
    def status():
        live = cluster.get("deviceprofiles", "cards")
        (ready,) = live["status"]["conditions"]
        assert (ready["reason"], ready["observedGeneration"]) == (reason, live["metadata"]["generation"]), ready
        assert counts.items() <= live["status"].items()
        return ready

    return eventually(status)


def plan(cluster, *objects, flags=()):
    done = cluster.devledger("plan", "-f-", "-ojson", *flags, stdin=yaml.safe_dump_all(objects), check=False)
    assert done.stdout, done.stderr
    answer = json.loads(done.stdout)
    assert done.returncode == (not answer["passes"])
    return answer


def offered(cluster):
    statuses = {node.name: cluster.inventory(node).status for node in cluster.nodes}
    return {(node, it.resource, it.id) for node, its in statuses.items() for it in its.devices if not it.ignored}


def test_the_agents_do_what_the_plan_said(simulated_cluster):
    cluster = simulated_cluster
    cluster.apply(cards())
    wait_for_profile(cluster, nodes=2, updatedNodes=2, invalidNodes=0, devices=16)
    assert cluster.kubectl("get", "dprof", "--no-headers").stdout.split()[-5:] == ["2", "0", "16", "True", "Ready"]

    only_one = {"nodeSelector": {"kubernetes.io/hostname": "node-1"}, "ignore": ["node-1-0"]}
    for edit, reason in (
        (cards(group={"id": "SIM"}), "InvalidSpec"),
        (cards(path="/dev/sim[0-5]", group={"id": "{node}-{number}"}), "Ready"),
        (cards(only_one, path="/dev/sim[0-5]", group={"id": "{node}-{number}"}, name="example.com/other"), "Ready"),
    ):
        foreseen, answer = offered(cluster), plan(cluster, edit, flags=["--allow-loss"])
        for each in answer["effects"]:
            device = each["node"], each.get("resource"), each.get("device")
            foreseen -= {device}
            if each["outcome"] in ("Gained", "Renamed"):
                foreseen.add((*device[:2], each.get("newID", device[2])))
        cluster.apply(edit)
        ready = wait_for_profile(cluster, reason, invalidNodes=2 if reason == "InvalidSpec" else 0)
        assert offered(cluster) == foreseen
        assert (answer["nodes"], answer["passes"]) == (["node-1", "node-2"], reason == "Ready")
        if reason == "InvalidSpec":
            assert ready["message"].startswith("invalid on node-1, node-2: resources[0].groups[0]: ")
            problems = cluster.inventory("node-1").status.problems
            said = [each["message"] for each in answer["effects"] if each["node"] == "node-1"]
            assert said == [f"{each.field}: {each.message}" for each in problems]


def test_a_plan_fails_for_idle_cards_that_it_loses_and_tells_of_the_wait_after_a_move_to_dra(simulated_cluster):
    cluster = simulated_cluster
    cluster.apply(cards({"nodeSelector": {"kubernetes.io/hostname": "node-1"}}))
    cluster.wait_for_allocatable(cluster.node1, 8)
    cluster.wait_for_inventory(cluster.node1, lambda status: status.resources)

    typo = cards({"nodeSelector": {"kubernetes.io/hostnmae": "node-1"}})
    refused = cluster.devledger("plan", "-f-", stdin=yaml.safe_dump(typo), check=False)
    assert (refused.returncode, "pass --allow-loss" in refused.stderr) == (1, True)
    assert refused.stdout.count("the nodeSelector of DeviceProfile/cards no longer matches the node") == 8
    assert plan(cluster, typo, flags=["--allow-loss"])["passes"]

    pod = cluster.run_pod("train", resources={SIM_GPU: 1})
    cluster.wait_for_binding(pod, phase="Bound")
    assert not plan(cluster, typo, flags=["--allow-loss"])["passes"]

    moved = plan(cluster, cards({"nodeSelector": {"kubernetes.io/hostname": "node-1"}}, via="DRA"))
    (delay,) = moved["effects"]
    assert (delay["outcome"], delay["node"], delay["holders"]) == ("Delayed", "node-1", [f"{pod.namespace}/train"])
    assert moved["passes"]


@pytest.mark.long
def test_an_edit_is_not_ready_while_a_node_is_down_and_a_status_costs_no_writes(simulated_cluster):
    cluster, agent = simulated_cluster, simulated_cluster.node2.agent
    cluster.apply(cards())
    wait_for_profile(cluster)
    agent.stop()
    cluster.apply(cards({"ignore": ["SIM-0"]}))
    assert wait_for_profile(cluster, "Progressing")["status"] == "Unknown"
    assert wait_for_profile(cluster, "NodesUnreachable")["message"].endswith("no agent answers on node-2")
    agent.start()
    wait_for_profile(cluster, devices=14)
    cluster.wait_for_condition("node-2")

    def versions():
        every = (*cluster.list("deviceprofiles"), *cluster.list("deviceinventories"))
        return [each["metadata"]["resourceVersion"] for each in every]

    cluster.operator.stop()
    cluster.patch("deviceprofiles", "cards", {"status": {"devices": 1}}, subresource="status")
    inventories = versions()[1:]
    cluster.operator.start()
    wait_for_profile(cluster, devices=14)
    assert versions()[1:] == inventories
    settled = versions()
    consistently(lambda: versions() == settled, 1.5)


def test_the_manuals_gate_fails_a_pull_request_that_loses_a_held_card(simulated_cluster, tmp_path):
    cluster, node = simulated_cluster, simulated_cluster.node1
    role, gate = (script for script in examples("tasks/manage-with-gitops.md") if "plan" in script)
    shell(role, tmp_path, cluster.sandbox.environment())
    cluster.made.append(cluster.get("clusterroles", "devledger-plan"))
    token = cluster.token()
    group = "rbac.authorization.k8s.io"
    subjects = [{"kind": "Group", "name": f"system:serviceaccounts:{cluster.namespace}"}]
    reference = {"apiGroup": group, "kind": "ClusterRole", "name": "devledger-plan"}
    cluster.create(resource("ClusterRoleBinding", "ci", f"{group}/v1", subjects=subjects, roleRef=reference))
    as_ci = {"KUBECONFIG": str(cluster.kubeconfig(token))}

    cluster.serve_cards(node, spec={"expect": EIGHT})
    team = cluster.new_namespace()
    pod = cluster.run_pod("train", namespace=team, resources={SIM_GPU: 1}, annotations={"devledger.io/use": "SIM-0"})
    cluster.wait_for_binding(pod, phase="Bound")
    (folder := tmp_path / "devices").mkdir()

    def check(**fields):
        inventory = resource(
            "DeviceInventory", node.name, spec={"resources": [sim_resource(**fields)], "expect": EIGHT}
        )
        (folder / "node-1.yaml").write_text(yaml.safe_dump(inventory))
        return cluster.devledger(*gate.replace(" devices", f" {folder}").split()[1:], env=as_ci, check=False)

    unchanged, narrowed = check(), check(path="/dev/sim[1-9]*")
    assert (unchanged.returncode, unchanged.stdout, narrowed.returncode) == (0, "", 1)
    (shown,) = (
        block for block in PAGES["tasks/manage-with-gitops.md"].read_text().split("```") if "The plan fails" in block
    )
    assert (narrowed.stdout + narrowed.stderr).replace(team, "team-a").split() == shown.split()

    deletion = cluster.devledger("plan", "--delete", "dinv/node-1", check=False)
    assert (deletion.returncode, deletion.stdout.count("the resource is removed")) == (1, 8)
    idle = plan(cluster, cards({"nodeSelector": {"no": "node"}}, path="/dev/sim[0"))
    assert [(each.get("node"), each["outcome"]) for each in idle["effects"]] == [(None, "Invalid")]
    new = cards(name="example.com/new", path="/dev/new*")
    assert [plan(cluster, new, flags=flags)["passes"] for flags in ([], ["--strict"])] == [True, False]
