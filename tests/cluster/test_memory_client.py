"""Holds `MemoryClient` to the real API server: each scenario runs against both, with the same assertions."""

import asyncio
from contextlib import aclosing

import pytest

from devledger.cluster.client import connect
from devledger.cluster.errors import ConflictError, InvalidError, NotFoundError, NotLeaderError
from devledger.cluster.kinds import BINDINGS, LEASES, NODES, PODS, PROFILES
from tests.support.memory_client import MemoryClient
from tests.support.pods import pod_manifest

OTHER_UID = "00000000-0000-0000-0000-000000000000"
NAME = "conformance"


@pytest.fixture(params=["memory", "real"])
async def client(request, bare_cluster):
    if request.param == "memory":
        yield MemoryClient()
        return
    async with connect(bare_cluster.sandbox.kubeconfig) as real_client:
        yield real_client
        for kind in (PROFILES, NODES):
            await real_client.delete(kind, NAME)


@pytest.fixture
def namespace(bare_cluster):
    return bare_cluster.namespace


def profile(**fields):
    return {"metadata": {"name": NAME}, "spec": {"ignore": ["a"]}, **fields}


def lease(name=NAME, holder="a", **metadata):
    return {"metadata": {"name": name, **metadata}, "spec": {"holderIdentity": holder}}


def version(obj):
    return int(obj["metadata"]["resourceVersion"])


async def test_a_created_object_can_be_read_and_its_name_is_taken(client, namespace):
    created = await client.create(LEASES, lease(), namespace)
    assert await client.get(LEASES, NAME, namespace) == created
    assert (created["kind"], created["metadata"]["namespace"]) == ("Lease", namespace)
    assert created["metadata"].keys() >= {"uid", "creationTimestamp", "resourceVersion"}
    with pytest.raises(ConflictError):
        await client.create(LEASES, lease(), namespace)


async def test_a_missing_object_reads_as_none_deletes_quietly_and_cannot_be_changed(client, namespace):
    assert await client.get(PROFILES, NAME) is None
    await client.delete(PROFILES, NAME)
    with pytest.raises(NotFoundError):
        await client.patch(PROFILES, NAME, {"spec": {}})
    with pytest.raises(NotFoundError):
        await client.replace(PROFILES, profile(metadata={"name": NAME, "resourceVersion": "1"}))
    with pytest.raises(NotFoundError):
        await client.evict(PODS, NAME, namespace, OTHER_UID)


async def test_a_dry_run_stores_nothing(client):
    await client.create(PROFILES, profile(), dry_run=True)
    assert await client.get(PROFILES, NAME) is None


async def test_a_merge_patch_merges_maps_replaces_lists_and_removes_nulls(client):
    await client.create(PROFILES, profile(spec={"ignore": ["a", "b"], "nodeSelector": {"x": "1", "y": "2"}}))
    patched = await client.patch(PROFILES, NAME, {"spec": {"ignore": ["c"], "nodeSelector": {"x": None, "z": "3"}}})
    assert patched["spec"] == {"ignore": ["c"], "nodeSelector": {"y": "2", "z": "3"}}


async def test_labels_that_are_all_removed_leave_no_empty_map(client):
    await client.create(PROFILES, profile(metadata={"name": NAME, "labels": {"a": "b"}}))
    patched = await client.patch(PROFILES, NAME, {"metadata": {"labels": {"a": None}}})
    assert "labels" not in patched["metadata"]


async def test_a_write_that_changes_nothing_keeps_the_version(client):
    created = await client.create(PROFILES, profile())
    assert version(await client.patch(PROFILES, NAME, {"spec": {"ignore": ["a"]}})) == version(created)
    assert version(await client.patch(PROFILES, NAME, {"spec": {"ignore": ["b"]}})) > version(created)


async def test_only_a_change_of_the_spec_raises_the_generation(client):
    versions = [
        await client.create(PROFILES, profile()),
        await client.patch(PROFILES, NAME, {"metadata": {"labels": {"a": "b"}}}),
        await client.patch(PROFILES, NAME, {"status": {"nodes": 1}}, subresource="status"),
        await client.patch(PROFILES, NAME, {"spec": {"ignore": ["b"]}}),
    ]
    assert [obj["metadata"]["generation"] for obj in versions] == [1, 1, 1, 2]


async def test_the_status_subresource_alone_writes_the_status_and_writes_nothing_else(client):
    created = await client.create(PROFILES, profile(status={"nodes": 1}))
    assert "status" not in created
    assert "status" not in await client.patch(PROFILES, NAME, {"status": {"nodes": 2}})
    both = {"spec": {"ignore": ["b"]}, "status": {"nodes": 3}}
    patched = await client.patch(PROFILES, NAME, both, subresource="status")
    assert (patched["spec"], patched["status"]) == ({"ignore": ["a"]}, {"nodes": 3})


async def test_a_binding_is_written_together_with_its_status(client, namespace):
    spec = {"podName": NAME, "podUID": OTHER_UID}
    body = {"metadata": {"name": NAME}, "spec": spec, "status": {"phase": "Pending"}}
    assert (await client.create(BINDINGS, body, namespace))["status"] == {"phase": "Pending"}
    assert (await client.patch(BINDINGS, NAME, {"status": {"phase": "Bound"}}, namespace))["status"]["phase"] == "Bound"


