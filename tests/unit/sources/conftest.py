import asyncio
from contextlib import asynccontextmanager

import pytest

from devledger.api.merge import merge
from devledger.api.spec import InventorySpec
from devledger.devices.survey import Survey
from devledger.sources.watcher import HostWatcher
from tests.support.pci import Bus


@pytest.fixture
def bus(machine):
    return Bus(machine.root)


@pytest.fixture
def watching(machine):
    """Runs a watcher on the machine. Its `until` waits for a survey of which something is true."""

    @asynccontextmanager
    async def watch(spec, last=None, **options):
        scanned = asyncio.Event()
        spec = merge(InventorySpec.model_validate(spec))
        watcher = HostWatcher(machine.host, spec, last or Survey(), scanned.set, **options)

        async def until(holds):
            # Shorter than the default period, so only an event can have brought the news.
            async with asyncio.timeout(25):
                while not (watcher.first_scan_done.is_set() and holds(watcher.survey)):
                    await scanned.wait()
                    scanned.clear()
            return watcher.survey

        watcher.until = until
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(watcher.run())
            await until(lambda _: True)
            yield watcher
            running.cancel()

    return watch
