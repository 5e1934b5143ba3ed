"""Between a snapshot and the state file. What the next scan or the kubelet gives anyway is not kept."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

import orjson
from pydantic import ValidationError

from devledger.agent.state import layout
from devledger.api.merge import EffectiveSpec
from devledger.api.model import Json, Model
from devledger.api.reasons import DegradedReason
from devledger.api.spec import ResourceSpec
from devledger.api.status import Assignment, CordonNote, Device, Problem, Source
from devledger.devices.device import Attachment, HostDevice
from devledger.devices.identity import with_hardware_id
from devledger.devices.survey import Reading, Survey
from devledger.ledger.configuration import Configuration
from devledger.ledger.device_index import DeviceIndex
from devledger.ledger.flapping import Flaps
from devledger.ledger.holds import Hold
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.missing import Missing
from devledger.ledger.observations import Observations
from devledger.ledger.observed_plugins import ObservedPlugin, PluginDevice
from devledger.ledger.offers import Offer, Offers
from devledger.ledger.snapshot import NodeSnapshot


def kept(node: NodeSnapshot) -> object:
    """Equal for two snapshots that give the same file."""
    index, plugins = node.index, [plugin.devices for plugin in node.index.plugins.values()]
    devices = node.seen.survey, index.offers.current, plugins, index.missing, index.flaps.flapping
    return node.seen.configuration, node.seen.cordons, devices, node.ledger


class Encoder:
    """Nearly all of a state is as it was in the last, so the JSON of each device and hold is kept for the next."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, orjson.Fragment]] = {}

    def encode(self, node: NodeSnapshot) -> bytes:
        before, self._known = self._known, {}

        def as_json(part: object) -> orjson.Fragment:
            known = self._known.get(id(part)) or before.get(id(part))
            self._known[id(part)] = known or (
                part,
                orjson.Fragment(_stored(part).model_dump_json(exclude_defaults=True)),
            )
            return self._known[id(part)][1]

        return orjson.dumps(_document(node), as_json, orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_UTC_Z)


def _stored(part: object) -> Model:
    match part:
        case HostDevice():
            return layout.Device.model_validate(part)
        case Hold():
            return layout.Hold.model_validate(part)
        case Problem():
            return layout.Problem.model_validate(part)
        case CordonNote():
            return layout.Cordon.model_validate(part)
        case Source():
            return layout.Source.model_validate(part)
        case ResourceSpec() | EffectiveSpec():
            return part
    raise TypeError(f"the state file has no place for {type(part).__name__}")


def _document(node: NodeSnapshot) -> Json:
    """That of `layout.State`."""
    configuration, survey, index, ledger = node.seen.configuration, node.seen.survey, node.index, node.ledger
    readings = [
        {"source": reading.source, "devices": reading.devices, "problems": reading.problems, **reading.memory}
        for reading in survey.readings
    ]
    holds = [hold for hold in (*ledger.ended, *ledger.live.values()) if hold.has_devices]
    return {
        "version": layout.VERSION,
        "node": node.seen.node,
        "configuration": vars(configuration),
        "readings": readings,
        "survey": {"devices": survey.devices, "resources": survey.resources},
        "served": [
            {"resource": spec, "devices": [offer.device for offer in offers]}
            for spec, offers in groupby(index.offers.current, lambda offer: offer.resource)
        ],
        "others": [each._asdict() for plugin in index.plugins.values() for each in plugin.devices],
        "missing": [each._asdict() for each in index.missing],
        "flapping": index.flaps.flapping,
        "cordons": node.seen.cordons,
        "holds": holds,
        "retired": sorted(ledger.retired),
        "completeSince": ledger.complete_since,
        "lostUntil": ledger.lost_until,
    }


def _resources(specs: Iterable[Json]) -> list[ResourceSpec]:
    """A later release's fields are skipped. A resource that makes no sense without them costs only itself."""
    resources = []
    for spec in specs:
        try:
            resources.append(ResourceSpec.model_validate(spec, extra="ignore"))
        except ValidationError:
            continue
    return resources


def _device(device: layout.Device) -> HostDevice:
    own, control = (tuple(Attachment(**vars(each)) for each in files) for files in (device.attachments, device.control))
    row = Device.model_validate(vars(device.row))
    return replace(HostDevice(**vars(device)), row=row, attachments=own, control=control)


def _problems(problems: Iterable[layout.Problem]) -> tuple[Problem, ...]:
    return tuple(Problem(**vars(problem)) for problem in problems)


def _reading(reading: layout.Reading) -> Reading:
    source, devices = Source.model_validate(vars(reading.source)), tuple(map(_device, reading.devices))
    return Reading(source, devices, _problems(reading.problems), reading.model_extra or {})


def _hold(hold: layout.Hold) -> Hold:
    assignment = Assignment.model_validate(hold.assignment.to_json())
    return replace(
        Hold.shown_as(assignment, hold.order),
        **hold.model_dump(by_alias=False, exclude={"assignment", "order", "breach"}),
        breach=(DegradedReason(hold.breach[0]), hold.breach[1]) if hold.breach else None,
    )


def restored(state: layout.State) -> NodeSnapshot:
    def identified(device: layout.Device) -> HostDevice:
        return with_hardware_id(state.node, _device(device))  # A file of version 1 has no hardware IDs.

    saved = state.configuration
    spec = saved.spec | {"resources": _resources(saved.spec.get("resources", ()))}
    configuration = Configuration(
        EffectiveSpec.model_validate(spec, extra="ignore"),
        saved.generation,
        _problems(saved.problems),
        saved.profile_versions,
    )
    survey = Survey(
        devices=tuple(map(identified, state.survey.devices)),
        resources=tuple(_resources(state.survey.resources)),
        readings=tuple(map(_reading, state.readings)),
    )
    offers = [
        Offer.of(resource, identified(device))
        for served in state.served
        for resource in _resources([served.resource])
        for device in served.devices
    ]
    plugins = {
        name: ObservedPlugin([PluginDevice(_device(each.device), each.ids, each.opaque) for each in others])
        for name, others in groupby(state.others, lambda other: other.device.row.resource or "")
    }
    missing = [
        Missing(identified(each.device), next(iter(_resources([each.resource])), None) if each.resource else None)
        for each in state.missing
    ]
    via_dra = frozenset(offer.resource.name for offer in offers if offer.via_dra)
    ledger = Ledger.of([_hold(hold) for hold in state.holds])
    cordons = {device: CordonNote(**vars(cordon)) for device, cordon in state.cordons.items()}
    flaps = Flaps.of(map(identified, state.flapping))
    return NodeSnapshot(
        Observations(state.node, configuration, survey, cordons=cordons),
        replace(
            ledger, retired=frozenset(state.retired), complete_since=state.complete_since, lost_until=state.lost_until
        ),
        index=DeviceIndex(Offers(offers, via_dra=via_dra), plugins, missing, flaps=flaps),
    )
