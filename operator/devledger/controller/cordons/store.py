"""Every DeviceCordon, by node."""

from collections.abc import Callable, Collection

from devledger.api.cordon import DeviceCordon
from devledger.api.model import Json
from devledger.cluster.watch import Store


class CordonStore:
    """The store of the watch on cordons. `changed` gets the name of a node that needs another look."""

    def __init__(self, changed: Callable[[str], None] = lambda _: None) -> None:
        self.followers: list[Store] = []
        """Further stores that the same watch feeds."""
        self._items: dict[str, DeviceCordon] = {}
        self._by_node: dict[str, set[str]] = {}
        self._changed = changed

    def put(self, key: str, obj: Json) -> None:
        cordon = DeviceCordon.model_validate(obj)
        for follower in self.followers:
            follower.put(key, obj)
        self._remove(key)
        self._items[key] = cordon
        self._by_node.setdefault(cordon.spec.node, set()).add(key)
        self._changed(cordon.spec.node)

    def drop(self, key: str, last: Json | None) -> None:
        for follower in self.followers:
            follower.drop(key, last)
        self._remove(key)

    def _remove(self, key: str) -> None:
        if cordon := self._items.pop(key, None):
            node = cordon.spec.node
            self._by_node[node].remove(key)
            if not self._by_node[node]:
                del self._by_node[node]
            self._changed(node)

    def keys(self) -> Collection[str]:
        return self._items.keys()

    def on_node(self, node: str) -> list[DeviceCordon]:
        return [self._items[key] for key in sorted(self._by_node.get(node, ()))]
