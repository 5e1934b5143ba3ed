import pytest

from tests.unit.agent.lab import Lab


@pytest.fixture
async def lab(tmp_path, monkeypatch):
    """A node with /dev/sim0 to /dev/sim2, and an agent that has no spec yet."""
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    node = Lab(tmp_path)
    node.machine.touch("/dev/sim0", "/dev/sim1", "/dev/sim2")
    await node.start()
    yield node
    await node.stop()
