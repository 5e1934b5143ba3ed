"""Builds the claim by which a test pod gets one device that is served through DRA. This module does no I/O."""

import json
from collections.abc import Iterable

from devledger.api.model import Json
from devledger.controller.blocking.handover import CLAIM_TOLERATION
from devledger.devices import dra

_REQUEST = "device"
_CEL_TYPES = ("string", "int", "bool")


def build_own_devices(resource: str, device_id: str, class_name: str) -> Json:
    """Returns a claim's `devices` for a device of devledger's own driver."""
    is_device = f'device.attributes["{dra.DRIVER}"].id == {_quote(dra.attribute_text(device_id))}'
    toleration = {"key": dra.KEPT_TAINT, "operator": "Equal", "value": dra.KEPT_FOR_TEST}
    return _build_devices(class_name, f"{dra.class_selector(resource)} && {is_device}", toleration)


def build_other_devices(driver: str, entry: Json, users_devices: Json) -> Json:
    """Returns a claim's `devices` for an entry of another driver's slice.

    CEL cannot see a device's name, so the claim asks for all of the entry's attributes. The class and the driver's
    configuration come from `users_devices`, the claim that the CronJob has. Drivers name their usual class after
    themselves.
    """
    conditions = [f"device.driver == {_quote(driver)}"]
    for qualified_name, typed_value in sorted(entry.get("attributes", {}).items()):
        domain, _, name = qualified_name.rpartition("/")
        attributes = f"device.attributes[{_quote(domain or driver)}]"
        for value_type in _CEL_TYPES:
            if value_type in typed_value:
                # Reading an attribute that another device lacks would fail the whole allocation.
                conditions.append(f"{_quote(name)} in {attributes}")
                conditions.append(f"{attributes}[{_quote(name)}] == {_quote(typed_value[value_type])}")

    class_name = driver
    for request in users_devices.get("requests", ())[:1]:
        class_name = request.get("exactly", {}).get("deviceClassName", driver)
    devices = _build_devices(class_name, " && ".join(conditions), CLAIM_TOLERATION)
    if "config" in users_devices:
        devices["config"] = [config | {"requests": [_REQUEST]} for config in users_devices["config"]]
    return devices


def find_slice_entry(slices: Iterable[Json], kubelet_id: str) -> Json | None:
    """Returns the entry that has this POOL/DEVICE in the latest generation of its pool."""
    for resource_slice in sorted(slices, key=lambda listed: -listed["spec"]["pool"]["generation"]):
        spec = resource_slice["spec"]
        entries: list[Json] = spec.get("devices") or []
        for entry in entries:
            if f"{spec['pool']['name']}/{entry['name']}" == kubelet_id:
                return entry
    return None


def has_toleration(claim_template: Json) -> bool:
    """The API server drops a toleration silently while the gate DRADeviceTaints is off."""
    return "tolerations" in claim_template["spec"]["spec"]["devices"]["requests"][0]["exactly"]


def _build_devices(class_name: str, expression: str, toleration: Json) -> Json:
    selectors = [{"cel": {"expression": expression}}]
    exactly = {"deviceClassName": class_name, "selectors": selectors, "tolerations": [toleration]}
    return {"requests": [{"name": _REQUEST, "exactly": exactly}]}


def _quote(value: str | int | bool) -> str:
    """These values have the same literals in CEL as in JSON."""
    return json.dumps(value, ensure_ascii=False)
