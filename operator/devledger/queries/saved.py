"""Reads the past from a file: the output of `kubectl get devicehistories`, with or without the inventories."""

from collections import defaultdict
from dataclasses import replace

from devledger.api import limits
from devledger.api.documents import Loader, describe_path, parse, read_text
from devledger.api.errors import InputError
from devledger.api.kinds import DeviceHistory, DeviceInventory
from devledger.api.model import Json
from devledger.history.filters import Filter
from devledger.queries.past import HistorySource
from devledger.queries.recent import LoadedHistories

_SAVE_COMMAND = "`kubectl get devicehistories,deviceinventories -o json`"


def read_saved_histories(path: str, wanted: Filter) -> HistorySource:
    """Reads the file. Several copies of a node's history are merged, and the last copy of its inventory is used."""
    file_name = describe_path(path)
    text = read_text(path, limits.DUMP_FILE_BYTES)
    documents = Loader(limits.DUMP_FILE_VALUES).parse_documents(text, file_name)
    histories: defaultdict[str, list[DeviceHistory]] = defaultdict(list)
    inventories: dict[str, DeviceInventory] = {}
    for number, document in enumerate(documents, 1):
        place = f"{file_name}: object {number}"
        kind = _detect_kind(document)
        if kind == "DeviceHistory":
            history = parse(DeviceHistory, document, place)
            histories[history.metadata.name].append(history)
        elif kind == "DeviceInventory":
            inventory = parse(DeviceInventory, document | {"spec": {}}, place)
            inventories[inventory.metadata.name] = inventory
        else:
            raise InputError(f"{place}: is no DeviceHistory or DeviceInventory; save them with {_SAVE_COMMAND}")
        if "" in histories or "" in inventories:
            raise InputError(f"{place}: metadata.name: is required")

    is_empty_list = not documents and "items" in text  # What kubectl prints for a cluster without histories.
    if not histories and not is_empty_list:
        raise InputError(f"{file_name}: has no DeviceHistory; save them with {_SAVE_COMMAND}")

    loaded = LoadedHistories.for_filter(wanted)
    for node in histories.keys() | inventories.keys():
        loaded.add(node, histories[node], inventories.get(node))
    if inventories:
        description = f"{file_name}, as if its running holds still ran"
    else:
        description = f"{file_name}, which has no inventories, and so no running holds"
    past = HistorySource.from_loaded(loaded, description, [])
    return replace(past, inventories=list(inventories.values()))


def _detect_kind(document: Json) -> object:
    """Returns the document's kind. One that has none is recognised as a history by its `holds`."""
    if "kind" not in document and "holds" in document:
        return "DeviceHistory"
    return document.get("kind")
