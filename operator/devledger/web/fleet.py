"""The data of the Fleet view: the answer of `devledger devices`, grouped by node."""

from collections import defaultdict
from itertools import groupby

from devledger.api.model import Json
from devledger.api.status import Device
from devledger.queries.census import Census, Scope, read_census
from devledger.queries.devices import Devices, ListedDevice
from devledger.queries.matching import list_spellings
from devledger.queries.reader import Reader
from devledger.web.answers import gap_to_json
from devledger.web.device_notes import DeviceNotes, RunningTests, read_running_tests

_HOLDER_FIELDS = {"namespace", "pod", "memory_mib"}
# The page does not show these, and in a large fleet they would be much of the response.
_OMITTED_DEVICE_FIELDS = {
    "hardware_id",
    "source",
    "attributes",
    "paths",
    "vendor",
    "type",
    "index",
    "minor",
    "numa_node",
    "pci_bus_id",
}


def _device_to_json(row: ListedDevice) -> Json:
    holders = [holder.model_dump(include=_HOLDER_FIELDS, exclude_none=True) for holder in row.holders]
    device = row.device.model_dump(mode="json", exclude=_OMITTED_DEVICE_FIELDS, exclude_defaults=True)
    return device | {"memoryMiB": row.memory_mib, "holders": holders, "names": _list_other_names(row.device)}


def _list_other_names(device: Device) -> list[str]:
    """Returns the further names that the commands take for the device, so that the page's search finds them too."""
    sent_anyway = (device.id, device.serial, device.parent)
    return [name for name in list_spellings(device) if name and name not in sent_anyway]


def build_fleet(census: Census, scope: Scope, node: str | None = None, tests: RunningTests | None = None) -> Json:
    """Returns the Fleet view's data for all nodes of the census, or only for `node`."""
    # One namespace's bindings cannot show that a device is free, so then only the devices that it holds are listed.
    namespace = census.namespace or scope.only_namespace
    answer = Devices(node, Scope(namespace)).answer_from_census(census)

    nodes: defaultdict[str | None, Json] = defaultdict(lambda: {"devices": [], "gaps": []})
    for name, rows in groupby(answer.rows, lambda row: row.node):
        notes = DeviceNotes(census, name, namespace, tests or {})
        for row in rows:
            device = _device_to_json(row)
            notes.add_to(device, row)
            nodes[name]["devices"].append(device)
    general_gaps = []
    for gap in answer.gaps:
        node_name = gap.node or node
        if node_name is None:
            general_gaps.append(gap_to_json(gap))
        else:
            nodes[node_name]["gaps"].append(gap_to_json(gap))
    return {
        "loaded": True,
        "namespace": namespace,
        "gaps": general_gaps,
        "nodes": [{"name": name, **contents} for name, contents in nodes.items()],
    }


async def read_fleet(cluster: Reader, scope: Scope, node: str | None = None) -> Json:
    """Reads the Fleet view's data from the cluster, and adds the API server's address."""
    census = await read_census(cluster, scope, node)
    has_cordons = any(row.cordon for _, row in census.devices)
    tests = await read_running_tests(cluster) if has_cordons else {}
    census.gaps += cluster.gaps
    return build_fleet(census, scope, node, tests) | {"origin": cluster.client.identity.endpoint.server}
