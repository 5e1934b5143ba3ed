"""The sandbox as its users meet it: it starts anywhere, and leaves the host as it found it."""

import functools
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from devledger.sandbox import cgroups, lifecycle, programs
from devledger.sandbox.namespaces import SHIELDED_SYSCTLS
from tests.support.commands import succeed
from tests.support.waiting import eventually, until_passes

DEVLEDGER = (sys.executable, "-m", "devledger")
SMALL = ("--nodes=1", "--no-devledger")
NOBODY = 65534


@pytest.fixture
def folder(stage):
    stage.clear()
    with tempfile.TemporaryDirectory(prefix="sandbox-") as name:
        yield Path(name)
        lifecycle.stop(Path(name))


def sandbox(verb, folder, *flags, program=DEVLEDGER, **options):
    return succeed(*program, "sandbox", verb, "--dir", folder, *flags, **options)


def host_state():
    return {
        "sysctls": [Path("/proc/sys", name).read_text() for name in (*SHIELDED_SYSCTLS, "net/ipv4/ip_forward")],
        "mounts": Path("/proc/mounts").read_text(),
        "routes": Path("/proc/net/route").read_text(),
        "links": sorted(psutil.net_if_addrs()),
        "cgroups": sorted(
            group
            for parent in cgroups.parents()
            for pattern in ("devledger-sandbox-*", "k8s.io", "kubepods*")
            for group in parent.glob(pattern)
        ),
        "files": [sorted(os.listdir(each)) for each in ("/dev", "/var/lib")],
        "kube": (Path.home() / ".kube").exists(),
    }


def processes_of(running):
    supervisor = psutil.Process(running.supervisor_pid)
    return [supervisor, *supervisor.children(recursive=True)]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_nothing_is_left(before, processes):
    def host_is_as_found():
        assert not list(filter(is_alive, processes))
        assert host_state() == before

    until_passes(host_is_as_found)


def start_a_pod(running):
    assert running.kubectl("run", "one", "--image=sandbox/busybox", "--image-pull-policy=Never").returncode == 0
    eventually(lambda: running.api.get("pods", "one", "default")["status"]["phase"] == "Running")


@pytest.mark.real_node
@pytest.mark.long
def test_nothing_is_left_when_the_supervisor_is_killed(folder):
    before = host_state()
    assert "1 real node" in sandbox("up", folder, *SMALL).stderr
    running = lifecycle.attach(folder)
    start_a_pod(running)
    processes = processes_of(running)
    assert {"kubelet", "sleep"} <= {process.name() for process in processes}
    assert host_state() | {"cgroups": None} == before | {"cgroups": None}
    listening = [each.laddr.ip for each in processes[0].net_connections() if each.status == psutil.CONN_LISTEN]
    assert set(listening) == {"127.0.0.1"}

    processes[0].kill()
    assert_nothing_is_left(before, processes)


@pytest.mark.parametrize(
    ("number", "flags"),
    [
        pytest.param(signal.SIGINT, (), id="Ctrl-C", marks=pytest.mark.real_node),
        pytest.param(signal.SIGKILL, ("--simulated",), id="killed owner"),
    ],
)
def test_nothing_is_left_when_the_start_is_cut_short(folder, number, flags):
    before = host_state()
    command = [*DEVLEDGER, "sandbox", "up", "--dir", folder, *SMALL, *flags]
    # A shell starts a background job with SIGINT ignored, and children inherit that.
    heed_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as starting:
        assert any("Applying" in line for line in starting.stderr)
        processes = processes_of(lifecycle.attach(folder))
        starting.send_signal(number)
        assert "Traceback" not in starting.stderr.read()
    assert starting.returncode != 0
    assert_nothing_is_left(before, processes)


@pytest.mark.long
def test_two_sandboxes_run_side_by_side(new_cluster):
    one, other = (new_cluster(nodes=0, manifests=False) for _ in range(2))
    assert one.get("namespaces", one.namespace)
    assert other.get("namespaces", one.namespace) is None

    again = subprocess.run([*DEVLEDGER, "sandbox", "up", "--dir", one.sandbox.folder], capture_output=True, text=True)
    assert again.returncode == 1
    assert "already runs" in again.stderr
    assert one.api.ready()


def test_a_user_without_root_gets_simulated_nodes_and_is_told_why(folder):
    program = DEVLEDGER
    if os.geteuid() == 0:
        programs.control_plane(print)
        os.chown(folder, NOBODY, NOBODY)
        # Python and the cached programs may lie in root's home, so the right to read them is kept.
        reading = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
        program = ("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", *reading, *DEVLEDGER)

    started = sandbox("up", folder, *SMALL, program=program)

    assert "1 simulated node (real nodes need root)" in started.stderr
    exports = sandbox("env", folder, program=program).stdout
    assert succeed("sh", "-c", f"{exports}kubectl get nodes --no-headers").stdout.split()[:2] == ["node-1", "Ready"]
    start_a_pod(lifecycle.attach(folder))


def check_story(shown, running):
    [card] = re.findall(r"\$ devledger sandbox fail (\S+)", shown)
    node, _, device = card.partition("/")
    story = [
        f"says {device} on {node}",
        f"SIM_VISIBLE_DEVICES={device}" if running.kind == "simulated" else f"\n{device}\n",
        f"The hardware is at fault: {device} on {node}.",
        f"{card} is Cordoned",
        f"{card} is back in service",
        "DeviceUncordoned",
        "TOTAL",
        "devledger ui --kubeconfig",
        "sandbox down",
    ]
    assert re.search(".*".join(map(re.escape, story)), shown, re.DOTALL), shown
    assert set(re.findall(r"(?m)^(\S+) +Simulated A100 .* USD$", shown)) == {"default", "research", "vision"}

    attempts = {binding["status"]["phase"]: binding for binding in running.api.items("devicebindings", "vision")}
    cards = {
        phase: f"{binding['spec']['nodeName']}/{binding['status']['deviceIDs']}" for phase, binding in attempts.items()
    }
    assert cards["Released"] == card != cards["Bound"]
    assert attempts["Released"]["spec"]["podName"] in (running.folder / "demo.html").read_text()


@pytest.mark.parametrize(
    ("times", "flags"),
    [(1, ()), pytest.param(2, (), marks=pytest.mark.long), pytest.param(2, ("--simulated",), marks=pytest.mark.long)],
)
def test_the_demo_tells_its_whole_story_each_time_and_down_leaves_nothing(folder, times, flags):
    before = host_state()
    for _ in range(times):
        check_story(sandbox("demo", folder, *flags).stdout, lifecycle.attach(folder))

    processes = processes_of(lifecycle.attach(folder))
    sandbox("down", folder)
    assert sorted(os.listdir(folder)) == ["logs", "sandbox.lock"]
    assert_nothing_is_left(before, processes)
