"""Looking inside containers, whose roots here are folders with real device nodes in a /proc of plain files."""

import hashlib
import os
import shutil
import stat

import pytest

from tests.support.proc import FakeProc
from tests.unit.agent.lab import CARD, Lab, cards

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make device nodes")

NULL = {"/dev/null": (1, 3)}
SIM_0 = {"/dev/sim0": (120, 0)}
MISSING = "Degraded", "DeviceNotInContainer", False
VERIFIED = "Bound", None, True
UNVERIFIED = "Bound", None, None


def make_nodes(root, nodes, kind=stat.S_IFCHR):
    for path, number in nodes.items():
        file = root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        os.mknod(file, kind, os.makedev(*number))


class InspectedLab(Lab):
    def __init__(self, directory):
        super().__init__(directory)
        self.proc = FakeProc(self.machine.at("/proc"))
        self.runs = 0
        make_nodes(self.machine.root, NULL | SIM_0 | {"/dev/sim1": (120, 1)})

    def start_container(self, pod, nodes, *, command="sh", is_running=True, **status):
        """Returns the container's root. Each run has the same PID, as if that were reused."""
        self.runs += 1
        container_id = hashlib.sha256(str(self.runs).encode()).hexdigest()
        root = self.proc.start(100, command, f"/k8s.io/{container_id}", start_ticks=self.runs) / "root"
        make_nodes(root, nodes)
        state = {"running": {"startedAt": "2026-01-01T00:00:00Z"}} if is_running else {"waiting": {}}
        status |= {"name": "main", "containerID": f"containerd://{container_id}", "state": state}
        self.set_status(pod, phase="Running", containerStatuses=[status])
        return root

    async def inspect(self, pod="train"):
        await self.observers.containers.inspect(repeat=True)
        self.observers.containers.deliver()
        self.refresh()
        return self.verdict(pod)

    def verdict(self, pod="train"):
        binding = self.bindings()[pod]
        return binding.phase, binding.reason, binding.verified


@pytest.fixture
async def lab(tmp_path):
    lab = InspectedLab(tmp_path)
    await lab.start()
    yield lab
    await lab.stop()


async def serve_to_pod(lab, **pod):
    await lab.apply(cards())
    lab.admit("train", CARD, ["SIM-0"], **pod)


async def test_a_container_is_judged_by_the_numbers_of_its_nodes(lab):
    await serve_to_pod(lab)
    cases = {
        "in its place": (NULL | SIM_0, {}, VERIFIED),
        "absent": (NULL, {}, MISSING),
        "under another name": (NULL | {"/dev/cards/first": (120, 0)}, {}, VERIFIED),
        "another device under its name": (NULL | {"/dev/sim0": (120, 1)}, {}, MISSING),
        "a root that no runtime has set up": ({"/dev/tty": (5, 0)}, {}, UNVERIFIED),
        "gVisor's process": (NULL, {"command": "exe"}, UNVERIFIED),
        "Kata's process": (NULL, {"command": "containerd-shim"}, UNVERIFIED),
        "a container that is still being set up": (NULL, {"is_running": False}, UNVERIFIED),
    }
    for name, (nodes, options, expected) in cases.items():
        lab.start_container("train", nodes, **options)
        assert await lab.inspect() == expected, name


async def test_neither_a_block_device_nor_a_link_to_the_hosts_node_passes_for_the_device(lab):
    await serve_to_pod(lab)
    root = lab.start_container("train", NULL)
    make_nodes(root, {"/dev/disk": (120, 0)}, stat.S_IFBLK)
    (root / "dev/sim0").symlink_to(lab.machine.at("/dev/sim0"))
    (root / "dev/host").symlink_to(lab.machine.at("/dev"))
    assert await lab.inspect() == MISSING


async def test_a_process_that_sees_the_hosts_dev_proves_nothing(lab):
    await serve_to_pod(lab)
    root = lab.start_container("train", {})
    root.symlink_to(lab.machine.root)
    assert await lab.inspect() == UNVERIFIED


