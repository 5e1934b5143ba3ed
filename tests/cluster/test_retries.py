"""A device whose last run failed is chosen last, however the pod asks for it."""

import pytest

from devledger.api import names
from tests.support import dra
from tests.support.dra import DRA_GPU, dra_resource
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually

FAILING = "exit 1"


@pytest.mark.parametrize("resource", [SIM_GPU, DRA_GPU])
def test_each_retry_gets_another_card(cluster, resource):
    node = cluster.node1
    if resource == DRA_GPU:
        dra.serve(cluster, node, dra_resource())
    else:
        cluster.serve_cards(node)

    def list_failed_cards():
        [served] = [entry for entry in cluster.inventory(node).status.resources if entry.name == resource]
        return served.last_run_failed

    def fail_on_a_card(annotations):
        """The pod is deleted afterwards, since the failure must be remembered without it."""
        pod = cluster.run_pod(resources={resource: 1}, on=node, command=FAILING, annotations=annotations)
        pod.wait_for("Failed")
        card = eventually(lambda: cluster.binding(pod) and cluster.binding(pod).status.device_ids)
        eventually(lambda: list_failed_cards()[-1:] == [card])
        if resource == DRA_GPU:
            eventually(lambda: list(dra.published(cluster, node))[-1] == card)
        pod.delete()
        return card

    pin = {names.AVOID_ANNOTATION: "SIM-7"}
    cards = [fail_on_a_card(annotations) for annotations in ({}, pin, {})]
    assert len(set(cards)) == 3
