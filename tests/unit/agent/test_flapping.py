from types import SimpleNamespace

import pytest

from devledger.kubelet.plugin import RefusalError
from devledger.ledger.flapping import STEADY_SECONDS, WINDOW_SECONDS
from tests.unit.agent.lab import CARD, STICK, cards, sticks

OTHER = "vendor.example/fpga"
GONE, ADDED, BACK, UNHEALTHY = "DeviceRemoved", "DeviceAdded", "DeviceRecovered", "DeviceUnhealthy"


@pytest.fixture
def later(lab, monkeypatch):
    """Moves the loop's clock on, which otherwise stands still, and has the changes noted."""
    clock = SimpleNamespace(now=1e9, monotonic=lambda: clock.now)
    monkeypatch.setattr("devledger.agent.loop.time", clock)

    def later(seconds):
        lab.status()
        clock.now += seconds
        lab.refresh()
        lab.status()

    return later


async def replug(lab, later, times, seconds=0.3, *, leave_out=False):
    lab.status()
    for number in range(times):
        lab.machine.at("/dev/sim1").unlink()
        await lab.rescan()
        later(seconds)
        if not (leave_out and number == times - 1):
            lab.machine.touch("/dev/sim1")
            await lab.rescan()
            later(seconds)


def changes(lab):
    return [change.type for change in lab.status().changes if change.device not in ("SIM-0", "SIM-2")]


@pytest.mark.parametrize("via", ["DevicePlugin", "DRA"])
async def test_a_flapping_card_is_one_change_and_out_of_service_until_it_is_steady(lab, later, via):
    await lab.apply(cards() | {"via": via})
    await replug(lab, later, 3)
    flapping = lab.status().devices
    await replug(lab, later, 3, STEADY_SECONDS - 1)
    assert (lab.status().devices, changes(lab)) == (flapping, [GONE, ADDED, GONE, UNHEALTHY])
    assert (lab.rows()["SIM-1"].health, lab.rows()["SIM-1"].reason) == ("Unhealthy", "Flapping")
    assert lab.offered() + lab.published() == ["SIM-0", "SIM-2"]
    later(1)
    assert (changes(lab)[4:], lab.offered() + lab.published()) == ([BACK], ["SIM-0", "SIM-1", "SIM-2"])


async def test_a_flapping_card_that_stays_away_is_gone(lab, later):
    await lab.apply(cards())
    await replug(lab, later, 4, leave_out=True)
    later(STEADY_SECONDS)
    assert (changes(lab)[3:], lab.rows()["SIM-1"].reason) == ([UNHEALTHY, GONE], "DeviceRemoved")


@pytest.mark.parametrize(("times", "seconds"), [(2, 0.5), (4, WINDOW_SECONDS / 4 + 1)])
async def test_ordinary_replugs_are_no_flapping(lab, later, times, seconds):
    await lab.apply(cards())
    await replug(lab, later, times, seconds)
    assert (changes(lab), len(lab.offered())) == ([GONE, ADDED] * times, 3)


async def test_spec_edits_are_no_flaps_and_end_one(lab, later):
    for _ in range(3):
        await lab.apply(cards(path="/dev/sim0"))
        await lab.apply(cards())
    assert len(lab.offered()) == 3
    await replug(lab, later, 3)
    await lab.apply(cards(model="Edited"))
    assert len(lab.offered()) == 3


async def test_flapping_outlasts_a_restart(lab, later):
    await lab.apply(cards())
    await replug(lab, later, 3)
    await lab.restart(api=False)
    later(STEADY_SECONDS - 1)
    assert lab.offered(CARD) == ["SIM-0", "SIM-2"]
    later(1)
    assert len(lab.offered()) == 3


async def test_the_holder_of_a_stick_on_a_loose_cable_is_degraded_steadily_and_does_not_restart(lab, later):
    lab.machine.plug("1-1", serial="A")
    await lab.apply(sticks())
    lab.admit("job", STICK, lab.offered(STICK))
    shown = []
    for _ in range(6):
        for move in (lambda: lab.machine.unplug("1-1"), lambda: lab.machine.plug("1-1", serial="A")):
            move()
            await lab.rescan()
            later(0.3)
            shown.append(lab.shown("job")[2])
    assert shown[2:] == [GONE] * 2 + [UNHEALTHY] * 8
    with pytest.raises(RefusalError, match="keeps coming and going"):
        await lab.allocator.check(STICK, ["usb-10c4-ea60-A"])


async def test_a_device_that_its_plugin_keeps_withdrawing_flaps_too(lab, later):
    lab.register(OTHER, ["one", "two"])
    for healthy in [["one"], ["one", "two"]] * 10:
        later(0.3)
        lab.register(OTHER, healthy, capacity=2)
    assert (changes(lab), lab.rows()["two"].reason) == ([UNHEALTHY, BACK, UNHEALTHY, UNHEALTHY], "Flapping")
