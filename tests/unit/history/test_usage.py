"""Device-hours, held to a count of each hour in turn."""

from collections import Counter
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devledger.api.kinds import DeviceHistory, PastHold
from devledger.history.filters import Filter
from devledger.history.recent import RecentTier
from devledger.history.usage import UsageOptions
from tests.unit.history.builders import UUID, held, hour

NOW, MEMORY = 12, 8
NODES = ("node-1", "node-2")
MODELS = {"A": "A100", "B": "L4", "C": None, UUID: "A100"}


@st.composite
def pods(draw, number):
    """Its node, and its containers' holds. They have whole devices for their own times, or shares for the pod's."""
    start, shares = draw(st.integers(0, NOW)), draw(st.booleans())
    end = draw(st.none() | st.integers(start, NOW))
    facts = {"namespace": draw(st.sampled_from("ab")), "labels": draw(st.sampled_from([{}, {"team": "x"}]))}
    holds = []
    for container in range(draw(st.integers(1, 3))):
        parts = draw(st.sets(st.tuples(st.sampled_from(list(MODELS)), st.integers(1, 4)), min_size=1, max_size=4))
        devices = [
            {"id": name, "kubeletID": f"{name}::{part}", "model": MODELS[name]}
            | ({"memoryMiB": part, "deviceMemoryMiB": MEMORY} if shares else {})
            for name, part in sorted(parts)
        ]
        first = start if shares else draw(st.integers(start, NOW if end is None else end))
        last = end if shares or end is None else draw(st.integers(first, end))
        holds.append(held(*devices, pod=f"p{number}", container=f"c{container}", start=first, end=last, **facts))
    return draw(st.sampled_from(NODES)), holds


def key(by, node, hold, device):
    keys = {"namespace": hold.namespace, "node": node, "model": MODELS[device], "label:team": hold.labels.get("team")}
    return (keys | {"device": device if device == UUID else f"{node}/{device}"})[by] or ""


def list_demands(fleet, node, device, moment):
    """Returns a hold of each pod that has the device, with its memory share, or None if it has no such share."""
    demands = []
    for pod_node, holds in fleet:
        running = [hold for hold in holds if hold.started_at <= moment < (hold.ended_at or hour(NOW))]
        memory = {part.kubelet_id: part.memory_mib for hold in running for part in hold.devices if part.id == device}
        if pod_node == node and memory:
            demands.append((holds[0], min(sum(memory.values()) / MEMORY, 1) if all(memory.values()) else None))
    return demands


def brute_force(fleet, by, since, until):
    hours = Counter()
    for moment, node, device in product(map(hour, range(since, min(until, NOW))), NODES, MODELS):
        demands = list_demands(fleet, node, device, moment)
        shares = [share or 1 / len(demands) for _, share in demands]
        for (hold, _), share in zip(demands, shares, strict=True):
            hours[key(by, node, hold, device)] += share / max(sum(shares), 1)
    return hours


@settings(max_examples=150)
@given(
    fleet=st.tuples(*map(pods, range(4))),
    by=st.sampled_from(["namespace", "node", "model", "device", "label:team"]),
    since=st.integers(0, NOW // 2),
    length=st.integers(1, NOW),
    still_listed=st.sets(st.sampled_from(["p0", "p1", "p2"])),
)
async def test_usage_is_what_counting_each_hour_gives(fleet, by, since, length, still_listed):
    wanted = Filter(since=hour(since), until=hour(since + length))
    tier = RecentTier(wanted)
    for node in NODES:
        holds = [hold for on, of_pod in fleet if on == node for hold in of_pod]
        history = DeviceHistory(metadata={}, holds=[PastHold(**dict(hold)) for hold in holds if hold.ended_at])
        tier.add(node, [history], [hold for hold in holds if not hold.ended_at or hold.pod in still_listed])

    totals = (await tier.usage(wanted, UsageOptions(by=(by,)), hour(NOW))).totals

    expected = brute_force(fleet, by, since, since + length)
    assert {total.key: total.device_hours for total in totals if total.device_hours} == pytest.approx(expected)
