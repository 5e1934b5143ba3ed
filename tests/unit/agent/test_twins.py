"""One device in two resources, by every pair of ways of serving."""

import itertools

import pytest

from devledger.api import names
from devledger.api.kinds import DeviceInventory
from devledger.kubelet.plugin import RefusalError
from devledger.queries.free import compute_capacities
from devledger.serving import allocator
from tests.unit.agent.lab import CARD, NAME, cards, pod_json

OTHER = "example.com/other"
ALL = ["SIM-0", "SIM-1", "SIM-2"]
every_pair_of_ways = pytest.mark.parametrize(
    ("first", "second"), list(itertools.product(("DevicePlugin", "DRA"), repeat=2))
)


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(allocator, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(allocator, "_CLAIM_PATIENCE_SECONDS", 0.01)


async def serve_twice(lab, first="DevicePlugin", second="DevicePlugin"):
    await lab.apply(cards() | {"via": first}, cards(OTHER) | {"via": second})


def available(lab, resource):
    published = [entry.offer.device.row.id for entry in lab.node.pool if entry.offer.resource.name == resource]
    return sorted(published) + lab.offered(resource)


def give(lab, name, resource, device="SIM-0", **pod):
    """Gives a new pod the device. Returns the function by which the kubelet asks whether the pod may start."""
    if resource in lab.node.listings:
        [offer] = [offer for offer in lab.node.index.offers.current if offer.device.key == (resource, device)]
        lab.admit(name, resource, [offer.ids[0]], **pod)
        return lambda: lab.allocator.check(resource, [offer.ids[0]])
    claim = lab.claim(name, ("card", device), resource=resource)
    lab.schedule(name, claim, **pod)
    return lambda: lab.prepare(claim)


def end(lab, name):
    lab.finish(name)
    lab.agent.dra.unprepare(f"uid-{name}")
    lab.refresh()


@every_pair_of_ways
async def test_the_other_resource_withholds_a_device_until_its_holder_ends(lab, first, second):
    await serve_twice(lab, first, second)
    await give(lab, "holder", CARD)()
    lab.run("holder")
    assert (available(lab, CARD), available(lab, OTHER)) == (ALL, ALL[1:])
    assert [(row.resource, row.id) for row in lab.status().devices if row.withheld] == [(OTHER, "SIM-0")]
    await lab.restart(api=False)
    assert available(lab, OTHER) == ALL[1:]
    await lab.connect()
    if first == "DRA":
        lab.schedule("holder", lab.claim("holder", ("card", "SIM-0")))

    end(lab, "holder")
    assert available(lab, OTHER) == ALL


@every_pair_of_ways
async def test_of_two_pods_that_arrive_at_once_the_later_starts_when_the_earlier_ends(lab, first, second):
    await serve_twice(lab, first, second)
    start_early, start_late = give(lab, "early", CARD), give(lab, "late", OTHER)
    with pytest.raises(RefusalError, match=f"DeviceFull: another pod has SIM-0 as SIM-0 of {CARD}"):
        await start_late()
    await start_early()
    lab.run("early")
    assert [lab.shown(name)[1:] for name in ("early", "late")] == [("Bound", None), ("Degraded", "DeviceFull")]

    end(lab, "early")
    await start_late()
    assert lab.shown("late") == ("SIM-0", "Bound", None)


async def test_the_kubelet_is_steered_away_from_a_device_that_was_just_given_through_the_other_resource(lab):
    await serve_twice(lab)
    lab.allocator.prepare(CARD, ["SIM-0"])
    lab.put(pod_json("second", {"main": {OTHER: 1}}))
    assert await lab.allocator.prefer(OTHER, ALL, [], 1) == ["SIM-1"]


async def test_the_running_pod_keeps_its_turn_when_the_state_file_is_lost(lab):
    await serve_twice(lab)
    give(lab, "running", OTHER)
    give(lab, "waiting", CARD)
    lab.run("running")
    lab.entries.reverse()
    lab.refresh()
    await lab.restart(keep_state=False)
    await lab.allocator.check(OTHER, ["SIM-0"])
    with pytest.raises(RefusalError, match="DeviceFull"):
        await lab.allocator.check(CARD, ["SIM-0"])


async def test_a_force_deleted_pod_keeps_the_device_until_its_claim_is_unprepared(lab):
    await serve_twice(lab, "DRA")
    await give(lab, "deleted", CARD)()
    start = give(lab, "next", OTHER)
    lab.delete("deleted")
    with pytest.raises(RefusalError, match="HandOver"):
        await start()
    lab.agent.dra.unprepare("uid-deleted")
    await start()


async def test_a_device_stays_withheld_when_its_holders_resource_leaves_the_spec(lab):
    await serve_twice(lab)
    give(lab, "holder", CARD)
    await lab.apply(cards(OTHER))
    assert available(lab, OTHER) == ALL[1:]
    await lab.restart()
    assert available(lab, OTHER) == ALL[1:]
    end(lab, "holder")
    assert available(lab, OTHER) == ALL


@pytest.mark.parametrize(
    ("counts", "exclusive", "withheld"),
    [((2, 1), False, True), ((1, 2), False, True), ((2, 2), False, False), ((2, 2), True, True)],
)
async def test_pods_have_a_device_together_only_if_both_resources_share_it(lab, counts, exclusive, withheld):
    await lab.apply(cards(count=counts[0]) | {"allowExclusive": True}, cards(OTHER, count=counts[1]))
    give(lab, "holder", CARD, annotations={names.EXCLUSIVE_ANNOTATION: "true"} if exclusive else None)
    lab.run("holder")
    assert len(lab.offered(OTHER)) == counts[1] * (2 if withheld else 3)


async def test_admin_access_takes_nothing_from_the_other_resource(lab):
    await serve_twice(lab, "DRA")
    lab.schedule("monitor", monitor := lab.claim("monitor", ("card", "SIM-0", {"adminAccess": True})))
    await lab.prepare(monitor)
    assert available(lab, OTHER) == ALL
    await give(lab, "job", OTHER)()


@every_pair_of_ways
async def test_a_directory_and_the_nodes_in_it_exclude_each_other(lab, first, second):
    lab.machine.touch("/dev/snd/pcm0", "/dev/snd/card/pcm1")
    lab.machine.link("/dev/pcm1", "snd/card/pcm1")
    nodes = [{"paths": [{"path": path}], "id": "{name}"} for path in ("/dev/snd/pcm0", "/dev/pcm1")]
    await lab.apply(
        {"name": CARD, "via": first, "groups": [{"paths": [{"path": "/dev/snd"}]}]},
        {"name": OTHER, "via": second, "groups": nodes},
    )
    assert [problem.reason for problem in lab.status().problems] == ["DeviceInTwoResources"]
    assert len({row.hardware_id for row in lab.status().devices}) == 3
    await give(lab, "all", CARD, "snd")()
    assert available(lab, OTHER) == []

    end(lab, "all")
    await give(lab, "one", OTHER, "pcm1")()
    assert (available(lab, CARD), available(lab, OTHER)) == ([], ["pcm0", "pcm1"])


async def test_free_counts_the_replicas_that_a_partly_withheld_device_still_offers(lab):
    await lab.apply(cards(path="/dev/sim0", count=4))
    give(lab, "holder", CARD)
    await lab.apply(cards(path="/dev/sim0", count=3))
    assert (lab.rows()["SIM-0"].withheld, len(lab.offered())) == (True, 3)

    ready = {"type": "Ready", "status": "True", "reason": "Ready", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    status = lab.status().model_dump(by_alias=True) | {"conditions": [ready]}
    inventory = DeviceInventory.model_validate({"metadata": {"name": NAME}, "status": status})
    [capacity] = compute_capacities([inventory], {}).rows
    assert (capacity.used, capacity.free) == (1, 2)
