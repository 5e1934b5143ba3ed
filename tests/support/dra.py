"""devledger's own DRA driver, as a test uses it."""

import secrets
from functools import partial

from devledger.devices import dra
from devledger.sandbox.nodes import CARDS, CDI_DIR
from tests.support.cluster import resource, sim_resource
from tests.support.waiting import eventually, until_passes

DRA_GPU = "example.com/dra-gpu"
"""No test serves it as a device plugin: Kubernetes 1.34 would send no plain limit of it through DRA afterwards."""
API = "resource.k8s.io/v1"


def dra_resource(name=DRA_GPU, **fields):
    return sim_resource(name, via="DRA", **fields)


def slices(cluster, node):
    return cluster.list("resourceslices", fields=f"spec.nodeName={node.name},spec.driver={dra.DRIVER}")


def published(cluster, node):
    """The entries of the node's slices, by ID."""
    devices = (device for each in slices(cluster, node) for device in each["spec"]["devices"])
    return {it["attributes"]["id"]["string"]: it for it in devices if not it["name"].startswith("placeholder-")}


def wait_for_published(cluster, node, ids):
    __tracebackhide__ = True

    def matches():
        assert sorted(published(cluster, node)) == sorted(ids)

    until_passes(matches)


def sims(*numbers):
    return [f"SIM-{number}" for number in numbers or range(CARDS)]


def serve(cluster, node, *resources, ids=None, **spec):
    """Waits until the node's slices have `ids`, by default all cards, and each resource has its class."""
    __tracebackhide__ = True
    cluster.set_spec(node, {"resources": list(resources), **spec})
    for name in (each["name"] for each in resources if each.get("via") == "DRA"):
        eventually(partial(cluster.get, "deviceclasses", dra.class_name(name)), what=f"{name} has a class")
    wait_for_published(cluster, node, sims() if ids is None else ids)


def request(*ids, name="cards", of=DRA_GPU, count=None, **capacity):
    """For these devices, or any. `capacity` has the arguments of `capacity_requests`."""
    among = [{"cel": {"expression": f'device.attributes["{dra.DRIVER}"].id in {list(ids)}'}}] if ids else []
    exactly = {"deviceClassName": dra.class_name(of), "count": count or len(ids) or 1, "selectors": among}
    return {
        "name": name,
        "exactly": exactly | ({"capacity": {"requests": dra.capacity_requests(**capacity)}} if capacity else {}),
    }


def claim(cluster, *requests):
    """Makes a ResourceClaim, and returns the `claims` argument of `run_pod` for it."""
    name = f"claim-{secrets.token_hex(3)}"
    cluster.create(resource("ResourceClaim", name, API, spec={"devices": {"requests": list(requests)}}))
    return {name: {"resourceClaimName": name}}


def template(cluster, *requests):
    name = f"template-{secrets.token_hex(3)}"
    cluster.create(
        resource("ResourceClaimTemplate", name, API, spec={"spec": {"devices": {"requests": list(requests)}}})
    )
    return {name: {"resourceClaimTemplateName": name}}


def taint_rule(cluster, **selector):
    """Makes a DeviceTaintRule, in whichever version the server has."""
    for version in cluster.api.request("GET", "/apis/resource.k8s.io")["versions"]:
        api_version = version["groupVersion"]
        kinds = {served["kind"] for served in cluster.api.request("GET", f"/apis/{api_version}")["resources"]}
        if "DeviceTaintRule" in kinds:
            spec = {"deviceSelector": selector, "taint": {"key": "example.com/repair", "effect": "NoSchedule"}}
            return cluster.create(resource("DeviceTaintRule", "repair", api_version, spec=spec))
    raise AssertionError("the cluster has no DeviceTaintRules")


def cdi_files(node):
    return sorted(node.path(CDI_DIR).glob(f"{dra.DRIVER}-*"))


def nudged_until(cluster, pod, check):
    """After a failed prepare the kubelet waits over a minute, unless the pod changes."""
    __tracebackhide__ = True

    def nudged():
        cluster.patch("pods", pod, {"metadata": {"annotations": {"example.com/nudge": secrets.token_hex(4)}}})
        return check()

    return eventually(nudged)
