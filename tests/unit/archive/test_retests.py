"""The pod that tests a cordoned device counts in no bill and no suspect, in the archive as in the nodes' histories."""

import pytest

from devledger.cluster import kinds
from devledger.history.filters import Filter
from devledger.history.recent import RecentTier
from tests.unit.archive.store.builders import NODE, history, hold


@pytest.mark.parametrize(("owner", "counts"), [("Job/burn", True), ("DeviceCordon/rma", False)])
async def test_a_failed_test_counts_neither_against_the_device_nor_as_usage(world, owner, counts):
    stored = history(hold("burn", 10, 3610, owner=owner, failed=True, exit_code=1, ended_by="Workload"))
    await world.put(stored)
    await world.start()
    recent = RecentTier(Filter())
    recent.add(NODE, [stored], [])

    archived_suspects = (await world.list(kinds.SUSPECTS, None)).body["items"]
    recent_suspects = (await recent.suspects(Filter())).devices
    assert (bool(archived_suspects), bool(recent_suspects)) == (counts, counts)
    usage = (await world.list(kinds.USAGES, None)).body["items"]
    assert any(row.get("deviceHours") for row in usage) == counts, usage
