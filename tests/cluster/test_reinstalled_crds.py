"""The CRDs are deleted and applied again under running agents and a running operator."""

import pytest

from tests.support.cluster import resource
from tests.support.handlers import add_handler, wait_for_handler
from tests.support.receiver import Receiver
from tests.support.waiting import eventually
from tools.manifests import ROOT


@pytest.mark.long
def test_cordons_and_handlers_are_in_force_within_seconds(new_cluster):
    cluster = new_cluster(kind="simulated", nodes=1, pins=False)
    node = cluster.node1
    cluster.serve_cards()

    cluster.kubectl("delete", "--filename", ROOT / "crds")
    # Both programs must have met the missing kinds. Otherwise their watches would simply carry on.
    eventually(lambda: "watching devicecordons failed" in node.agent.log())
    eventually(lambda: "watching devicehandlers failed" in cluster.operator.log())
    cluster.kubectl("apply", "--server-side", "--filename", ROOT / "crds")
    cluster.kubectl("wait", "--for=condition=Established", "--filename", ROOT / "crds")
    cluster.serve_cards()

    cluster.create(resource("DeviceCordon", "rma", spec={"node": node.name, "device": "SIM-3", "reason": "RMA"}))
    cluster.wait_for_allocatable(node, 7)

    with Receiver() as receiver:
        receiver.answer = lambda request: 410
        add_handler(cluster, "retired", changes=["DeviceRemoved"], webhook={"url": receiver.url})
        node.remove_card(0)
        status = wait_for_handler(cluster, "retired", "Failing", dropped=1, failed=1, waiting=0)
    assert status.last_error == "webhook: the receiver answered 410 Gone"
