"""What a user gets from the aggregated API, and above all what a tenant does not get."""

import json

import pytest
from aiohttp.test_utils import RawTestServer, TestClient

from devledger.api import archive
from devledger.api.model import format_time
from devledger.archive import question, wire
from devledger.archive.store import billing
from devledger.cluster import kinds
from devledger.cluster.errors import ServerUnavailableError
from tests.unit.archive.store.builders import NODE, at, history, hold, inventory, numbered
from tests.unit.archive.world import START
from tests.unit.placement import builders as placement

TABLE = {"Accept": "application/json;as=Table;v=v1;g=meta.k8s.io"}


@pytest.fixture
async def teams(world):
    """A running archive with one hold of team-a and one of team-b."""
    world.create_namespace("team-a")
    world.create_namespace("team-b")
    await world.put(history(hold("ours", 10, 46), hold("theirs", 20, 92, "GPU-1", namespace="team-b")))
    await world.start()
    return world


async def test_a_tenant_gets_only_its_namespace_and_an_administrator_gets_all(teams):
    assert await teams.pods("team-a") == ["ours"]
    assert await teams.pods() == ["theirs", "ours"]
    usage = await teams.list(kinds.USAGES, "team-a")
    assert (usage.values("key"), usage.values("deviceHours")) == (["team-a"], [0.01])
    assert usage.values("metadata")[0]["namespace"] == "team-a"
    assert "GPU-1" not in json.dumps((await teams.list(kinds.SUSPECTS, "team-a")).body)


@pytest.mark.parametrize(
    "query",
    [
        {"fieldSelector": "metadata.namespace=team-b"},
        {"filter": '{"namespace": "team-b"}'},
        {"fieldSelector": "pod=theirs"},
        {"fieldSelector": "device=GPU-1"},
    ],
)
async def test_no_selector_gives_a_tenant_another_namespaces_hold(teams, query):
    assert await teams.pods(**query) == ["theirs"]
    assert await teams.pods("team-a", **query) == []


async def test_a_recreated_namespace_does_not_see_its_predecessors_holds(teams):
    assert await teams.pods("team-a") == ["ours"]
    await teams.delete(kinds.NAMESPACES, "team-a")
    assert await teams.pods("team-a") == []

    teams.create_namespace("team-a", second=50)
    await teams.put(inventory(hold("successor", 60)))
    assert await teams.pods("team-a") == ["successor"]
    assert await teams.pods("team-a", filter=json.dumps({"createdSince": format_time(at(0))})) == ["successor"]
    assert await teams.pods(fieldSelector="metadata.namespace=team-a") == ["successor", "ours"]


async def test_a_tenant_learns_from_when_its_answer_is_complete_but_not_where_holds_were_lost(teams):
    await teams.put(history(node="node-2", uid="second", whole_from=30))
    await teams.put(history(node="node-3", uid="third", whole_from=40))
    assert (await teams.list(kinds.ARCHIVE_GAPS)).values("node") == ["node-3", "node-2", NODE]
    for query in ({}, {"fieldSelector": "node=node-2"}):
        gaps = await teams.list(kinds.ARCHIVE_GAPS, "team-a", **query)
        assert (gaps.values("node"), gaps.values("until")) == ([None], [format_time(at(40))])
    (warning,) = (await teams.list(kinds.HOLDS, "team-a")).warnings
    assert format_time(at(40)) in warning
    assert "node-" not in warning


async def test_a_bill_warns_only_the_tenant_whose_hold_is_dated_in_the_future(teams):
    await teams.put(inventory(hold("early", START + 1800, namespace="team-b")))
    (warning,) = (await teams.list(kinds.USAGES, "team-b")).warnings
    assert f"team-b/early at {format_time(at(START + 1800))}" in warning
    assert (await teams.list(kinds.USAGES, "team-a")).warnings == []


async def test_a_tenant_sees_what_is_free_but_not_who_holds_the_rest(teams):
    held = [placement.hold("SIM-0", pod="secret-pod")]
    await teams.put(placement.inventory("gpus", placement.cards(2, model="A100"), held=held))
    free_devices = await teams.list(kinds.FREE_DEVICES, "team-a")
    capacities = await teams.list(kinds.CAPACITIES, "team-a")
    assert (free_devices.values("pin"), capacities.values("free")) == (["gpus/SIM-1"], [1])
    assert "secret-pod" not in json.dumps([free_devices, capacities])
    assert (await teams.list(kinds.FREE_DEVICES, "team-a", fieldSelector="model=H100")).values("pin") == []


@pytest.mark.parametrize(
    ("path", "options", "status"),
    [
        (kinds.CHANGES.path("team-a"), {}, 404),
        (kinds.ARCHIVE_STATUSES.path("team-a"), {}, 404),
        (kinds.HOLDS.path("team-a", "ours"), {}, 404),
        (f"/apis/{archive.API_VERSION}/pods", {}, 404),
        (kinds.HOLDS.path(), {"method": "DELETE"}, 405),
        (kinds.HOLDS.path(), {"watch": "true"}, 405),
        (kinds.HOLDS.path(), {"fieldSelector": "colour=red"}, 400),
        (kinds.HOLDS.path(), {"continue": "x"}, 400),
        (kinds.USAGES.path(), {"by": "colour"}, 400),
    ],
)
async def test_what_is_not_served_is_refused_with_a_status_object(teams, path, options, status):
    reply = await teams.request(path, **options)
    assert (reply.status, reply.body["kind"], reply.body["code"]) == (status, "Status", status)


