"""Which changes a handler gets, and what it makes of them."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.api.cordon import DeviceCordon
from devledger.api.handler import HandlerSpec
from devledger.api.model import Metadata
from devledger.api.status import ChangeType
from devledger.devices import selector
from devledger.reactions.handlers.cordon import CordonChannel, CordonTracker
from devledger.reactions.handlers.formats import render_slack_message
from devledger.reactions.handlers.job import build_job
from devledger.reactions.handlers.message import Message
from devledger.reactions.handlers.selection import ActionStart, ChangeFilter, ChangePosition
from tests.unit.placement.builders import GPU
from tests.unit.reactions.builders import BROKEN, facts, gpus

T0 = datetime(2026, 1, 1, tzinfo=UTC)
SAMPLE = Message.sample("id", ChangeType.REMOVED)


def node_with(*lines, **fields):
    """Each line is like `Removed SIM-0 5`, with the second in which it happened."""
    changes = [
        {
            "sequence": sequence,
            "type": f"Device{kind}",
            "device": device,
            "resource": GPU,
            "model": "Old",
            "message": "",
        }
        | {"time": T0 + timedelta(seconds=int(second))}
        for sequence, (kind, device, second) in enumerate(map(str.split, lines), 1)
    ]
    return facts(changes=changes, **fields)


def taken(node, start=None, **fields):
    spec = HandlerSpec.model_validate(fields)
    change_filter = ChangeFilter(spec, selector.parse(spec.select), start or ActionStart(T0))
    return [change.sequence for change in node.status.changes if change_filter.accepts(node, change)]


@pytest.mark.parametrize(
    ("spec", "sequences"),
    [
        ({}, [1, 2, 3]),
        ({"changes": ["DeviceRemoved"]}, [2, 3]),
        ({"select": "model=*H100*, index=1"}, [2]),
        ({"select": "model=old"}, [3]),
        ({"nodeSelector": {"rack": "7"}}, []),
    ],
)
def test_filters(spec, sequences):
    assert taken(node_with("Unhealthy SIM-0 0", "Removed SIM-1 0", "Removed unlisted 0"), **spec) == sequences


@pytest.mark.parametrize(
    ("lines", "sequences"),
    [
        (["Removed SIM-0 0", "Added SIM-0 30"], [2]),
        (["Removed SIM-0 0", "Added SIM-0 31"], [1, 2]),
        (["Removed SIM-0 0", "Added SIM-1 1"], [1, 2]),
        (["Unhealthy SIM-0 0", "Changed SIM-0 1", "Removed SIM-0 2"], [1, 2, 3]),
        (["Unhealthy SIM-0 0", "Recovered SIM-0 0", "Unhealthy SIM-0 0"], [3]),
    ],
)
def test_for_passes_over_what_is_undone_in_that_time(lines, sequences):
    assert taken(node_with(*lines), **{"for": "30s"}) == sequences


@pytest.mark.parametrize(
    ("backlog", "sequences"),
    [
        (None, [2, 3]),
        ({}, [1, 2, 3]),
        ({"node-1": ChangePosition("uid", 3)}, [3]),
        ({"node-1": ChangePosition("earlier", 3)}, [1, 2, 3]),
    ],
)
def test_a_new_handler_starts_from_now_and_needs_no_clock_where_the_leader_saw_it_come(backlog, sequences):
    node = node_with("Removed a -60", "Removed b 0", "Removed c 1")
    assert taken(node, ActionStart(T0, backlog)) == sequences


def test_what_cordons():
    node = node_with(
        *("Unhealthy SIM-0 0", "Unhealthy SIM-1 0", "Removed unlisted 0", "Added SIM-1 0", "Removed SIM-0 0"),
        devices=gpus(changed={0: BROKEN}),
    )
    tracker = CordonTracker(lambda name: ChangePosition("uid", 1))

    def wanted(node, faults_only=True):
        return [
            each.sequence for each in node.status.changes if CordonChannel("it", faults_only, tracker).wants(node, each)
        ]

    assert (wanted(node), wanted(node, faults_only=False)) == ([1, 5], [1, 4, 5])
    by_hand = {"metadata": {}, "spec": {"node": "node-1", "device": "SIM-0"}}
    tracker.put("it", by_hand)
    assert (
        wanted(replace(node, cordons=[DeviceCordon.model_validate(by_hand)])),
        list(tracker.list_handler_cordons()),
    ) == (
        [],
        [],
    )
    tracker.drop("it", None)
    assert wanted(node) == [5]


def test_an_id_tells_changes_apart():
    node = node_with("Removed a 0", "Removed a 0")
    first, second = node.status.changes
    changes = [first, second, first.replace(lost=3), first.replace(time=T0 + timedelta(days=1))]
    ids = {
        Message.from_change(each, change).id for each in (node, node, replace(node, uid="other")) for change in changes
    }
    assert len(ids) == 8


def test_slack_gets_device_text_as_text():
    message = SAMPLE.replace(message="<!channel> &amp;\n<http://a|b>", holders=tuple(f"a/{n}" for n in range(12)))
    body = render_slack_message(message)
    assert body["mrkdwn"] is False
    assert body["text"].splitlines() == [
        "DeviceRemoved on sample-node: &lt;!channel&gt; &amp;amp; &lt;http://a|b&gt;",
        "Device: sample-device (Sample)",
        "Held by: a/0, a/1, a/2, a/3, a/4, a/5, a/6, a/7, a/8, a/9 and 2 more",
    ]


def job(message=SAMPLE, name="look", **spec):
    own = [{"name": "DEVLEDGER_NODE", "value": "other"}, {"name": "OWN", "value": "$(DEVLEDGER_NODE)"}]
    pod = {"nodeName": "other", "initContainers": [{}], "containers": [{"env": own}]}
    return build_job({"spec": {"template": {"spec": pod}, **spec}}, Metadata(name=name), message)


def test_a_job_has_the_change_before_the_variables_of_its_template():
    pod = job()["spec"]["template"]["spec"]
    [init], [main] = pod["initContainers"], pod["containers"]
    assert main["env"] == [*init["env"], {"name": "OWN", "value": "$(DEVLEDGER_NODE)"}]
    assert {"name": "DEVLEDGER_NODE", "value": "sample-node"} in init["env"]
    assert "nodeName" not in pod


@pytest.mark.parametrize(("spec", "seconds"), [({}, 604_800), ({"ttlSecondsAfterFinished": 0}, 600)])
def test_a_job_outlasts_a_change_of_leader(spec, seconds):
    assert job(**spec)["spec"]["ttlSecondsAfterFinished"] == seconds


@given(st.from_regex(r"[a-z0-9]([a-z0-9.-]{0,60}[a-z0-9])?", fullmatch=True))
def test_a_job_has_a_name_that_kubernetes_takes(name):
    made = job(SAMPLE.replace(node=name * 3), name)["metadata"]["name"]
    assert len(made) <= 52
    assert (made[0] + made.replace("-", "")).isalnum()
