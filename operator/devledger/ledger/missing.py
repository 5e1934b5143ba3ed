"""A device that vanishes stays listed for a while, or its node would look sound with one card fewer.

A cordoned one stays for as long as its cordon, which makes its absence a known one.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from devledger.api.reasons import DegradedReason
from devledger.api.spec import ResourceSpec
from devledger.api.status import Health
from devledger.devices.cordons import Cordoned
from devledger.devices.device import HostDevice
from devledger.devices.identity import REPORTED
from devledger.devices.survey import Survey
from devledger.ledger.observations import Observations

LISTED_FOR = timedelta(days=1)
_MOST = 128  # Something that makes and removes device files all day must not fill the inventory.


class Missing(NamedTuple):
    device: HostDevice
    resource: ResourceSpec | None
    """The spec that found it. Under another, nobody can tell that it would be wanted."""


def removed(device: HostDevice) -> HostDevice:
    return device.with_row(
        health=Health.UNHEALTHY, reason=DegradedReason.DEVICE_REMOVED, message="it is no longer present"
    )


def _missed(devices: Iterable[HostDevice], then: Survey, now: datetime) -> list[Missing]:
    specs = {resource.name: resource for resource in then.resources}
    return [
        Missing(removed(device).with_row(missing_since=now, stale=False), specs.get(device.row.resource or ""))
        for device in devices
    ]


def _not_found(missing: Sequence[Missing], new: Sequence[Missing], seen: Observations) -> list[Missing]:
    survey, cordoned = seen.survey, Cordoned(seen.cordons)
    # A GPU that has been divided leaves its resource to its partitions, and is still there.
    hardware = {each.hardware for each in (*survey.devices, *survey.detected)}
    keys = {each.key for each in survey.devices}
    slots = {(each.row.type, each.row.pci_bus_id) for each in survey.devices if each.row.type and each.row.pci_bus_id}
    # A discovered topology changes with the very device that has vanished.
    in_force = [resource.replace(topology=None) for resource in survey.resources]
    specs = {id(each.resource): each.resource for each in (*missing, *new)}
    wanted = {key for key, spec in specs.items() if spec is None or spec.replace(topology=None) in in_force}

    def is_wanted(each: Missing) -> bool:
        return id(each.resource) in wanted

    def is_missed(each: Missing) -> bool:
        row = each.device.row  # Partitions come and go on purpose.
        return is_wanted(each) and not row.parent and row.source != REPORTED and (row.type, row.pci_bus_id) not in slots

    every = (*missing, *filter(is_wanted, new))
    absent = [each for each in every if each.device.hardware not in hardware and each.device.key not in keys]
    passing = [each for each in absent if not cordoned.note(each.device) and is_missed(each)]
    return [each for each in absent if cordoned.note(each.device)] + passing[-_MOST:]


def still_missing(
    before: Sequence[Missing],
    then: Observations,
    seen: Observations,
    were_observed: Iterable[HostDevice],
    observed: Iterable[HostDevice],
    now: datetime,
) -> Sequence[Missing]:
    """`observed` are other plugins' devices. Of those that only a plugin reports, only cordoned ones are missed."""
    cordoned, gone = Cordoned(seen.cordons), list[HostDevice]()
    missing = [
        it for it in before if now - (it.device.row.missing_since or now) < LISTED_FOR or cordoned.note(it.device)
    ]
    if seen.survey is not then.survey:
        staying = set(map(id, seen.survey.devices))
        gone += (device for device in then.survey.devices if id(device) not in staying)
    if seen.cordons:
        keys = {device.key for device in observed}
        gone += (it for it in were_observed if it.row.source == REPORTED and it.key not in keys and cordoned.note(it))
        missing = [each for each in missing if each.device.row.source != REPORTED or each.device.key not in keys]
    if gone or (missing and (seen.survey is not then.survey or seen.cordons != then.cordons)):
        missing = _not_found(missing, _missed(gone, then.survey, now), seen)
    return before if missing == before else missing
