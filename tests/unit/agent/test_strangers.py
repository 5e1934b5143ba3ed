"""The agent with readings that the test makes up: who counts as a stranger, and what is written about one."""

import time
from dataclasses import replace
from datetime import timedelta

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from pydantic import ValidationError

from devledger.agent import metrics
from devledger.agent.observers.node import Observers
from devledger.agent.settings import AgentSettings
from devledger.api import limits
from devledger.api.model import now
from devledger.cluster.kinds import PODS
from devledger.controller.bindings import plan
from devledger.controller.bindings.digests import BindingDigest
from devledger.devices.use import Access, DeviceProcess, DeviceUse, Method, UseReading
from devledger.ledger.advance import advance
from devledger.ledger.observations import Moment
from devledger.runtime.probes import Probes, _PublicMetrics
from tests.support.nvml import Nvml, uuid
from tests.unit.agent.lab import CARD, NAME, cards, pod_json, uid
from tests.unit.agent.test_pci_and_drm import AMD, DIVIDED, WHOLE, plug_in
from tests.unit.agent.test_shares import GROUP, reserve, use

GPU = "nvidia.com/gpu"
PERIOD = 20
PRIVILEGED = {"privileged": True}


def in_pod(name, process="python", pid=100, **fields):
    return DeviceProcess(pid, 1, process, uid(name), **{"access": Access.CONTEXT, **fields})


def on_host(process="ModemManager", pid=200, **fields):
    return DeviceProcess(pid, 1, process, **fields)


class Readings:
    """Gives the lab's agent a reading for each call of `read`, 20 s after the last."""

    def __init__(self, lab):
        self.lab = lab
        self.latest = None
        self.method = Method.OPEN_FILES
        self._count = 0

    def read(self, processes_by_device, times=1, seconds=PERIOD):
        """A device that is not named has no process, and one with None cannot be read."""
        for _ in range(times):
            self._count += 1
            devices = {}
            for device in self.lab.node.index.rows.present:
                processes = processes_by_device.get(device.row.id, ())
                devices[device.hardware] = DeviceUse(self.method, None if processes is None else tuple(processes))
            clock = (self.latest.clock if self.latest else time.monotonic()) + seconds
            self.latest = UseReading(self._count, now(), clock, devices)
            self.lab.refresh()
            self.lab.status()
        return self.listed()

    def listed(self):
        return [(use.device, use.kind, use.pod or use.process) for use in self.lab.status().unheld_uses]

    def changes(self):
        return [change for change in self.lab.status().changes if change.type == "UnheldUse"]

    async def restart_agent(self, **options):
        self.lab.inventory["status"] = self.lab.status().to_json()
        self.latest = None
        await self.lab.restart(**options)


@pytest.fixture
async def readings(lab, monkeypatch):
    """The lab serves its cards. The pod `train` holds SIM-0, and the pod `thief` asks for no device."""
    made_up = Readings(lab)
    observe = Observers.observe

    def observe_with_reading(self, previous):
        observations = observe(self, previous)
        return observations and replace(observations, device_use=made_up.latest)

    monkeypatch.setattr(Observers, "observe", observe_with_reading)
    await lab.apply(cards())
    lab.admit("train", CARD, ["SIM-0"])
    start_pod(lab, "thief")
    return made_up


def start_pod(lab, name, namespace="default", owner=None, security=None, **spec):
    statuses = [{"name": "main", "containerID": f"containerd://id-of-{name}"}]
    pod = pod_json(name, {"main": {}}, phase="Running", spec=spec, containerStatuses=statuses)
    pod["metadata"]["namespace"] = namespace
    pod["metadata"]["ownerReferences"] = [{"kind": owner, "name": name}] if owner else []
    pod["spec"]["containers"][0]["securityContext"] = security
    lab.put(pod)
    lab.refresh()


