import asyncio
import json
import os
import shutil
import stat

import pytest

from devledger.api import names
from devledger.api.core import Node
from devledger.controller.inventories.plan import find_stale_allocatable
from devledger.devices import dra
from devledger.devices.dra_classes import ClassFacts
from devledger.kubelet.plugin import RefusalError
from devledger.ledger.observations import DraDriverState, DraSupport
from devledger.serving import allocator
from devledger.serving.dra import slices
from tests.unit.agent.lab import CARD, NAME, STICK, cards, sticks, uid

IDS, MEMORY = names.ids_variable(CARD), names.memory_variable(CARD)
CLASS = "card.example.com"
ALL = ["SIM-0", "SIM-1", "SIM-2"]


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(allocator, "_CLAIM_PATIENCE_SECONDS", 0.01)


def through_dra(resource=None, **fields):
    return (resource or cards()) | {"via": "DRA", **fields}


def share(which, part=1, memory=None):
    return {"shareID": which, "consumedCapacity": {"share": str(part)} | ({"memory": memory} if memory else {})}


def started_with(lab, *taken):
    """As kubelet and runtime do: the variables and files from a claim's answer, each for one request or None."""
    specs = [json.loads(file.read_text()) for file in lab.settings.cdi_dir.glob("*.json")]
    edits = {f"{spec['kind']}={each['name']}": each["containerEdits"] for spec in specs for each in spec["devices"]}
    variables, files = {}, {}
    for answer, only in taken:
        for name in (name for device in answer if only in (None, device.request) for name in device.cdi_names):
            variables |= dict(each.split("=") for each in edits[name]["env"])
            files |= {each["path"]: each["hostPath"] for each in edits[name]["deviceNodes"]}
    return variables, files


def problems(lab):
    return {problem.reason: problem.message for problem in lab.status().problems}


async def running(lab, name, *results, resource=CARD, **pod):
    lab.schedule(name, claim := lab.claim(f"{name}-claim", *results, resource=resource), **pod)
    answer = await lab.prepare(claim)
    lab.run(name)
    return claim, answer


async def test_a_claim_gets_what_the_device_plugin_gives(lab):
    lab.machine.touch("/dev/simctl")
    resource = cards(controlPaths=["/dev/simctl"]) | {"env": "CARDS"}
    await lab.apply(resource)
    grant = lab.allocator.prepare(CARD, ["SIM-2", "SIM-0"])
    await lab.restart(keep_state=False)
    await lab.apply(through_dra(resource))
    claim, answer = await running(lab, "job", ("cards", "SIM-2"), ("cards", "SIM-0"))

    assert started_with(lab, (answer, None)) == (grant.variables, {path: host for host, path, _ in grant.devices})
    assert await lab.prepare(claim) == answer
    assert lab.shown("job") == ("SIM-0,SIM-2", "Bound", None)
    assert CARD not in lab.node.listings


async def test_a_directory_is_given_as_the_device_nodes_that_are_in_it(lab):
    def make_node(path):
        try:
            os.mknod(lab.machine.at(path), stat.S_IFCHR | 0o600, os.makedev(240, 7))
        except PermissionError:
            pytest.skip("making a device node needs root")

    for path in ("/dev/snd/timer", "/dev/snd/card0/pcm", "/dev/control/ctl"):
        make_node(path)
    lab.machine.touch("/dev/snd/notes")
    lab.machine.link("/dev/snd/by-path/pci-0", "../timer")
    group = {"paths": [{"path": "/dev/snd", "mountPath": "/dev/audio"}], "controlPaths": ["/dev/control"]}
    await lab.apply(through_dra({"name": CARD, "groups": [group]}))
    _, answer = await running(lab, "player", ("sound", "snd"))
    assert started_with(lab, (answer, None))[1] == {
        "/dev/audio/timer": "/dev/snd/timer",
        "/dev/audio/card0/pcm": "/dev/snd/card0/pcm",
        "/dev/control/ctl": "/dev/control/ctl",
    }

    lab.machine.at("/dev/snd/card0/pcm").unlink()
    make_node("/dev/snd/seq")
    lab.keep_specs()
    assert started_with(lab, (answer, None))[1].keys() == {"/dev/audio/timer", "/dev/audio/seq", "/dev/control/ctl"}


