"""The manual's recipe for a USB stick, on a real kubelet."""

import itertools
import os
import shutil
import stat

import pytest
import yaml

from tests.support.machine import Machine
from tests.support.manual import PAGES, blocks, examples, shell
from tests.support.pods import pod_manifest
from tests.support.waiting import eventually

ID = "usb-10c4-ea60-0001A7"
HOST_ROOT = "/run/usb-host"


class Socket:
    """A real node shares the machine's sysfs, so the agent looks at a tree of its own, with the node's device files."""

    def __init__(self, node):
        self.node, self.machine = node, Machine(node.path(HOST_ROOT))
        self.machine.plug("1-9", vendor="1d6b", product="0002", interfaces=[])
        self._plugs = itertools.count(300)
        self._port, self._files = None, []

    def plug(self, port, tty):
        staged = Machine(self.node.path(f"{HOST_ROOT}/.staged"))
        staged._address = plug = next(self._plugs)
        self._files = [staged.plug(port, serial="0001A7", interfaces=[[tty]]), f"/dev/{tty}"]
        shutil.copytree(staged.root / "sys", self.machine.root / "sys", symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(staged.root)
        for path, minor in zip(self._files, (plug, 400 + int(tty[-1])), strict=True):
            self.node.add_device(path, minor)
            os.mknod(self.machine.at(path), stat.S_IFCHR | 0o666, self.node.path(path).stat().st_rdev)
        self._port = port

    def pull(self):
        for path in self._files:
            self.node.path(path).unlink()
            self.machine.at(path).unlink()
        for pattern in (f"bus/usb/devices/{self._port}*", "class/tty/*"):
            for link in (self.machine.root / "sys").glob(pattern):
                link.unlink()
        shutil.rmtree(next(self.machine.root.glob(f"sys/devices/*/*/usb1/{self._port}")))
        self._files = []


@pytest.fixture
def socket(cluster):
    node = cluster.node1
    made = Socket(node)
    made.plug("1-1", "ttyUSB0")
    node.agent.restart([f"--host-root={HOST_ROOT}"])
    yield made
    for tty in node.path("/dev").glob("ttyUSB*"):
        tty.unlink()
    for tree in ("/dev/bus", HOST_ROOT):
        shutil.rmtree(node.path(tree))


def runnable():
    """The page's objects, for a cluster that has neither the image nor a storage class."""
    (text,) = blocks(PAGES["tasks/give-a-usb-stick-to-a-pod.md"], "yaml")
    profile, _, deployment = yaml.safe_load_all(text)
    pod, stand_in = deployment["spec"]["template"]["spec"], pod_manifest()["spec"]
    pod["containers"][0] |= {name: stand_in["containers"][0][name] for name in ("image", "imagePullPolicy", "command")}
    pod |= {name: stand_in[name] for name in ("hostNetwork", "automountServiceAccountToken")}
    pod |= {"volumes": [{"name": "data", "emptyDir": {}}], "terminationGracePeriodSeconds": 0}
    return yaml.safe_dump_all([profile, deployment])


def test_the_deployment_has_the_stick_again_after_every_replug(cluster, socket, tmp_path):
    seen = set()

    def successor():
        (pod,) = eventually(lambda: [pod for pod in cluster.pods() if pod.uid not in seen])
        seen.add(pod.uid)
        return pod

    def assert_has_the_stick(pod, tty):
        cluster.wait_for_binding(pod, phase="Bound", device_ids=ID)
        assert pod.devices()["/dev/zigbee"] == socket.node.device_number(f"/dev/{tty}")

    (tmp_path / "zigbee.yaml").write_text(runnable())
    (script,) = examples("tasks/give-a-usb-stick-to-a-pod.md")
    shell(
        f'kubectl() {{ command kubectl -n {cluster.namespace} "$@"; }}\n{script}',
        tmp_path,
        cluster.sandbox.environment(),
    )
    assert_has_the_stick(successor(), "ttyUSB0")

    socket.pull()
    waiting = successor()
    eventually(lambda: waiting.status["conditions"][0]["reason"] == "Unschedulable")
    socket.plug("1-2", "ttyUSB1")
    assert_has_the_stick(waiting, "ttyUSB1")

    socket.pull()
    socket.plug("1-2", "ttyUSB1")
    assert_has_the_stick(successor(), "ttyUSB1")
