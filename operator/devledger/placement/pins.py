"""A pod's pin: what its annotations say, and which devices that allows."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from devledger.api import limits, names
from devledger.api.errors import InputError

_HAMI_KEY = re.compile(r"/(?P<negated>no-?)?use-.*uuid$")
_HAMI_POLICY = "hami.io/gpu-scheduler-policy"
_NO_NAMES: frozenset[str] = frozenset()

Names = frozenset[str]
"""The entries of pins that stand for one device."""


@dataclass(frozen=True, slots=True)
class UseList:
    key: str
    entries: frozenset[str]


@dataclass(frozen=True, slots=True)
class Pin:
    uses: tuple[UseList, ...] = ()
    """One for each annotation. All of them must hold."""
    avoid: frozenset[str] = frozenset()
    exclusive: bool = False

    @property
    def entries(self) -> frozenset[str]:
        return self.avoid.union(*(use.entries for use in self.uses))


def read_pin(annotations: Mapping[str, str]) -> Pin | None:
    """The pin that `annotations` carry, or None where they constrain nothing."""
    uses: list[UseList] = []
    avoid: set[str] = set()
    for key, value in sorted(annotations.items()):
        hami = _HAMI_KEY.search(key)
        if key == names.AVOID_ANNOTATION or (hami and hami["negated"]):
            avoid |= _avoided(key, value)
        elif (key == names.USE_ANNOTATION or hami) and (entries := _entries(key, value)):
            uses.append(UseList(key, entries))
    exclusive = _exclusive(annotations)
    return Pin(tuple(uses), frozenset(avoid), exclusive) if uses or avoid or exclusive else None


def _entries(key: str, value: str) -> frozenset[str]:
    if len(value) > limits.PIN_LENGTH:
        raise InputError(f"annotation {key}: has {len(value)} characters, and a pin may have {limits.PIN_LENGTH}")
    return frozenset(entry for part in value.split(",") if (entry := part.strip()))


def _avoided(key: str, value: str) -> frozenset[str]:
    """A glob or a list without commas matches no device. In `use` the pod then waits, but here nobody would notice."""
    entries = _entries(key, value)
    for entry in sorted(entries):
        if not entry.isprintable() or re.search(r"""[\s"'*;]|^\[""", entry):
            raise InputError(f"annotation {key}: {entry[:80]!a} is no device ID; write whole IDs with commas between")
    return entries


def _exclusive(annotations: Mapping[str, str]) -> bool:
    value = annotations.get(names.EXCLUSIVE_ANNOTATION, "").strip()
    if value.lower() not in ("true", "false", ""):
        raise InputError(f'annotation {names.EXCLUSIVE_ANNOTATION}: must be "true" or "false", not {value[:80]!a}')
    return value.lower() == "true" or "mutex" in re.findall(r"\w+", annotations.get(_HAMI_POLICY, "").lower())


def listing(items: Collection[str], most: int = 5) -> str:
    """`items` for a message, which must stay short however many there are."""
    shown = ", ".join(item[: limits.ID_LENGTH] for item in islice(items, most))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


class HasDevices(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def ids(self) -> Mapping[str, Collection[str]]: ...
    @property
    def parents(self) -> Mapping[str, str]: ...


class Directory:
    """What the entries of some pins stand for among the devices of some nodes."""

    def __init__(self, entries: frozenset[str], nodes: Sequence[HasDevices]) -> None:
        self._entries = entries
        whole: set[str] = set()
        for node in nodes:
            for ids in (*node.ids.values(), node.parents.values()):
                whole |= entries.intersection(ids)
        self._qualified: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for entry in entries - whole:
            node_name, _, device_id = entry.partition("/")
            self._qualified[node_name][device_id] = entry

        self.resources: defaultdict[str, set[str]] = defaultdict(set)
        """For each entry that names a device, the resources of those devices."""
        self._names = {node.name: dict(self._index(node)) for node in nodes}

    def _index(self, node: HasDevices) -> Iterator[tuple[str, tuple[Names, ...]]]:
        qualified = self._qualified.get(node.name, {})
        for resource, ids in node.ids.items():
            if qualified or node.parents or not self._entries.isdisjoint(ids):
                called = tuple(self._called((one, node.parents.get(one, one)), qualified) for one in ids)
                for entry in _NO_NAMES.union(*called):
                    self.resources[entry].add(resource)
                yield resource, called

    def _called(self, spellings: tuple[str, str], qualified: Mapping[str, str]) -> Names:
        found = self._entries.intersection(spellings)
        return found.union(qualified[one] for one in spellings if one in qualified) if qualified else found

    def names(self, node: HasDevices, resource: str) -> tuple[Names, ...]:
        """The entries that stand for each device of `resource`, in the order of the node's IDs."""
        return self._names[node.name].get(resource) or (_NO_NAMES,) * len(node.ids.get(resource, ()))

    def unknown(self, entries: Iterable[str]) -> list[str]:
        return sorted(entry for entry in entries if entry not in self.resources)


class Rule:
    """A pin as it applies to the resources that one pod asks for."""

    def __init__(self, pin: Pin, requested: Collection[str], directory: Directory, *, typos: bool = True) -> None:
        self.pin = pin
        self.mistake: str | None = None
        """Why the pin allows no device at all."""
        self._lists: dict[str, list[frozenset[str]]] = {resource: [] for resource in requested}
        for use in pin.uses:
            named = {resource for entry in use.entries for resource in directory.resources.get(entry, ())}
            for resource in named.intersection(requested):
                self._lists[resource].append(use.entries)
            unknown = directory.unknown(use.entries)
            free = sorted(set(requested) - named)
            if len(free) == len(requested) or (typos and unknown and free):
                self.mistake = self.mistake or _mistake(use, unknown, free)

    def constrains(self, resource: str) -> bool:
        """Whether a `use` list decides which devices of `resource` are allowed."""
        return bool(self._lists[resource])

    def allows(self, resource: str, called: Names) -> bool:
        if self.mistake or not self.pin.avoid.isdisjoint(called):
            return False
        return not any(map(called.isdisjoint, self._lists[resource]))


def _mistake(use: UseList, unknown: Sequence[str], free: Sequence[str]) -> str:
    if not free:
        return f"{use.key} is set, but the pod asks for no device"
    problem = f"{use.key} names no device of {listing(free)}"
    return f"{problem}; no node has {listing(unknown)}" if unknown else problem


@dataclass(frozen=True, slots=True)
class _OneNode:
    name: str
    ids: Mapping[str, Collection[str]]
    parents: Mapping[str, str]


def allowed_here(
    pin: Pin,
    node: str,
    devices: Mapping[str, Collection[str]],
    requested: Collection[str],
    *,
    placed: bool,
    parents: Mapping[str, str] | None = None,
) -> dict[str, frozenset[str]]:
    """The allowed IDs of each requested resource, for someone who knows only this node's `devices`.

    Where the operator has `placed` the pod, it has looked for typos among the IDs of all nodes. Otherwise an ID that
    this node lacks may be one.
    """
    here = _OneNode(node, devices, parents or {})
    directory = Directory(pin.entries, [here])
    rule = Rule(pin, set(requested), directory, typos=not placed)
    return {
        resource: frozenset(
            device_id
            for device_id, called in zip(devices.get(resource, ()), directory.names(here, resource), strict=True)
            if rule.allows(resource, called)
        )
        for resource in requested
    }
