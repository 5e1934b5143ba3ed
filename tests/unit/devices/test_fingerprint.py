import pytest

from devledger.api.status import Device
from devledger.devices.device import HostDevice
from devledger.devices.fingerprint import find_differences, fingerprint
from devledger.devices.overview import apply_ignore, count_groups, summarize_devices

GONE = {"health": "Unhealthy", "reason": "DeviceRemoved"}
BROKEN = {"health": "Unhealthy", "reason": "GpuLost"}
SLOT = {"type": "gpu", "pci_bus_id": "0000:3b:00.0"}


def card(name, hardware=None, **fields):
    return HostDevice(
        row=Device(**{"id": name, "source": "nvml", "health": "Healthy"} | fields), hardware=hardware or name
    )


def test_fingerprint_follows_the_hardware_and_nothing_else():
    def of(*cards):
        return fingerprint(each.row for each in cards)

    plain = of(card("A"), card("B"))
    assert of(card("B", stale=True), card("A", resource="a.b/c", withheld=True), card("C", ignored=True)) == plain
    assert of(card("A", same_as=["a.b/c=B"], abridged=True), card("B", missing_since="2026-01-01T00:00:00Z")) == plain
    others = of(card("A")), of(card("A"), card("B", **BROKEN)), of(card("A"), card("B", attributes={"memoryMiB": 1}))
    assert len({plain, *others}) == 4


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ([card("A")], [card("A", stale=True, resource="a.b/c", replicas=4)], []),
        ([card("A")], [card("A"), card("A", resource="a.b/c")], []),
        ([card("A")], [card("A", same_as=["a.b/c=B"], missing_since="2026-01-01T00:00:00Z")], []),
        ([card("A", abridged=True)], [card("A", attributes={"notes": "long"})], []),
        ([], [card("A", type="gpu", resource=name) for name in "xy"], ["DeviceAdded: A has appeared"]),
        ([card("A", ignored=True)], [card("B", ignored=True)], []),
        ([card("A")], [card("B")], ["DeviceAdded: B has appeared", "DeviceRemoved: A is gone"]),
        ([card("A")], [card("A", **BROKEN)], ["DeviceUnhealthy: A is unhealthy: GpuLost"]),
        ([card("A", **BROKEN)], [card("A")], ["DeviceRecovered: A is healthy again"]),
        ([card("A")], [card("A", **GONE)], ["DeviceRemoved: A is gone"]),
        ([card("A", **GONE)], [], []),
        ([card("A", **GONE)], [card("A")], ["DeviceRecovered: A is back"]),
        ([card("A")], [card("B", "A")], ["DeviceChanged: B changed: id from A to B"]),
        ([card("A")], [card("A", ignored=True)], ["DeviceChanged: A is now ignored"]),
        (
            [card("A", **SLOT)],
            [card("A", **SLOT, **GONE), card("B", **SLOT)],
            ["DeviceReplaced: B has replaced A at 0000:3b:00.0"],
        ),
    ],
)
def test_each_difference_is_told_once(old, new, changes):
    assert [f"{each.type}: {each.message}" for each in find_differences(old, new)] == changes


def test_ignored_devices_stay_listed_and_leave_the_counts():
    cards = card("SIM-1"), card("SIM-10"), card("MIG-1", parent="SIM-1"), card("SIM-2", **BROKEN), card("SIM-3")
    rows, problems = apply_ignore([each.row for each in cards], ["SIM-1*"])
    assert ([row.ignored for row in rows], problems) == ([True, True, True, False, False], [])
    assert [(group.count, group.healthy) for group in count_groups(rows)] == [(2, 1)]
    assert summarize_devices(rows, 1).to_json() == {"devices": 2, "healthy": 1, "inUse": 1, "ignored": 3}


def test_start_of_an_id_ignores_nothing_and_names_the_near_match():
    rows, problems = apply_ignore([card("GPU-8a2f0c1e-77").row], ["GPU-8a2f"])
    assert not rows[0].ignored
    assert [each.message for each in problems] == ['"GPU-8a2f" matches no device; did you mean "GPU-8a2f0c1e-77"?']


def test_fingerprint_is_the_one_that_the_first_release_gave():
    row = card("A", **SLOT, model="卡", attributes={"memoryMiB": 1}, paths=["/dev/a"]).row
    assert fingerprint([row]) == "71ffdeb5eed6"