async def test_a_write_that_builds_on_an_old_version_conflicts(client, namespace):
    first = await client.create(LEASES, lease(), namespace)
    await client.replace(LEASES, first | {"spec": {"holderIdentity": "b"}})
    old_version = {"resourceVersion": first["metadata"]["resourceVersion"]}
    with pytest.raises(ConflictError):
        await client.replace(LEASES, first | {"spec": {"holderIdentity": "c"}})
    with pytest.raises(ConflictError):
        await client.patch(LEASES, NAME, {"metadata": old_version, "spec": {"holderIdentity": "c"}}, namespace)
    with pytest.raises(ConflictError):
        await client.delete(LEASES, NAME, namespace, old_version)
    assert (await client.get(LEASES, NAME, namespace))["spec"] == {"holderIdentity": "b"}


async def test_a_request_for_a_pod_with_another_uid_is_refused(client, namespace):
    await client.create(PODS, pod_manifest(NAME), namespace)
    with pytest.raises(InvalidError):
        await client.patch(PODS, NAME, {"metadata": {"uid": OTHER_UID, "labels": {"a": "b"}}}, namespace)
    with pytest.raises(ConflictError):
        await client.delete(PODS, NAME, namespace, {"uid": OTHER_UID})
    with pytest.raises(ConflictError):
        await client.evict(PODS, NAME, namespace, OTHER_UID)


async def test_a_patch_of_a_custom_status_ignores_the_uid(client):
    created = await client.create(PROFILES, profile())
    patch = {"metadata": {"uid": OTHER_UID}, "status": {"nodes": 1}}
    patched = await client.patch(PROFILES, NAME, patch, subresource="status")
    assert (patched["metadata"]["uid"], patched["status"]) == (created["metadata"]["uid"], {"nodes": 1})


async def test_a_new_pod_is_pending_and_an_eviction_removes_it(client, namespace):
    pod = await client.create(PODS, pod_manifest(NAME), namespace)
    assert pod["status"]["phase"] == "Pending"
    await client.evict(PODS, NAME, namespace, pod["metadata"]["uid"])
    assert await client.get(PODS, NAME, namespace) is None


async def test_a_new_node_keeps_the_status_that_it_was_created_with(client):
    node = await client.create(NODES, {"metadata": {"name": NAME}, "status": {"capacity": {"example.com/gpu": "0"}}})
    assert node["status"]["capacity"] == {"example.com/gpu": "0"}


@pytest.mark.parametrize(
    ("selectors", "selected"),
    [
        ({}, "abc"),
        ({"labels": "team=x"}, "a"),
        ({"labels": "team!=x"}, "bc"),
        ({"labels": "team"}, "ab"),
        ({"labels": "!team"}, "c"),
        ({"labels": "team", "fields": "metadata.name!=a"}, "b"),
    ],
)
async def test_a_list_is_sorted_and_honours_selectors(client, namespace, selectors, selected):
    for name, labels in (("c", {}), ("a", {"team": "x"}), ("b", {"team": "y"})):
        await client.create(LEASES, lease(name, labels=labels), namespace)
    names = [obj["metadata"]["name"] async for obj in client.items(LEASES, namespace, **selectors)]
    assert "".join(names) == selected


async def test_a_list_of_metadata_has_nothing_else(client, namespace):
    await client.create(LEASES, lease(), namespace)
    (listed,) = [obj async for obj in client.items(LEASES, namespace, metadata_only=True)]
    assert (listed["metadata"]["name"], "spec" in listed) == (NAME, False)


async def test_a_watch_replays_changes_and_sees_objects_enter_and_leave_its_selector(client, namespace):
    start = await client.create(LEASES, lease(), namespace)
    selected, unselected = ({"metadata": {"labels": {"team": team}}} for team in "xy")
    for patch in (selected, {"spec": {"holderIdentity": "b"}}, unselected, selected):
        await client.patch(LEASES, NAME, patch, namespace)
    await client.delete(LEASES, NAME, namespace)

    seen = []
    stream = client.watch(LEASES, start["metadata"]["resourceVersion"], None, 10, "team=x", namespace)
    async with asyncio.timeout(10), aclosing(stream):
        while len(seen) < 5:
            change, obj = await anext(stream)
            if change != "BOOKMARK":
                seen.append((change, version(obj)))
    assert [change for change, _ in seen] == ["ADDED", "MODIFIED", "DELETED", "ADDED", "DELETED"]
    versions = [number for _, number in seen]
    assert versions == sorted(set(versions))


async def test_requests_are_counted_by_verb_resource_and_status(client):
    await client.get(PROFILES, NAME)
    await client.create(PROFILES, profile())
    await client.patch(PROFILES, NAME, {})
    await client.delete(PROFILES, NAME)
    answers = [("get", 404), ("create", 201), ("patch", 200), ("delete", 200)]
    assert client.requests == {(verb, "deviceprofiles", status): 1 for verb, status in answers}


async def test_a_fenced_client_reads_but_does_not_write(client):
    await client.create(PROFILES, profile())
    standby = client.fenced(lambda: False)
    with pytest.raises(NotLeaderError):
        await standby.delete(PROFILES, NAME)
    assert await standby.get(PROFILES, NAME)
