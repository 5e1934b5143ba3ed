"""What the operator makes of the change `UnheldUse`: its Events, and what handlers get."""

import json
from datetime import UTC, datetime

import pytest

from devledger.api.model import Metadata
from devledger.api.unheld import UnheldUse
from devledger.cluster.errors import ForbiddenError
from devledger.cluster.kinds import CORDONS, EVENTS, PODS
from devledger.ledger.strangers.notices import build_change
from devledger.reactions.event import EventReaction
from devledger.reactions.handlers.cordon import CordonChannel, CordonTracker
from devledger.reactions.handlers.job import build_job
from devledger.reactions.handlers.message import Message
from tests.support.memory_client import MemoryClient
from tests.support.nvml import uuid
from tests.unit.reactions.builders import facts
from tests.unit.reactions.test_handler_plans import taken

T0 = datetime(2026, 1, 1, tzinfo=UTC)
THIEF = {"namespace": "team-b", "pod": "thief", "pod_uid": "uid-thief", "container": "main"}
USE = UnheldUse(kind="Uses", device="SIM-0", hardware_id=uuid(0), since=T0, process="miner", pid=7, **THIEF)
CHANGE = build_change(USE, [], T0).replace(sequence=1, holders=["team-a/victim"])


def client_with_pod(uid="uid-thief", node="node-1"):
    client = MemoryClient()
    client.put(PODS, {"metadata": {"name": "thief", "namespace": "team-b", "uid": uid}, "spec": {"nodeName": node}})
    return client


async def post_events(client):
    """Returns the messages by namespace."""
    for action in EventReaction().plan(facts(), [CHANGE]):
        assert await action.apply(client)
    return {event["metadata"]["namespace"]: event["message"] for event in client.every(EVENTS)}


async def test_the_strangers_pod_gets_one_event_and_no_event_names_another_namespace():
    client = client_with_pod()
    await post_events(client)
    messages = await post_events(client)
    assert len(client.every(EVENTS)) == 2
    assert messages["team-b"].startswith("The process miner in the container main uses SIM-0, which this pod does not")
    assert "victim" not in json.dumps(messages)
    for secret in ("thief", "team-b", "miner"):
        assert secret not in messages["default"]


@pytest.mark.parametrize("pod", [{"uid": "uid-of-a-namesake"}, {"node": "node-2"}])
async def test_an_agent_cannot_have_another_pod_accused(pod):
    assert list(await post_events(client_with_pod(**pod))) == ["default"]


async def test_a_namespace_that_refuses_events_holds_up_no_change():
    client = client_with_pod()
    client.fail("create", EVENTS, ForbiddenError("exceeded quota"))
    assert list(await post_events(client)) == ["default"]


def test_a_handler_gets_the_change_only_by_name_and_with_for_only_while_the_use_lasts():
    lasting, over = facts(changes=[CHANGE], unheldUses=[USE.replace(pid=8)]), facts(changes=[CHANGE])
    assert taken(lasting) == []
    assert taken(over, changes=["UnheldUse"]) == [1]
    patient = {"changes": ["UnheldUse"], "for": "5m"}
    assert (taken(lasting, **patient), taken(over, **patient)) == ([1], [])


def test_a_job_is_told_the_pod_and_the_process():
    template = {"spec": {"template": {"spec": {"containers": [{}]}}}}
    job = build_job(template, Metadata(name="look"), Message.from_change(facts(), CHANGE))
    variables = {entry["name"]: entry["value"] for entry in job["spec"]["template"]["spec"]["containers"][0]["env"]}
    names = ("USE_KIND", "POD_NAMESPACE", "POD", "PROCESS", "PID")
    assert [variables[f"DEVLEDGER_{name}"] for name in names] == ["Uses", "team-b", "thief", "miner", "7"]


async def test_a_handlers_cordon_does_not_name_the_stranger():
    client = MemoryClient()
    channel = CordonChannel("strangers", False, CordonTracker(lambda _: None))
    await channel.deliver(client, Message.from_change(facts(), CHANGE))
    (cordon,) = client.every(CORDONS)
    assert cordon["spec"]["reason"].startswith("UnheldUse: SIM-0 is used by a process that does not hold it")
    assert "thief" not in json.dumps(cordon)
