"""Every command agrees on which holds were on the same device, whether or not the holds have a hardware ID."""

import pytest

from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.api.model import Metadata
from devledger.api.status import Change, Device, InventoryStatus
from devledger.history.buffer import with_holds
from devledger.history.filters import Filter
from devledger.history.usage import UsageOptions
from devledger.queries.devices import Devices
from devledger.queries.history import Changes, History
from devledger.queries.suspects import Suspects
from devledger.queries.usage import Usage
from devledger.queries.who import Who
from tests.unit.history.builders import GPU, UUID, held, hour
from tests.unit.queries.builders import ask

FAILED = "Failed: Error, exit code 1"


@pytest.fixture(params=[True, False], ids=["from this release", "stored by an earlier one"])
def card(request):
    """Makes the fields of a device that has a serial number."""

    def make(name, serial):
        fields = {"id": name, "model": "X1", "serial": serial}
        return fields | ({"hardwareID": f"serial:X1:{serial}"} if request.param else {})

    return make


def history(node, *holds, changes=()):
    return with_holds(
        DeviceHistory(metadata=Metadata(name=node), complete_since=hour(-1), changes=list(changes)), holds
    )


def inventory(node, *cards, holds=()):
    rows = [Device.model_validate({"source": "usb", "health": "Healthy", "resource": GPU} | fields) for fields in cards]
    status = InventoryStatus(fingerprint="f", devices=rows, assignments=list(holds))
    return DeviceInventory(metadata=Metadata(name=node), status=status)


def hours_by_device(*histories, inventories=()):
    rows = ask(Usage(Filter(), UsageOptions(by=("device",)), now=hour(1000)), inventories, histories).rows
    return [(total.key, total.device_hours, total.gone) for total in rows]


def pods(query, *histories, inventories=()):
    return sorted(row.pod for row in ask(query, inventories, histories).rows)


def test_a_card_that_moved_is_one_device_under_its_latest_name(card):
    histories = (
        history("node-1", held(card("ACC-0", "SN77"), pod="first")),
        history("node-2", held(card("ACC-3", "SN77"), pod="second", start=5, end=7)),
    )
    assert hours_by_device(*histories) == [("node-2/ACC-3", 3, False)]
    suspects = ask(Suspects(Filter()), [], histories).rows
    assert [(row.node, row.device, row.holds) for row in suspects] == [("node-2", "ACC-3", 2)]
    for name in ("SN77", "ACC-3", "serial:X1:SN77"):
        assert pods(History(Filter(devices=(name,))), *histories) == ["first", "second"]
    present = [inventory("node-2", card("ACC-3", "SN77"))]
    for name in ("SN77", "ACC-3"):
        assert pods(Who(name, hour(0)), *histories, inventories=present) == ["first", "second"]
    assert pods(Who("node-2/ACC-3", hour(0)), *histories, inventories=present) == ["second"]


def test_a_card_that_a_spec_renamed_is_one_device(card):
    past = history(
        "node-1", held(card("OLD", "SN77"), pod="first"), held(card("NEW", "SN77"), pod="second", start=1, end=2)
    )
    assert hours_by_device(past) == [("node-1/NEW", 2, False)]
    assert pods(History(Filter(devices=("node-1/NEW",))), past) == ["first", "second"]


def test_two_cards_that_had_one_id_in_turn_are_two_devices_and_the_first_is_gone(card):
    past = history(
        "node-1",
        held(card("ACC-0", "SN1"), pod="first", end=3),
        held(card("ACC-0", "SN2"), pod="second", start=3, end=4),
    )
    assert hours_by_device(past) == [("serial:X1:SN1", 3, True), ("node-1/ACC-0", 1, False)]
    suspects = ask(Suspects(Filter()), [], [past]).rows
    assert {row.serial: row.gone for row in suspects} == {"SN1": True, "SN2": False}
    present = [inventory("node-1", card("ACC-0", "SN2"))]
    for query in (Who("SN1", hour(0)), History(Filter(devices=("SN1",)))):
        assert pods(query, past, inventories=present) == ["first"]
    assert pods(Who("node-1/ACC-0", hour(0)), past, inventories=present) == ["first", "second"]


