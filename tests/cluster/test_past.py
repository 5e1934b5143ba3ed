"""`history`, `usage` and `suspects` against a cluster, and the how-tos that show them."""

import json
import re
import shlex
from datetime import timedelta

import pytest

from benchmarks.failing_fleet import Fleet, Shape
from devledger.api.model import format_time, now
from tests.support.archive import every, fill, install
from tests.support.cluster import resource
from tests.support.manual import PAGES, blocks, shell
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually


def test_the_how_tos_show_what_their_commands_print(bare_cluster, tmp_path, monkeypatch):
    for history in Fleet(Shape(), seed=3).histories():
        bare_cluster.create(history.to_json() | resource("DeviceHistory", history.metadata.name))
    monkeypatch.chdir(tmp_path)
    shown = [
        block
        for page in ("tasks/see-what-ran.md", "tasks/find-a-bad-card.md")
        for block in blocks(PAGES[page], "console")
    ]
    examples = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(shown), re.MULTILINE)
    assert examples

    for command, expected in examples:
        program, *arguments = shlex.split(command)
        if program == "devledger":
            done = bare_cluster.devledger(*arguments)
            source, *notes = done.stderr.splitlines(keepends=True)
            printed = "".join([source, done.stdout, *notes])
        else:
            printed = shell(command, tmp_path, bare_cluster.sandbox.environment())
        assert printed == expected, command


def test_running_ended_and_deleted_pods_show_once_each_and_a_tenant_sees_its_bindings(simulated_cluster):
    cluster = simulated_cluster
    cluster.serve_cards(cluster.node1)
    card = {"resources": {SIM_GPU: 1}}
    gone = cluster.run_pod("gone", command="true", **card)
    running = cluster.run_pod("running", resources={SIM_GPU: 2}, labels={"app": "web"})
    foreign = cluster.run_pod("foreign", namespace=cluster.new_namespace(), **card)
    cluster.run_job("train", job={"backoffLimit": 0}, command="exit 3", **card)
    (failed,) = eventually(lambda: cluster.pods("job-name=train"))
    for pod, phase in ((gone, "Released"), (running, "Bound"), (foreign, "Bound"), (failed, "Released")):
        cluster.wait_for_binding(pod, phase=phase)
    cluster.delete("pods", gone)
    eventually(lambda: not cluster.binding(gone))

    def ask(*arguments):
        done = cluster.devledger(*arguments, "-o", "json")
        return json.loads(done.stdout), done.stderr

    def told(rows):
        return sorted((row["pod"], len(row["devices"]), row.get("outcome"), row.get("exitCode")) for row in rows)

    own = "-n", cluster.namespace
    expected = [
        ("gone", 1, "Succeeded", 0),
        ("running", 2, None, None),
        (failed.name, 1, "Failed: Error, exit code 3", 3),
    ]
    rows, said = ask("history", *own)
    assert told(rows) == expected
    assert said.startswith("From the nodes' DeviceHistories.")
    assert told(ask("history", *own, "-l", "app=web", "--node", "node-1")[0]) == expected[1:2]
    by_app = "usage", *own, "--by", "label:app", "--pod", "running"
    eventually(lambda: [row["key"] for row in ask(*by_app)[0]] == ["web"])  # Its first second has yet to pass.

    tenant = *own, "--kubeconfig", cluster.kubeconfig(cluster.token("view"))
    rows, said = ask("history", *tenant)
    assert told(rows) == expected[1:]
    assert all("Forbidden" in row["incomplete"] for row in rows)
    assert said.startswith(f"From the bindings in {cluster.namespace}.")
    assert told(ask("history", *tenant, "--owner", "job/train")[0]) == expected[2:]
    assert cluster.devledger("history", *tenant, "-A", check=False).returncode == 1


def test_the_archive_answers_as_the_histories_did_once_they_have_forgotten(simulated_cluster, tmp_path):
    cluster = simulated_cluster
    (history,) = Fleet(Shape(nodes=1, holds=30), seed=1, start=now() - timedelta(days=40)).histories()
    cluster.create(history.to_json() | resource("DeviceHistory", "node-9"))
    period = "--node", "node-9", "--since", format_time(history.holds[9].started_at), "--until", format_time(now())
    questions = [
        ("history", *period, "--device", "node-9/SIM-3", "-l", "app!=train"),
        ("usage", *period, "--by", "device"),
        ("suspects", *period),
        ("who", "node-9/SIM-3", *period[2:4]),
    ]

    def answers():
        done = [cluster.devledger(*question, "-o", "csv", check=False) for question in questions]
        return [each.stdout for each in done], {each.stderr.startswith("From the archive.") for each in done}

    before, _ = answers()
    assert all(answer.count("\n") > 5 for answer in before)
    install(cluster, f"sqlite:///{tmp_path}/archive.db")
    eventually(lambda: len(every(cluster.api, "deviceholds", fieldSelector="node=node-9")) == len(history.holds))
    cluster.delete("devicehistories", "node-9")
    assert answers() == (before, {True})


def test_the_archives_answers_say_when_a_node_is_silent_or_its_disk_is_full(simulated_cluster, tmp_path):
    cluster, node = simulated_cluster, simulated_cluster.node1
    archive = install(cluster, f"sqlite:///{tmp_path}/archive.db")
    cluster.serve_cards(node)
    cluster.wait_for_binding(cluster.run_pod(resources={SIM_GPU: 1}), phase="Bound")

    def lacks():
        done = cluster.devledger("history", "-n", cluster.namespace, "--since", format_time(now()), "-o", "json")
        assert done.stderr.startswith("From the archive.")
        return set(json.loads(done.stdout)[0].get("incomplete", ())) - {"HistoryShort"}

    eventually(lambda: lacks() == set())
    node.agent.stop()
    eventually(lambda: lacks() == {"NotReady"})
    assert f"Not ready: {node.name} (AgentSilent)" in cluster.kubectl("get", "deviceusages").stderr
    node.agent.start()
    eventually(lambda: lacks() == set())
    fill(archive)
    cluster.run_pod(resources={SIM_GPU: 1})
    eventually(lambda: lacks() == {"ArchiveBehind"})


@pytest.fixture
def dead_archive(bare_cluster):
    """It is registered, and no Service stands behind it."""
    group, version = "history.devledger.io", "v1alpha1"
    spec = {"group": group, "version": version, "groupPriorityMinimum": 100, "versionPriority": 1}
    spec |= {"service": {"namespace": bare_cluster.namespace, "name": "absent"}, "insecureSkipTLSVerify": True}
    name = f"{version}.{group}"
    bare_cluster.create(resource("APIService", name, "apiregistration.k8s.io/v1", spec=spec))
    eventually(lambda: bare_cluster.get("apiservices", name).get("status", {}).get("conditions"))


@pytest.mark.usefixtures("dead_archive")
def test_the_histories_answer_while_the_archive_is_down(bare_cluster):
    (history,) = Fleet(Shape(nodes=1, holds=5), seed=1).histories()
    bare_cluster.create(history.to_json() | resource("DeviceHistory", "node-1"))
    for command in (["history"], ["who", "SIM-0", "--since", "2026-03"]):
        done = bare_cluster.devledger(*command, "-o", "json")
        assert "The archive is installed but down" in done.stderr
        assert {"ArchiveDown" in row["incomplete"] for row in json.loads(done.stdout)} == {True}
