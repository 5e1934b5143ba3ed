"""When the operator evicts for a pinned pod, and what it writes."""

import pytest

from devledger.cluster.errors import ForbiddenError, TooManyRequestsError
from devledger.cluster.kinds import EVENTS, PODS, PRIORITY_CLASSES
from tests.support.memory_client import merge_patch
from tests.unit.controller.pin_cluster import NAMESPACE, PinCluster, manifest
from tests.unit.placement.builders import cards, hold

URGENT = {"priority": 10}


@pytest.fixture
async def operator():
    async with PinCluster().running() as running:
        evict = running.client.evict

        async def evict_gracefully(pods, name, namespace, uid, *, dry_run=False):
            """Leaves the pod terminating, as the API server does until its containers have ended."""
            stored = running.pod(name)
            await evict(pods, name, namespace, uid, dry_run=dry_run)
            if not dry_run:
                running.client.put(
                    PODS, merge_patch(stored, {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}})
                )

        running.client.evict = evict_gracefully
        yield running


async def add_full_node(operator, node, *priorities, **inventory_fields):
    """Adds a node with one card and one holder, NODE-NUMBER, for each priority."""
    holds = []
    for number, priority in enumerate(priorities):
        name = f"{node}-{number}"
        await operator.create_pod(manifest(name, spec={"nodeName": node, "priority": priority}), phase="Running")
        holds.append(hold(f"SIM-{number}", pod=name))
    await operator.add_node(node, **{"devices": len(priorities), "held": holds, **inventory_fields})


def list_evicted(operator):
    return [write.name for write in operator.client.writes if write.verb == "evict"]


def list_marked(operator):
    return [pod["metadata"]["name"] for pod in operator.client.every(PODS) if pod["status"].get("conditions")]


@pytest.mark.parametrize("method", [{}, {"via": "DRA"}])
async def test_the_lowest_holder_in_the_fleet_is_evicted_once_its_device_is_kept(operator, method):
    await add_full_node(operator, "a", 5, 0, **method)
    await add_full_node(operator, "b", 1, 0, **method)
    await operator.create_pod(manifest(use="SIM-0", spec=URGENT))
    assert list_evicted(operator) == list_marked(operator) == ["b-0"]
    assert (operator.reserved("a"), operator.reserved("b")) == ({}, {"pod": ["SIM-0"]})
    plurals = [write.plural if write.verb != "evict" else "evict" for write in operator.client.writes]
    assert plurals.index("deviceinventories") < plurals.index("evict")
    assert operator.why_pending().endswith("the pods that are in its way on b are ending")
    (event,) = [event for event in operator.client.every(EVENTS) if event["reason"] == "Preempted"]
    assert event["message"] == "Preempted by pod pod on node b, whose pin needs this pod's devices"


async def test_no_second_victim_is_evicted_while_the_first_ends_even_after_a_restart(operator):
    await add_full_node(operator, "a", 5)
    await operator.create_pod(manifest(use="SIM-0", spec=URGENT))
    await add_full_node(operator, "b", 0)
    await operator.pass_time(30)
    await operator.restart_operator()
    await operator.pass_time(30)
    assert list_evicted(operator) == ["a-0"]

    operator.client.remove(PODS, "a-0", NAMESPACE)
    await operator.pass_time(30)
    await operator.report_holds("a")
    assert (operator.node_sent_to(), list_evicted(operator)) == ("a", ["a-0"])


async def test_two_pods_do_not_count_on_the_same_victim(operator):
    await add_full_node(operator, "a", 0, 0, 0)
    operator.leading.clear()
    for name in ("first", "second"):
        await operator.create_pod(manifest(name, use="SIM-0,SIM-1,SIM-2", spec=URGENT))
    operator.leading.set()
    await operator.settle()
    await operator.pass_time(30)
    assert len(set(list_evicted(operator))) == len(list_evicted(operator)) == 2


@pytest.mark.parametrize("spec", [{"preemptionPolicy": "Never"}, {"schedulerName": "volcano"}, {"priority": 0}])
async def test_a_pod_that_may_not_preempt_evicts_nobody(operator, spec):
    await add_full_node(operator, "a", 0)
    await operator.create_pod(manifest(use="SIM-0", spec=URGENT | spec))
    await operator.pass_time(30)
    assert list_evicted(operator) == []


async def test_a_pod_without_a_priority_preempts_one_with_a_negative_priority(operator):
    operator.client.put(PRIORITY_CLASSES, {"metadata": {"name": "scavenger"}, "value": -1})
    await add_full_node(operator, "a", -1)
    await operator.create_pod(manifest(use="SIM-0"))
    assert list_evicted(operator) == ["a-0"]


async def test_the_operator_leaves_preemption_on_a_uniform_node_to_the_scheduler(operator):
    await add_full_node(operator, "a", 0, devices=cards(1, model="H100"))
    await operator.create_pod(manifest(select="model=H100", spec=URGENT))
    assert (operator.is_gated(), list_evicted(operator)) == (False, [])


async def test_a_refused_dry_run_evicts_nobody_and_is_tried_again(operator):
    await add_full_node(operator, "a", 0, 0)
    operator.client.fail("try-evict", PODS, TooManyRequestsError("the budget needs 2 healthy pods"))
    await operator.create_pod(manifest(devices=2, use="SIM-0,SIM-1", spec=URGENT))
    assert list_evicted(operator) == list_marked(operator) == []
    assert operator.why_pending().endswith("no pod is preempted: a PodDisruptionBudget forbids it")
    await operator.pass_time(10)
    assert sorted(list_evicted(operator)) == ["a-0", "a-1"]


async def test_a_pod_whose_eviction_fails_loses_its_mark_and_the_preemptor_learns_no_foreign_text(operator):
    await add_full_node(operator, "a", 0)
    operator.client.fail("evict", PODS, ForbiddenError("secret-pod is protected"), times=100)
    await operator.create_pod(manifest(use="SIM-0", spec=URGENT))
    assert list_marked(operator) == []
    assert operator.why_pending().endswith("the API server has refused an eviction; the operator's log says why")

    operator.client.writes.clear()
    await operator.pass_time(10)
    assert "devicebindings" not in [write.plural for write in operator.client.writes]


async def test_a_forged_inventory_gets_no_pod_of_another_node_evicted(operator):
    await add_full_node(operator, "honest", 0)
    await operator.add_node("forged", devices=1, held=[hold("SIM-0", pod="honest-0")])
    await operator.create_pod(manifest(use="forged/SIM-0", spec=URGENT))
    await operator.pass_time(30)
    assert list_evicted(operator) == []


async def test_nobody_is_evicted_for_a_pod_whose_volume_claim_is_missing(operator):
    await add_full_node(operator, "a", 0)
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "typo"}}]
    await operator.create_pod(manifest(use="SIM-0", spec=URGENT | {"volumes": volumes}))
    assert list_evicted(operator) == []
    assert operator.why_pending().endswith("a PersistentVolumeClaim of the pod does not exist")
