import hashlib
import json

import pytest

from devledger.agent import metrics
from devledger.api import limits
from devledger.kubelet import checkpoint
from devledger.ledger import report
from tests.support.nvml import uuid
from tests.unit.agent.lab import CARD, ago, cards, pod_json, uid
from tests.unit.kubelet.checkpoints import entry

GPU = "nvidia.com/gpu"
OTHER = "vendor.example/fpga"
OBJECT_BYTES = 1.5 * 2**20


def reported(resource, ids, container="main", **status):
    """A container's status under the ResourceHealthStatus gate."""
    resources = [{"name": resource, "resources": [{"resourceID": each, "health": "Healthy"} for each in ids]}]
    return {"name": container, "allocatedResourcesStatus": resources, **status}


def ended_pod(name, resource, ids_by_container, seconds_ago=100):
    state = {"terminated": {"exitCode": 0, "finishedAt": ago(seconds_ago)}}
    statuses = [reported(resource, ids, container, state=state) for container, ids in ids_by_container.items()]
    wants = {container: {resource: len(ids)} for container, ids in ids_by_container.items()}
    return pod_json(name, wants, phase="Succeeded", age=seconds_ago + 10, containerStatuses=statuses)


def size(status):
    return len(json.dumps(status.to_json(), separators=(",", ":")))


async def test_a_finished_job_is_released_and_the_next_pod_is_the_one_holder(lab):
    await lab.apply(cards())
    lab.admit("first", CARD, ["SIM-1"])
    lab.finish("first")
    lab.admit("second", CARD, ["SIM-1"])
    assert (lab.shown("first"), lab.shown("second")) == (("SIM-1", "Released", None), ("SIM-1", "Bound", None))
    status = lab.status()
    assert (status.summary.in_use, status.resources[0].allocated, status.resources[0].capacity) == (1, 1, 3)


async def test_a_pod_that_came_and_went_between_two_refreshes_learns_what_it_had(lab):
    await lab.apply(cards(count=2))
    lab.entries.append(entry(uid("brief"), CARD, ["SIM-2::1"]))
    lab.put(pod_json("brief", {"main": {CARD: 1}}))
    lab.delete("brief")
    assert lab.shown("brief") == ("SIM-2", "Released", None)


async def test_an_entry_that_leaves_the_checkpoint_before_its_pod_is_known_still_counts(lab):
    lab.entries = [entry(uid("brief"), OTHER, ["0000:03:02.3"])]
    lab.refresh()
    lab.entries = []
    lab.refresh()
    lab.put(pod_json("brief", {"main": {OTHER: 1}}, phase="Succeeded"))
    lab.refresh()
    assert lab.shown("brief") == ("0000:03:02.3", "Released", None)


@pytest.mark.parametrize(("content", "state"), [(None, "Absent"), (b'{"Data": {}}', "Failed")])
async def test_a_missing_or_unreadable_checkpoint_releases_nothing(lab, content, state):
    lab.admit("job", OTHER, ["one"])
    path = lab.settings.device_plugin_dir / checkpoint.FILE_NAME
    path.write_bytes(content) if content else path.unlink()
    lab.agent.loop.catch_up()
    assert lab.shown("job") == ("one", "Bound", None)
    assert {source.name: source.state for source in lab.status().sources}["checkpoint"] == state


async def test_a_static_pod_is_known_through_its_mirror(lab):
    digest = "5f4dcc3b5aa765d61d8327deb882cf99"
    lab.entries.append(entry(digest, OTHER, ["one"]))
    lab.put(pod_json("static", {"main": {OTHER: 1}}, {"kubernetes.io/config.mirror": digest}))
    lab.refresh()
    assert lab.shown("static") == ("one", "Bound", None)


@pytest.mark.parametrize("api_first", [True, False], ids=["API server first", "disk first"])
async def test_a_restart_changes_nothing_in_the_status(lab, api_first):
    await lab.apply(cards(count=2), ignore=["SIM-2"])
    lab.register(OTHER, ["one", "two", "three"])
    lab.admit("done", CARD, ["SIM-0::0"])
    lab.finish("done")
    lab.admit("served", CARD, ["SIM-1::1"], annotations={"devledger.io/use": "SIM-1"})
    lab.admit("foreign", OTHER, ["one"])
    lab.register(OTHER, ["one", "two"], capacity=3)
    before = lab.status().to_json()
    assert lab.rows()["three"].reason == "PluginUnhealthy"
    await lab.restart(api=api_first)
    assert lab.offered() == ["SIM-0::0", "SIM-0::1", "SIM-1::0", "SIM-1::1"]
    await lab.connect()
    assert lab.status().to_json() | {"observedGeneration": 0} == before | {"observedGeneration": 0}


