import pytest

from devledger.api.status import InventoryStatus
from devledger.controller import device_classes
from devledger.controller.inventories.packed import PackedInventories
from devledger.controller.inventories.plan import find_stale_allocatable
from tests.unit.placement.builders import GPU, node

(OURS,) = device_classes.plan_changes([GPU], []).create
USERS = {"metadata": {"name": "sim-gpu.example.com"}, "spec": {}}
EDITED = OURS | {"spec": {"selectors": OURS["spec"]["selectors"]}}


def test_a_class_is_named_after_its_resource_and_answers_plain_limits():
    assert (OURS["metadata"]["name"], OURS["spec"]["extendedResourceName"]) == ("sim-gpu.example.com", GPU)


@pytest.mark.parametrize(
    ("served", "stored", "changes"),
    [
        ([GPU], OURS, ([], [], [])),
        ([GPU], EDITED, ([], [OURS], [])),
        ([], OURS, ([], [], [OURS])),
        ([GPU], USERS, ([], [], [])),
        ([], USERS, ([], [], [])),
    ],
)
def test_only_the_operators_own_classes_are_mended_or_removed(served, stored, changes):
    assert device_classes.plan_changes(served, [stored]) == changes


def test_a_claim_needs_the_classes_of_its_alternatives_too():
    requests = [{"exactly": {"deviceClassName": "a"}}, {"firstAvailable": [{"deviceClassName": name} for name in "bc"]}]
    assert device_classes.list_class_names({"spec": {"devices": {"requests": requests}}}) == set("abc")
    assert device_classes.list_class_names({"spec": {"devices": {}}}) == set()


def test_a_resource_is_served_through_dra_until_its_last_node_stops():
    inventories = PackedInventories(None, lambda *_: None)

    def report(name, version, **via):
        inventories.dra_changed.clear()
        metadata = {"name": name, "uid": name, "resourceVersion": version, "generation": 1}
        inventories.put({"metadata": metadata, "status": {"resources": [{"name": GPU, **via}]}})
        return inventories.list_dra_resources(), inventories.dra_changed.is_set()

    assert report("a", 1) == (set(), False)
    assert report("a", 2, via="DRA") == ({GPU}, True)
    assert report("b", 3, via="DRA") == ({GPU}, False)
    assert report("a", 4) == ({GPU}, False)
    inventories.drop("b", "b")
    assert (inventories.list_dra_resources(), inventories.dra_changed.is_set()) == (set(), True)


@pytest.mark.parametrize(
    ("reason", "about", "capacity", "stale"),
    [
        ("StaleAllocatable", GPU, {GPU: 0}, [GPU]),
        ("StaleAllocatable", GPU, {GPU: 2}, []),
        ("StaleAllocatable", f"{GPU}-shared", {GPU: 0}, []),
        ("PluginRemembered", GPU, {GPU: 0}, []),
        ("FeatureGateOff", GPU, {GPU: 0}, []),
    ],
)
def test_only_an_empty_entry_that_the_kubelet_has_forgotten_leaves_the_node(reason, about, capacity, stale):
    status = InventoryStatus(problems=[{"reason": reason, "resource": about, "message": f"it concerns {about}"}])
    assert find_stale_allocatable(status, node(capacity=capacity)) == stale
