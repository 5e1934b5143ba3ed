"""The manual's shell examples, run as they are written. test_installed.py runs the sandbox's."""

import json
import os
import re
import shutil

import pytest

from devledger.api import names
from tests.support.cluster import resource, sim_resource
from tests.support.manual import PAGES, blocks, examples, shell
from tests.support.pods import SIM_GPU, pod_manifest
from tools import manifests
from tools.manifests import ROOT

READING = ("concepts/bindings.md", "concepts/hardware-changes.md", "reference/commands.md")
NOT_RUN = {"tasks/manage-with-gitops.md": "needs Argo CD", "reference/performance.md": "takes minutes"}


def test_no_page_with_commands_is_overlooked():
    tests = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    assert [page for page in filter(examples, PAGES) if f'"{page}"' not in tests] == []
    assert all(map(examples, NOT_RUN))


def test_the_commands_that_read_a_cluster(simulated_cluster, tmp_path):
    cluster, node = simulated_cluster, simulated_cluster.node1
    gpu = sim_resource("example.com/gpu", path="/dev/simgpu0", group={"id": "GPU-8a2f0c1e"})
    stick = sim_resource("example.com/stick", path="/dev/ttyUSB0", group={"id": "stick"})
    cluster.serve_cards(node)
    for minor, path in enumerate(("/dev/simgpu0", "/dev/ttyUSB0"), 20):
        node.add_device(path, minor)
    try:
        cluster.set_spec(
            node, {"resources": [sim_resource(), gpu, stick]}, allocatable={gpu["name"]: 1, stick["name"]: 1}
        )
        team = cluster.new_namespace("team-a")
        pin = {names.USE_ANNOTATION: "SIM-3"}
        pods = [
            cluster.run_pod("train-0", namespace=team, resources={SIM_GPU: 1}, annotations=pin),
            cluster.run_pod("wired", resources={gpu["name"]: 1, stick["name"]: 1}),
        ]
        for pod in pods:
            cluster.wait_for_binding(pod, phase="Bound")
        (tmp_path / "job.yaml").write_text(json.dumps(pod_manifest("next", resources={SIM_GPU: 1})))

        shown = [
            shell(script, tmp_path, cluster.sandbox.environment()) for name in READING for script in examples(name)
        ]
    finally:
        node.path("/dev/ttyUSB0").unlink()

    bindings, events, devices, who, explained = shown
    assert "train-0" in bindings
    assert "GPU-8a2f0c1e has appeared" in events
    assert devices.count("team-a/train-0") == 2
    assert (who.count("wired"), len(re.findall("train-0 +Holds", who))) == (2, 1)
    assert "SIM-3" in explained
    assert json.loads(explained[explained.index("{") :]) == {"node": "node-1", "devices": ["SIM-0"]}


def test_migrating_from_generic_device_plugin(simulated_cluster, tmp_path):
    cluster = simulated_cluster
    device = json.dumps({"name": "sim", "groups": [{"paths": [{"path": "/dev/sim[0-9]*"}]}]})
    plugin = {"name": "plugin", "image": "example.com/generic-device-plugin", "args": ["--device", device]}
    labels = {"app": "generic-device-plugin"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [plugin]}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    cluster.create(resource("DaemonSet", "generic-device-plugin", "apps/v1", spec=spec), "kube-system")

    (script,) = examples("tasks/migrate-from-generic-device-plugin.md")
    shell(script, tmp_path, cluster.sandbox.environment())

    assert cluster.list("daemonsets", "kube-system") == []
    cluster.wait_for_allocatable(cluster.node1, 8, "devic.es/sim")


@pytest.mark.long
def test_installing_and_uninstalling(new_cluster, tmp_path):
    cluster = new_cluster(kind="simulated", nodes=1, manifests=False)
    shutil.copytree(ROOT / "manifests", tmp_path / "manifests")
    env = cluster.sandbox.environment()
    env["PATH"] += os.pathsep + str(manifests.program(manifests.HELM, "helm").parent)
    _, quick_start = examples("README.md")
    _, with_kubectl, with_helm, pins_off, uninstall = examples("getting-started/install.md")

    def installed():
        workloads = [*cluster.list("daemonsets", ""), *cluster.list("deployments", "")]
        images = {each["spec"]["template"]["spec"]["containers"][0]["image"] for each in workloads}
        return len(workloads), images, len(cluster.list("mutatingwebhookconfigurations"))

    image = {"registry.example.com/devledger:0.2.0"}
    shell(quick_start + with_kubectl, tmp_path, env)
    assert installed() == (3, image, 0)
    shell("kubectl apply -k manifests/pins", tmp_path, env)
    assert installed() == (3, image, 1)
    shell(pins_off, tmp_path, env)
    assert installed() == (3, image, 0)

    shell(uninstall, tmp_path, env)
    assert installed() == (0, set(), 0)
    assert cluster.list("crds") == []
    assert cluster.get("namespaces", names.DEFAULT_NAMESPACE) is None

    (values,) = (
        text for text in blocks(PAGES["getting-started/install.md"], "yaml") if text.startswith("# values.yaml")
    )
    (tmp_path / "values.yaml").write_text(values)
    shell(with_helm, tmp_path, env)
    assert installed() == (3, image, 1)