@pytest.mark.parametrize(
    ("in_the_slot", "expected"),
    [(("BAD", "SN1"), ("BAD", False)), (("BAD", "SN2"), ("BAD", True))],
    ids=["there", "swapped"],
)
def test_a_suspect_is_gone_even_before_anything_has_run_on_its_replacement(card, in_the_slot, expected):
    holds = []
    for number in range(90):
        name = "BAD" if number % 9 == 0 else f"OK-{number % 9}"
        ending = {"outcome": FAILED} if name == "BAD" else {}
        device = card(name, "SN1" if name == "BAD" else f"SN-{name}")
        holds.append(
            held(device, pod=f"p{number}", owner=f"Job/train-{number}", start=number, end=number + 1, **ending)
        )
    worst = ask(Suspects(Filter()), [inventory("node-1", card(*in_the_slot))], [history("node-1", *holds)]).rows[0]
    assert (worst.suspect, worst.device, worst.gone) == (True, *expected)


@pytest.mark.parametrize("serial", ["0001", "A10KZP45"])
def test_stored_devices_with_one_serial_that_were_held_side_by_side_are_two(serial):
    left, right = ({"id": name, "model": "X1", "serial": serial} for name in ("left", "right"))
    past = history("node-1", held(left, pod="a", end=2), held(right, pod="b", start=1, end=2))
    assert hours_by_device(past) == [("node-1/left", 2, False), ("node-1/right", 1, False)]


def test_stored_holds_join_those_that_the_agent_has_identified_since():
    identified = {"id": "SIM-0", "hardwareID": "node-1/path:/dev/sim0"}
    past = history("node-1", held("SIM-0", pod="stored"), held(identified, pod="new", start=1, end=2))
    assert hours_by_device(past) == [("node-1/SIM-0", 2, False)]


def test_one_id_in_two_resources_is_two_devices():
    past = history("node-1", held("0", pod="a", end=2), held("0", pod="b", resource="example.com/nic"))
    assert sorted(hours for _, hours, gone in hours_by_device(past) if not gone) == [1, 2]


@pytest.mark.parametrize("typed", [True, False], ids=["from this release", "stored by an earlier one"])
def test_a_replacement_is_among_the_changes_of_both_cards(typed):
    new = UUID[:-1] + "2"
    fields = {"hardware_id": new, "replaced": UUID, "replaced_hardware_id": UUID} if typed else {}
    message = f"{new} has replaced {UUID} at 0000:3b:00.0"
    change = Change(sequence=1, time=hour(2), type="DeviceReplaced", device=new, message=message, **fields)
    past = history("node-1", held(UUID), held(new, pod="later", start=3, end=4), changes=[change])
    for name in (UUID, new):
        assert [row.type for row in ask(Changes(Filter(devices=(name,))), [], [past]).rows] == ["DeviceReplaced"]


def test_a_device_that_is_in_two_resources_is_shown_as_held_in_both():
    gpu = {"id": UUID, "hardwareID": UUID}
    node = inventory("node-1", gpu, gpu | {"resource": "example.com/shared"}, holds=[held(gpu, end=None)])
    assert [[holder.pod for holder in row.holders] for row in ask(Devices(), [node]).rows] == [["train"], ["train"]]


@pytest.mark.parametrize(
    ("fields", "ended_by"),
    [
        ({"outcome": "Failed: UnexpectedAdmissionError"}, "Cluster"),
        ({"outcome": "Failed: DeadlineExceeded", "reason": "WrongDevice"}, "Cluster"),
        ({"outcome": "Failed: Unknown, exit code 255"}, "Node"),
    ],
)
def test_stored_holds_that_the_cluster_or_the_node_ended_make_no_suspect(fields, ended_by):
    holds = [held("SIM-0", pod=f"p{number}", start=number, end=number + 1, **fields) for number in range(6)]
    holds += [held(f"SIM-{1 + number % 4}", pod=f"q{number}", start=number, end=number + 1) for number in range(40)]
    past = history("node-1", *holds)
    assert {row.ended_by for row in ask(History(Filter(devices=("SIM-0",))), [], [past]).rows} == {ended_by}
    assert pods(History(Filter(failed=True)), past) == []
    assert not any(row.suspect or row.failed for row in ask(Suspects(Filter()), [], [past]).rows)
