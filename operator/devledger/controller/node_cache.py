"""Every Node. Nearly all news of one is its kubelet's periodic report, which changes nothing that is kept here."""

from collections.abc import Callable

import orjson

from devledger.api.core import Node
from devledger.api.model import Json
from devledger.cluster.watch import Cache


class NodeCache(Cache[Node]):
    def __init__(self, changed: Callable[[str, Node | None, Node | None], None]) -> None:
        super().__init__(Node.model_validate, changed)
        self._digests: dict[str, int] = {}

    def put(self, key: str, obj: Json) -> None:
        metadata, capacity = obj["metadata"], obj.get("status", {}).get("capacity")
        digest = hash(orjson.dumps((metadata["uid"], metadata.get("labels"), obj.get("spec"), capacity)))
        if digest != self._digests.get(key):
            super().put(key, obj)
            self._digests[key] = digest

    def drop(self, key: str, last: Json | None) -> None:
        self._digests.pop(key, None)
        super().drop(key, last)
