import pytest

from devledger.kubelet.plugin import RefusalError
from tests.unit.agent.lab import CARD, STICK, cards, pod_json, sticks, uid
from tests.unit.kubelet import checkpoints

A, B = "usb-10c4-ea60-A", "usb-10c4-ea60-B"


async def test_a_container_gets_its_devices_their_ids_and_the_control_path_once(lab):
    lab.machine.touch("/dev/simctl")
    await lab.apply(cards(controlPaths=["/dev/simctl"]) | {"env": "VISIBLE"})
    grant = lab.allocator.prepare(CARD, ["SIM-2", "SIM-0"])
    assert grant.variables == {"DEVLEDGER_EXAMPLE_COM_CARD_IDS": "SIM-0,SIM-2", "VISIBLE": "SIM-0,SIM-2"}
    assert [path for path, *_ in grant.devices] == ["/dev/sim0", "/dev/sim2", "/dev/simctl"]


@pytest.mark.parametrize(("asked", "words"), [("SIM-9", "no longer offers SIM-9"), ("SIM-0", "/dev/simctl")])
async def test_an_allocation_that_cannot_be_met_names_what_is_missing(lab, asked, words):
    await lab.apply(cards(controlPaths=["/dev/simctl"]))
    with pytest.raises(RefusalError, match=words):
        lab.allocator.prepare(CARD, [asked])


@pytest.mark.parametrize(
    ("edited", "free", "afterwards"),
    [
        (cards(id="card-{number}"), ["card-0", "card-2"], ["card-0", "card-1", "card-2"]),
        (cards(path="/dev/sim1", count=2), [], ["SIM-1::0", "SIM-1::1"]),
        (cards(path="/dev/sim0"), ["SIM-0"], ["SIM-0"]),
        (cards(path="/dev/by-slot/left", id="{name}"), [], ["left"]),
    ],
    ids=["id", "count", "left out", "named by a link"],
)
async def test_an_edit_reaches_a_held_card_only_when_its_holder_ends(lab, edited, free, afterwards):
    lab.machine.link("/dev/by-slot/left", "../sim1")
    await lab.apply(cards())
    lab.admit("job", CARD, ["SIM-1"])
    await lab.apply(edited)
    assert [each for each in lab.offered() if each != "SIM-1"] == free
    assert lab.shown("job") == ("SIM-1", "Bound", None)
    lab.finish("job")
    assert lab.offered() == afterwards


@pytest.mark.parametrize(
    ("edit", "own_file"),
    [
        ({"count": 3}, ("/dev/sim1", "/dev/sim1")),
        ({"count": 2, "id": "card-{number}"}, ("/dev/sim1", "/dev/sim1")),
        ({"count": 3, "paths": [{"path": "/dev/sim1", "mountPath": "/dev/card"}]}, ("/dev/sim1", "/dev/card")),
        ({"count": 2, "paths": [{"path": "/dev/sim1"}, {"path": "/dev/sim2"}]}, ("/dev/sim1", "/dev/sim1")),
    ],
    ids=["count", "id", "mountPath", "another file"],
)
async def test_a_new_holder_of_a_card_that_keeps_its_ids_gets_the_rest_of_the_edit(lab, edit, own_file):
    lab.machine.touch("/dev/simctl")
    await lab.apply(cards(path="/dev/sim1", count=2) | {"env": "OLD"})
    lab.admit("job", CARD, ["SIM-1::0"])
    await lab.apply(cards(path="/dev/sim1", controlPaths=["/dev/simctl"], **edit) | {"env": "NEW"})
    for _ in "as edited", "after a restart":
        assert lab.offered() == ["SIM-1::0", "SIM-1::1"]
        grant = lab.allocator.prepare(CARD, ["SIM-1::1"])
        assert [each[:2] for each in grant.devices] == [own_file, ("/dev/simctl", "/dev/simctl")]
        assert grant.variables == {"DEVLEDGER_EXAMPLE_COM_CARD_IDS": "SIM-1", "NEW": "SIM-1"}
        await lab.allocator.check(CARD, ["SIM-1::0"])
        assert lab.shown("job") == ("SIM-1", "Bound", None)
        await lab.restart()


