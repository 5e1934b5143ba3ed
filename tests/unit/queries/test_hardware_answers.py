import pytest

from devledger.api.kinds import DeviceInventory
from devledger.queries import checks
from devledger.queries.census import build_census
from devledger.queries.devices import Devices
from devledger.queries.matching import match_devices

GPU = "nvidia.com/gpu"


def gpu(index, **fields):
    row = {"id": f"GPU-{index}", "source": "nvml", "resource": GPU, "health": "Healthy", "index": index}
    return row | {"pciBusID": f"0000:{0x3B + index:02x}:00.0", **fields}


STATUS = {
    "resources": [{"name": GPU, "servedBy": "Devledger", "topology": {"islands": [[0, 2], [1]]}}],
    "devices": [gpu(0, givenBy="CDI"), gpu(1, givenBy="CDI"), gpu(2, givenBy="Variable", podNeeds="a runtime class")],
    "detected": [{"id": "igpu", "source": "drm", "health": "Healthy", "index": 0, "pciBusID": "0000:00:02.0"}],
}
NODES = [DeviceInventory.model_validate({"metadata": {"name": "node-1"}, "status": STATUS})]


def test_devices_lists_islands_and_detected_devices():
    rows = Devices().answer_from_census(build_census(NODES)).rows
    assert {row.device.id: row.island for row in rows} == {"GPU-0": 0, "GPU-1": 1, "GPU-2": 0, "igpu": None}


@pytest.mark.parametrize("address", ["0000:3c:00.0", "3c:00.0", "00000000:3C:00.0", "node-1/3c:00.0"])
def test_who_takes_a_pci_address_in_any_tool_s_spelling(address):
    assert list(match_devices(address, build_census(NODES))) == [("node-1", GPU, "GPU-1")]


def test_doctor_says_how_each_node_gives_its_gpus():
    assert [(each.subject, each.message) for each in checks.describe_gpus(NODES)] == [
        ("node/node-1", f"2 of {GPU} passed to containers by CDI; a pod needs no extra settings"),
        ("node/node-1", f"1 of {GPU} passed to containers by Variable; a pod needs a runtime class"),
    ]
