"""Chooses the name of a resource's DeviceClass. The operator and the agents make the same choice from the same classes.

A resource has exactly one class, since a quota counts by class and a second class would be a way around it. Its name is
the short one, `NAME.DOMAIN`, unless that belongs to another DRA driver. Then it is `NAME.DOMAIN.devledger.io`. A class
that exists keeps its name, because claims, templates and quotas refer to it.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from devledger.api import limits, names
from devledger.api.model import Json
from devledger.devices import dra

# The DRA drivers of these vendors name their classes in the short form, as in gpu.nvidia.com. The name is left free
# even if the driver is not installed, since a class that is in the way would make its installation fail.
_VENDOR_DOMAINS = ("amd.com", "google.com", "intel.com", "nvidia.com")


class ClassFacts(NamedTuple):
    """What devledger needs to know of a stored DeviceClass."""

    extended_resource: str = ""
    is_foreign: bool = False
    """Whether it is for another driver's devices: it has selectors, and none of them mentions devledger's driver."""

    @classmethod
    def from_object(cls, device_class: Json) -> "ClassFacts":
        spec = device_class["spec"]
        expressions = [selector.get("cel", {}).get("expression", "") for selector in spec.get("selectors") or ()]
        mentions_driver = any(dra.DRIVER in expression for expression in expressions)
        return cls(spec.get("extendedResourceName") or "", is_foreign=bool(expressions) and not mentions_driver)


def index_classes(device_classes: Iterable[Json]) -> dict[str, ClassFacts]:
    return {device_class["metadata"]["name"]: ClassFacts.from_object(device_class) for device_class in device_classes}


def _make_qualified_name(resource: str) -> str:
    """Returns a name in devledger's own domain, which no other driver uses."""
    name = f"{dra.class_name(resource)}.{dra.DRIVER}"
    if len(name) <= limits.ID_LENGTH:
        return name
    return f"{names.build_hashed_name('', resource)}.{dra.DRIVER}"


def choose_class_name(resource: str, classes: Mapping[str, ClassFacts]) -> str:
    """Returns the name that the resource's class has, or is to get, in a cluster with these classes."""
    short_name = dra.class_name(resource)
    qualified_name = _make_qualified_name(resource)
    if qualified_name in classes:
        return qualified_name
    if short_name in classes:
        return qualified_name if classes[short_name].is_foreign else short_name
    domain, _, _name = resource.partition("/")
    return qualified_name if domain in _VENDOR_DOMAINS else short_name


def list_rival_classes(resource: str, classes: Mapping[str, ClassFacts]) -> list[str]:
    """Returns the classes of other drivers that also answer a plain limit of the resource."""
    return sorted(name for name, facts in classes.items() if facts.is_foreign and facts.extended_resource == resource)
