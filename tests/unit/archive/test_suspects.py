"""The archive ranks nodes and hardware errors as the nodes' own histories do."""

import pytest

from devledger.api.device_errors import DeviceError
from devledger.cluster import kinds
from devledger.history.buffer import with_changes
from devledger.history.filters import Filter
from devledger.history.recent import RecentTier
from devledger.history.tier import Ranking
from tests.unit.archive.store.builders import NODE, at, change, history, hold, inventory

HOUR = 3600


def xid(second):
    return DeviceError(device="GPU-0", code="Xid 48", cause="Hardware", time=at(second))


def build_history():
    """GPU-0 logged one error under team-a, and logs another under a running pod. GPU-7 logged two while it was idle."""
    idle_errors = [
        change(number, 2 * number * HOUR, type="DeviceError", code="Xid 79", device="GPU-7", resource="example.com/gpu")
        for number in (1, 2)
    ]
    holds = hold("first", 10, 60, errors=[xid(30)]), hold("other", 10, 60, "GPU-1", namespace="team-b")
    return with_changes(history(*holds), idle_errors)


@pytest.mark.parametrize(
    ("namespace", "suspected"),
    [(None, {"GPU-0", "GPU-7"}), ("team-a", {"GPU-0"}), ("team-b", set())],
    ids=["an administrator", "the tenant with the errors", "another tenant"],
)
async def test_errors_of_idle_devices_count_but_a_tenant_sees_only_those_of_its_own_holds(world, namespace, suspected):
    running = hold("second", 3 * HOUR, errors=[xid(4 * HOUR)])
    world.create_namespace("team-a")
    world.create_namespace("team-b")
    await world.put(build_history())
    await world.put(inventory(running))
    await world.start()
    archived = Ranking.model_validate({"devices": (await world.list(kinds.SUSPECTS, namespace)).body["items"]})

    assert {row.device for row in archived.devices if row.hardware_errors} == suspected
    assert {row.device for row in archived.devices if row.suspect} == suspected
    recent = RecentTier(Filter())
    recent.add(NODE, [build_history()], [running])
    assert archived == await recent.suspects(Filter(namespace=namespace))


async def test_a_bad_node_is_listed_under_its_own_name(world):
    for node in ("node-1", "node-2", "node-3"):
        outcome = "Failed: Error, exit code 1" if node == "node-2" else "Succeeded"
        holds = []
        for number in range(12):
            start = 1000 * number + 300 * int(node[-1])
            pod = {"device": f"GPU-{number % 6}", "owner": f"Job/{node}-{number}", "outcome": outcome}
            holds.append(hold(f"{node}-{number}", start, start + 60, **pod))
        await world.put(history(*holds, node=node))
    await world.start()

    worst, *others = (await world.list(kinds.SUSPECTS)).body["items"]
    assert (worst["scope"], worst["node"], worst["device"], worst["suspect"]) == ("node", "node-2", "", True)
    assert worst["metadata"]["name"].startswith("node-2-")
    assert {(row["scope"], row["suspect"]) for row in others} == {("device", False)}