async def test_a_pod_on_a_card_that_it_does_not_hold_is_named_and_the_holder_is_told_without_the_name(lab, readings):
    both = {"SIM-0": [in_pod("train"), in_pod("thief", "miner", 101, container_id="id-of-thief")]}
    assert readings.read(both) == []
    assert readings.read(both) == [("SIM-0", "Uses", "thief")]

    (change,) = readings.changes()
    assert change.message == (
        "SIM-0 is used by the process miner (PID 101) of the pod default/thief, which does not hold it"
    )
    assert (change.holders, change.unheld_use.container) == (["default/train"], "main")
    binding = lab.bindings()["train"]
    events = list(plan.build_events(BindingDigest(), binding))
    assert (binding.phase, binding.reason, binding.disturbed_since is not None) == ("Bound", None, True)
    assert [event.reason for event in events] == ["DeviceDisturbed"]
    assert list(plan.build_events(BindingDigest(is_disturbed=True), binding)) == []
    for secret in ("thief", "miner"):
        assert secret not in f"{binding.to_json()} {events}"

    before = lab.status()
    readings.read(both, times=3)
    assert lab.status() == before

    assert readings.read({"SIM-0": [in_pod("train")]}) == []
    binding = lab.bindings()["train"]
    assert binding.disturbed_since is None
    assert [(period.device, period.until is not None) for period in binding.disturbances] == [("SIM-0", True)]


async def test_metrics_name_a_stranger_only_to_a_scraper_with_a_token(lab, readings):
    readings.read({"SIM-0": [in_pod("thief", "miner"), on_host()], "SIM-2": None}, times=2)
    registry = CollectorRegistry()
    registry.register(Probes(None, None, lambda: metrics.collect(lab.node, {})))

    def count(device):
        labels = {"node": NAME, "resource": CARD, "device": device}
        return registry.get_sample_value("devledger_device_unheld_uses", labels)

    assert [count("SIM-0"), count("SIM-1"), count("SIM-2")] == [2, 0, None]
    private, public = generate_latest(registry).decode(), generate_latest(_PublicMetrics(registry)).decode()
    assert "devledger_device_unheld_uses{" in public
    for secret in ("thief", "miner", "ModemManager"):
        assert (secret in private, secret in public) == (True, False)


WHO_IS_A_STRANGER = [
    # The pod, or None for the host; the name of its process; and whether it is a stranger.
    (None, "ModemManager", True),
    (None, "nvidia-persiste", False),
    (None, "nv-hostengine", False),
    (None, "nvidia-smi", False),
    (None, "nvidia-cuda-mps", False),
    (None, "a-daemon-with-a", False),
    (None, "backup-2", False),
    (None, "probe", True),
    ({}, "nvidia-smi", True),
    ({}, "backup-2", True),
    ({"owner": "DaemonSet"}, "dcgm-exporter", True),
    ({"security": PRIVILEGED}, "dcgm-exporter", True),
    ({"security": PRIVILEGED}, "nvidia-cuda-mps", False),
    ({}, "nvidia-cuda-mps", True),
    ({"owner": "DaemonSet", "security": {"capabilities": {"add": ["SYS_ADMIN"]}}}, "dcgm-exporter", False),
    ({"owner": "DaemonSet", "security": PRIVILEGED}, "python", True),
    ({"namespace": "kube-system"}, "nv-hostengine", False),
    ({"namespace": "kube-system"}, "python", True),
    ({"namespace": "devledger-system"}, "gpu-burn", False),
    ({"namespace": "monitoring"}, "probe", False),
    ({"namespace": "monitoring"}, "python", True),
    ({"namespace": "monitoring-2"}, "probe", True),
]


async def test_a_name_excuses_a_process_only_where_no_tenant_can_have_started_it(lab, readings):
    allowed = ["a-daemon-with-a-long-name", "backup-*", "monitoring/probe"]
    lab.settings = lab.settings.model_copy(update={"allow_process": allowed, "namespace": "devledger-system"})
    await lab.restart()
    processes = []
    for pid, (pod, name, _) in enumerate(WHO_IS_A_STRANGER, 100):
        if pod is not None:
            start_pod(lab, f"pod-{pid}", **pod)
        processes.append(on_host(name, pid) if pod is None else in_pod(f"pod-{pid}", name, pid))
    readings.read({"SIM-0": processes}, times=2)
    named_pids = {use.pid for use in lab.status().unheld_uses}
    found = [(pod, name, pid in named_pids) for pid, (pod, name, _) in enumerate(WHO_IS_A_STRANGER, 100)]
    assert found == WHO_IS_A_STRANGER