async def test_a_held_card_joins_a_renamed_resource_only_when_its_holder_ends(lab):
    await lab.apply(cards())
    lab.admit("job", CARD, ["SIM-1"])
    await lab.apply(cards("example.com/new"))
    await lab.restart()
    assert (lab.offered(), lab.offered("example.com/new")) == ([], ["SIM-0", "SIM-2"])
    lab.finish("job")
    assert lab.offered("example.com/new") == ["SIM-0", "SIM-1", "SIM-2"]
    assert CARD not in lab.node.listings


async def test_mending_an_id_clash_is_no_failure_of_the_held_card(lab):
    await lab.apply(cards())
    lab.admit("job", CARD, ["SIM-1"])
    lab.machine.touch("/dev/sim01")
    await lab.rescan()
    assert [problem.reason for problem in lab.status().problems] == ["InvalidSpec"]
    await lab.apply(cards(id="{name}"))
    assert lab.status().problems == []
    assert lab.shown("job") == ("SIM-1", "Bound", None)


async def test_handing_a_resource_to_another_plugin_is_no_failure_of_the_held_stick(lab):
    lab.machine.plug("1-1", serial="A")
    await lab.apply(sticks())
    lab.admit("zigbee", STICK, [A])
    await lab.apply(sticks(serve=False))
    await lab.restart()
    assert lab.shown("zigbee") == (A, "Bound", None)


async def test_an_ignored_card_is_not_offered_and_its_holder_stays_bound(lab):
    await lab.apply(cards())
    lab.admit("job", CARD, ["SIM-1"])
    await lab.apply(cards(), ignore=["SIM-1"])
    assert lab.offered() == ["SIM-0", "SIM-2"]
    assert lab.rows()["SIM-1"].ignored
    assert lab.shown("job") == ("SIM-1", "Bound", None)


async def test_a_held_card_that_vanishes_degrades_its_holder_until_it_is_back(lab):
    await lab.apply(cards())
    lab.admit("job", CARD, ["SIM-1"])
    lab.status()
    lab.machine.at("/dev/sim1").unlink()
    await lab.rescan()
    assert lab.shown("job") == ("SIM-1", "Degraded", "DeviceRemoved")
    assert lab.offered() == ["SIM-0", "SIM-2"]
    with pytest.raises(RefusalError, match="DeviceRemoved"):
        await lab.allocator.check(CARD, ["SIM-1"])
    lab.machine.touch("/dev/sim1")
    await lab.rescan()
    assert lab.shown("job") == ("SIM-1", "Bound", None)
    assert [(each.sequence, each.type) for each in lab.status().changes[-2:]] == [
        (1, "DeviceRemoved"),
        (2, "DeviceRecovered"),
    ]


@pytest.mark.parametrize("keep_state", [True, False], ids=["with its state", "without its state"])
async def test_after_sticks_swap_their_ttys_a_container_is_refused_the_other_one(lab, keep_state):
    lab.machine.plug("1-1", serial="A", interfaces=[["ttyUSB0"]])
    lab.machine.plug("1-2", serial="B", interfaces=[["ttyUSB1"]])
    await lab.apply(sticks())
    lab.admit("zigbee", STICK, [A])
    await lab.allocator.check(STICK, [A])
    await lab.stop()
    lab.machine.unplug("1-1")
    lab.machine.unplug("1-2")
    lab.machine.plug("1-1", serial="A", interfaces=[["ttyUSB1"]])
    lab.machine.plug("1-2", serial="B", interfaces=[["ttyUSB0"]])
    await lab.restart(keep_state=keep_state)
    assert {row.id: row.paths[0] for row in lab.status().devices} == {A: "/dev/ttyUSB1", B: "/dev/ttyUSB0"}
    with pytest.raises(RefusalError, match=f"DeviceMoved: {A} is no longer /dev/"):
        await lab.allocator.check(STICK, [A])
    assert lab.allocator.refusals == {"DeviceMoved": 1}


