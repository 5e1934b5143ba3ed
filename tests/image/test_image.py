"""The image and the manifests together: operator, webhook and agents run as pods on real nodes."""

import os
import subprocess

import pytest
import yaml

from devledger.api import names
from devledger.sandbox import installation
from devledger.sandbox.demo import Demo
from tests.image.build import build_image
from tests.support import nvml
from tests.support.archive import every
from tests.support.cluster import resource, sim_resource
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually
from tools import manifests
from tools.manifests import ROOT

pytestmark = [pytest.mark.real_node, pytest.mark.timeout(1800)]

NAME, TAG = "localhost/devledger", "test"
SYSTEM = names.DEFAULT_NAMESPACE


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("image") / "devledger.tar"
    build_image(f"{NAME}:{TAG}", path)
    yield path
    path.unlink()


@pytest.fixture
def empty_cluster(new_cluster, archive):
    """Starts real nodes that have the image, and nothing else of devledger."""
    started = []

    def start(**options):
        cluster = new_cluster(kind="real", manifests=False, devledger=False, **options)
        started.append(cluster)
        for node in cluster.nodes:
            node.import_image(archive)
        return cluster

    yield start
    # pytest shows this after a failure.
    for cluster in started:
        for pod in cluster.list("pods", SYSTEM):
            logs = cluster.sandbox.kubectl("logs", "-n", SYSTEM, "--tail=40", pod["metadata"]["name"])
            print(pod["metadata"]["name"], pod["status"], logs.stdout, logs.stderr, sep="\n")


def system(cluster, *arguments):
    return cluster.kubectl(f"--namespace={SYSTEM}", *arguments).stdout


def wait_for_rollout(cluster, *workloads):
    for workload in workloads:
        system(cluster, "rollout", "status", workload, "--timeout=120s")


def restarts(cluster):
    pods = cluster.list("pods", SYSTEM)
    return [container["restartCount"] for pod in pods for container in pod["status"].get("containerStatuses", [])]


def taints(cluster):
    return [taint["key"] for node in cluster.list("nodes") for taint in node["spec"].get("taints", [])]


def write_overlay(folder):
    images = [{"name": "devledger", "newName": NAME, "newTag": TAG}]
    overlay = {"resources": [os.path.relpath(ROOT / "manifests/pins", folder)], "images": images}
    (folder / "kustomization.yaml").write_text(yaml.dump(overlay))


def check_demo(cluster):
    Demo(cluster.sandbox, print, print).run()
    bindings = {each.metadata.name: each for each in cluster.bindings(namespace="default")}
    assert (bindings["pinned"].status.device_ids, bindings["pinned"].status.pin) == ("SIM-5", "Satisfied")
    assert bindings["mistyped"].status.reason == "CardUuidMismatch"
    inside = cluster.kubectl("--namespace=default", "exec", "pinned", "--", "sh", "-c", "echo $SIM_VISIBLE_DEVICES")
    assert inside.stdout.strip() == "SIM-5"


def check_the_sandbox_says_why_it_does_not_run(cluster):
    command = ["exec", "deployment/devledger-operator", "--", "devledger", "sandbox", "up"]
    refused = cluster.kubectl(f"--namespace={SYSTEM}", *command, check=False)
    assert refused.returncode == 1
    assert "py-rattler, which devledger's image leaves out" in refused.stderr


def check_a_driver_that_comes_later_is_found(cluster):
    cluster.node1.run("sh", "-c", "mkdir -p /run/nvidia/driver && mount -t tmpfs tmpfs /run/nvidia/driver")
    nvml.Nvml(cluster.node1.path("/"), gpus=2)
    cluster.set_spec("node-1", {"fingerprintPeriod": "5s"})
    wanted = {nvml.uuid(0), nvml.uuid(1)}
    cluster.wait_for_inventory("node-1", lambda status: wanted <= {device.id for device in status.devices}, 60)


def check_replacing_every_pod_changes_no_binding(cluster):
    def bindings():
        return {
            each["metadata"]["name"]: each["metadata"]["resourceVersion"] for each in cluster.list("dbind", "default")
        }

    before = bindings()
    del before["mistyped"]  # Its message counts the nodes that are ready.
    system(cluster, "rollout", "restart", "daemonset,deployment")
    wait_for_rollout(cluster, "daemonset/devledger-agent", "deployment/devledger-operator")
    pod = eventually(lambda: cluster.run_pod(resources={SIM_GPU: 1}, annotations={names.AVOID_ANNOTATION: "SIM-0"}))
    cluster.wait_for_binding(pod, phase="Bound", pin="Satisfied", timeout=60)
    assert before.items() <= bindings().items()