@pytest.mark.parametrize("pattern", ["/usr/sbin/gpsd", "*/probe", "monitoring/", "Team A/probe"])
def test_an_allowed_process_that_could_never_match_is_refused(pattern):
    with pytest.raises(ValidationError, match="NAME or NAMESPACE/NAME"):
        AgentSettings(node_name=NAME, allow_process=[pattern])


async def test_a_holder_is_a_stranger_only_on_other_cards_whichever_container_runs_the_process(readings):
    sidecar = in_pod("train", container_id="id-of-a-sidecar")
    assert readings.read({"SIM-0": [sidecar], "SIM-1": [sidecar]}, times=2) == [("SIM-1", "Uses", "train")]


async def test_a_pod_with_admin_access_is_no_stranger_on_that_card(lab, readings):
    await lab.apply(cards() | {"via": "DRA"})
    lab.schedule("monitor", lab.claim("monitor", ("card", "SIM-1", {"adminAccess": True})))
    on_both = {"SIM-1": [in_pod("monitor")], "SIM-2": [in_pod("monitor")]}
    assert readings.read(on_both, times=2) == [("SIM-2", "Uses", "monitor")]


async def test_ignored_devices_without_a_holder_and_files_for_everyone_have_no_strangers(lab, readings):
    lab.machine.touch("/dev/fuse")
    fuse = {"name": "example.com/fuse", "groups": [{"paths": [{"path": "/dev/fuse"}], "id": "FUSE", "count": 10}]}
    await lab.apply(cards(), fuse, ignore=["SIM-0", "SIM-2"])
    everywhere = {device_id: [on_host()] for device_id in ("FUSE", "SIM-0", "SIM-2")}
    assert "FUSE" in lab.rows()
    assert readings.read(everywhere, times=2) == [("SIM-0", "HostProcess", "ModemManager")]


async def test_a_pod_that_got_the_file_with_another_device_is_no_stranger(lab, readings):
    lab.register("example.com/all-cards", ["all"])
    lab.admit("exporter", "example.com/all-cards", ["all"], paths=["/dev/sim0", "/dev/sim1"])
    everywhere = {f"SIM-{number}": [in_pod("exporter")] for number in range(3)}
    assert readings.read(everywhere, times=2) == [("SIM-2", "Uses", "exporter")]


async def test_on_nvidia_gpus_sharers_and_mig_siblings_are_no_strangers(lab, readings, built_nvml):
    first, second = Nvml(lab.machine.root, 3, built=built_nvml).partition(2, [7, 9])
    await lab.restart()
    readings.method = Method.NVML
    lab.register(GPU, [uuid(0), uuid(1)])
    lab.register("nvidia.com/mig-1g.10gb", [first, second])
    lab.register("rdma/hca", ["0"])
    reserve(lab, "a", uuid(1))
    use(lab, "half", {GROUP: "a"}, {"gpu-fraction": "0.5"})
    lab.admit("slice", "nvidia.com/mig-1g.10gb", [first])
    lab.admit("networked", "rdma/hca", ["0"])

    sharer, sliced = in_pod("half"), in_pod("slice", pid=101)
    assert readings.read({uuid(1): [sharer], uuid(2): [sliced], first: [sliced], second: [sliced]}, times=2) == []
    assert readings.read({uuid(0): [sharer, in_pod("networked", pid=102)], second: [sliced]}, times=2) == [
        (uuid(0), "Uses", "half"),
        (uuid(0), "Uses", "networked"),
        (second, "Uses", "slice"),
    ]
    assert lab.bindings()["slice"].disturbances == []


