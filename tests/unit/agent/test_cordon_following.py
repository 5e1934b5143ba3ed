"""Which device the agent withholds for a cordon with a hardware ID."""

from devledger.agent.state import file
from devledger.api.cordon import describe_cordon_note
from tests.unit.agent.lab import NAME, cards, sticks

HARDWARE_ID = "serial:10c4:ea60:A10KZP45"


def put_cordon(lab, name, device, hardware_id, **spec):
    spec = {"node": NAME, "device": device, "hardwareID": hardware_id} | spec
    lab.observers.cordons.store.put(name, {"metadata": {"name": name}, "spec": spec})
    lab.refresh()


def put_roaming_cordon(lab, **status):
    spec = {"node": "elsewhere", "device": "radio", "hardwareID": HARDWARE_ID, "reason": "RMA-7"}
    cordon = {"metadata": {"name": "rma"}, "spec": spec, "status": {"roaming": True} | status}
    lab.observers.cordons.roaming_store.put("rma", cordon)
    lab.refresh()


async def serve_radio(lab, serial):
    lab.machine.plug("1-1", serial=serial)
    resource = sticks()
    resource["groups"][0]["id"] = "radio"
    await lab.apply(resource)


def list_cordoned(lab):
    return [device_id for device_id, row in lab.rows().items() if row.cordoned]


async def test_a_roaming_cordon_withholds_the_device_from_its_arrival_and_through_a_restart(lab):
    put_roaming_cordon(lab)
    await serve_radio(lab, "A10KZP45")
    row = lab.rows()["radio"]
    assert (row.cordon.reason, row.cordon.from_node, lab.offered(row.resource)) == ("RMA-7", "elsewhere", [])

    state_file = lab.settings.state_dir / file.FILE_NAME
    await lab._until(lambda: state_file.exists() and "RMA-7" in state_file.read_text())
    await lab.restart()  # Only the node's own cordons are listed.
    assert list_cordoned(lab) == ["radio"]
    lab.observers.cordons.on_roaming_listed()
    lab.refresh()
    assert lab.offered(row.resource) == ["radio"]


async def test_a_roaming_cordon_spares_a_device_that_has_only_its_name(lab):
    put_roaming_cordon(lab)
    await serve_radio(lab, "0001")
    assert list_cordoned(lab) == []


async def test_a_roaming_cordon_spares_the_node_that_has_a_clone(lab):
    put_roaming_cordon(lab, sharedWith=[NAME])
    await serve_radio(lab, "A10KZP45")
    assert list_cordoned(lab) == []


async def test_a_replacement_that_inherits_the_name_is_in_service(lab):
    put_cordon(lab, "rma", "radio", HARDWARE_ID)
    await serve_radio(lab, "B77QRS12")
    assert list_cordoned(lab) == []


async def test_a_cordon_stays_with_its_card_when_a_spec_gives_its_name_to_another(lab):
    await lab.apply(cards())
    put_cordon(lab, "rma", "SIM-1", lab.rows()["SIM-1"].hardware_id)
    swapped = cards()
    swapped["groups"] = [
        {"paths": [{"path": "/dev/sim1"}], "id": "SIM-2"},
        {"paths": [{"path": "/dev/sim2"}], "id": "SIM-1"},
    ]
    await lab.apply(swapped)
    assert (list_cordoned(lab), lab.offered()) == (["SIM-2"], ["SIM-1"])


async def test_a_row_gives_the_reasons_of_all_its_cordons(lab):
    await lab.apply(cards())
    hardware_id = lab.rows()["SIM-1"].hardware_id
    put_cordon(lab, "first", "SIM-1", hardware_id, by="handler/out", reason="Xid 48")
    put_cordon(lab, "second", "SIM-1", None, by="alice", reason="RMA-7")
    assert describe_cordon_note(lab.rows()["SIM-1"].cordon) == (
        "cordoned by handler/out (Xid 48), and cordoned by alice (RMA-7)"
    )
