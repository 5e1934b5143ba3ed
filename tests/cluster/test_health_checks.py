"""The health checks for Argo CD and Flux, on the objects that devledger writes.

Argo CD's run in Lua 5.1, its dialect. Flux's run in the API server, which has the same CEL library.
"""

import re

import yaml
from lupa import lua51

from devledger.api import names
from tests.support.cluster import resource, sim_resource
from tests.support.waiting import eventually, until_passes
from tools.manifests import ROOT

GITOPS = ROOT / "manifests" / "gitops"
ARGO = yaml.safe_load((GITOPS / "argocd" / "health.yaml").read_text())["data"]
FLUX = yaml.safe_load((GITOPS / "flux" / "devices.yaml").read_text())["spec"]["healthCheckExprs"]


def by_argo(live):
    lua = lua51.LuaRuntime()
    lua.globals().obj = lua.table_from(live, recursive=True)
    return lua.execute(ARGO[f"resource.customizations.health.devledger.io_{live['kind']}"]).status


def judge_as_flux(cluster):
    """Makes a policy that refuses the label `flux`, and gives the object's health as the reason."""

    def holds(expression):
        return f"[oldObject.metadata].all(metadata, [oldObject.?status.orValue({{}})].all(status, {expression}))"

    validations = [
        {"expression": f"oldObject.kind != '{check['kind']}' || !{holds(check[key])}", "message": health}
        for key, health in (("failed", "Degraded"), ("current", "Healthy"))
        for check in FLUX
    ]
    validations.append({"expression": "false", "message": "Progressing"})
    cluster.enforce("flux", names.GROUP, "*", "UPDATE", validations, objectSelector={"matchLabels": {"flux": "asks"}})


def by_flux(cluster, kind, name):
    refusal = cluster.kubectl("label", kind, name, "flux=asks", "--dry-run=server", check=False).stderr
    return re.sub(r".*denied request: ", "", refusal).strip()


def test_argo_cd_and_flux_tell_a_good_spec_from_a_bad_one_and_wait_for_an_edit_to_be_read(simulated_cluster):
    cluster = simulated_cluster
    judge_as_flux(cluster)
    good, bad = {"resources": [sim_resource()]}, {"resources": [sim_resource(group={"id": "one-for-all"})]}
    profile, inventory = ("deviceprofiles", "cards"), ("deviceinventories", "node-1")

    def assert_health(expected, *objects):
        for each in objects:
            assert (by_argo(cluster.get(*each)), by_flux(cluster, *each)) == (expected, expected), each

    cluster.apply(resource("DeviceProfile", "cards", spec=good))
    until_passes(lambda: assert_health("Healthy", profile, inventory))

    cluster.create(resource("Node", "without-agent", "v1"))
    cluster.wait_for_condition("without-agent", "Ready", "False", "WaitingForAgent")
    assert_health("Progressing", ("deviceinventories", "without-agent"))
    cluster.delete("nodes", "without-agent")
    eventually(lambda: not cluster.get("deviceinventories", "without-agent"))

    cluster.operator.stop()
    cluster.apply(resource("DeviceProfile", "cards", spec=bad))
    cluster.set_spec(cluster.node1, {"ignore": ["nothing"]}, wait=False)
    assert_health("Progressing", profile, inventory)

    cluster.operator.start()
    until_passes(lambda: assert_health("Degraded", profile, inventory))
