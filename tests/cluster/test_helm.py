"""The chart's life on a real API server."""

import os
import shutil
import subprocess

from devledger.api import archive, names
from tests.support.cluster import resource, sim_resource
from tests.support.waiting import eventually
from tools import manifests

PROFILES = f"deviceprofiles.{names.GROUP}"


def helm(cluster, *arguments):
    command = [manifests.program(manifests.HELM, "helm"), "--namespace", cluster.namespace, *arguments]
    env = os.environ | cluster.sandbox.environment()
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr


def test_helm_upgrades_the_crds_and_leaves_specs_alone_when_it_uninstalls(new_cluster, tmp_path):
    cluster = new_cluster(nodes=0, manifests=False)
    chart = manifests.ROOT / manifests.CHART
    earlier = shutil.copytree(chart, tmp_path / "chart")
    definitions = earlier / "definitions/crds.yaml"
    definitions.write_text(definitions.read_text().replace("singular: deviceprofile", "singular: earlier"))
    helm(cluster, "install", "devledger", earlier)
    assert cluster.get("crd", PROFILES)["spec"]["names"]["singular"] == "earlier"
    profile = eventually(
        lambda: cluster.create(resource("DeviceProfile", "mine", spec={"resources": [sim_resource()]}))
    )

    optional = "pins.enabled=true,criticalPodQuota=true,monitoring.dashboard=true,monitoring.allowedNamespaces={m}"
    helm(cluster, "upgrade", "devledger", chart, "--set", optional)
    claim = cluster.get("persistentvolumeclaims", archive.NAME)
    assert cluster.get("deployments", archive.NAME)
    assert cluster.get("crd", PROFILES)["spec"]["names"]["singular"] == "deviceprofile"
    assert cluster.get("mutatingwebhookconfigurations", names.WEBHOOK_CONFIGURATION)

    helm(cluster, "uninstall", "devledger")
    assert cluster.get("deviceprofiles", "mine") == profile
    assert cluster.get("persistentvolumeclaims", archive.NAME) == claim
    assert cluster.get("clusterroles", archive.NAME) is None  # It owns the APIService.
    for kind in ("daemonsets", "deployments", "mutatingwebhookconfigurations", "validatingadmissionpolicies"):
        assert cluster.list(kind) == []

    helm(cluster, "install", "devledger", chart, "--values", chart / "presets/openshift.yaml")
    assert cluster.get("persistentvolumeclaims", archive.NAME)["metadata"]["uid"] == claim["metadata"]["uid"]
    assert cluster.get("deviceprofiles", "mine") == profile
