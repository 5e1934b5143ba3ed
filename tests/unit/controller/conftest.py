import pytest

from tests.unit.controller.world import World


@pytest.fixture
async def world():
    """An empty cluster in memory, with a clock that stands still. No operator runs until the test starts one."""
    world = World()
    yield world
    await world.close()