async def test_an_inventory_that_is_made_again_gets_a_fingerprint(lab):
    await lab.apply(cards())
    before = lab.status().fingerprint
    lab.inventory = {"uid": "made again", "status": {}}
    await lab.rescan()
    assert (lab.status().fingerprint, lab.status().changes) == (before, [])


async def test_a_change_made_while_the_agent_was_down_is_logged_once(lab):
    await lab.apply(cards())
    lab.put_inventory(**lab.status().to_json(), handledSequence=7)
    await lab.stop()
    lab.machine.at("/dev/sim2").unlink()
    for _ in range(2):
        await lab.restart()
        lab.put_inventory(**lab.status().to_json())
        changes = [(each.sequence, each.type, each.device) for each in lab.status().changes]
        assert changes == [(8, "DeviceRemoved", "SIM-2")]


async def test_the_change_log_keeps_every_unhandled_entry_and_then_the_newest(lab):
    await lab.apply(cards())
    lab.status()
    lab.machine.touch(*(f"/dev/sim{number}" for number in range(10, 35)))
    await lab.rescan()
    assert [change.sequence for change in lab.status().changes] == list(range(1, 26))
    lab.put_inventory(handledSequence=25)
    assert [change.sequence for change in lab.status().changes] == list(range(26 - limits.CHANGES, 26))


async def test_time_slices_of_one_gpu_are_two_bindings_and_no_conflict(lab):
    lab.register(GPU, [f"{uuid(0)}::0", f"{uuid(0)}::1"])
    lab.admit("one", GPU, [f"{uuid(0)}::0"])
    lab.admit("two", GPU, [f"{uuid(0)}::1"])
    assert lab.shown("one") == lab.shown("two") == (uuid(0), "Bound", None)
    assert [(row.id, row.replicas) for row in lab.status().devices] == [(uuid(0), 2)]
    assert [problem.reason for problem in lab.status().problems] == ["NvmlNotFound"]


@pytest.mark.parametrize(("named", "shown"), [(1, uuid(1)), (7, "unknown")], ids=["a GPU of this node", "another"])
async def test_hamis_annotation_overrules_its_placeholder_only_for_a_known_gpu(lab, named, shown):
    lab.register(GPU, [f"{uuid(gpu)}-{replica}" for gpu in range(2) for replica in range(3)])
    annotations = {"hami.io/vgpu-devices-allocated": f"{uuid(named)},NVIDIA,3000,30:;"}
    lab.admit("llm", GPU, [f"{uuid(0)}-2"], annotations=annotations)
    assert [(each.id, each.kubelet_id) for each in lab.bindings()["llm"].devices] == [(shown, f"{uuid(0)}-2")]
    await lab.restart(api=False)
    assert lab.shown("llm") == (shown, "Bound", None)


async def test_another_plugins_hash_names_the_stick_that_is_plugged_in_now(lab):
    digest = hashlib.sha1(b"0/dev/ttyUSB0").hexdigest()
    for serial in "AB":
        lab.machine.plug("1-1", serial=serial)
        await lab.rescan()
        lab.register(OTHER, [digest])
        lab.admit(serial, OTHER, [digest], paths=["/dev/ttyUSB0"])
        assert lab.shown(serial) == (f"usb-10c4-ea60-{serial}", "Bound", None)
        lab.finish(serial)
        lab.machine.unplug("1-1")
        await lab.rescan()


async def test_a_device_that_its_plugin_withdraws_degrades_its_holder_but_a_plugins_restart_does_not(lab):
    lab.register(OTHER, ["one", "two"])
    lab.admit("job", OTHER, ["one"])
    lab.register(OTHER, [], capacity=2)
    assert lab.shown("job") == ("one", "Bound", None)
    lab.register(OTHER, ["two"], capacity=2)
    assert lab.shown("job") == ("one", "Degraded", "DeviceUnhealthy")


async def test_ignoring_another_plugins_device_says_that_pods_can_still_get_it(lab):
    lab.register(OTHER, ["one"])
    await lab.apply(ignore=["one"])
    assert [problem.reason for problem in lab.status().problems] == ["IgnoredButOffered"]


