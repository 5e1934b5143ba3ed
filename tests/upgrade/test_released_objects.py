"""The objects that earlier releases wrote, as `record.py` keeps them, can be read, stored and queried today."""

import json

import pytest

from devledger.api.cordon import DeviceCordon
from devledger.api.handler import DeviceHandler
from devledger.api.kinds import DeviceBinding, DeviceHistory, DeviceInventory, DeviceProfile
from tests.support.waiting import eventually
from tests.upgrade.record import RELEASED

MODELS = {
    "deviceinventories": DeviceInventory,
    "deviceprofiles": DeviceProfile,
    "devicebindings": DeviceBinding,
    "devicehistories": DeviceHistory,
    "devicecordons": DeviceCordon,
    "devicehandlers": DeviceHandler,
}
KINDS_BY_RELEASE = {
    "31d9ff5": ("deviceinventories", "deviceprofiles", "devicebindings", "devicehistories"),
    "cdd74c7": tuple(MODELS),
}


def released_objects(release, kind):
    objects = json.loads((RELEASED / release / f"{kind}.json").read_text())["items"]
    assert objects
    return objects


def content(body):
    return {key: value for key, value in body.items() if key not in ("apiVersion", "kind", "metadata")}


def store(cluster, kind, body, name):
    """Creates the object under this name, with its status, and returns what the API server kept."""
    stored = cluster.create(body | {"metadata": {"name": name}})
    if "status" in body and "status" not in stored:
        stored = cluster.patch(kind, name, {"status": body["status"]}, subresource="status")
    return stored


@pytest.fixture(params=KINDS_BY_RELEASE)
def commit(request):
    return request.param


@pytest.fixture
def cluster_with_bindings(bare_cluster, commit):
    """It has the release's bindings and no inventory or history, so every answer comes from the bindings."""
    for body in released_objects(commit, "devicebindings"):
        store(bare_cluster, "devicebindings", body, body["metadata"]["name"])
    yield bare_cluster
    bare_cluster.delete("devicebindings", None)


def test_every_recorded_release_is_tested():
    assert {folder.name for folder in RELEASED.iterdir()} == set(KINDS_BY_RELEASE)


def test_todays_models_read_every_field_as_it_was_written(commit):
    for kind in KINDS_BY_RELEASE[commit]:
        for body in released_objects(commit, kind):
            parsed = MODELS[kind].model_validate(body)
            assert content(parsed.model_dump(mode="json", by_alias=True, exclude_unset=True)) == content(body)


def test_todays_crds_store_them_unchanged(bare_cluster, commit):
    for kind in KINDS_BY_RELEASE[commit]:
        for body in released_objects(commit, kind):
            name = f"released-{body['metadata']['name']}"
            assert content(store(bare_cluster, kind, body, name)) == content(body)
            bare_cluster.delete(kind, name)


def test_a_tenants_history_tells_bound_degraded_released_and_pending_bindings_apart(cluster_with_bindings, commit):
    cluster = cluster_with_bindings
    kubeconfig = cluster.kubeconfig(cluster.token("devledger-binding-reader"))

    def history(*flags):
        arguments = ["history", f"--kubeconfig={kubeconfig}", f"--namespace={cluster.namespace}", "--output=json"]
        # The role takes a moment to come into force.
        output = eventually(lambda: cluster.devledger(*arguments, *flags).stdout)
        return {hold["pod"]: hold for hold in json.loads(output)}

    holds = history()
    assert (holds["pinned"]["devices"], holds["pinned"].get("endedAt")) == (["SIM-1"], None)
    assert (holds["unplugged"]["devices"], holds["unplugged"].get("endedAt")) == (["OLD-1"], None)
    assert holds["succeeded"]["endedAt"]
    assert "hopeless" not in holds
    if commit != "31d9ff5":  # Its bindings have no outcome.
        assert holds["succeeded"]["outcome"] == "Succeeded"
        assert history("--failed").keys() & {"pinned", "unplugged", "succeeded", "failed"} == {"failed"}


def test_doctor_reports_the_degraded_and_pending_bindings_and_no_other(cluster_with_bindings):
    cluster = cluster_with_bindings
    report = json.loads(cluster.devledger("doctor", "--output=json", check=False).stdout)

    findings = {finding.get("subject"): finding for finding in report}
    degraded = findings[f"pod/{cluster.namespace}/unplugged"]
    pending = findings[f"pod/{cluster.namespace}/hopeless"]
    assert (degraded["level"], pending["level"]) == ("problem", "warning")
    assert "DeviceRemoved" in degraded["message"]
    assert "CardUuidMismatch" in pending["message"]
    for pod in ("pinned", "succeeded", "failed"):
        assert f"pod/{cluster.namespace}/{pod}" not in findings
