import pytest

from devledger.placement.nodes import build_node_view
from tests.unit.placement.builders import GPU, cards, decide, hold, inventory, pinned

NOTE = {"name": "c", "by": "alice", "reason": "RMA-123", "since": "2026-01-01T00:00:00Z"}
CORDONED = {"cordoned": True, "cordon": NOTE}
WORDS = "SIM-0 is cordoned by alice since 2026-01-01T00:00:00Z (RMA-123)"


@pytest.mark.parametrize("way", [{}, {"via": "DRA"}, {"foreign": [GPU]}])
@pytest.mark.parametrize("health", ["Healthy", "Unhealthy"])
@pytest.mark.parametrize("pin", [{"use": "SIM-0"}, {"select": "index=0"}, {"exclusive": "true"}])
def test_a_pod_whose_only_device_is_cordoned_waits_and_is_told_why(way, health, pin):
    wait = decide(pinned(**pin), inventory(devices=cards(1, health=health, **CORDONED), **way))
    assert wait.reason == "DeviceCordoned"
    assert WORDS in wait.message


@pytest.mark.parametrize("way", [{}, {"via": "DRA"}])
def test_a_pod_gets_another_device_that_its_pin_allows(way):
    devices = cards(2, changed={0: CORDONED})
    assert decide(pinned(use="SIM-0,SIM-1"), inventory(devices=devices, **way)).devices == ["SIM-1"]
    busy = decide(pinned(use="SIM-0,SIM-1"), inventory(devices=devices, held=[hold("SIM-1")], **way))
    assert (busy.reason, WORDS in busy.message) == ("DeviceBusy", True)
    assert [ids for _, _, ids in busy.awaited] == [["SIM-1"]]


def test_a_cordon_voids_a_reservation():
    reserved = [{"podUID": "pod", "container": "main", "resource": GPU, "ids": ["SIM-0"]}]
    view = build_node_view(inventory(devices=cards(1, **CORDONED), reserved=reserved), None)
    assert "pod" in view.pods_with_broken_reservations