async def test_a_replugged_stick_has_moved_for_its_holder_and_is_whole_for_the_next(lab):
    lab.machine.plug("1-1", serial="A")
    await lab.apply(sticks())
    lab.admit("zigbee", STICK, [A])
    lab.machine.unplug("1-1")
    await lab.rescan()
    assert lab.shown("zigbee") == (A, "Degraded", "DeviceRemoved")
    lab.machine.plug("1-1", serial="A")
    await lab.rescan()
    assert lab.shown("zigbee") == (A, "Degraded", "DeviceMoved")
    lab.delete("zigbee")
    lab.admit("next", STICK, [A])
    await lab.allocator.check(STICK, [A])
    assert lab.shown("next") == (A, "Bound", None)


@pytest.mark.parametrize(("serial", "first"), [(None, "usb-10c4-ea60-port-1-1"), ("A", A)], ids=["none", "one serial"])
async def test_a_twin_plugged_in_beside_a_held_stick_is_the_only_new_offer(lab, serial, first):
    lab.machine.plug("1-1", serial=serial)
    await lab.apply(sticks())
    lab.admit("zigbee", STICK, [first])
    lab.machine.plug("1-2", serial=serial, interfaces=[["ttyUSB1"]])
    await lab.rescan()
    assert lab.offered(STICK) == [first, "usb-10c4-ea60-port-1-2"]
    assert lab.shown("zigbee") == (first, "Bound", None)
    assert lab.allocator.prepare(STICK, ["usb-10c4-ea60-port-1-2"]).devices[0][0] == "/dev/ttyUSB1"


@pytest.mark.parametrize(
    ("annotations", "verdict"),
    [
        ({"devledger.io/use": "SIM-1, SIM-2"}, "Satisfied"),
        ({"devledger.io/use": "lab-1/SIM-1"}, "Satisfied"),
        ({"devledger.io/use": " "}, None),
        ({"devledger.io/use": "SIM-2"}, "Violated"),
        ({"devledger.io/use": "SIM-one"}, "Violated"),
        ({"devledger.io/use": "SIM-1", "devledger.io/avoid": "SIM-1"}, "Violated"),
        ({"devledger.io/exclusive": "perhaps"}, "Violated"),
    ],
)
async def test_a_container_starts_only_on_a_device_that_its_pin_allows(lab, annotations, verdict):
    await lab.apply(cards())
    lab.admit("job", CARD, ["SIM-1"], annotations=annotations)
    assert lab.bindings()["job"].pin == verdict
    if verdict == "Violated":
        assert lab.shown("job") == ("SIM-1", "Degraded", "WrongDevice")
        with pytest.raises(RefusalError, match="WrongDevice"):
            await lab.allocator.check(CARD, ["SIM-1"])
    else:
        await lab.allocator.check(CARD, ["SIM-1"])


@pytest.mark.parametrize(
    ("pin", "ids", "verdict"),
    [
        ({"select": "model=*H100*,index>=1"}, ["SIM-1"], "Satisfied"),
        ({"select": "model=*H100*,index>=1"}, ["SIM-0"], "Violated"),
        ({"together": "island"}, ["SIM-1", "SIM-2"], "Satisfied"),
        ({"together": "island"}, ["SIM-0", "SIM-1"], "Violated"),
        ({"use-by-ordinal": "SIM-0; SIM-2"}, ["SIM-2"], "Satisfied"),
        ({"use-by-ordinal": "SIM-0; SIM-2"}, ["SIM-0"], "Violated"),
        ({"memory": "1Gi"}, ["SIM-0"], "Violated"),
    ],
)
async def test_pins_by_selector_topology_ordinal_and_memory_are_verified(lab, pin, ids, verdict):
    await lab.apply(cards(model="H100 SXM") | {"topology": {"islands": [[0], [1, 2]]}})
    pod = pod_json("job", {"main": {CARD: len(ids)}}, {f"devledger.io/{key}": value for key, value in pin.items()})
    pod["metadata"]["labels"] = {"apps.kubernetes.io/pod-index": "1"}
    lab.put(pod)
    lab.entries.append(checkpoints.entry(uid("job"), CARD, ids))
    lab.refresh()
    assert lab.bindings()["job"].pin == verdict


async def test_a_typo_does_not_free_the_pod_of_a_daemon_set(lab):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["lab-1"]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    await lab.apply(cards())
    lab.admit("daemon", CARD, ["SIM-1"], annotations={"devledger.io/use": "SIM-one"}, spec={"affinity": affinity})
    assert lab.bindings()["daemon"].pin == "Violated"