async def test_a_pod_of_a_sandboxed_runtime_class_is_not_inspected(lab):
    await serve_to_pod(lab, spec={"runtimeClassName": "kata-qemu"})
    lab.start_container("train", NULL)
    assert await lab.inspect() == UNVERIFIED


async def test_a_verdict_outlasts_its_process_and_a_restart_of_the_agent_until_a_new_run_is_seen(lab):
    await serve_to_pod(lab)
    root = lab.start_container("train", NULL)
    assert await lab.inspect() == MISSING
    before = lab.bindings()["train"]

    shutil.rmtree(root)  # The process is exiting.
    assert await lab.inspect() == MISSING
    lab.proc.start(100, "cron", "/system.slice/cron.service", start_ticks=50)
    await lab.restart()
    await lab.inspect()
    assert lab.bindings()["train"] == before

    lab.start_container("train", NULL | SIM_0)
    assert await lab.inspect() == VERIFIED


async def test_an_agent_that_may_no_longer_look_withdraws_its_verdicts(lab):
    await serve_to_pod(lab)
    lab.start_container("train", NULL)
    assert await lab.inspect() == MISSING
    lab.settings = lab.settings.model_copy(update={"proc_dir": ""})
    await lab.restart()
    assert lab.verdict() == UNVERIFIED


async def test_what_an_init_container_lacked_counts_only_until_it_has_finished(lab):
    await serve_to_pod(lab)
    spec = lab.pods["train"]["spec"]
    spec["initContainers"], spec["containers"] = spec["containers"], [{"name": "later"}]
    lab.start_container("train", NULL)
    (status,) = lab.pods["train"]["status"]["containerStatuses"]
    lab.set_status("train", phase="Pending", initContainerStatuses=[status], containerStatuses=[])
    assert await lab.inspect() == MISSING
    lab.set_status("train", phase="Running", initContainerStatuses=[status | {"state": {"terminated": {}}}])
    assert lab.verdict() == UNVERIFIED


async def test_a_device_that_is_back_under_another_number_is_moved_and_no_longer_verified(lab):
    await serve_to_pod(lab)
    lab.start_container("train", NULL | SIM_0)
    assert await lab.inspect() == VERIFIED
    lab.machine.at("/dev/sim0").unlink()
    make_nodes(lab.machine.root, {"/dev/sim0": (120, 50)})
    await lab.apply(cards(model="rescanned"))
    assert await lab.inspect() == ("Degraded", "DeviceMoved", None)
    assert lab.status().assignments[0].other_reasons == []


@pytest.mark.parametrize(
    ("given", "nodes", "expected"),
    [(["/dev/sim0"], SIM_0, VERIFIED), (["/dev/sim0", "/dev/sim1"], SIM_0, MISSING), ([], {}, UNVERIFIED)],
    ids=["all of its files", "only some", "a function without a file"],
)
async def test_an_opaque_device_is_checked_against_its_plugins_answer(lab, given, nodes, expected):
    lab.register("vendor.io/thing", ["a"])
    lab.admit("train", "vendor.io/thing", ["a"], paths=given)
    lab.start_container("train", NULL | nodes)
    assert await lab.inspect() == expected


@pytest.mark.parametrize(
    ("exit_code", "expected"),
    [(1, ("Failed: DeviceNotInContainer", "Cluster", False)), (0, ("Succeeded", "Workload", False))],
)
async def test_a_crash_without_the_files_is_the_clusters_fault(lab, exit_code, expected):
    await serve_to_pod(lab)
    lab.start_container("train", NULL)
    await lab.inspect()
    ended = {"name": "main", "state": {"terminated": {"exitCode": exit_code}}}
    lab.set_status("train", phase="Failed" if exit_code else "Succeeded", containerStatuses=[ended])
    binding = lab.bindings()["train"]
    assert (binding.outcome, binding.ended_by, binding.failed) == expected
    assert (binding.reason, binding.exit_code) == ("DeviceNotInContainer", exit_code)
    assert (lab.rows()["SIM-0"].health, lab.status().resources[0].last_run_failed) == ("Healthy", [])
