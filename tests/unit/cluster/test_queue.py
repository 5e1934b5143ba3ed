import asyncio
import contextlib

import pytest

from devledger.cluster.errors import ApiError, ConflictError
from devledger.cluster.queue import QueueMetrics, WorkQueue, run_all


@contextlib.asynccontextmanager
async def running(queue, work, permitted=None):
    """Ends once the queue is empty."""
    task = asyncio.create_task(queue.run(work, permitted or (lambda: asyncio.sleep(0))))
    try:
        async with asyncio.timeout(20):
            yield
            while len(queue) and not task.done():  # noqa: ASYNC110
                await asyncio.sleep(0.001)
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def test_a_name_waits_once_and_news_goes_before_checks():
    queue, done = WorkQueue("testing", QueueMetrics()), []

    async def work(name):
        done.append(name)

    for name, urgent in [("check", False), ("both", False), ("news", True), ("both", True), ("news", False)]:
        queue.add(name, urgent=urgent)
    async with running(queue, work):
        assert len(queue) == 3
    assert done == ["news", "both", "check"]


async def test_a_name_added_during_its_own_work_is_worked_on_once_more_afterwards():
    queue, steps = WorkQueue("testing", QueueMetrics()), []

    async def work(name):
        steps.append("begin")
        if len(steps) == 1:
            queue.add(name)
            queue.add(name)
            await asyncio.sleep(0.01)
        steps.append("end")

    async with running(queue, work):
        queue.add("a")
    assert steps == ["begin", "end", "begin", "end"]


async def test_a_refusal_is_tried_again_and_odd_data_stops_no_other_work():
    queue, attempts = WorkQueue("testing", QueueMetrics()), []

    async def work(name):
        attempts.append(name)
        if name == "odd":
            raise ValueError(name)
        if name == "refused" and attempts.count(name) < 3:
            raise ConflictError("conflict")

    async with running(queue, work):
        for name in ("odd", "refused", "fine"):
            queue.add(name)
    assert sorted(attempts) == ["fine", "odd", "refused", "refused", "refused"]


async def test_a_standby_keeps_its_work_until_it_leads():
    queue, leading, asked, done = WorkQueue("testing", QueueMetrics()), asyncio.Event(), asyncio.Event(), []

    async def permitted():
        asked.set()
        await leading.wait()

    async def work(name):
        done.append((name, leading.is_set()))

    queue.add("a")
    async with running(queue, work, permitted):
        await asked.wait()
        leading.set()
    assert done == [("a", True)]


async def test_a_failure_is_raised_only_when_all_the_work_has_ended():
    ended = []

    async def fail():
        raise ApiError("first")

    async def finish():
        await asyncio.sleep(0.01)
        ended.append(True)

    with pytest.raises(ApiError, match="first"):
        await run_all(fail(), finish())
    assert ended == [True]
