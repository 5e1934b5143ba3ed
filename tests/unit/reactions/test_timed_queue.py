"""When a name that is scheduled for later is worked on."""

import asyncio

import pytest

from devledger.cluster.queue import QueueMetrics
from devledger.reactions.timed_queue import TimedQueue
from tests.support.clock import ManualClock
from tests.unit.reactions.rig import settle


@pytest.mark.parametrize(
    ("scheduled", "worked"),
    [
        ([("a", 3), ("b", 1), ("c", 0)], [("c", 0), ("b", 1), ("a", 3)]),
        ([("a", 1), ("a", 3)], [("a", 1)]),
        ([("a", 3), ("a", 1)], [("a", 1)]),
        ([("b", 4), ("a", 5), ("a", 4), ("a", 3), ("a", 2), ("a", 1)], [("a", 1), ("b", 4)]),
    ],
)
async def test_each_name_is_worked_on_once_at_its_earliest_time(scheduled, worked):
    clock = ManualClock()
    queue = TimedQueue("testing", QueueMetrics(), clock)
    seen = []

    async def work(name):
        seen.append((name, clock.monotonic()))

    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(queue.run(work, lambda: asyncio.sleep(0)))
        for name, seconds in scheduled:
            queue.add_within(name, seconds)
            await settle()
        for _ in range(6):
            clock.advance(1)
            await settle()
        running.cancel()
    assert seen == worked
