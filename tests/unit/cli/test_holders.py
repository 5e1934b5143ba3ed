from datetime import UTC, datetime

import pytest

from devledger.api.kinds import PastHold
from devledger.cli.devices import listed
from devledger.cli.free import capacities
from devledger.cli.ledger import from_inventories, holds_of
from devledger.cli.pod_access import SecuredPod
from devledger.cli.who import bystanders, holders, matching
from tests.unit.placement.builders import GPU, cards, hold, inventory, node

DETAILS = {1: {"serial": "1654", "paths": ["/dev/sim1"]}}
MIG = cards(2, "nvidia.com/mig", "MIG-", parent="SIM-1")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SIM-2", ["a/SIM-2", "b/SIM-2"]),
        ("b/SIM-1", ["b/SIM-1"]),
        ("a/SIM-1", ["a/MIG-0", "a/MIG-1", "a/SIM-1"]),
        ("1654", ["a/MIG-0", "a/MIG-1", "a/SIM-1"]),
        ("/dev/sim1", ["a/MIG-0", "a/MIG-1", "a/SIM-1"]),
        ("a/dev/sim1", ["a/MIG-0", "a/MIG-1", "a/SIM-1"]),
        ("mig", ["a/MIG-0", "a/MIG-1"]),
        ("b/sim-1", ["b/SIM-1", "b/SIM-10"]),
        ("b", []),
    ],
)
def test_a_device_is_found_by_any_of_its_names(query, expected):
    ledger = from_inventories([inventory("a", cards(changed=DETAILS) + MIG), inventory("b", cards(11))])
    assert sorted(map("/".join, matching(query, ledger))) == expected


def test_history_and_inventory_give_each_past_holder_once():
    recent = hold("SIM-1", pod="recent", endedAt="2026-01-05T00:00:00Z")
    ledger = from_inventories([inventory(held=[recent, hold("SIM-1", pod="now"), hold("SIM-2")])])
    history = [
        hold("SIM-1", pod="ancient", endedAt="2026-01-02T00:00:00Z"),
        hold("SIM-1", pod="deleted", endedAt="2026-01-04T00:00:00Z", outcome="Deleted"),
        recent | {"outcome": "Succeeded"},
    ]
    ledger.holds += holds_of("node-1", map(PastHold.model_validate, history))
    matches = matching("SIM-1", ledger)
    found = holders(ledger.holds, matches, datetime(2026, 1, 3, tzinfo=UTC))
    assert [(one.pod, one.state) for one in found] == [
        ("now", "Holds"),
        ("recent", "Succeeded"),
        ("deleted", "Deleted"),
    ]
    assert [one.pod for one in holders(ledger.holds, matches, None)] == ["now"]


def mounting(path, **mount):
    mounts = [{"name": "host", **mount}]
    return {
        "containers": [{"name": "c", "volumeMounts": mounts}],
        "volumes": [{"name": "host", "hostPath": {"path": path}}],
    }


PRIVILEGED = {"containers": [{"name": "c", "securityContext": {"privileged": True}}]}


@pytest.mark.parametrize(
    ("spec", "phase", "expected"),
    [
        (PRIVILEGED, "Running", ["Privileged"]),
        (PRIVILEGED, "Succeeded", []),
        (PRIVILEGED | {"nodeName": "elsewhere"}, "Running", []),
        (mounting("/dev/"), "Running", ["HostPath"]),
        (mounting("/dev/sim1"), "Running", ["HostPath"]),
        (mounting("/dev/sim"), "Running", []),
        (mounting("/", subPath="etc"), "Running", []),
    ],
)
def test_a_pod_may_reach_a_device_without_asking(spec, phase, expected):
    pod = SecuredPod.model_validate({"spec": {"nodeName": "a", **spec}, "status": {"phase": phase}})
    assert [one.state for one in bystanders([pod], {("a", "SIM-1"): {"/dev/sim1"}}, [])] == expected


def test_each_device_lists_its_living_holders_once():
    held = [
        hold("SIM-0", pod="a"),
        hold("SIM-0", pod="a", container="init"),
        hold("SIM-0", pod="b", replica=1, namespace="team"),
        hold("SIM-1", pod="done", endedAt="2026-01-02T00:00:00Z"),
        hold("opaque", pod="c", resource="example.com/vf"),
    ]
    ledger = from_inventories([inventory(devices=cards(2), held=held)])
    found = {row.device.id: [one.pod for one in row.holds] for row in listed(ledger)}
    assert found == {"SIM-0": ["a", "b"], "SIM-1": [], "opaque": ["c"]}
    assert [row.device.id for row in listed(ledger, "team")] == ["SIM-0"]


def test_free_counts_only_what_a_new_pod_could_get():
    rows = cards(4, model="A100", replicas=2, changed={2: {"health": "Unhealthy"}, 3: {"ignored": True}})
    inventories = [
        inventory("a", rows, held=[hold("SIM-0")]),
        inventory("cordoned", rows),
        inventory("silent", rows, not_ready="AgentSilent"),
        inventory("opaque", [], foreign=["example.com/vf"], capacity=100, allocated=30),
    ]
    gpus, functions = capacities(inventories, {"cordoned": node("cordoned", unschedulable=True)})
    assert (gpus.resource, gpus.model, gpus.capacity, gpus.used, gpus.free) == (GPU, "A100", 18, 1, 3)
    assert (gpus.unavailable, gpus.idle_devices, functions.free) == (14, 1, 70)