def check_uninstall(cluster, overlay):
    cluster.set_spec("node-2", {"expect": [{"model": "Simulated A100", "count": 9}], "onChange": {"taint": True}})
    eventually(lambda: names.TAINT_KEY in taints(cluster))

    system(cluster, "delete", "deployment/devledger-operator", "--cascade=foreground", "--timeout=60s")
    cluster.kubectl("delete", "--filename", ROOT / "crds", "--timeout=60s")
    system(cluster, "delete", "--kustomize", overlay, "--ignore-not-found", "--timeout=120s")
    assert cluster.get("namespaces", SYSTEM) is None
    assert taints(cluster) == [names.TAINT_KEY]

    cleanup = cluster.devledger("cleanup", check=False)
    assert taints(cluster) == []
    assert "mistyped" in cleanup.stdout, cleanup.stderr
    assert cluster.get("pods", "pinned", "default")["status"]["phase"] == "Running"


def test_one_kubectl_apply_installs_a_devledger_that_passes_the_demo_and_uninstalls_cleanly(empty_cluster, tmp_path):
    """The cluster has no StorageClass, so the archive's pod stays Pending throughout."""
    cluster = empty_cluster()
    write_overlay(tmp_path)

    system(cluster, "apply", "--kustomize", tmp_path)
    wait_for_rollout(cluster, "daemonset/devledger-agent", "deployment/devledger-operator")
    eventually(lambda: installation.webhook_answers(cluster.api))

    check_demo(cluster)
    assert restarts(cluster) == [0] * 4
    system(cluster, "diff", "--kustomize", tmp_path)
    check_the_sandbox_says_why_it_does_not_run(cluster)
    check_a_driver_that_comes_later_is_found(cluster)
    check_replacing_every_pod_changes_no_binding(cluster)
    check_uninstall(cluster, tmp_path)


def local_volume(cluster, node, path):
    """For the archive's claim. The kubelet gives a local volume to the pod's fsGroup, as it does a cloud's disk."""
    node.run("mkdir", "-p", path)
    here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node.name]}]}
    spec = {
        "capacity": {"storage": "100Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": path},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
    }
    cluster.create(resource("PersistentVolume", "archive", "v1", spec=spec))


def test_the_archives_pod_keeps_a_hold_on_its_volume_and_across_a_restart(empty_cluster, tmp_path):
    cluster = empty_cluster(nodes=1)
    local_volume(cluster, cluster.node1, "/var/lib/archive-volume")
    write_overlay(tmp_path)

    system(cluster, "apply", "--kustomize", tmp_path)
    wait_for_rollout(cluster, "daemonset/devledger-agent", "deployment/devledger-archive")
    cluster.set_spec("node-1", {"resources": [sim_resource()]}, allocatable={SIM_GPU: 8})
    pod = cluster.run_pod(resources={SIM_GPU: 1}, command="exit 3")
    card = cluster.wait_for_binding(pod, phase="Released").status.device_ids

    def archived():
        return [(it["pod"], it["devices"], it.get("exitCode")) for it in every(cluster.api, "deviceholds")]

    eventually(lambda: archived() == [(pod.name, [card], 3)], 90)
    system(cluster, "diff", "--kustomize", tmp_path)
    assert set(restarts(cluster)) == {0}

    system(cluster, "delete", "daemonset/devledger-agent", "--cascade=foreground")
    cluster.kubectl("delete", "devicehistories,deviceinventories", "--all")
    system(cluster, "rollout", "restart", "deployment/devledger-archive")
    wait_for_rollout(cluster, "deployment/devledger-archive")
    assert eventually(archived, 60) == [(pod.name, [card], 3)]
    system(cluster, "exec", "deployment/devledger-archive", "--", "python", "-c", "import psycopg")


def test_an_unprivileged_agent_serves_devices_and_names_a_wrong_kubelet_root(empty_cluster):
    cluster = empty_cluster(nodes=1, kubelet_root="/var/lib/k0s/kubelet")
    system(cluster, "create", "namespace", SYSTEM)

    def helm_upgrade(*presets):
        command = [
            manifests.program(manifests.HELM, "helm"),
            "upgrade",
            "--install",
            "devledger",
            ROOT / manifests.CHART,
        ]
        command += [f"--namespace={SYSTEM}", f"--set=image.repository={NAME},image.tag={TAG},operator.replicas=1"]
        command += [f"--values={ROOT / manifests.CHART}/presets/{preset}.yaml" for preset in presets]
        subprocess.run(command, env=os.environ | cluster.sandbox.environment(), check=True)

    helm_upgrade("unprivileged")
    missing = "/var/lib/kubelet/pod-resources"
    cluster.wait_for_inventory("node-1", lambda status: any(missing in each.message for each in status.sources), 90)

    helm_upgrade("unprivileged", "k0s")
    wait_for_rollout(cluster, "daemonset/devledger-agent")
    cluster.set_spec("node-1", {"resources": [sim_resource()]}, allocatable={SIM_GPU: 8})
    cluster.wait_for_condition("node-1")
    pod = cluster.run_pod(resources={SIM_GPU: 1})
    assert [cluster.wait_for_binding(pod, phase="Bound").status.device_ids] == pod.cards()
    process = system(cluster, "exec", "daemonset/devledger-agent", "--", "cat", "/proc/1/status")
    assert "CapEff:\t0000000000000000" in process
