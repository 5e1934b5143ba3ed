"""Applies a pin to the resources that one pod requests.

A `use` list does not say which resource it is about. It constrains each requested resource of which it names a device.
So that a typo never leaves a pod free to get any device, the pin allows no device at all if a list constrains none of
the resources, or has an unknown entry while it leaves one of them unconstrained.
"""

from collections.abc import Collection, Sequence

from devledger.api.wording import format_short_list
from devledger.devices.selector import Selector, Term
from devledger.placement.directory import DeviceEntries, Directory
from devledger.placement.pins import Pin, UseList


class Rule:
    """Says which devices of each requested resource a pin allows."""

    def __init__(
        self, pin: Pin, requested: Collection[str], directory: Directory, *, unknown_may_be_typo: bool = True
    ) -> None:
        """Pass `unknown_may_be_typo=False` if the entries were checked against nodes that the directory lacks."""
        self.pin = pin
        self.mistake: str | None = None
        """Why the pin allows no device at all, if that is so."""

        self._use_lists: dict[str, list[frozenset[str]]] = {resource: [] for resource in requested}
        for use_list in pin.uses:
            named_resources: set[str] = set()
            for entry in use_list.entries:
                named_resources.update(directory.resources_by_entry.get(entry, ()))
            for resource in named_resources.intersection(requested):
                self._use_lists[resource].append(use_list.entries)

            unknown_entries = directory.find_unknown(use_list.entries)
            unconstrained = sorted(set(requested) - named_resources)
            constrains_nothing = len(unconstrained) == len(requested)
            may_have_typo = unknown_may_be_typo and unknown_entries and unconstrained
            if (constrains_nothing or may_have_typo) and not self.mistake:
                self.mistake = _describe_mistake(use_list, unknown_entries, unconstrained)

        self._selectors = _combine_selectors(pin, requested)

    def get_selector(self, resource: str) -> Selector:
        """Returns the selector that a device of `resource` must match, in addition to passing `allows`."""
        return self._selectors[resource]

    def get_use_lists(self, resource: str) -> Sequence[frozenset[str]]:
        """Returns the `use` lists that a device of `resource` must be on."""
        return self._use_lists[resource]

    def has_use_list(self, resource: str) -> bool:
        return bool(self._use_lists[resource])

    def allows(self, resource: str, device_entries: DeviceEntries) -> bool:
        """Whether a device is on each `use` list for its resource, and not on the `avoid` list."""
        if self.mistake or not self.pin.avoid.isdisjoint(device_entries):
            return False
        # This runs for every device of every node that is tried, and `map` is faster than a generator.
        is_missing_from_a_list = any(map(device_entries.isdisjoint, self._use_lists[resource]))
        return not is_missing_from_a_list


def _combine_selectors(pin: Pin, requested: Collection[str]) -> dict[str, Selector]:
    """Returns one selector for each resource, with the terms of all annotations that apply to it."""
    terms_by_resource: dict[str, tuple[Term, ...]] = dict.fromkeys(requested, ())
    for annotation in pin.selector_annotations:
        for resource in annotation.find_affected_resources(requested):
            terms_by_resource[resource] += annotation.selector.terms
    return {resource: Selector(terms) for resource, terms in terms_by_resource.items()}


def _describe_mistake(use_list: UseList, unknown_entries: Sequence[str], unconstrained: Sequence[str]) -> str:
    if not unconstrained:
        return f"{use_list.annotation} is set, but the pod asks for no device"
    if not use_list.entries:
        return f"there is no list in {use_list.annotation}"
    message = f"{use_list.annotation} names no device of {format_short_list(unconstrained)}"
    if unknown_entries:
        message += f"; no node has {format_short_list(unknown_entries)}"
    return message