async def test_a_pod_whose_device_is_not_known_gets_the_benefit_of_the_doubt(lab, readings):
    await lab.apply(cards("example.com/other", serve=False))
    lab.register("example.com/other", ["0123abcd"])
    lab.admit("opaque", "example.com/other", ["0123abcd"])
    lab.put(pod_json("unrecorded", {"main": {"example.com/other": 1}}, phase="Running"))
    processes = [in_pod("opaque"), in_pod("unrecorded", pid=101), in_pod("thief", pid=102)]
    assert readings.read({"SIM-1": processes}, times=2) == [("SIM-1", "Uses", "thief")]


async def test_on_an_amd_gpu_a_partitions_holder_and_a_daemon_that_only_watches_are_no_strangers(lab, readings):
    plug_in(lab)
    await lab.restart()
    readings.method = Method.DRM
    lab.register(AMD, ["0000:63:00.0", "0000:c5:00.0", "amdgpu_xcp_0"])
    lab.admit("part", AMD, ["amdgpu_xcp_0"])
    on_whole = [on_host("exporter"), on_host("Xorg", 201, access=Access.CONTEXT), in_pod("part", access=Access.OPEN)]
    found = readings.read({WHOLE: on_whole, f"{DIVIDED}-p0": [in_pod("part")]}, times=2)
    assert found == [(WHOLE, "HostProcess", "Xorg"), (WHOLE, "Uses", "part")]


async def test_a_process_that_outlives_its_pod_disturbs_the_next_holder_and_keeps_its_name(lab, readings):
    lab.run("train")
    leftover = {"SIM-0": [DeviceProcess(100, 1, "python", container_id="1")]}  # The cgroup has no pod UID.
    assert readings.read(leftover, times=2) == []
    lab.finish("train")
    lab.delete("train")
    lab.admit("next", CARD, ["SIM-0"])
    assert readings.read(leftover, times=2) == [("SIM-0", "Leftover", "train")]
    assert lab.bindings()["next"].disturbed_since is not None

    await readings.restart_agent()
    assert readings.read(leftover, times=2) == [("SIM-0", "Leftover", "train")]
    assert len(readings.changes()) == 1


async def test_a_leftover_of_a_pod_that_the_agent_never_saw_is_named_by_its_uid(lab, readings):
    readings.read({"SIM-1": [in_pod("ancient")]}, times=2)
    (unheld,) = lab.status().unheld_uses
    assert (unheld.kind, unheld.pod, unheld.pod_uid) == ("Leftover", None, uid("ancient"))


async def test_a_pod_that_is_just_starting_or_stopping_is_no_stranger(lab, readings):
    start_pod(lab, "stopping", terminationGracePeriodSeconds=3600)
    lab.delete("stopping")
    processes = {"SIM-0": [on_host("python", container_id="1")], "SIM-1": [in_pod("stopping")]}
    assert readings.read(processes, times=4, seconds=2) == []
    lab.run("train")
    assert readings.read(processes, times=4, seconds=5) == []
    assert readings.read(processes, seconds=10) == [("SIM-1", "Leftover", "stopping")]


async def test_a_pid_that_passes_from_one_pod_to_another_between_readings_blames_neither(lab, readings):
    start_pod(lab, "innocent")
    readings.read({"SIM-0": [in_pod("thief", pid=100)]})
    assert readings.read({"SIM-0": [in_pod("innocent", pid=100)]}) == []


async def test_a_failed_reading_or_a_lost_watch_changes_nothing(lab, readings):
    readings.read({"SIM-0": [in_pod("thief")]}, times=2)
    before = lab.status()
    readings.read({"SIM-0": None}, times=3, seconds=600)
    assert lab.status() == before
    lab.observers.watches[PODS].connected = False
    readings.read({"SIM-1": [in_pod("not-seen-yet")]}, times=3)
    assert lab.status() == before


