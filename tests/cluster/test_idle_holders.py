"""Idle holders on a real kubelet. Real processes are on the GPUs of the NVML stand-in."""

import re
import shutil
from datetime import timedelta

import pytest

from devledger.api.kinds import DeviceHistory
from devledger.api.model import now
from tests.support import prometheus
from tests.support.handlers import remove_handlers, wait_for_handler
from tests.support.manual import PAGES, blocks, examples, shell, transcript
from tests.support.nvml import IDLE_WATTS, WORK_WATTS, Nvml, pid_in_node, uuid
from tests.support.receiver import Receiver
from tests.support.waiting import consistently, eventually

PAGE = "tasks/tell-a-team-of-its-idle-cards.md"
SERVED, SLICED = "example.com/gpu", "nvidia.com/gpu"
IDLE_AFTER = 4
FLAGS = ["--use-period=1s", f"--idle-after={IDLE_AFTER}s", "--history-period=1s"]


@pytest.fixture
def gpus(cluster):
    """Two GPUs on node-1, whose agent reads them every second."""
    node = cluster.node1
    installed = Nvml(node.path("/run").parent, 2)
    minors = iter(range(200, 300))
    installed.add_nodes(lambda path: node.add_device(f"/dev/{path.name}", next(minors)))
    node.agent.restart(FLAGS)
    yield installed
    remove_handlers(cluster)
    node.agent.stop()
    shutil.rmtree(node.path("/run/nvidia"))
    for file in (*node.path("/dev").glob("nvidia*"), node.path("/var/lib/devledger/state.json")):
        file.unlink()
    node.agent.restart()


@pytest.fixture
def receiver():
    with Receiver() as started:
        yield started


def serve_first_gpu(cluster):
    resources = [{"name": SERVED, "groups": [{"nvml": {}}]}]
    cluster.set_spec(cluster.node1, {"resources": resources, "ignore": [uuid(1)]}, allocatable={SERVED: 1})


def find_pid(cluster, pod):
    return pid_in_node(cluster.node1, pod.wait_for("Running").get())


def wait_until_idle(cluster, pod, *, after=None):
    def find_start():
        idle_since = cluster.wait_for_binding(pod, phase="Bound").status.idle_since
        return idle_since if idle_since and (after is None or idle_since >= after) else None

    return eventually(find_start, what=f"{pod} is idle")


def end(cluster, pod):
    """Ends the pod without deleting it, and returns the status of its binding."""
    cluster.patch("pods", pod.name, {"spec": {"activeDeadlineSeconds": 1}})
    return cluster.wait_for_binding(pod, phase="Released").status


def list_notices(cluster, pod):
    changes = cluster.inventory(cluster.node1).status.changes
    return [change for change in changes if change.hold and change.hold.pod_uid == pod.uid]


