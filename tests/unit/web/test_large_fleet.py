"""The shortcuts that the page takes on a large fleet must give the answers that the commands give."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devledger.api.errors import InputError
from devledger.cluster import kinds
from devledger.queries.census import Census, Scope, build_brief_census, build_census
from devledger.queries.devices import Devices
from devledger.queries.matching import match_devices
from devledger.queries.reader import Reader
from devledger.web.device_names import MAX_NODES_OF_NAME, DeviceNameIndex
from tests.support.memory_client import MemoryClient
from tests.unit.placement.builders import cards, hold, inventory

HELD_DEVICES = st.fixed_dictionaries(
    {"id": st.sampled_from(["SIM-0", "SIM-1", "SIM-2", "unlisted"]), "kubeletID": st.sampled_from(["a", "b"])},
    optional={"memoryMiB": st.just(1024), "share": st.sampled_from([0, 0.5])},
) | st.just({"id": "unknown", "kubeletID": "c", "unknown": True})
ASSIGNMENTS = st.builds(
    lambda fields: hold() | fields | {"pod": fields["podUID"], "namespace": fields["podUID"][0]},
    st.fixed_dictionaries(
        {
            "podUID": st.sampled_from(["a1", "a2", "b1", "b2"]),
            "container": st.sampled_from(["main", "init", ""]),
            "devices": st.lists(HELD_DEVICES, min_size=1, max_size=2),
        },
        optional={"endedAt": st.just("2026-01-02T00:00:00Z"), "omitted": st.just(2), "startEstimated": st.just(True)},
    ),
)


def list_devices(census, scope):
    answer = Devices(scope=scope).answer_from_census(census)
    holders = {}
    for row in answer.rows:
        holders[row.device.id] = sorted(row.holders, key=lambda holder: holder.pod_uid)
    return holders, set(answer.gaps)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(ASSIGNMENTS, max_size=4), st.sampled_from([Scope(), Scope("a")]))
def test_a_brief_census_lists_the_same_holders_and_gaps_as_a_full_one(assignments, scope):
    node = inventory(devices=cards(3), held=assignments)
    assert list_devices(build_brief_census(node), scope) == list_devices(build_census([node]), scope)


def build_index(inventories):
    client = MemoryClient()
    index = DeviceNameIndex()
    for node in inventories:
        client.put(kinds.INVENTORIES, node.to_json())
        index.update_node(node.metadata.name, build_brief_census(node))
    return index, Reader(client)


MOVED = {"hardwareID": "serial:1654", "serial": "1654"}
FLEET = [
    inventory("a", cards(2, prefix="A-", changed={1: MOVED | {"paths": ["/dev/sim1"], "pciBusID": "0000:3b:00.0"}})),
    inventory("b", cards(2, prefix="B-", changed={0: MOVED | {"missingSince": "2026-01-01T00:00:00Z"}})),
    inventory("c", cards(11, prefix="C-"), held=[hold("C-3")]),
]


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("C-1", ["c"]),
        ("c-1", ["c"]),
        ("c/c-1", ["c"]),
        ("C-3::0", ["c"]),
        ("A-0", ["a"]),
        ("A-1", ["a", "b"]),
        ("1654", ["a", "b"]),
        ("a/dev/sim1", ["a", "b"]),
        ("00000000:3B:00.0", ["a", "b"]),
        ("16", []),
    ],
)
async def test_the_index_reads_only_the_nodes_that_decide_what_a_name_means(name, nodes):
    index, reader = build_index(FLEET)
    census = await index.read_census(reader, name)
    assert sorted(census.statuses) == nodes
    assert match_devices(name, census) == match_devices(name, build_census(FLEET))


async def test_the_index_forgets_a_node_that_is_gone():
    index, reader = build_index(FLEET)
    index.update_node("c", Census())
    assert not (await index.read_census(reader, "C-1")).statuses


async def test_a_name_that_very_many_nodes_have_needs_its_node():
    index, reader = build_index([inventory(f"node-{number}", cards(1)) for number in range(MAX_NODES_OF_NAME + 1)])
    with pytest.raises(InputError, match="matches devices on 101 nodes; name one as NODE/ID"):
        await index.read_census(reader, "sim")
    assert list((await index.read_census(reader, "node-7/sim")).statuses) == ["node-7"]
