"""Serves simulated cards by either method, for the tests that must hold for both."""

import json

from devledger.sandbox.nodes import CARDS
from tests.support import dra
from tests.support.cluster import resource, sim_resource
from tests.support.pods import SIM_GPU, pod_manifest
from tests.support.waiting import eventually

METHODS = ["DevicePlugin", "DRA"]


def serve_models(cluster, node, method, *models):
    """Serves one card of each model on the node, as SIM-0, SIM-1 and so on. Returns the resource's name."""
    assert len(models) <= CARDS
    groups = [
        {"paths": [{"path": f"/dev/sim{number}"}], "id": f"SIM-{number}", "model": model}
        for number, model in enumerate(models)
    ]
    if method == "DRA":
        dra.serve(cluster, node, dra.dra_resource(groups=groups), ids=dra.sims(*range(len(models))))
    else:
        cluster.set_spec(node, {"resources": [sim_resource(groups=groups)]}, allocatable={SIM_GPU: len(models)})
    cluster.wait_for_condition(node)
    return dra.DRA_GPU if method == "DRA" else SIM_GPU


def create_priority(cluster, value, **fields):
    """Creates a PriorityClass, and returns the part of a pod's spec that uses it."""
    name = f"{cluster.namespace}-{value}"
    cluster.create(resource("PriorityClass", name, "scheduling.k8s.io/v1", value=value, **fields))
    spec = {"priorityClassName": name}

    def is_known_to_admission():
        manifest = json.dumps(pod_manifest(spec=spec))
        return cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=manifest, check=False).returncode == 0

    eventually(is_known_to_admission)
    return spec
