"""Converts between a snapshot and the state file.

The file omits whatever the next scan or the kubelet provides anyway.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import orjson
from pydantic import ValidationError

from devledger.agent.state import layout
from devledger.api.device_errors import ErrorCause
from devledger.api.merge import EffectiveSpec
from devledger.api.model import Json, Model
from devledger.api.reasons import DegradedReason
from devledger.api.spec import ResourceSpec
from devledger.api.status import Assignment, Change, ChangeType, CordonNote, Device, Problem, Source
from devledger.devices.device import Attachment, HostDevice
from devledger.devices.identity import with_hardware_id
from devledger.devices.logged_errors import Effect, LogCursor, LogStatus
from devledger.devices.survey import Reading, Survey
from devledger.ledger.activity.accounts import Accounts
from devledger.ledger.activity.tally import Tally
from devledger.ledger.configuration import Configuration
from devledger.ledger.device_errors.faults import Fault
from devledger.ledger.device_errors.journal import ErrorJournal
from devledger.ledger.device_errors.on_holds import TracedError
from devledger.ledger.device_index import DeviceIndex
from devledger.ledger.flapping import Flaps
from devledger.ledger.holds import Hold
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.missing import Missing
from devledger.ledger.observations import Boot, Observations
from devledger.ledger.observed_drivers import ObservedDriver, is_driver
from devledger.ledger.observed_plugins import ObservedPlugin, PluginDevice
from devledger.ledger.offers import Offer, Offers
from devledger.ledger.slice_names import Meaning, SliceNames
from devledger.ledger.snapshot import NodeSnapshot


def get_stored_parts(snapshot: NodeSnapshot) -> object:
    """Returns a value that is equal for two snapshots that give the same file. It is cheaper than encoding them.

    The tallies are the exception. They change with every reading, so they count as changed only every few minutes.
    """
    index = snapshot.index
    return (
        snapshot.seen.configuration,
        snapshot.seen.cordons,
        snapshot.seen.survey,
        index.offers.current,
        index.list_devices_of_others(),
        index.missing,
        index.flaps.flapping,
        snapshot.ledger,
        snapshot.activity.save_period,
        snapshot.seen.kernel_log.cursor,
        snapshot.errors,
        snapshot.slice_names,
        snapshot.seen.boot,
    )


class _EncodedPart(NamedTuple):
    part: object
    """The cache is keyed by `id(part)`. This reference keeps another object from getting that ID."""
    json: orjson.Fragment


class Encoder:
    """Encodes snapshots as JSON.

    Consecutive snapshots share nearly all their devices and holds, so the JSON of each is cached for the next call.
    """

    def __init__(self) -> None:
        self._cache: dict[int, _EncodedPart] = {}

    def encode(self, snapshot: NodeSnapshot) -> bytes:
        previous_cache = self._cache
        self._cache = {}

        def encode_part(part: object) -> orjson.Fragment:
            encoded = self._cache.get(id(part)) or previous_cache.get(id(part))
            if encoded is None:
                text = _to_stored_model(part).model_dump_json(exclude_defaults=True)
                encoded = _EncodedPart(part, orjson.Fragment(text))
            self._cache[id(part)] = encoded
            return encoded.json

        options = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_UTC_Z
        return orjson.dumps(_build_document(snapshot), default=encode_part, option=options)


def _to_stored_model(part: object) -> Model:
    match part:
        case HostDevice():
            return layout.Device.model_validate(part)
        case Hold():
            return layout.Hold.model_validate(part)
        case Tally():
            return layout.Tally.model_validate(part)
        case ErrorJournal():
            return layout.ErrorJournal.model_validate(part)
        case LogCursor():
            return layout.LogCursor.model_validate(part)
        case Problem():
            return layout.Problem.model_validate(part)
        case CordonNote():
            return layout.Cordon.model_validate(part)
        case Source():
            return layout.Source.model_validate(part)
        case Meaning():
            return layout.Meaning.model_validate(part)
        case Boot():
            return layout.Boot.model_validate(part)
        case ResourceSpec() | EffectiveSpec():
            return part
    raise TypeError(f"the state file has no place for {type(part).__name__}")


def _build_document(snapshot: NodeSnapshot) -> Json:
    """Builds a document in the shape of `layout.State`. Its devices and holds are left for `Encoder` to convert."""
    survey = snapshot.seen.survey
    index = snapshot.index
    ledger = snapshot.ledger
    readings = [
        {"source": reading.source, "devices": reading.devices, "problems": reading.problems, **reading.memory}
        for reading in survey.readings
    ]
    served = []
    for resource, offers in groupby(index.offers.current, lambda offer: offer.resource):
        served.append({"resource": resource, "devices": [offer.device for offer in offers]})
    other_plugins_devices = [device._asdict() for device in index.list_devices_of_others()]

    return {
        "version": layout.VERSION,
        "node": snapshot.seen.node,
        "configuration": vars(snapshot.seen.configuration),
        "readings": readings,
        "survey": {
            "devices": survey.devices,
            "resources": survey.resources,
            "contestedIDs": survey.contested_ids,
            "sharedUsbSerials": survey.shared_usb_serials,
        },
        "served": served,
        "others": other_plugins_devices,
        "missing": [missing._asdict() for missing in index.missing],
        "flapping": index.flaps.flapping,
        "cordons": snapshot.seen.cordons,
        "holds": [hold for hold in (*ledger.ended, *ledger.live.values()) if hold.has_devices],
        "tallies": {str(order): tallies for order, tallies in snapshot.activity.by_order.items()},
        "logCursor": snapshot.seen.kernel_log.cursor,
        "errors": snapshot.errors,
        "retired": sorted(ledger.retired),
        "completeSince": ledger.complete_since,
        "lostUntil": ledger.lost_until,
        "forgottenUntil": ledger.forgotten_until,
        "sliceNames": snapshot.slice_names,
        "boot": snapshot.seen.boot,
    }


def _restore_resource(stored: Json) -> ResourceSpec | None:
    """Skips the fields of a later release. Returns None if the resource is invalid without them."""
    try:
        return ResourceSpec.model_validate(stored, extra="ignore")
    except ValidationError:
        return None


def _restore_resources(stored: Iterable[Json]) -> list[ResourceSpec]:
    """Leaves out an invalid resource, so that the others can still be served."""
    resources = [_restore_resource(spec) for spec in stored]
    return [resource for resource in resources if resource is not None]


def _restore_attachments(stored: Iterable[layout.Attachment]) -> tuple[Attachment, ...]:
    return tuple(Attachment(**vars(attachment)) for attachment in stored)


def _restore_device(stored: layout.Device) -> HostDevice:
    return replace(
        HostDevice(**vars(stored)),
        row=Device.model_validate(vars(stored.row)),
        attachments=_restore_attachments(stored.attachments),
        control=_restore_attachments(stored.control),
    )


def _restore_identified_device(node: str, stored: layout.Device) -> HostDevice:
    """Also computes the hardware ID, which a file of version 1 does not have."""
    return with_hardware_id(node, _restore_device(stored))


def _restore_problems(stored: Iterable[layout.Problem]) -> tuple[Problem, ...]:
    return tuple(Problem(**vars(problem)) for problem in stored)


def _restore_reading(stored: layout.Reading) -> Reading:
    return Reading(
        source=Source.model_validate(vars(stored.source)),
        devices=tuple(_restore_device(device) for device in stored.devices),
        problems=_restore_problems(stored.problems),
        memory=stored.model_extra or {},
    )


def _restore_hold(stored: layout.Hold) -> Hold:
    assignment = Assignment.model_validate(stored.assignment.to_json())
    plain_fields = stored.model_dump(by_alias=False, exclude={"assignment", "order", "breach"})
    breach = None
    if stored.breach:
        reason, message = stored.breach
        breach = (DegradedReason(reason), message)
    return replace(Hold.from_assignment(assignment, stored.order), **plain_fields, breach=breach)


def _restore_configuration(stored: layout.Configuration) -> Configuration:
    spec = stored.spec | {"resources": _restore_resources(stored.spec.get("resources", ()))}
    return Configuration(
        EffectiveSpec.model_validate(spec, extra="ignore"),
        stored.generation,
        _restore_problems(stored.problems),
        stored.profile_versions,
    )


def _restore_offers(state: layout.State) -> Offers:
    offers = []
    for served in state.served:
        resource = _restore_resource(served.resource)
        if resource is None:
            continue
        for device in served.devices:
            offers.append(Offer.for_device(resource, _restore_identified_device(state.node, device)))
    via_dra = frozenset(offer.resource.name for offer in offers if offer.via_dra)
    return Offers(offers, via_dra=via_dra)


def _restore_index(state: layout.State) -> DeviceIndex:
    plugins = {}
    drivers = {}
    for resource_name, others in groupby(state.others, lambda other: other.device.row.resource or ""):
        devices = [PluginDevice(_restore_device(other.device), other.ids, other.opaque) for other in others]
        if is_driver(resource_name):
            drivers[resource_name] = ObservedDriver(devices)
        else:
            plugins[resource_name] = ObservedPlugin(devices)

    missing = []
    for stored in state.missing:
        resource = _restore_resource(stored.resource) if stored.resource else None
        missing.append(Missing(_restore_identified_device(state.node, stored.device), resource))

    flaps = Flaps.from_stand_ins(_restore_identified_device(state.node, device) for device in state.flapping)
    return DeviceIndex(_restore_offers(state), plugins, missing, flaps=flaps, drivers=drivers)


def _restore_slice_names(state: layout.State) -> SliceNames:
    names = {}
    for driver, meanings in state.slice_names.items():
        names[driver] = {kubelet_id: Meaning(**vars(meaning)) for kubelet_id, meaning in meanings.items()}
    return names


def _restore_activity(state: layout.State) -> Accounts:
    by_order = {}
    for order, tallies in state.tallies.items():
        by_order[order] = {device_id: Tally(**vars(tally)) for device_id, tally in tallies.items()}
    return Accounts(by_order)


def _restore_errors(stored: layout.ErrorJournal) -> ErrorJournal:
    recent = [TracedError(**vars(error))._replace(cause=ErrorCause(error.cause)) for error in stored.recent]
    faults = [Fault(**vars(fault))._replace(effect=Effect(fault.effect)) for fault in stored.faults]
    changes = [Change(sequence=0, type=ChangeType.ERROR, **vars(change)) for change in stored.changes]
    return ErrorJournal(tuple(recent), stored.forgotten_until, tuple(faults), tuple(changes))


def restore_snapshot(state: layout.State) -> NodeSnapshot:
    """Builds the snapshot that a parsed state file describes."""
    configuration = _restore_configuration(state.configuration)
    survey = Survey(
        devices=tuple(_restore_identified_device(state.node, device) for device in state.survey.devices),
        resources=tuple(_restore_resources(state.survey.resources)),
        readings=tuple(_restore_reading(reading) for reading in state.readings),
        contested_ids=state.survey.contested_ids,
        shared_usb_serials=state.survey.shared_usb_serials,
    )
    cordons = {}
    for device_id, stored_cordons in state.cordons.items():
        cordons[device_id] = [CordonNote(**vars(cordon)) for cordon in stored_cordons]
    ledger = replace(
        Ledger.from_holds([_restore_hold(hold) for hold in state.holds]),
        retired=frozenset(state.retired),
        complete_since=state.complete_since,
        lost_until=state.lost_until,
        forgotten_until=state.forgotten_until,
    )
    boot = Boot(state.boot.id, state.boot.time) if state.boot else None
    kernel_log = LogStatus(LogCursor(**vars(state.log_cursor)) if state.log_cursor else None)
    observations = Observations(state.node, configuration, survey, cordons=cordons, kernel_log=kernel_log, boot=boot)
    return NodeSnapshot(
        observations,
        ledger,
        index=_restore_index(state),
        errors=_restore_errors(state.errors),
        activity=_restore_activity(state),
        slice_names=_restore_slice_names(state),
    )
