"""What `free`, `explain` and `plan` say where a plain limit gets no device through DRA."""

import pytest

from devledger.api.merge import EffectiveSpec
from devledger.api.status import Problem
from devledger.ledger.configuration import configure
from devledger.queries.explain import NotPlaced, PlacementInputs, predict
from devledger.queries.free import compute_capacities
from devledger.queries.plan.move_to_dra import VersionedNode, list_delays
from tests.unit.placement.builders import GPU, cards, hold, inventory, pod

CAUSE = "Kubernetes 1.34 sends no plain limit through DRA"


def just_moved(name, held=()):
    moved = inventory(name, cards(4), held=held, via="DRA", capacity=4)
    problem = Problem(reason="PluginRemembered", resource=GPU, message=CAUSE, blocks_plain_limits=True)
    return moved.replace(status=moved.status.replace(problems=[problem]))


def test_free_counts_the_devices_that_only_a_claim_can_get():
    settled = inventory("node-2", cards(4), via="DRA", capacity=4)
    (row,) = compute_capacities([just_moved("node-1", [hold("SIM-0")]), settled], {}).rows
    assert (row.free, row.free_only_by_claim) == (7, 3)
    assert compute_capacities([settled], {}).rows[0].free_only_by_claim is None


def test_explain_says_that_a_plain_limit_waits_unless_another_node_takes_it():
    alone = PlacementInputs([just_moved("node-1")], {})
    assert predict(pod(), alone) == NotPlaced("Unschedulable", f"node-1 has free devices, but {CAUSE}")
    assert predict(pod(use="SIM-1"), alone).devices == ["SIM-1"]
    assert predict(pod(), PlacementInputs([just_moved("node-1"), inventory("node-2")], {})).node == "node-2"


@pytest.mark.parametrize(
    ("version", "capacity", "via_today", "is_delayed"),
    [
        ("v1.34.3", {GPU: 8}, None, True),
        ("v1.35.0", {GPU: 8}, None, False),
        ("v1.34.3", {}, None, False),
        ("v1.34.3", {GPU: 0}, "DRA", False),
    ],
    ids=["moves on 1.34", "moves on 1.35", "new on the node", "has moved before"],
)
def test_plan_tells_of_the_wait_only_if_the_edit_causes_it(version, capacity, via_today, is_delayed):
    status = {"capacity": capacity, "nodeInfo": {"kubeletVersion": version}}
    node = VersionedNode.model_validate({"metadata": {"name": "node-1"}, "status": status})
    spec = {"resources": [{"name": GPU, "via": "DRA", "groups": [{"paths": [{"path": "/dev/sim*"}]}]}]}
    edit = configure(spec, None, {}, {}, EffectiveSpec())
    delays = list_delays(node, inventory(held=[hold("SIM-0")], via=via_today).status, edit.spec)
    assert [delay.holders for delay in delays] == ([["default/holder"]] if is_delayed else [])