def test_holders_are_judged_apart_over_a_restart_and_keep_what_they_used(cluster, gpus):
    """devledger serves one GPU, and another plugin time-slices the other."""
    node = cluster.node1
    serve_first_gpu(cluster)
    cluster.device_plugin(node, SLICED, ids={f"{uuid(1)}::{replica}": ["/dev/nvidia3"] for replica in range(2)})
    notebook = cluster.run_pod("notebook", resources={SERVED: 1})
    bursty = cluster.run_pod("bursty", resources={SLICED: 1})
    lazy = cluster.run_pod("lazy", resources={SLICED: 1})
    pids = {pod.name: find_pid(cluster, pod) for pod in (notebook, bursty, lazy)}
    gpus.use(0, pids["notebook"], memory_mib=40_000)
    gpus.use(1, pids["bursty"], memory_mib=2000, bursts=(0.5, 2))
    gpus.use(1, pids["lazy"], memory_mib=500, working=False)
    for pod in (notebook, bursty):
        eventually(lambda pod=pod: node.agent.metric("devledger_binding_busy_seconds_total", pod=pod.name) > 0)
    first_scrape = prometheus.scrape([node.agent])

    stopped_at = now() - timedelta(seconds=2)  # The driver's last sample of work may be a little older.
    gpus.use(0, pids["notebook"], memory_mib=1000, working=False)
    idle_since = wait_until_idle(cluster, notebook, after=stopped_at)
    lazy_since = wait_until_idle(cluster, lazy)
    assert cluster.binding(bursty).status.idle_since is None
    assert "notebook" not in node.agent.fetch("/metrics")[1]
    panels = prometheus.panels()
    has_data = {f"count({panels[title][0]['expr']} > 0) > bool 0": [({}, 1)] for title in prometheus.ACTIVITY_PANELS}
    prometheus.check(prometheus.scrape([node.agent], since=first_scrape), has_data)

    def read_versions():
        objects = [cluster.inventory(node), *cluster.bindings()]
        return [stored.metadata.resource_version for stored in objects]

    cluster.wait_for_inventory(node, lambda status: status.handled_sequence == status.changes[-1].sequence)
    versions = read_versions()
    consistently(lambda: read_versions() == versions)

    def restart_and_check(pod, since, *, state_is_lost):
        notices = list_notices(cluster, pod)
        assert notices[-1].hold.idle_since == since
        node.agent.stop()
        if state_is_lost:
            node.path("/var/lib/devledger/state.json").unlink()
        node.agent.start()
        eventually(lambda: node.agent.metrics("devledger_device_power_watts"))
        assert (wait_until_idle(cluster, pod), list_notices(cluster, pod)) == (since, notices)
        assert node.agent.metric("devledger_binding_idle_seconds_total", pod=pod.name) >= IDLE_AFTER

    restart_and_check(notebook, idle_since, state_is_lost=False)
    gpus.use(0, pids["notebook"], memory_mib=1000)
    cluster.wait_for_binding(notebook, idle_since=None)
    used = end(cluster, notebook)
    held_for = (used.released_at - used.bound_at).total_seconds()
    assert used.peak_memory_mib == 40_000
    assert (used.active_seconds >= 1, used.idle_seconds >= IDLE_AFTER) == (True, True)
    assert used.active_seconds + used.idle_seconds <= held_for + 2
    assert 0 < used.energy_wh < (IDLE_WATTS + WORK_WATTS) * held_for / 3600

    def read_history():
        history = DeviceHistory.model_validate(cluster.get("devicehistories", node))
        assert not any(change.hold for change in history.changes)
        return [hold.activity for hold in history.holds if hold.pod_uid == notebook.uid]

    assert eventually(read_history) == [used.activity]

    restart_and_check(lazy, lazy_since, state_is_lost=True)
    unused = end(cluster, lazy)
    assert (unused.active_seconds, unused.peak_memory_mib, unused.energy_wh) == (0, 500, None)


def test_the_how_to_runs_as_written(cluster, gpus, receiver, tmp_path):
    def mask(text):
        """Leaves out times, durations and the widths of columns."""
        text = re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}Z|\b(\d+[dhms])+\b", "TIME", text)
        return [line.split() for line in text.splitlines()]

    serve_first_gpu(cluster)
    notebook = cluster.run_pod(
        "notebook", namespace=cluster.new_namespace("team-a"), resources={SERVED: 1}, labels={"team": "vision"}
    )
    pid = find_pid(cluster, notebook)
    gpus.use(0, pid, working=False)
    wait_until_idle(cluster, notebook)
    environment = cluster.sandbox.environment() | {"SLACK_URL": f"{receiver.url}/slack"}
    for command, shown in transcript(PAGE):
        assert mask(shell(command, tmp_path, environment)) == mask(shown)

    (manifest,) = blocks(PAGES[PAGE], "yaml")
    (tmp_path / "idle-cards.yaml").write_text(manifest.replace("for: 4h", "for: 1s"))
    for script in examples(PAGE):
        shell(script, tmp_path, environment)
    gpus.use(0, pid)
    cluster.wait_for_binding(notebook, idle_since=None)
    gpus.use(0, pid, working=False)
    wait_until_idle(cluster, notebook)
    assert len(list_notices(cluster, notebook)) == 2
    wait_for_handler(cluster, "idle-cards", delivered=1)

    _sample, message = receiver.taken("/slack")
    (shown,) = blocks(PAGES[PAGE], "text")
    assert mask(message.json["text"]) == mask(shown)
    assert (notebook.phase, cluster.list("devicecordons")) == ("Running", [])
    assert "team=vision" in eventually(lambda: cluster.events(notebook, "HoldIdle"))[0]["message"]
    assert not any("notebook" in event["message"] for event in cluster.events(cluster.node1, "HoldIdle"))