async def test_a_job_that_ended_while_the_agent_was_down_is_no_rival_of_the_next_holder(lab):
    lab.register(OTHER, ["one"])
    await lab.stop()
    lab.pods["earlier"] = ended_pod("earlier", OTHER, {"main": ["one"]})
    exclusive = {"devledger.io/exclusive": "true"}
    lab.pods["later"] = pod_json("later", {"main": {OTHER: 1}}, exclusive, "Running", age=60)
    lab.entries = [entry(uid("later"), OTHER, ["one"])]
    await lab.start()
    assert lab.shown("later") == ("one", "Bound", None)
    assert [each.reason for each in lab.status().assignments] == [None, None]


async def test_a_node_past_the_device_limit_still_reports_its_assignments(lab):
    ids = [f"{uuid(number)}::0" for number in range(limits.DEVICES_PER_NODE + 1)]
    lab.register(OTHER, ids)
    lab.admit("job", OTHER, ids[-1:])
    status = lab.status()
    assert len(status.devices) == limits.DEVICES_PER_NODE
    assert [problem.reason for problem in status.problems] == ["TooManyDevices"]
    assert lab.shown("job") == (uuid(limits.DEVICES_PER_NODE), "Bound", None)


async def test_a_glob_past_the_limit_leaves_the_last_good_resource_serving(lab):
    await lab.apply(cards())
    lab.admit("job", CARD, ["SIM-1"])
    lab.machine.touch(*(f"/dev/many{number}" for number in range(limits.GLOB_MATCHES + 1)))
    await lab.apply(cards(path="/dev/many*"))
    assert [problem.reason for problem in lab.status().problems] == ["TooManyDevices"]
    assert (lab.offered(), lab.shown("job")) == (["SIM-0", "SIM-1", "SIM-2"], ("SIM-1", "Bound", None))


async def test_a_full_node_with_many_ended_pods_fits_in_one_object(lab):
    lab.machine.touch(*(f"/dev/sim{number}" for number in range(8)))
    await lab.apply(cards(count=110, id="GPU-0000000{number}-1111-2222-3333-444455556666", model="H100 80GB HBM3"))
    for number in range(220):
        lab.put(ended_pod(f"ended-{number:057}", CARD, {"main": [f"{uuid(n)}::0" for n in range(8)]}, 1000 - number))
    for number in range(110):
        name = f"live-{number:058}"
        lab.put(pod_json(name, {"main": {CARD: 8}}))
        lab.entries.append(entry(uid(name), CARD, [f"{uuid(n)}::{number}" for n in range(8)]))
    lab.refresh()
    status = lab.status()
    ended = [each.pod for each in status.assignments if each.ended_at]
    assert ended == [f"ended-{number:057}" for number in range(20, 220)]
    assert len(status.assignments) - len(ended) == 110
    assert size(status) < OBJECT_BYTES


async def test_a_pod_with_one_id_for_each_mebibyte_leaves_the_status_writable(lab):
    lab.admit("small", OTHER, ["one"])
    lab.admit("large", "vendor.example/memory", [f"{uuid(0)}-_-{number}" for number in range(12_000)])
    assert size(lab.status()) < OBJECT_BYTES
    assert lab.bindings().keys() == {"small", "large"}


async def test_the_limit_on_ended_assignments_never_shows_half_a_pod(lab):
    lab.put(ended_pod("pair", OTHER, {"left": ["one"], "right": ["two"]}, 1000))
    lab.refresh()
    assert lab.shown("pair") == ("one,two", "Released", None)
    for number in range(limits.ENDED_ASSIGNMENTS - 1):
        lab.put(ended_pod(f"job-{number}", OTHER, {"main": ["three"]}))
    lab.refresh()
    assert lab.bindings().keys() == {f"job-{number}" for number in range(limits.ENDED_ASSIGNMENTS - 1)}


async def test_metrics_join_a_holder_to_its_gpus_uuid(lab):
    lab.register(GPU, [f"MIG-{uuid(0)}/7/0"])
    lab.admit("llm", GPU, [f"MIG-{uuid(0)}/7/0"])
    samples = {each.name: each for family in metrics.collect(lab.node, {}) for each in family.samples}
    labels = samples["devledger_binding_info"].labels
    assert (labels["pod"], labels["UUID"]) == ("llm", uuid(0))
    assert samples["devledger_device_holders"].value == 1
    assert [each.served_by for each in report.list_resource_statuses(lab.node)] == ["Other"]
