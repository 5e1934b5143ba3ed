"""What the agent writes down for the history and for handlers."""

from tests.unit.agent.lab import CARD, ago, cards

FAILED = [{"name": "main", "state": {"terminated": {"exitCode": 3}}}]


def with_metadata(lab, name, **metadata):
    return lab.pods[name] | {"metadata": lab.pods[name]["metadata"] | metadata}


async def test_a_hold_keeps_its_pods_labels_creation_and_exit_code_through_a_restart(lab):
    await lab.apply(cards())
    lab.admit("job", CARD, ["SIM-1"])
    lab.put(with_metadata(lab, "job", labels={"app": "train", "other": "x"}, creationTimestamp=(made := ago(60))))
    lab.refresh()
    assert lab.status().assignments[0].labels == {"app": "train"}
    lab.set_status("job", phase="Failed", containerStatuses=FAILED)
    lab.delete("job")
    await lab.restart()
    shown = lab.status().assignments[0].to_json()
    assert (shown["labels"], shown["podCreatedAt"], shown["exitCode"]) == ({"app": "train"}, made, 3)


async def test_a_pod_that_fails_and_is_deleted_within_one_step_has_failed(lab):
    await lab.apply(cards())
    lab.admit("job", CARD, ["SIM-1"])
    lab.put(lab.pods["job"] | {"status": {"phase": "Failed", "containerStatuses": FAILED}})
    lab.put(with_metadata(lab, "job", deletionTimestamp=ago(0)))
    lab.delete("job")
    assert lab.bindings()["job"].outcome == "Failed: Error, exit code 3"


async def test_a_share_of_memory_comes_with_the_whole(lab):
    await lab.apply(cards(attributes={"memoryMiB": 1000}) | {"via": "DRA", "shareMemory": True})
    lab.schedule("job", lab.claim("part", ("card", "SIM-1", {"shareID": "a", "consumedCapacity": {"memory": "250Mi"}})))
    (held,) = lab.status().assignments[0].devices
    assert (held.memory_mib, held.device_memory_mib) == (250, 1000)


async def test_a_change_names_the_model_and_the_pods_that_held_the_device(lab):
    await lab.apply(cards(count=2, model="Simulated"))
    for name, replica in (("one", "SIM-1::0"), ("two", "SIM-1::1"), ("bystander", "SIM-2::0")):
        lab.admit(name, CARD, [replica])
    lab.register("vendor.example/fpga", ["SIM-1"])
    lab.admit("namesake", "vendor.example/fpga", ["SIM-1"])
    lab.status()
    lab.machine.at("/dev/sim1").unlink()
    await lab.rescan()
    change = lab.status().changes[-1]
    assert (change.device, change.model, change.holders) == ("SIM-1", "Simulated", ["default/one", "default/two"])


async def test_the_status_names_the_version_of_each_profile_that_applies(lab):
    for name, selector in (("all", {}), ("others", {"rack": "7"})):
        metadata = {"name": name, "uid": name, "generation": 4}
        lab.observers.profiles.put(name, {"metadata": metadata, "spec": {"nodeSelector": selector}})
    await lab.rescan()
    await lab.restart(api=False)
    assert lab.status().profile_versions == {"all": "all/4"}
