"""A device fails, is cordoned, is pulled and comes back in another node. `describe` tells that from its serial."""

import json
import secrets

import pytest

from devledger.api.model import format_time, now
from tests.support.archive import install
from tests.support.usb import Socket
from tests.support.waiting import eventually, until_passes

STICK = "example.com/stick"
SPEC = {"resources": [{"name": STICK, "groups": [{"usb": [{"vendor": "10c4", "product": "ea60"}]}]}]}


@pytest.fixture
def sockets(cluster):
    made = [Socket(node) for node in cluster.nodes]
    yield made
    for socket in made:
        socket.remove()


def test_a_cordon_follows_a_failed_device_to_another_node_and_describe_tells_the_story(cluster, sockets, tmp_path):
    serial = f"A{secrets.token_hex(4).upper()}"  # The nodes' histories outlive a test.
    first, second = sockets
    first.plug("1-1", "ttyUSB0", serial)
    for socket in sockets:
        socket.connect_agent()
    cluster.set_spec(cluster.node2, SPEC)
    cluster.set_spec(cluster.node1, SPEC, allocatable={STICK: 1})
    tenant = {"KUBECONFIG": str(cluster.kubeconfig(cluster.token("view")))}

    def describe(*flags, env=None):
        return json.loads(cluster.devledger("describe", serial, "-o", "json", *flags, env=env).stdout)

    def wait_for_cordon(**wanted):
        eventually(lambda: wanted.items() <= cluster.list("devicecordons")[0].get("status", {}).items())

    victim = cluster.run_pod("victim", resources={STICK: 1}).wait_for("Running")
    device_id = cluster.wait_for_binding(victim, phase="Bound").status.device_ids
    cluster.devledger("sandbox", "fail", device_id, "--dir", cluster.sandbox.folder)
    cluster.wait_for_binding(victim, phase="Released")
    cluster.devledger("cordon", serial, "--reason", "RMA-123")
    (cordon,) = cluster.list("devicecordons")
    author = cordon["spec"]["by"]
    eventually(lambda: format_time(now()) > cordon["metadata"]["creationTimestamp"])  # Events have whole seconds.

    first.pull()
    wait_for_cordon(roaming=True)
    waiting = cluster.run_pod("waiting", resources={STICK: 1})
    second.plug("1-2", "ttyUSB1", serial)

    wait_for_cordon(foundOn=["node-2"], phase="Cordoned")
    (row,) = cluster.inventory(cluster.node2).status.devices
    assert (row.health, row.cordon.reason) == ("Healthy", "RMA-123")
    assert (cluster.allocatable(cluster.node2, STICK) or 0, waiting.phase) == (0, "Pending")
    assert describe()["cordon"]["reason"] == "RMA-123"

    assert f"node-2/{device_id} is no longer cordoned" in cluster.devledger("uncordon", serial).stdout
    cluster.wait_for_binding(waiting, phase="Bound", device_ids=device_id)

    def expect_story(*flags):
        life = describe(*flags)
        assert [(event["type"], event["node"]) for event in life["events"]][-7:] == [
            ("DeviceError", "node-1"),
            ("DeviceUnhealthy", "node-1"),
            ("DeviceCordoned", "node-1"),
            ("DeviceRemoved", "node-1"),
            ("DeviceAdded", "node-2"),
            ("DeviceCordoned", "node-2"),
            ("DeviceUncordoned", "node-2"),
        ]
        assert life["events"][-1]["message"] == f"{device_id} is no longer cordoned by {author} (RMA-123)"
        assert [(place["node"], place.get("present")) for place in life["places"]] == [
            ("node-1", None),
            ("node-2", True),
        ]
        assert (life["holds"]["count"], life["holds"]["failed"], life["places"][-1]["slot"]) == (2, 1, "1-2")

    def expect_tenants_view():
        life = describe("-n", cluster.namespace, env=tenant)
        assert [event["type"] for event in life["events"]] == ["DeviceError", "DeviceUnhealthy"]
        assert ("Forbidden" in life["incomplete"], "RMA-123" in json.dumps(life)) == (True, False)

    until_passes(expect_story)
    expect_tenants_view()
    saved = tmp_path / "saved.json"
    saved.write_text(cluster.kubectl("get", "devicehistories,deviceinventories", "-o", "json").stdout)
    expect_story("--histories", saved)

    install(cluster, f"sqlite:///{tmp_path}/archive.db")
    eventually(lambda: "From the archive." in cluster.devledger("describe", serial, check=False).stderr)
    until_passes(expect_story)
    expect_tenants_view()
