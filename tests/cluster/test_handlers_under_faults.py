"""A thousand changes from two real agents, while the receiver fails and the leader is killed and then frozen."""

import signal
from itertools import product

import pytest

from tests.support.cluster import sim_resource
from tests.support.handlers import add_handler, wait_for_handler
from tests.support.receiver import HANG, HANG_UP, Receiver
from tests.support.waiting import eventually

PLUGS = [f"plug{number}" for number in range(250)]


class Moods:
    """/sound takes everything and /dead nothing. /moody has its `troubles` once each, and hangs at `stuck_at`."""

    def __init__(self):
        self.stuck_at = 150
        self.troubles = {
            ("node-1", 20): 500,
            ("node-2", 40): HANG_UP,
            ("node-1", 60): HANG,
            ("node-1", 460): (429, {"Retry-After": 1}, ""),
            ("node-2", 480): 502,
        }

    def __call__(self, request):
        if request.path != "/moody":
            return 200 if request.path == "/sound" else 503
        node, sequence = request.data["node"], request.data["sequence"]
        return HANG if sequence == self.stuck_at else self.troubles.pop((node, sequence), 200)


def arrived(receiver, path):
    """Each change once, in the order of first arrival."""
    return list({each.headers["webhook-id"]: each.data for each in receiver.taken(path)}.values())


def unplug(cluster, plugs):
    for node in cluster.nodes:
        for plug in plugs:
            node.path(f"/dev/{plug}").unlink()


@pytest.mark.long
def test_a_thousand_changes_arrive_in_order_with_none_missing(new_cluster):
    cluster = new_cluster(kind="simulated", nodes=2, operators=2, pins=False)
    operators = cluster.sandbox.operators
    [leader] = eventually(lambda: [each for each in operators if each.metric("devledger_leader")])
    [standby] = [each for each in operators if each is not leader]
    with Receiver() as receiver:
        receiver.answer = moods = Moods()
        for name, timeout in (("moody", "1s"), ("sound", "30s"), ("dead", "30s")):
            add_handler(cluster, name, webhook={"url": f"{receiver.url}/{name}", "timeout": timeout})
        for node in cluster.nodes:
            cluster.set_spec(node, {"resources": [sim_resource(path="/dev/plug*", group={"id": "{name}"})]})
            for minor, plug in enumerate(PLUGS, 100):
                node.add_device(f"/dev/{plug}", minor)
        for node in cluster.nodes:
            cluster.wait_for_inventory(node, lambda status: status.cursors.get("handler/sound/webhook") == 250)
        eventually(lambda: len(arrived(receiver, "/moody")) == 2 * 149)

        leader.stop(force=True)
        unplug(cluster, PLUGS[:100])
        moods.stuck_at = 300
        leader.start()
        eventually(lambda: len(arrived(receiver, "/moody")) == 2 * 299)

        leader.send(signal.SIGSTOP)
        unplug(cluster, PLUGS[100:])
        moods.stuck_at = None
        eventually(lambda: standby.metric("devledger_leader"))
        leader.send(signal.SIGCONT)
        eventually(lambda: len(arrived(receiver, "/moody")) == len(arrived(receiver, "/sound")) == 1000)

        everything = {(change, plug) for change in ("DeviceAdded", "DeviceRemoved") for plug in PLUGS}
        for path, node in product(("/moody", "/sound"), cluster.nodes):
            own = [each for each in arrived(receiver, path) if each["node"] == node.name]
            assert [each["sequence"] for each in own] == list(range(1, 501))
            assert {(each["change"], each["device"]) for each in own} == everything
        assert not moods.troubles
        # The dead one has held these back under every leader, and the sound one got them once.
        assert [each.data["change"] for each in receiver.at("/sound")].count("DeviceAdded") == 500
        assert wait_for_handler(cluster, "moody", dropped=0).failed >= 5
        wait_for_handler(cluster, "dead", "Failing", waiting=2, delivered=0)
