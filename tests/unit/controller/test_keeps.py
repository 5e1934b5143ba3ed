"""Which devices are kept for a workload, until when, and which stand-ins that takes."""

from datetime import UTC, datetime, timedelta

import pytest

from devledger.api.status import KeptDevices
from devledger.controller.pins.keeps import parse_workload_pod, plan_keeps
from devledger.controller.pins.stand_ins import choose_stand_ins
from tests.unit.controller.pin_cluster import manifest
from tests.unit.placement.builders import GPU, cards, hold, inventory

NOW = datetime(2026, 1, 1, tzinfo=UTC)
PERIOD = timedelta(seconds=60)


def after(seconds):
    return NOW + timedelta(seconds=seconds)


def stored_pod(name, owner="ReplicaSet/web-5f6", **pins):
    pod = manifest(name, spec={"nodeName": "node-1"}, **pins)
    kind, owner_name = owner.split("/")
    pod["metadata"] |= {
        "uid": name,
        "labels": {"pod-template-hash": "5f6", "apps.kubernetes.io/pod-index": "0"},
        "ownerReferences": [{"kind": kind, "name": owner_name, "controller": True}],
    }
    return pod


def running(*names, deleted_at=None):
    return {name: parse_workload_pod(stored_pod(name, use="SIM-0"))._replace(deleted_at=deleted_at) for name in names}


def keep(pod, *ids, until=None):
    fields = {"namespace": "default", "workload": "Deployment/web", "pod": pod, "pod_uid": pod, "resource": GPU}
    return KeptDevices(**fields, ids=list(ids), until=until)


def status(kept=(), **fields):
    return inventory(**fields).status.replace(kept=list(kept))


@pytest.mark.parametrize(
    ("owner", "pins", "workload"),
    [
        ("ReplicaSet/web-5f6", {"use": "SIM-0"}, "Deployment/web"),
        ("StatefulSet/db", {"use-by-ordinal": "SIM-0;SIM-1"}, "StatefulSet/db"),
        ("StatefulSet/db", {"select": "model=*"}, None),
        ("StatefulSet/db", {"avoid": "SIM-0"}, None),
        ("Job/train", {"use": "SIM-0"}, None),
    ],
)
def test_only_a_stateful_set_or_deployment_that_names_its_devices_keeps_them(owner, pins, workload):
    pod = parse_workload_pod(stored_pod("pod", owner, **pins))
    assert (pod and pod.workload) == workload


@pytest.mark.parametrize(
    ("pods", "stored_until", "until"),
    [
        (running("old"), None, None),
        (running("old", deleted_at=after(30)), None, after(90)),
        ({}, None, after(60)),
        ({}, after(90), after(60)),
        ({}, after(10), after(10)),
    ],
)
def test_the_period_counts_from_the_end_of_the_pod(pods, stored_until, until):
    stored = status([keep("old", "SIM-0", until=stored_until)])
    assert plan_keeps(stored, pods, NOW, PERIOD) == [keep("old", "SIM-0", until=until)]


def test_a_pod_that_is_stuck_in_its_deletion_does_not_keep_room_for_ever():
    stuck = running("old", deleted_at=after(-60))
    assert plan_keeps(status(held=[hold("SIM-0", pod="old")]), stuck, NOW, PERIOD) == []


def test_a_device_that_an_init_container_passes_on_is_kept_once():
    held = [hold("SIM-0", pod="old", container="init"), hold("SIM-0", "SIM-1", pod="old")]
    assert plan_keeps(status(held=held), running("old"), NOW, PERIOD) == [keep("old", "SIM-0", "SIM-1")]


@pytest.mark.parametrize(("taken", "still_kept"), [("SIM-1", "a"), ("SIM-0", "b"), ("SIM-2", "b")])
def test_a_new_pod_ends_the_keep_of_one_predecessor(taken, still_kept):
    stored = [keep("a", "SIM-0", until=after(9)), keep("b", "SIM-1", until=after(9))]
    planned = plan_keeps(status(stored, held=[hold(taken, pod="new")]), running("new"), NOW, PERIOD)
    assert [kept.pod for kept in planned] == [still_kept, "new"]
    assert plan_keeps(status(planned, held=[hold(taken, pod="new")]), running("new"), NOW, PERIOD) == planned


@pytest.mark.parametrize(
    ("fields", "ids"),
    [
        ({"held": [hold("SIM-0", pod="other")]}, ["SIM-1"]),
        ({"held": [hold("SIM-0", pod="other")], "devices": cards(2, replicas=2)}, ["SIM-0", "SIM-1"]),
        ({"devices": cards(1)}, ["SIM-0"]),
        ({"devices": cards(2, health="Unhealthy")}, None),
        ({"devices": cards(2, cordoned=True)}, None),
        ({"foreign": [GPU]}, None),
    ],
)
def test_only_devices_that_the_next_pod_could_get_stay_kept(fields, ids):
    planned = plan_keeps(status([keep("old", "SIM-0", "SIM-1")], **fields), {}, NOW, PERIOD)
    assert [kept.ids for kept in planned] == ([ids] if ids else [])


@pytest.mark.parametrize(
    ("successors", "fields", "count"),
    [([], {}, 2), (["default/Deployment/web"], {}, 1), (["other/Deployment/web"], {}, 2), ([], {"via": "DRA"}, 0)],
)
def test_each_pod_that_is_being_replaced_has_a_successor_or_a_stand_in(successors, fields, count):
    keeps = [keep("a", "SIM-0", until=NOW), keep("b", "SIM-1", until=NOW), keep("running", "SIM-2")]
    assert len(choose_stand_ins(keeps, status(**fields), successors)) == count
