"""state-v1.json is what a release left on a node's disk. Never regenerate it: every later release must load it."""

import json
import shutil
from pathlib import Path

import pytest

from devledger.agent import state
from tests.support.nvml import uuid
from tests.unit.agent.lab import CARD, NAME

VERSION_1 = Path(__file__).with_name("state-v1.json")


def lost(saved, loaded, where="state"):
    """The values of `saved` that `loaded` lacks. A later release may add fields."""
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return [each for key, value in saved.items() for each in lost(value, loaded.get(key), f"{where}.{key}")]
    if isinstance(saved, list) and isinstance(loaded, list) and len(saved) == len(loaded):
        return [each for n, pair in enumerate(zip(saved, loaded, strict=True)) for each in lost(*pair, f"{where}[{n}]")]
    return [] if saved == loaded else [where]


def test_a_version_1_file_loads_whole(tmp_path):
    shutil.copy(VERSION_1, tmp_path / state.FILE_NAME)
    loaded = state.load(tmp_path, NAME)
    assert lost(json.loads(VERSION_1.read_text()), loaded.model_dump(mode="json")) == []
    assert [each.row.id for each in loaded.gpus.devices if each.row.type == "gpu"] == [uuid(0), uuid(1)]
    assert [(each.assignment.pod, each.live) for each in loaded.holds] == [
        ("done", False),
        ("render", True),
        ("wrong", True),
        ("llm", True),
    ]


async def test_an_agent_serves_from_a_version_1_file_without_the_api_server(lab):
    await lab.stop()
    shutil.copy(VERSION_1, lab.settings.state_dir / state.FILE_NAME)
    await lab.start(api=False)
    assert lab.offered(CARD) == ["SIM-1::1", "SIM-2::0", "card-0"]
    assert lab.shown("render") == ("SIM-1", "Bound", None)
    assert lab.shown("wrong") == ("SIM-2", "Degraded", "WrongDevice")
    assert lab.shown("llm") == (uuid(1), "Bound", None)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\0" * 4096,
        b'{"version": 1, "node": "lab-1", "holds": [{"assi',
        b'{"version": 1, "node": "lab-1", "holds": [{}]}',
        b'{"version": 999, "node": "lab-1"}',
        b'{"version": 1, "node": "the-node-that-was-cloned"}',
    ],
    ids=["empty", "zeros", "cut short", "wrong shape", "later version", "another node"],
)
def test_an_unusable_file_is_set_aside(tmp_path, content):
    (tmp_path / state.FILE_NAME).write_bytes(content)
    assert state.load(tmp_path, NAME) == state.State(version=1, node=NAME)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"state.unreadable": content}


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    state.save(tmp_path, b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        state.save(tmp_path, b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {state.FILE_NAME: b"old"}
