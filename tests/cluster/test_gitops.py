"""Specs and manifests, applied as Argo CD and Flux apply them: server-side, again and again, and never by force."""

import json

import pytest

from devledger.api import names
from devledger.sandbox import installation
from tests.support.cluster import resource, sim_resource
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually

AS_GITOPS = ("--server-side", "--field-manager=kustomize-controller", "--filename=-")
SPEC = {"resources": [sim_resource()], "expect": [{"model": "Simulated*", "count": 8}]}


def sync(cluster, wanted):
    cluster.kubectl("apply", *AS_GITOPS, stdin=json.dumps(wanted))


def assert_no_drift(cluster, wanted):
    # The diff reads the object twice, and a write to its status in between would show.
    eventually(lambda: cluster.kubectl("diff", *AS_GITOPS, stdin=json.dumps(wanted), check=False).returncode == 0, 10)
    live = cluster.get(wanted["kind"], wanted["metadata"]["name"])
    assert live["spec"] == wanted["spec"]
    assert not live["metadata"].keys() & {"annotations", "finalizers", "ownerReferences"}
    owners = {entry["manager"] for entry in live["metadata"]["managedFields"] if "f:spec" in entry["fieldsV1"]}
    assert owners == {"kustomize-controller"}


@pytest.mark.parametrize("first", ["git", "operator"])
def test_an_inventory_from_git_has_no_conflict_and_no_drift_whoever_comes_first(simulated_cluster, first):
    cluster = simulated_cluster
    wanted = resource("DeviceInventory", "node-1", spec=SPEC)
    cluster.inventory("node-1")
    cluster.operator.stop()
    cluster.delete("deviceinventories", "node-1")
    if first == "git":
        sync(cluster, wanted)
    cluster.operator.start()
    uid = cluster.inventory("node-1").metadata.uid

    sync(cluster, wanted)
    cluster.wait_for_condition("node-1", "AsExpected")
    cluster.wait_for_binding(cluster.run_pod(resources={SIM_GPU: 1}), phase="Bound")
    assert_no_drift(cluster, wanted)

    wanted["spec"] = {"resources": SPEC["resources"], "ignore": ["SIM-7"]}
    sync(cluster, wanted)
    cluster.wait_for_condition("node-1")
    assert_no_drift(cluster, wanted)
    assert cluster.inventory("node-1").metadata.uid == uid


def test_a_profile_from_git_has_no_drift_and_leaves_inventories_without_a_spec(simulated_cluster):
    cluster = simulated_cluster
    wanted = resource("DeviceProfile", "from-git", spec=SPEC)

    sync(cluster, wanted)
    cluster.wait_for_allocatable("node-1", 8)

    assert_no_drift(cluster, wanted)
    assert not cluster.get("deviceinventories", "node-1").get("spec")


def test_applying_the_webhook_again_keeps_the_operators_certificate(simulated_cluster):
    cluster = simulated_cluster

    def authority():
        live = cluster.get("mutatingwebhookconfigurations", names.WEBHOOK_CONFIGURATION)
        return live["webhooks"][0]["clientConfig"].get("caBundle")

    before = eventually(authority)
    # As the sandbox routes it, so that the webhook keeps working.
    installed = next(each for each in installation.render(cluster.sandbox.state) if "webhooks" in each)
    for webhook in installed["webhooks"]:
        webhook["clientConfig"]["service"]["port"] = cluster.sandbox.state.ports["webhook"]

    applied = cluster.api.apply(installed, force=False)

    assert applied["webhooks"][0]["clientConfig"]["caBundle"] == before
