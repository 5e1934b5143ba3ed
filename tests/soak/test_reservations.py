"""What takes a minute to happen."""

import json
import time

import pytest

from devledger.api import names
from tests.support.pods import SIM_GPU

PINNED = {"resources": {SIM_GPU: 1}, "annotations": {names.USE_ANNOTATION: "SIM-0"}}


def test_a_reservation_lapses_a_minute_after_its_scheduler_was_asked(request, new_cluster):
    if not request.config.getoption("--soak-rounds"):
        pytest.skip("`make soak` runs it")
    cluster = new_cluster(kind="simulated", nodes=1)
    cluster.serve_cards()

    def free():
        return json.loads(cluster.devledger("free", "-o", "json").stdout)[0]["free"]

    created = time.monotonic()
    overlooked = cluster.run_pod(**PINNED, spec={"schedulerName": "nobody"})
    assert "node-1 keeps SIM-0" in cluster.wait_for_binding(overlooked, reason="Unschedulable").status.message
    assert free() == 7
    rival = cluster.run_pod(**PINNED)
    cluster.wait_for_binding(rival, phase="Pending", reason="DeviceBusy")

    cluster.wait_for_binding(rival, phase="Bound", device_ids="SIM-0", timeout=90)
    assert time.monotonic() - created > 60
    cluster.wait_for_inventory(cluster.node1, lambda status: not status.reservations)
    assert free() == 7
