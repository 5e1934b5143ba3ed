import asyncio
from contextlib import closing

import pytest

from tests.unit.archive.world import ArchiveWorld, InlineExecutor


@pytest.fixture
async def world(tmp_path):
    """An archive that has not been started yet."""
    asyncio.get_running_loop().set_default_executor(InlineExecutor())
    archive = ArchiveWorld(tmp_path / "archive.db")
    with closing(archive.store):
        yield archive
        await archive.stop()
