"""Which pod a process belongs to, given the pods as the watch delivers them."""

import pytest

from devledger.agent.observers.all_pods import MIRROR_ANNOTATION, AllPods
from devledger.api.status import Device
from devledger.devices.device import HostDevice
from devledger.devices.use import DeviceProcess
from devledger.ledger.attribution import Attributor, Origin
from devledger.ledger.observations import NodePods

CARD = HostDevice(Device(id="SIM-0", source="paths", health="Healthy"), "path:/dev/sim0")
STATIC_UID = "0123456789abcdef0123456789abcdef"


def pod(name, uid=None, annotations=None, **status):
    metadata = {"name": name, "uid": uid or f"uid-{name}", "annotations": annotations}
    return {"metadata": metadata, "status": {"phase": "Running", **status}}


def ran(container_id, name="main"):
    return [{"name": name, "containerID": f"containerd://{container_id}"}]


def watch(*versions):
    all_pods = AllPods()
    for version in versions:
        all_pods.put(version["metadata"]["name"], version)
    return all_pods


def attribute(all_pods, pod_uid=None, container_id=None, current=True):
    pods = NodePods(listed=True, current=current, directory=all_pods.directory)
    found = Attributor([], pods).attribute(DeviceProcess(7, 1, "python", pod_uid, container_id), CARD)
    return found.origin, found.pod_uid, found.container


PODS = [
    pod("web", containerStatuses=ran("first-run")),
    pod("web", containerStatuses=ran("second-run"), ephemeralContainerStatuses=ran("debugger", "debug")),
    pod("done", containerStatuses=ran("finished")),
    pod("done", phase="Failed"),
    pod("db-0", "uid-old", containerStatuses=ran("old")),
    pod("db-0", "uid-new"),
    pod("static", annotations={MIRROR_ANNOTATION: STATIC_UID}),
    pod("forger", annotations={MIRROR_ANNOTATION: "uid-web"}),
]


@pytest.mark.parametrize(
    ("pod_uid", "container_id", "expected"),
    [
        (None, None, (Origin.HOST, None, None)),
        (None, "of-docker", (Origin.HOST, None, None)),
        ("uid-web", "not-reported-yet", (Origin.OTHER_POD, "uid-web", None)),
        (None, "second-run", (Origin.OTHER_POD, "uid-web", "main")),
        (None, "first-run", (Origin.OTHER_POD, "uid-web", "main")),
        (None, "debugger", (Origin.OTHER_POD, "uid-web", "debug")),
        (None, "finished", (Origin.ENDED_POD, "uid-done", "main")),
        ("uid-old", "old", (Origin.ENDED_POD, "uid-old", "main")),
        ("uid-never-seen", None, (Origin.ENDED_POD, "uid-never-seen", None)),
        (STATIC_UID, None, (Origin.OTHER_POD, "uid-static", None)),
        ("f" * 32, None, (Origin.HOST, None, None)),
        ("uid-forger", None, (Origin.OTHER_POD, "uid-forger", None)),
    ],
)
def test_a_process_is_attributed_by_its_pods_uid_or_its_containers_id(pod_uid, container_id, expected):
    assert attribute(watch(*PODS), pod_uid, container_id) == expected


def test_without_a_watch_on_pods_only_the_hosts_processes_are_attributed():
    all_pods = watch(*PODS)
    assert attribute(all_pods, "uid-web", current=False)[0] is Origin.UNKNOWN
    assert attribute(all_pods, current=False)[0] is Origin.HOST


def test_only_the_last_deleted_pods_are_remembered():
    all_pods = watch(*(pod(f"job-{number}") for number in range(300)))
    for key in list(all_pods.by_key):
        all_pods.drop(key)
    remembered = [number for number in range(300) if all_pods.directory.find(f"uid-job-{number}", None)]
    assert remembered == list(range(44, 300))


def test_an_update_that_changes_none_of_the_kept_facts_leaves_the_directory_as_it_is():
    all_pods = watch(pod("web"))
    directory = all_pods.directory
    all_pods.put("web", pod("web", annotations={"note": "edited"}, podIP="10.0.0.1"))
    assert all_pods.directory is directory
