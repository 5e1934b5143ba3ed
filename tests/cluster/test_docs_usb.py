"""The manual's recipe for a USB stick, on a real kubelet."""

import pytest
import yaml

from tests.support.manual import PAGES, blocks, examples, shell
from tests.support.pods import pod_manifest
from tests.support.usb import Socket
from tests.support.waiting import eventually

ID = "usb-10c4-ea60-0001A7"


@pytest.fixture
def socket(cluster):
    made = Socket(cluster.node1)
    made.plug("1-1", "ttyUSB0")
    made.connect_agent()
    yield made
    made.remove()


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
