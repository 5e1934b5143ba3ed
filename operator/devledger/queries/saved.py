"""The past as a file tells it: the output of `kubectl get devicehistories`, perhaps with the inventories."""

from collections import defaultdict
from dataclasses import replace

from devledger.api import limits
from devledger.api.documents import Loader, describe_path, parse, read_text
from devledger.api.errors import InputError
from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.history.filters import Filter
from devledger.queries.past import Past
from devledger.queries.recent import Reading

_SAVE = "`kubectl get devicehistories,deviceinventories -o json`"


def read_past(path: str, wanted: Filter) -> Past:
    """Several copies of a node's history add up. Of its inventories, the last counts."""
    where, text = describe_path(path), read_text(path, limits.DUMP_FILE_BYTES)
    documents = Loader(limits.DUMP_FILE_VALUES).parse_documents(text, where)
    histories: defaultdict[str, list[DeviceHistory]] = defaultdict(list)
    inventories: dict[str, DeviceInventory] = {}
    for number, document in enumerate(documents, 1):
        place, kind = f"{where}: object {number}", document.get("kind", "holds" in document and "DeviceHistory")
        if kind == "DeviceHistory":
            history = parse(DeviceHistory, document, place)
            histories[history.metadata.name].append(history)
        elif kind == "DeviceInventory":
            inventory = parse(DeviceInventory, document | {"spec": {}}, place)
            inventories[inventory.metadata.name] = inventory
        else:
            raise InputError(f"{place}: is no DeviceHistory or DeviceInventory; save them with {_SAVE}")
        if "" in histories or "" in inventories:
            raise InputError(f"{place}: metadata.name: is required")
    if not histories and (documents or "items" not in text):
        raise InputError(f"{where}: has no DeviceHistory; save them with {_SAVE}")
    reading = Reading.of(wanted)
    for node in histories.keys() | inventories.keys():
        reading.add(node, histories[node], inventories.get(node))
    note = "as if its running holds still ran" if inventories else "which has no inventories, and so no running holds"
    return replace(Past.of(reading, f"{where}, {note}", []), inventories=list(inventories.values()))
