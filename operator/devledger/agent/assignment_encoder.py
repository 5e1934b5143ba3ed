"""Serializes the assignments of the inventory's status, each only once.

Each write of the status repeats all assignments, of which a busy node has hundreds, and a new binding waits for that
write. An assignment that has not changed is the same object as before, so its JSON is looked up by its identity.
"""

from collections.abc import Iterable
from typing import NamedTuple

import orjson

from devledger.api.model import Json
from devledger.api.status import Assignment

_FIELD_BYTES = len(',"assignments":[]')


class EncodedAssignments(NamedTuple):
    items: list[Json]
    byte_count: int
    """At least as many bytes as they add to the status."""


class _CacheEntry(NamedTuple):
    assignment: Assignment
    """Keeps the object alive, so that no other can get its `id()`."""
    json: Json
    byte_count: int


class AssignmentEncoder:
    def __init__(self) -> None:
        self._cache: dict[int, _CacheEntry] = {}

    def encode(self, assignments: Iterable[Assignment]) -> EncodedAssignments:
        previous_cache = self._cache
        self._cache = {}
        items = []
        byte_count = _FIELD_BYTES
        for assignment in assignments:
            entry = previous_cache.get(id(assignment))
            if entry is None:
                json = assignment.to_json()
                entry = _CacheEntry(assignment, json, len(orjson.dumps(json)))
            self._cache[id(assignment)] = entry
            items.append(entry.json)
            byte_count += entry.byte_count + len(",")
        return EncodedAssignments(items, byte_count)
