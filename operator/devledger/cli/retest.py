"""`devledger uncordon --after-test`: asks the operator for a test, and waits for its result.

The request is written into the device's cordons, so the test goes on if the command is interrupted.
"""

import asyncio
import secrets
from collections.abc import Callable, Sequence

from devledger.api.cordon import CordonPhase, DeviceCordon
from devledger.api.retest import RetestRequest, RetestRun
from devledger.cluster.client import Client
from devledger.cluster.kinds import CORDONS
from devledger.cluster.watch import Cache, Watch

_WATCH_IDLE_TIMEOUT_SECONDS = 60


class CordonRemainsError(Exception):
    """The test has not lifted the cordons. The message says why."""


async def request_test(client: Client, cordons: Sequence[DeviceCordon], cron_job: str, passes: int) -> RetestRequest:
    """Joins a request for the same test that is still open, so that asking twice starts nothing anew."""
    request = RetestRequest(id=secrets.token_hex(8), from_cron_job=cron_job, passes=passes)
    for cordon in cordons:
        earlier = cordon.spec.test
        if earlier is None or earlier.id == cordon.spec.by:  # A handler's request may yet be skipped.
            continue
        if earlier.replace(id=request.id) == request and not _find_failure(cordons, earlier):
            request = earlier
    for cordon in sorted(cordons, key=lambda cordon: cordon.metadata.name):  # The first by name has the runs.
        patch = {"metadata": {"uid": cordon.metadata.uid}, "spec": {"test": request.model_dump()}}
        await client.patch(CORDONS, cordon.metadata.name, patch)
    return request


def _find_failure(cordons: Sequence[DeviceCordon], request: RetestRequest) -> RetestRun | None:
    for cordon in cordons:
        for run in cordon.status.tests:
            if run.request == request.id and run.keeps_cordon:
                return run
    return None


async def wait_until_lifted(
    client: Client, cordon: DeviceCordon, request: RetestRequest, report: Callable[[str], None]
) -> None:
    """Returns once the cordon is gone, and raises `CordonRemainsError` if it is going to stay."""
    updates = asyncio.Queue[DeviceCordon | None]()  # None means that the cordon is gone.

    def on_listed() -> None:
        if not cache.items:
            updates.put_nowait(None)

    cache = Cache(DeviceCordon.model_validate, lambda _key, _old, new: updates.put_nowait(new))
    fields = f"metadata.name={cordon.metadata.name}"
    watch = Watch(client, CORDONS, cache, idle_timeout=_WATCH_IDLE_TIMEOUT_SECONDS, fields=fields, on_listed=on_listed)
    async with asyncio.TaskGroup() as tasks:
        watch_task = tasks.create_task(watch.run())
        problem = await _follow(updates, cordon.metadata.uid, request, report)
        watch_task.cancel()
    if problem:  # This is outside the TaskGroup, which would wrap the error in an ExceptionGroup.
        raise CordonRemainsError(problem)


async def _follow(
    updates: asyncio.Queue[DeviceCordon | None],
    uid: str | None,
    request: RetestRequest,
    report: Callable[[str], None],
) -> str | None:
    """Reports each line of progress once. Returns why the cordon stays, or None once it is gone."""
    reported = set()
    while True:
        cordon = await updates.get()
        if cordon is None or cordon.metadata.uid != uid:
            return None
        if cordon.spec.test != request:
            return "somebody has withdrawn or replaced the request for the test"
        if failure := _find_failure([cordon], request):
            return failure.describe()
        status = cordon.status
        if status.observed_generation != cordon.metadata.generation:
            continue
        lines = [run.describe() for run in status.tests if run.request == request.id]
        if not lines and status.phase is not CordonPhase.TESTING:
            lines = [f"waiting: {status.message}"]
        for line in lines:
            if line not in reported:
                reported.add(line)
                report(line)
