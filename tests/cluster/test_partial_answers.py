"""An answer is right, or says that it is not whole."""

import json

from tests.support.cluster import resource
from tests.support.pods import SIM_GPU
from tests.unit.placement.builders import cards, hold


def report(cluster, node, **status):
    cluster.create(resource("DeviceInventory", node))
    status = {"resources": [{"name": SIM_GPU, "servedBy": "Devledger"}], **status}
    cluster.patch("deviceinventories", node, {"status": status}, subresource="status")


def test_what_is_missing_from_an_answer_is_told(bare_cluster):
    cluster = bare_cluster
    gone = {"health": "Unhealthy", "reason": "DeviceRemoved", "missingSince": "2026-01-03T00:00:00Z"}
    failed = hold("SIM-1", pod="train", endedAt="2026-01-05T00:00:00Z", endEstimated=True, outcome="Unknown")
    report(cluster, "lab-1", devices=cards(2, changed={0: gone}), assignments=[failed])
    cluster.create(resource("DeviceHistory", "lab-1", completeSince="2026-01-04T00:00:00Z"))
    # The API server takes this for a time, and the command line does not.
    report(cluster, "lab-2", devices=cards(1, missingSince="0000-01-01T00:00:00Z"))

    devices = cluster.devledger("devices")
    assert devices.stdout.splitlines()[1].split()[-2:] == ["2026-01-03T00:00:00Z", "Unreadable"]
    assert "warning: DeviceInventory/lab-2 cannot be read" in devices.stderr

    who = cluster.devledger("who", "SIM-1", "--since", "99999d")
    assert who.stdout.split()[-3:] == ["Unknown", "2026-01-01T00:00:00Z", "~2026-01-05T00:00:00Z"]
    assert "The history of lab-1 is complete from 2026-01-04T00:00:00Z" in who.stderr

    (user,) = json.loads(cluster.devledger("who", "SIM-1", "--since", "99999d", "-o", "json").stdout)
    assert (user["completeSince"], user["endEstimated"]) == ("2026-01-04T00:00:00Z", True)
    assert user["incomplete"] == ["HistoryShort", "Unreadable"]

    (free,) = json.loads(cluster.devledger("free", "-o", "json").stdout)
    assert (free["free"], free["unavailable"], free["incomplete"]) == (1, 1, ["Unreadable"])
    assert "DeviceInventory/lab-2 cannot be read" in cluster.devledger("doctor", check=False).stdout