async def test_a_database_outage_is_reported_with_its_cause_only_in_the_status_and_the_log(teams, caplog):
    teams.database_state = "down"
    reply = await teams.list(kinds.HOLDS, "team-a")
    assert reply.status == 503
    assert reply.body["message"] == "the archive cannot read its database; `devledger doctor` tells more"
    assert "archive.db" in caplog.text
    assert "cannot read the database" in (await teams.status())["problem"]
    assert teams.router.requests["deviceholds", "503"] == 1


async def test_a_tenant_gets_no_holds_while_its_namespace_cannot_be_read(teams):
    teams.client.fail("get", kinds.NAMESPACES, ServerUnavailableError("down"))
    reply = await teams.list(kinds.HOLDS, "team-a")
    assert reply.status == 503
    assert "cannot read the cluster" in reply.body["message"]


async def test_pages_have_each_hold_once_and_only_the_first_has_warnings(world):
    await world.put(history(*numbered(0, 4)))
    await world.start()
    first = await world.list(kinds.HOLDS, limit=2)
    second = await world.list(kinds.HOLDS, limit=2, **first.body["metadata"])
    assert (first.values("pod"), second.values("pod")) == (["pod-3", "pod-2"], ["pod-1", "pod-0"])
    assert second.body["metadata"] == {}
    assert (len(first.warnings), second.warnings) == (1, [])


async def test_a_client_that_asks_for_no_pages_is_warned_of_a_cut_list(teams, monkeypatch):
    monkeypatch.setattr(question, "MAX_PAGE_SIZE", 1)
    reply = await teams.list(kinds.HOLDS)
    assert reply.values("pod") == ["theirs"]
    assert reply.warnings[0].startswith("Only the first 1 are listed")


async def test_a_running_hold_counts_up_to_the_present(world):
    await world.put(inventory(hold("running", START)))
    await world.start()
    await world.clock.run_for(7200, step=7200)
    assert (await world.list(kinds.USAGES)).values("deviceHours") == [2]
    assert (await world.list(kinds.USAGES, fieldSelector="since=1h")).values("deviceHours") == [1]


@pytest.mark.parametrize(
    ("query", "keys"),
    [
        ({}, {"namespace": "team-a", "resource": "example.com/gpu"}),
        ({"fieldSelector": "by=node"}, {"node": NODE}),
        ({"fieldSelector": "by=label:team,by=node"}, {"label:team": "", "node": NODE}),
        ({"fieldSelector": r"by=node\,namespace,select=id\=GPU-0"}, {"node": NODE, "namespace": "team-a"}),
    ],
)
async def test_usage_is_grouped_by_each_key_that_is_given(teams, query, keys):
    usage = await teams.list(kinds.USAGES, "team-a", **query)
    assert (usage.values("keys"), usage.values("key")) == ([keys], list(keys.values())[:1])


async def test_a_tenant_pays_its_part_of_a_shared_device_and_is_told_nothing_of_the_rest(world):
    world.create_namespace("team-a")
    await world.put(history(hold("ours", 10, 82), hold("theirs", 10, 82, namespace="team-b")))
    await world.start()
    usage = await world.list(kinds.USAGES, "team-a")
    assert (usage.values("deviceHours"), (await world.list(kinds.USAGES)).values("deviceHours")) == ([0.01], [0.01] * 2)
    assert "team-b" not in json.dumps(usage)
    assert (await world.list(kinds.USAGES, "team-a", fieldSelector="unheld=true")).status == 400


@pytest.mark.parametrize(("headers", "name"), [({}, "items"), (TABLE, "rows")])
@pytest.mark.parametrize("chunk_size", [1, 2])
async def test_a_list_that_is_sent_in_chunks_is_the_same(teams, monkeypatch, headers, name, chunk_size):
    at_once = (await teams.list(kinds.USAGES, headers=headers)).body
    monkeypatch.setattr(wire, "_ENTRIES_PER_CHUNK", chunk_size)
    async with TestClient(RawTestServer(teams.router.handle)) as client:
        response = await client.get(kinds.USAGES.path(), headers=headers)
        assert (response.headers["Transfer-Encoding"], await response.json()) == ("chunked", at_once)
    assert len(at_once[name]) == 2


async def test_a_bill_with_more_rows_than_the_archive_has_room_for_is_refused(teams, monkeypatch):
    monkeypatch.setattr(billing, "MAX_USAGE_ROWS", 1)
    reply = await teams.list(kinds.USAGES)
    assert (reply.status, "group it by fewer keys" in reply.body["message"]) == (400, True)


async def test_kubectl_gets_a_table(teams):
    table = (await teams.list(kinds.HOLDS, "team-a", headers=TABLE)).body
    (row,) = table["rows"]
    shown = {}
    for column, cell in zip(table["columnDefinitions"], row["cells"], strict=True):
        if column["priority"] == 0:
            shown[column["name"]] = cell
    times = {"Started": format_time(at(10)), "Ended": format_time(at(46))}
    assert shown == {"Pod": "ours", "Node": NODE, "Devices": "GPU-0", "Outcome": "Succeeded", **times}
    assert row["object"]["kind"] == "PartialObjectMetadata"


async def test_every_kind_that_discovery_names_can_be_listed_and_nothing_more(teams):
    resources = (await teams.request(f"/apis/{archive.API_VERSION}")).body["resources"]
    assert len(resources) == 8
    for resource in resources:
        assert resource["verbs"] == ["list"]
        path = f"/apis/{archive.API_VERSION}/{resource['name']}"
        assert (await teams.request(path)).body["kind"] == f"{resource['kind']}List"
        assert (await teams.request(path, headers=TABLE)).body["kind"] == "Table"