async def test_a_container_with_two_claims_gets_one_variable_whichever_comes_last(lab):
    await lab.apply(through_dra())
    one, other = lab.claim("one", ("card", "SIM-1")), lab.claim("other", ("a", "SIM-0"), ("b", "SIM-2"))
    lab.schedule("job", one, other)
    taken = [(await lab.prepare(claim), None) for claim in (one, other)]

    assert [started_with(lab, *order)[0][IDS] for order in (taken, taken[::-1])] == [",".join(ALL)] * 2
    assert started_with(lab, taken[0])[1] == {"/dev/sim1": "/dev/sim1"}  # A pod that shares one claim gets no more.
    assert not problems(lab)


async def test_variables_that_cannot_be_right_for_every_container_name_too_little_and_say_so(lab):
    await lab.apply(through_dra())
    one, other = lab.claim("one", ("card", "SIM-0")), lab.claim("other", ("card", "SIM-1"))
    lab.schedule("job", one, other, takes={"main": [one, other], "side": [one]})

    assert started_with(lab, (await lab.prepare(one), None))[0][IDS] == "SIM-0"
    assert problems(lab)["VariablesIncomplete"].startswith("the variables of main in default/job")


@pytest.mark.parametrize(("second", "expected"), [("1Gi", "1024"), ("2Gi", "1024,2048")])
async def test_the_memory_variable_has_one_amount_unless_the_shares_differ(lab, second, expected):
    await lab.apply(through_dra(cards(attributes={"memoryMiB": 4096}), shareMemory=True))
    _, answer = await running(
        lab, "job", ("a", "SIM-1", share("x", memory=second)), ("b", "SIM-0", share("y", 1, "1Gi"))
    )
    assert started_with(lab, (answer, None))[0][MEMORY] == expected


async def test_a_claim_that_breaks_its_pods_pin_is_not_prepared(lab):
    await lab.apply(through_dra())
    with pytest.raises(RefusalError, match="WrongDevice: the pod got SIM-0"):
        await running(lab, "job", ("card", "SIM-0"), annotations={names.USE_ANNOTATION: "SIM-1"})
    assert lab.shown("job") == ("SIM-0", "Degraded", "WrongDevice")
    assert not list(lab.settings.cdi_dir.glob("*"))


async def test_an_exclusive_pod_with_a_claim_of_its_own_keeps_others_off(lab):
    await lab.apply(through_dra(cards(count=2), allowExclusive=True))
    await running(lab, "alone", ("card", "SIM-0", share("x")), annotations={names.EXCLUSIVE_ANNOTATION: "true"})
    assert lab.published() == ALL[1:]
    with pytest.raises(RefusalError, match="SIM-0 has another holder"):
        await running(lab, "late", ("card", "SIM-0", share("y")))


async def test_a_device_stays_with_a_force_deleted_pod_until_the_kubelet_gives_it_back(lab):
    await lab.apply(through_dra())
    claim, _ = await running(lab, "first", ("card", "SIM-0"))
    lab.delete("first")
    await lab.restart()
    lab.schedule("second", second := lab.claim("second", ("card", "SIM-0")))
    with pytest.raises(RefusalError, match="HandOver"):
        await lab.prepare(second)
    lab.schedule("monitor", monitor := lab.claim("monitor", ("card", "SIM-0", {"adminAccess": True})))
    await lab.prepare(monitor)
    assert [(access.pod, access.devices) for access in lab.status().admin_access] == [("monitor", ["SIM-0"])]
    assert "monitor" not in lab.bindings()

    lab.agent.dra.unprepare(claim.uid)
    await lab.prepare(second)
    assert lab.shown("second") == ("SIM-0", "Bound", None)