async def test_an_exclusive_holder_takes_the_other_replicas_off_offer(lab):
    await lab.apply(cards(path="/dev/sim0", count=3) | {"allowExclusive": True})
    lab.admit("alone", CARD, ["SIM-0::2"], annotations={"devledger.io/exclusive": "true"})
    assert lab.offered() == ["SIM-0::2"]
    lab.finish("alone")
    assert lab.offered() == ["SIM-0::0", "SIM-0::1", "SIM-0::2"]


async def test_an_exclusive_pod_does_not_start_beside_an_earlier_holder(lab):
    await lab.apply(cards(count=2) | {"allowExclusive": True})
    lab.admit("sharer", CARD, ["SIM-0::0"])
    lab.admit("alone", CARD, ["SIM-0::1"], annotations={"devledger.io/exclusive": "true"})
    assert lab.shown("sharer") == ("SIM-0", "Bound", None)
    with pytest.raises(RefusalError, match="WrongDevice: SIM-0 has another holder"):
        await lab.allocator.check(CARD, ["SIM-0::1"])


@pytest.mark.parametrize("shown_running", [True, False], ids=["running", "still starting"])
async def test_of_two_pods_with_one_id_the_later_does_not_start(lab, shown_running):
    await lab.apply(cards())
    lab.admit("first", CARD, ["SIM-1"])
    await lab.allocator.check(CARD, ["SIM-1"])
    if shown_running:
        lab.run("first")
    lab.admit("second", CARD, ["SIM-1"])
    assert lab.shown("first") == lab.shown("second") == ("SIM-1", "Degraded", "DoubleAllocated")
    with pytest.raises(RefusalError, match="DoubleAllocated"):
        await lab.allocator.check(CARD, ["SIM-1"])
    lab.delete("first")
    await lab.allocator.check(CARD, ["SIM-1"])
    assert lab.shown("second") == ("SIM-1", "Bound", None)


async def test_a_container_does_not_start_until_the_agent_has_read_its_pod(lab, monkeypatch):
    monkeypatch.setattr("devledger.serving.allocator._PATIENCE_SECONDS", 0)
    await lab.apply(cards())
    lab.admit("known", CARD, ["SIM-0"])
    await lab.restart(api=False)
    lab.entries.append(lab.entries[0] | {"PodUID": uid("new"), "DeviceIDs": {"-1": ["SIM-1"]}})
    lab.refresh()
    await lab.allocator.check(CARD, ["SIM-0"])
    with pytest.raises(RefusalError, match="PodUnknown"):
        await lab.allocator.check(CARD, ["SIM-1"])


@pytest.mark.parametrize(
    ("annotations", "reserved_for", "expected"),
    [
        (None, "other", "SIM-1"),
        ({"devledger.io/use": "SIM-2"}, "other", "SIM-2"),
        ({"devledger.io/avoid": "SIM-1"}, "job", "SIM-0"),
    ],
)
async def test_the_pod_being_admitted_is_steered_by_pins_and_reservations(lab, annotations, reserved_for, expected):
    await lab.apply(cards())
    lab.put_inventory(
        reservations=[{"podUID": uid(reserved_for), "container": "main", "resource": CARD, "ids": ["SIM-0"]}]
    )
    lab.put(pod_json("job", {"main": {CARD: 1}}, annotations))
    assert await lab.allocator.prefer(CARD, ["SIM-2", "SIM-1", "SIM-0"], [], 1) == [expected]


async def test_other_pods_are_steered_away_from_kept_and_awaited_devices(lab):
    await lab.apply(cards())
    keep = {"namespace": "default", "workload": "StatefulSet/db", "pod": "db-0", "podUID": uid("db-0")}
    lab.put_inventory(
        kept=[keep | {"resource": CARD, "ids": ["SIM-0"]}],
        reservations=[{"podUID": uid("waiting"), "container": "", "resource": CARD, "ids": ["SIM-1"]}],
    )
    lab.put(pod_json("job", {"main": {CARD: 1}}))
    assert await lab.allocator.prefer(CARD, ["SIM-2", "SIM-1", "SIM-0"], [], 1) == ["SIM-2"]
