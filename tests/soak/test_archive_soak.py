"""5,000 pods on one node in bursts, while the archive, the agent and the database are killed."""

import time
from itertools import cycle

import pytest

from tests.support.archive import DATABASES, Bursts, database, install
from tests.support.waiting import eventually

HOLDS = 5000
BURST = 125
LAST_OUTAGE = 750


@pytest.mark.timeout(0)  # Each of its waits has a limit.
@pytest.mark.skipif("not config.getoption('--soak-rounds')", reason="`make soak` runs it")
@pytest.mark.parametrize("kind", DATABASES)
def test_the_archive_has_each_of_5000_holds_once_or_records_the_gap(new_cluster, tmp_path, kind):
    cluster, began = new_cluster(kind="simulated", nodes=1), time.monotonic()
    with database(kind, tmp_path) as (url, server):
        archive, bursts = install(cluster, url), Bursts(cluster)

        for name in (cluster.operator.name, "scheduler", "controller-manager"):  # They would only take time.
            cluster.sandbox.process(name).stop()

        def kill_database():
            """SQLite is inside the archive."""
            (server or archive).kill()
            if server:
                server.start()

        faults = cycle([archive.kill, None, None, bursts.node.agent.kill, None, None, kill_database, None, None])
        while len(bursts.ran) < HOLDS - LAST_OUTAGE:
            bursts.run(BURST, meanwhile=next(faults))
            print(f"{len(bursts.ran)} pods after {time.monotonic() - began:.0f} s", flush=True)
        cluster.sandbox.wait_for_archive()
        assert (bursts.wait_until_archived(), bursts.gaps()) == (set(), [])

        archive.stop(force=True)
        first = bursts.run(BURST)
        while len(bursts.ran) < HOLDS:
            bursts.run(BURST)
        eventually(lambda: not first & bursts.in_history())
        archive.start()
        cluster.sandbox.wait_for_archive()
        missing = bursts.wait_until_archived()
        memory = archive.metric("process_resident_memory_bytes") / 2**20
        print(f"{kind}: {len(bursts.ran)} pods, {len(missing)} of them in {bursts.gaps()}; archive at {memory:.0f} MiB")
        assert first <= missing
        assert len(missing) < LAST_OUTAGE + BURST - 500
