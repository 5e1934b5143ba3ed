"""The cache of every Node.

Nearly every update of a Node is its kubelet's periodic status report, which changes no field that the operator uses.
The cache therefore hashes the fields that it uses, and parses a Node only when that hash changes.
"""

from collections.abc import Callable

import orjson

from devledger.api.core import Node
from devledger.api.model import Json
from devledger.cluster.watch import Cache


def _hash_used_fields(node: Json) -> int:
    metadata = node["metadata"]
    status = node.get("status", {})
    amounts = (status.get("capacity"), status.get("allocatable"))
    identity = (metadata["uid"], metadata.get("creationTimestamp"))
    return hash(orjson.dumps((identity, metadata.get("labels"), node.get("spec"), amounts)))


class NodeCache(Cache[Node]):
    def __init__(self, on_change: Callable[[str, Node | None, Node | None], None]) -> None:
        """`on_change` is called with the node's name, its old value and its new value."""
        super().__init__(Node.model_validate, on_change)
        self._field_hashes: dict[str, int] = {}

    def put(self, key: str, obj: Json) -> None:
        field_hash = _hash_used_fields(obj)
        if field_hash != self._field_hashes.get(key):
            super().put(key, obj)
            self._field_hashes[key] = field_hash

    def drop(self, key: str, last: Json | None) -> None:
        self._field_hashes.pop(key, None)
        super().drop(key, last)
