"""Who may take a device that is kept for a workload, and what the others and the commands are told."""

from datetime import UTC, datetime

import pytest

from devledger.api.core import Owner
from devledger.api.status import KeptDevices
from devledger.placement.decision import Send
from devledger.queries.census import Scope, build_census
from devledger.queries.free import compute_capacities
from devledger.queries.who import Who
from tests.unit.placement.builders import GPU, cards, decide, decide_all, hold, inventory, pinned, sharing

UNTIL = datetime(2026, 1, 1, tzinfo=UTC)


def keeping(state, *ids, workload="StatefulSet/db", **fields):
    """Returns the inventory with one keep for each ID. The pod that had SIM-1 is db-1."""
    common = {"namespace": "default", "workload": workload, "resource": GPU, "until": UNTIL} | fields
    keeps = [KeptDevices(**common, pod=f"db-{id_[-1]}", pod_uid=f"old-{id_[-1]}", ids=[id_]) for id_ in ids]
    return state.replace(status=state.status.replace(kept=keeps))


def owned(name, owner="StatefulSet/db", **pins):
    kind, owner_name = owner.split("/")
    pod = pinned(name=name, labels={"pod-template-hash": "5f6"}, **pins)
    return pod.replace(owners=[Owner(kind=kind, name=owner_name, controller=True)])


@pytest.mark.parametrize(
    ("pod", "gets_it"),
    [
        (owned("db-1", use="SIM-1"), True),
        (owned("db-2", use="SIM-1"), False),
        (owned("db-1", use="SIM-1").replace(namespace="other"), False),
        (pinned(name="db-1", use="SIM-1"), False),
        (pinned(use="SIM-1", spec={"priority": 1}), True),
    ],
)
def test_a_kept_device_goes_only_to_the_next_pod_or_to_a_higher_priority(pod, gets_it):
    assert isinstance(decide(pod, keeping(inventory(), "SIM-1")), Send) == gets_it


def test_a_pod_that_waits_is_not_told_whose_device_it_is():
    assert decide(pinned(use="SIM-1"), keeping(inventory(), "SIM-1")).message.endswith(
        "; kept for a workload whose pod is being replaced: SIM-1"
    )


def test_the_next_pod_prefers_the_device_of_the_last_one():
    assert decide(owned("db-1", use="SIM-0,SIM-1"), keeping(inventory(), "SIM-1")).devices == ["SIM-1"]


def test_the_next_pod_prefers_the_node_of_the_last_one_to_a_fuller_one():
    fuller = inventory("node-1", held=[hold("SIM-2", "SIM-3")])
    assert decide(owned("db-1", use="SIM-1"), fuller, keeping(inventory("node-2"), "SIM-1")).node == "node-2"


def test_one_next_pod_does_not_open_the_workloads_other_devices_to_later_pods():
    state = keeping(inventory(), "SIM-0", "SIM-1", workload="Deployment/web")
    first, second = (owned(name, "ReplicaSet/web-5f6", use="SIM-0,SIM-1") for name in ("first", "second"))
    decisions = decide_all([first, pinned(use="SIM-1"), second], state)
    assert [getattr(decision, "devices", None) for decision in decisions] == [["SIM-0"], None, ["SIM-1"]]


@pytest.mark.parametrize(
    ("state", "pins", "fits"),
    [
        (keeping(inventory(devices=cards(replicas=2)), "SIM-1"), {}, True),
        (keeping(inventory(devices=cards(replicas=2), held=[hold("SIM-1")]), "SIM-1"), {}, False),
        (keeping(inventory(devices=cards(replicas=2)), "SIM-1", exclusive=True), {}, False),
        (keeping(inventory(devices=cards(replicas=2), allowExclusive=True), "SIM-1"), {"exclusive": "true"}, False),
        (keeping(sharing(), "SIM-1", memory_mib=30720), {"memory": "10Gi"}, True),
        (keeping(sharing(), "SIM-1", memory_mib=30720), {"memory": "11Gi"}, False),
    ],
)
def test_of_a_shared_device_only_the_last_pods_part_is_kept(state, pins, fits):
    assert isinstance(decide(pinned(use="SIM-1", **pins), state), Send) == fits


@pytest.mark.parametrize(("held", "counts"), [([], (0, 1, 7, 1)), ([hold("SIM-1", pod="old-1")], (1, 1, 6, 0))])
def test_free_counts_a_device_as_kept_once_its_pod_has_ended(held, counts):
    (row,) = compute_capacities([keeping(inventory(held=held, capacity=8), "SIM-1")], {}).rows
    assert (row.used, row.unavailable, row.free, row.kept) == counts


@pytest.mark.parametrize(
    ("scope", "rows"), [(Scope(), [("db-1", "Kept", "StatefulSet/db", UNTIL)]), (Scope("other"), [])]
)
def test_who_names_the_workload_only_within_the_namespace_that_was_asked_for(scope, rows):
    answer = Who("SIM-1", scope=scope).answer_from_census(build_census([keeping(inventory(), "SIM-1")]))
    assert [(row.pod, row.state, row.owner, row.kept_until) for row in answer.rows] == rows


def test_a_waiting_pod_takes_no_free_device_from_others():
    reserved = [{"podUID": "a", "container": "", "resource": GPU, "ids": ["SIM-0", "SIM-1", "SIM-2"]}]
    state = inventory(devices=cards(4), held=[hold("SIM-0", "SIM-1")], reserved=reserved, capacity=4)
    assert compute_capacities([state], {}).rows[0].free == 2
    assert decide(pinned(2), state).devices == ["SIM-2", "SIM-3"]