@pytest.mark.parametrize(
    ("resource", "half"),
    [
        (through_dra(cards(count=2)), {"part": dra.FULL_SHARE // 2}),
        (through_dra(cards(attributes={"memoryMiB": 2048}), shareMemory=True), {"memory": "1Gi"}),
    ],
    ids=["count", "memory"],
)
async def test_a_share_too_many_waits_and_says_so_until_a_holder_leaves(lab, resource, half):
    await lab.apply(resource)
    first, _ = await running(lab, "first", ("card", "SIM-0", share("x", **half)))
    rivals = [lab.claim(name, ("card", "SIM-0", share(name, **half))) for name in ("second", "third")]
    for claim in rivals:
        lab.schedule(claim.name, claim)
    await lab.prepare(rivals[0])
    with pytest.raises(RefusalError, match="DeviceFull: SIM-0 has no room"):
        await lab.prepare(rivals[1])
    assert [lab.shown(name)[2] for name in ("first", "second", "third")] == [None, None, "DeviceFull"]

    lab.finish("first")
    assert lab.shown("third") == ("SIM-0", "Bound", None)
    with pytest.raises(RefusalError, match="HandOver"):
        await lab.prepare(rivals[1])
    lab.agent.dra.unprepare(first.uid)
    assert await lab.prepare(rivals[1])


async def test_of_two_claims_that_wait_for_one_device_only_one_is_prepared(lab, monkeypatch):
    await lab.apply(through_dra())
    first, _ = await running(lab, "first", ("card", "SIM-0"))
    lab.delete("first")
    monkeypatch.setattr(allocator, "_CLAIM_PATIENCE_SECONDS", 0.3)
    for claim in (rivals := [lab.claim(name, ("card", "SIM-0")) for name in ("a", "b")]):
        lab.schedule(claim.name, claim)
    waiting = asyncio.gather(
        *(lab.agent.dra.preparer.prepare(lab.allocator, it.uid) for it in rivals), return_exceptions=True
    )
    await asyncio.sleep(0)
    lab.agent.dra.unprepare(first.uid)
    lab.refresh()
    assert sorted(isinstance(outcome, RefusalError) for outcome in await waiting) == [False, True]


@pytest.mark.parametrize(("pin", "files"), [("SIM-1", ["/dev/sim1"]), ("SIM-0", None)])
async def test_a_claim_that_is_allocated_anew_while_it_is_prepared_gives_its_new_device_or_none(lab, pin, files):
    await lab.apply(through_dra())
    claim, answer = await running(lab, "first", ("card", "SIM-0"))
    lab.delete("first")
    lab.schedule("second", lab.claim(claim.name, ("card", "SIM-1")), annotations={names.USE_ANNOTATION: pin})
    lab.keep_specs()
    has_spec = any(lab.settings.cdi_dir.glob("*.json"))
    assert (list(started_with(lab, (answer, None))[1]) if has_spec else None) == files


async def test_a_prepared_claim_that_the_kubelet_has_forgotten_is_given_up(lab):
    await lab.apply(through_dra())
    await running(lab, "job", ("card", "SIM-0"))
    lab.delete("job")
    await lab.apply(cards())
    lab.keep_specs(clock=0)
    assert lab.offered() == ALL[1:]
    lab.keep_specs(clock=200)
    assert (lab.offered(), list(lab.settings.cdi_dir.glob("*"))) == (ALL, [])


@pytest.mark.parametrize(
    ("edit", "published", "plugged"),
    [
        (cards(), [], ALL[1:]),
        (through_dra(cards(id="card{number}")), ["SIM-0", "card1", "card2"], []),
        (through_dra(cards("example.com/other")), ALL[1:], []),
        (through_dra(cards(count=2)), ALL, []),
        (through_dra(cards(attributes={"memoryMiB": 8}), shareMemory=True), ALL[1:], []),
    ],
    ids=["via", "id", "resource", "count", "shareMemory"],
)
async def test_a_held_device_keeps_its_terms_over_an_edit_and_a_restart(lab, edit, published, plugged):
    await lab.apply(through_dra())
    claim, _ = await running(lab, "job", ("card", "SIM-0"))
    await lab.apply(edit)
    await lab.restart()
    assert (lab.published(), lab.offered(), lab.shown("job")) == (published, plugged, ("SIM-0", "Bound", None))
    assert lab.node.index.offers.by_name[claim.shares[0].device].max_holders == 1

    lab.agent.dra.unprepare(claim.uid)
    lab.finish("job")
    assert len(lab.published() + lab.offered()) == 3
    assert all(offer.resource.name == edit["name"] for offer in lab.node.index.offers.current)


async def test_a_claim_that_was_allocated_just_before_an_edit_still_gets_its_device(lab):
    await lab.apply(through_dra())
    await lab.apply(cards())
    lab.schedule("job", claim := lab.claim("claim", ("card", "SIM-0")))
    await lab.prepare(claim)
    assert (lab.shown("job"), lab.offered()) == (("SIM-0", "Bound", None), ALL[1:])


async def test_but_not_once_another_pod_has_it(lab):
    await lab.apply(through_dra())
    await lab.apply(cards())
    lab.admit("quick", CARD, ["SIM-0"])
    with pytest.raises(RefusalError, match="ClaimNotServed"):
        await running(lab, "job", ("card", "SIM-0"))
    assert "default/job cannot start" in problems(lab)["ClaimNotServed"]
    assert "job" not in lab.bindings()


async def test_a_restarting_container_follows_its_device_and_never_gets_the_one_that_took_its_path(lab):
    ours = "usb-10c4-ea60-A"
    lab.machine.plug("1-1", serial="A")
    await lab.apply(through_dra(sticks()))
    _, answer = await running(lab, "job", ("stick", ours), resource=STICK)
    lab.machine.unplug("1-1")
    lab.machine.plug("1-2", serial="B")
    await lab.rescan()
    lab.keep_specs()
    assert not list(lab.settings.cdi_dir.glob("*.json"))

    lab.machine.plug("1-3", serial="A", interfaces=[["ttyUSB1"]])
    await lab.rescan()
    lab.keep_specs()
    assert [path for path in started_with(lab, (answer, None))[1] if "tty" in path] == ["/dev/ttyUSB1"]
    assert lab.shown("job") == (ours, "Degraded", "DeviceMoved")
    lab.set_status("job", containerStatuses=[{"name": "main", "containerID": "containerd://2"}])
    assert lab.shown("job") == (ours, "Bound", None)


@pytest.mark.parametrize("agent_was_down", [False, True])
async def test_an_emptied_directory_is_filled_again(lab, agent_was_down):
    await lab.apply(through_dra())
    claim, answer = await running(lab, "job", ("card", "SIM-1"))
    before = started_with(lab, (answer, None))
    shutil.rmtree(lab.settings.cdi_dir)
    if agent_was_down:
        await lab.restart()
        lab.schedule("job", claim, late=True, phase="Running")
    lab.keep_specs()
    assert started_with(lab, (answer, None)) == before


async def test_a_device_is_kept_for_the_first_pod_that_has_reserved_it_until_that_has_it(lab):
    def taints():
        [devices] = slices.build_devices_by_slice(lab.node.pool, NAME, on_1_34=True).values()
        return [[taint["value"] for taint in device.get("taints", ())] for device in devices]

    await lab.apply(through_dra(topology={"islands": [[0], [1, 2]], "sizes": [1]}))
    assert [entry.island for entry in lab.node.pool] == [0, 1, 1]
    kept = [{"podUID": uid(name), "container": "main", "resource": CARD, "ids": ["SIM-1"]} for name in ("a", "b")]
    lab.put_inventory(reservations=kept)
    lab.refresh()
    assert taints() == [[], [uid("a")], []]
    await running(lab, "a", ("card", "SIM-1"))
    assert taints() == [[], [uid("b")], []]


@pytest.mark.parametrize(
    ("count", "until", "container", "next_holder"),
    [(1, None, "", "a"), (1, None, "main", "b"), (2, None, "", "b"), (2, "2026-01-01T00:00:00Z", "", "a")],
)
async def test_a_workloads_device_stays_tainted_for_it_unless_it_is_shared_or_reserved(
    lab, count, until, container, next_holder
):
    await lab.apply(through_dra(cards(count=count)))
    await running(lab, "a", ("card", "SIM-1"))
    device = {"resource": CARD, "ids": ["SIM-1"]}
    keep = {"namespace": "default", "workload": "StatefulSet/a", "pod": "a", "podUID": uid("a"), "until": until}
    lab.put_inventory(kept=[keep | device], reservations=[{"podUID": uid("b"), "container": container} | device])
    lab.refresh()
    assert [entry.reserved_for for entry in lab.node.pool] == [None, uid(next_holder), None]


@pytest.mark.parametrize(
    ("count", "on_1_34", "sizes"), [(1, True, [32, 33]), (2, False, [32, 33]), (2, True, [53, 54, 54])]
)
async def test_a_pool_is_cut_into_slices_that_may_have_taints_and_suit_the_scheduler(lab, count, on_1_34, sizes):
    lab.machine.touch(*(f"/dev/sim{number}" for number in range(65)))
    await lab.apply(through_dra(cards(count=count)))
    cut = slices.build_devices_by_slice(lab.node.pool, "n" * 253, on_1_34=on_1_34).values()
    assert list(map(len, cut)) == sizes
    assert len({device["name"] for devices in cut for device in devices}) == sum(sizes)


@pytest.mark.parametrize(
    ("support", "reason", "words", "capacity"),
    [
        (DraSupport(api=False), "DRAUnavailable", "Kubernetes 1.34", 0),
        (DraSupport(classes={}), "DeviceClassMissing", "card.example.com", 6),
        (DraSupport(classes={CLASS: ClassFacts()}), "FeatureGateOff", "turn on DRAExtendedResource", 6),
        (DraSupport(classes={CLASS: ClassFacts(is_foreign=True)}), "DeviceClassMissing", f"{CLASS}.devledger.io", 6),
        (
            DraSupport(classes={CLASS: ClassFacts(CARD, is_foreign=True), f"{CLASS}.devledger.io": ClassFacts(CARD)}),
            "DeviceClassConflict",
            f"since {CLASS} has that extendedResourceName too",
            6,
        ),
        (DraSupport(gates_off={"DRAConsumableCapacity"}), "FeatureGateOff", "turn on DRAConsumableCapacity", 3),
        (DraSupport(gates_off={"DRADeviceTaints"}), "FeatureGateOff", "turn on DRADeviceTaints", 6),
    ],
)
async def test_what_the_cluster_lacks_is_named(lab, support, reason, words, capacity):
    await lab.apply(through_dra(cards(count=2)))
    lab.observers.set_driver_state(DraDriverState(support=support), None)
    lab.refresh()
    [problem] = lab.status().problems
    assert (problem.reason, problem.field, words in problem.message) == (reason, "resources[0].via", True)
    assert lab.status().resources[0].capacity == capacity


@pytest.mark.parametrize(
    ("version", "remembered", "reasons", "removed"),
    [
        ("v1.34.3", True, ["PluginRemembered"], []),
        ("v1.34.3", False, ["StaleAllocatable"], [CARD]),
        ("v1.35.0", False, [], []),
    ],
)
async def test_what_a_node_of_1_34_lists_from_before_dra_is_removed_once_the_kubelet_forgets_it(
    lab, version, remembered, reasons, removed
):
    await lab.apply(through_dra())
    node = {"metadata": {"name": NAME}, "status": {"capacity": {CARD: 0}, "nodeInfo": {"kubeletVersion": version}}}
    lab.observers.nodes.put(NAME, node)
    lab.observers.set_driver_state(DraDriverState(support=DraSupport(classes={CLASS: ClassFacts(CARD)})), None)
    lab.registered = {CARD: []} if remembered else {}
    lab.refresh()
    assert (list(problems(lab)), find_stale_allocatable(lab.status(), Node.model_validate(node))) == (reasons, removed)


async def test_what_a_device_lacks_or_has_too_much_of_is_named(lab):
    await lab.apply(through_dra(cards(attributes={f"a{number:02}": 1 for number in range(27)}), shareMemory=True))
    assert "SIM-0" in problems(lab)["NoMemoryToShare"]
    assert "a26" in problems(lab)["AttributesNotPublished"]


async def test_a_state_without_dra_says_nothing_of_it(lab):
    await lab.apply(cards())
    lab.admit("job", CARD, ["SIM-0"])
    await lab.restart()
    assert not any(word in (lab.settings.state_dir / "state.json").read_text() for word in ('"via"', "shareMemory"))
    assert not lab.settings.cdi_dir.exists()
