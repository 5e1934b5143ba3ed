"""The cache of every DeviceCordon, indexed by each node that it applies to."""

from collections.abc import Callable, Collection

from devledger.api.cordon import DeviceCordon
from devledger.api.model import Json
from devledger.cluster.watch import Store


class CordonStore:
    """The store that the watch on cordons fills."""

    def __init__(self, on_change: Callable[[str], None] = lambda _: None) -> None:
        """`on_change` is called with the name of each node whose cordons have changed."""
        self.followers: list[Store] = []
        """Other stores that get the same events, so that they need no watch of their own."""
        self._cordons: dict[str, DeviceCordon] = {}
        self._keys_by_node: dict[str, set[str]] = {}
        self._on_change = on_change

    def put(self, key: str, obj: Json) -> None:
        cordon = DeviceCordon.model_validate(obj)
        for follower in self.followers:
            follower.put(key, obj)
        self._remove(key)
        self._cordons[key] = cordon
        for node_name in cordon.nodes:
            self._keys_by_node.setdefault(node_name, set()).add(key)
            self._on_change(node_name)

    def drop(self, key: str, last: Json | None) -> None:
        for follower in self.followers:
            follower.drop(key, last)
        self._remove(key)

    def keys(self) -> Collection[str]:
        return self._cordons.keys()

    def get(self, name: str) -> DeviceCordon | None:
        return self._cordons.get(name)

    def list_all(self) -> Collection[DeviceCordon]:
        return self._cordons.values()

    def on_node(self, node_name: str) -> list[DeviceCordon]:
        """Returns the node's cordons and those that have followed their device to it, sorted by name."""
        keys = self._keys_by_node.get(node_name, ())
        return [self._cordons[key] for key in sorted(keys)]

    def _remove(self, key: str) -> None:
        cordon = self._cordons.pop(key, None)
        if cordon is None:
            return
        for node_name in cordon.nodes:
            self._keys_by_node[node_name].remove(key)
            if not self._keys_by_node[node_name]:
                del self._keys_by_node[node_name]
            self._on_change(node_name)
