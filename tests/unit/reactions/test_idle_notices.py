"""What handlers and reactions make of the change `HoldIdle`."""

from datetime import timedelta

import pytest

from devledger.api.status import ChangeType
from devledger.reactions.event import EventReaction
from devledger.reactions.handlers.cordon import CordonChannel, CordonTracker
from devledger.reactions.handlers.formats import render_cloud_event
from devledger.reactions.handlers.job import _build_variables
from devledger.reactions.handlers.message import Message
from tests.unit.reactions.builders import BROKEN, facts, gpus
from tests.unit.reactions.test_handler_plans import T0, taken

SINCE = T0 - timedelta(minutes=30)
POD = {"namespace": "ml", "pod": "lab-0", "podUID": "1", "owner": "StatefulSet/lab", "labels": {"team": "vision"}}
HOLD = POD | {"devices": ["SIM-0"], "heldDevices": 1, "idleSince": SINCE}
NOTICE = {"sequence": 1, "time": T0, "type": "HoldIdle", "device": "SIM-0", "resource": gpus()[0]["resource"]}
NOTICE |= {"message": "ml/lab-0 is idle", "hold": HOLD}


def node_with_notice(idle_since=SINCE, **assignment):
    activity = [{"device": "SIM-0", "idleSince": idle_since}]
    held = POD | {"container": "main", "resource": "r", "devices": [], "startedAt": SINCE, "activity": activity}
    return facts(changes=[NOTICE], assignments=[held | assignment])


def test_only_a_handler_that_names_the_change_gets_it_or_cordons_for_it():
    node = node_with_notice()
    assert (taken(node), taken(node, changes=["HoldIdle"])) == ([], [1])
    faults_only = CordonChannel("handler", True, CordonTracker(lambda name: None))
    assert not faults_only.wants(node, node.status.changes[0])


@pytest.mark.parametrize(
    ("state", "sequences"),
    [({}, [1]), ({"idle_since": None}, []), ({"idle_since": T0 + timedelta(hours=1)}, []), ({"endedAt": T0}, [])],
)
def test_for_skips_a_pod_that_has_worked_or_ended_in_the_meantime(state, sequences):
    assert taken(node_with_notice(**state), changes=["HoldIdle"], **{"for": "24h"}) == sequences


def test_a_notice_does_not_date_a_later_fault_of_its_device():
    failed_at = T0 + timedelta(hours=5)
    fault = NOTICE | {"sequence": 2, "skipped": 1, "time": failed_at, "type": "DeviceUnhealthy", "hold": None}
    node = facts(changes=[NOTICE, fault], devices=gpus(changed={0: BROKEN}))
    assert node.find_fault_start(node.status.devices[0]) == failed_at


def test_webhooks_and_jobs_get_the_pod_and_other_changes_have_no_such_field():
    node = node_with_notice()
    message = Message.from_change(node, node.status.changes[0])
    assert render_cloud_event(message)["data"]["hold"] == HOLD | {"idleSince": "2025-12-31T23:30:00Z"}
    variables = _build_variables(message)
    assert (variables["DEVLEDGER_POD"], variables["DEVLEDGER_POD_LABELS"]) == ("lab-0", "team=vision")
    assert "hold" not in render_cloud_event(Message.sample("id", ChangeType.REMOVED))["data"]


def test_a_message_can_be_kept_in_a_set_as_the_runner_does():
    node = node_with_notice()
    assert len({Message.from_change(node, node.status.changes[0]) for _ in range(2)}) == 1


def test_only_the_pods_own_event_names_it():
    node = node_with_notice()
    on_pod, on_inventory = EventReaction().plan(node, node.status.changes)
    assert (on_pod.subject.namespace, on_pod.event.message) == ("ml", "ml/lab-0 is idle")
    assert on_inventory.event.message == "a pod has done no work on SIM-0 since 2025-12-31T23:30:00Z"
