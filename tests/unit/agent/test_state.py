"""state-v1.json is what a release left on a node's disk. Never regenerate it: every later release must load it."""

import json
import shutil
from pathlib import Path

import pytest

from devledger.agent.state import file
from devledger.agent.state.convert import Encoder
from devledger.ledger.observations import Observations
from devledger.ledger.snapshot import NodeSnapshot
from tests.support.nvml import uuid
from tests.unit.agent.lab import CARD, NAME

VERSION_1 = Path(__file__).with_name("state-v1.json")
RELEASED = Path(__file__).parents[2] / "upgrade" / "released"


def lost(saved, loaded, where="state"):
    """The values of `saved` that `loaded` lacks. A later release may add fields."""
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return [each for key, value in saved.items() for each in lost(value, loaded.get(key), f"{where}.{key}")]
    if isinstance(saved, list) and isinstance(loaded, list) and len(saved) == len(loaded):
        return [each for n, pair in enumerate(zip(saved, loaded, strict=True)) for each in lost(*pair, f"{where}[{n}]")]
    return [] if saved == loaded else [where]


STORED = [
    VERSION_1,
    *(RELEASED / release / f"state-node-{n}.json" for release in ("31d9ff5", "cdd74c7") for n in (1, 2)),
]


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_version_1_file_is_migrated_with_every_value(tmp_path, path):
    saved = json.loads(path.read_text())
    shutil.copy(path, tmp_path / file.FILE_NAME)
    loaded = file.load(tmp_path, saved["node"])
    file.save(tmp_path, Encoder().encode(loaded))
    again = json.loads((tmp_path / file.FILE_NAME).read_bytes())
    assert (saved.pop("version"), again["version"]) == (1, 2)
    assert file.load(tmp_path, saved["node"]) == loaded
    assert all(device.row.hardware_id for device in loaded.seen.survey.devices)

    # Where version 1 has these, for the comparison.
    again["gpus"], *again["readings"] = again["readings"] or [None]
    again["cordons"] = {device: cordon for device, (cordon,) in again["cordons"].items()}
    for hold in again["holds"]:
        hold |= {name: hold["assignment"].get(name) for name in ("owner", "outcome")}
    for state in (saved, again):
        state["holds"].sort(key=lambda hold: hold["order"])
        state["survey"] = {key: state["survey"][key] for key in ("devices", "resources")}  # The rest is of one scan.
        state["served"] = [[each["resource"], device] for each in state["served"] for device in each["devices"]]
    if saved.get("gpus", {}).keys() == {"source"}:
        del saved["gpus"]
    assert saved["holds"]
    assert lost(saved, again) == []


def test_what_a_later_release_adds_to_the_spec_costs_nothing_else(tmp_path):
    saved = json.loads(VERSION_1.read_text())
    spec = saved["configuration"]["spec"]
    for part in (spec, spec["onChange"], spec["resources"][0]["groups"][0], saved["served"][0]["resource"]):
        part["new"] = True
    spec["resources"].append({"name": "example.com/nic", "groups": [{"newSource": {}}]})
    for folder, content in (("later", json.dumps(saved)), ("plain", VERSION_1.read_text())):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / file.FILE_NAME).write_text(content)
    later = file.load(tmp_path / "later", NAME)
    assert later == file.load(tmp_path / "plain", NAME)
    assert len(later.ledger.live) == 3


async def test_an_agent_serves_from_a_version_1_file_without_the_api_server(lab):
    await lab.stop()
    shutil.copy(VERSION_1, lab.settings.state_dir / file.FILE_NAME)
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
        b"[]",
        b'{"version": 999, "node": "lab-1"}',
        b'{"version": 1, "node": "the-node-that-was-cloned"}',
    ],
    ids=["empty", "zeros", "cut short", "wrong shape", "a list", "later version", "another node"],
)
def test_an_unusable_file_is_set_aside(tmp_path, content):
    (tmp_path / file.FILE_NAME).write_bytes(content)
    assert file.load(tmp_path, NAME) == NodeSnapshot(Observations(NAME))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"state.unreadable": content}


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / file.FILE_NAME).write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        file.save(tmp_path, b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {file.FILE_NAME: b"old"}


async def test_hashed_id_of_an_unplugged_device_outlasts_a_restart(lab):
    lab.machine.touch("/dev/t/串口", "/dev/t/模块")
    await lab.apply({"name": CARD, "groups": [{"paths": [{"path": "/dev/t/*"}]}]})
    (hashed_id,) = [row.id for row in lab.rows().values() if row.paths == ["/dev/t/串口"]]
    await lab.stop()
    shutil.rmtree(lab.machine.at("/dev/t"))
    await lab.start()
    assert lab.offered() == []

    await lab.stop()
    lab.machine.touch("/dev/t/串口")
    await lab.start()
    assert lab.offered() == [hashed_id]