@pytest.mark.parametrize("keep_state", [True, False])
async def test_a_restart_of_the_agent_neither_clears_nor_repeats_a_use(lab, readings, keep_state):
    stolen = {"SIM-0": [in_pod("thief"), on_host()]}
    readings.read(stolen, times=2)
    before = lab.status()
    await readings.restart_agent(keep_state=keep_state)
    for _ in range(3):
        after = lab.status()
        assert (after.unheld_uses, after.changes) == (before.unheld_uses, before.changes)
        assert after.assignments[0].disturbances == before.assignments[0].disturbances
        readings.read(stolen)
    assert readings.read({}) == []


async def test_an_agent_that_gets_no_readings_drops_what_an_earlier_one_found(lab, readings):
    readings.read({"SIM-0": [in_pod("thief")]}, times=2)
    await readings.restart_agent()
    assert lab.node.settling
    later, _ = advance(lab.node, lab.node.seen, Moment(now() + timedelta(minutes=3), time.monotonic() + 180))
    assert (later.strangers.listed, later.settling) == ([], False)
    assert later.ledger.in_use[0].assignment.disturbances[0].until is not None


def count_writes(lab, readings, sequence_of_readings):
    writes = 0
    for processes in sequence_of_readings:
        before = lab.status()
        readings.read(processes)
        writes += lab.status() != before
    return writes


async def test_a_daemon_that_keeps_opening_and_closing_a_device_soon_causes_no_writes(lab, readings):
    flapping = [{"SIM-0": [on_host()]}, {}, {}]
    assert count_writes(lab, readings, flapping * 4) == 5
    assert count_writes(lab, readings, flapping * 15) == 0
    assert len(readings.changes()) == 3
    assert readings.read({}, seconds=600) == []


async def test_a_pod_that_keeps_starting_processes_is_one_stranger_without_a_pid(lab, readings):
    short_lived = [{"SIM-0": [in_pod("thief", pid=pid)]} for pid in range(100, 120)]
    assert count_writes(lab, readings, short_lived) == 2
    assert [use.pid for use in lab.status().unheld_uses] == [None]
    readings.read({"SIM-0": [in_pod("thief", pid=500)]}, times=2)
    assert [use.pid for use in lab.status().unheld_uses] == [500]
    assert len(readings.changes()) == 1


async def test_500_strangers_neither_flood_the_status_nor_push_out_a_hardware_change(lab, readings):
    lab.status()
    lab.machine.touch("/dev/sim3")
    await lab.apply(cards(), ignore=["SIM-1"])
    hardware_changes = lab.status().changes
    crowd = {"SIM-0": [on_host(f"job-{pid}", pid) for pid in range(100, 600)]}
    readings.read(crowd, times=2)
    status = lab.status()
    assert (len(status.unheld_uses), status.unheld_uses_omitted) == (limits.UNHELD_USES, True)
    assert len(readings.changes()) == 32

    readings.read(crowd, seconds=250)
    assert len(readings.changes()) == 34
    lab.put_inventory(handledSequence=lab.status().changes[-1].sequence)
    assert readings.read({}) == []
    assert hardware_changes
    assert [change for change in lab.status().changes if change.type != "UnheldUse"] == hardware_changes


async def test_a_hold_keeps_a_bounded_number_of_disturbances_and_always_the_present_one(lab, readings, monkeypatch):
    start = now()
    for episode in range(limits.DISTURBANCES_PER_HOLD + 3):
        moment = start + timedelta(hours=episode)
        monkeypatch.setattr(f"{__name__}.now", lambda moment=moment: moment)
        readings.read({})
        readings.read({"SIM-0": [on_host(f"job-{episode}")]}, times=2)
    binding = lab.bindings()["train"]
    assert len(binding.disturbances) == limits.DISTURBANCES_PER_HOLD
    assert binding.disturbed_since == binding.disturbances[-1].since


async def test_a_process_cannot_put_control_characters_into_the_status(lab, readings):
    assert readings.read({"SIM-0": [on_host("a\x1b[2J\nb\udcff")]}, times=2) == [("SIM-0", "HostProcess", "a?[2J?b?")]
