"""Between a snapshot and the state file. What the next scan or the kubelet gives anyway is not kept."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

import orjson
from pydantic import ValidationError

from devledger.agent.state import v1
from devledger.api.merge import EffectiveSpec
from devledger.api.model import Json, Model
from devledger.api.reasons import DegradedReason
from devledger.api.spec import ResourceSpec
from devledger.api.status import Assignment, CordonNote, Device, Problem, Source
from devledger.devices.device import Attachment, HostDevice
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

        return orjson.dumps(_layout(node), as_json, orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_UTC_Z)


def _stored(part: object) -> Model:
    match part:
        case HostDevice():
            return v1.Device.model_validate(part)
        case Hold(assignment=shown):
            return v1.Hold.model_validate(part).replace(owner=shown.owner, outcome=shown.outcome)
        case Problem():
            return v1.Problem.model_validate(part)
        case CordonNote():
            return v1.Cordon.model_validate(part)
        case Source():
            return v1.Source.model_validate(part)
        case ResourceSpec() | EffectiveSpec():
            return part
    raise TypeError(f"the state file has no place for {type(part).__name__}")


def _layout(node: NodeSnapshot) -> Json:
    """That of `v1.State`."""
    configuration, survey, index, ledger = node.seen.configuration, node.seen.survey, node.index, node.ledger
    readings = [
        {"source": reading.source, "devices": reading.devices, "problems": reading.problems, **reading.memory}
        for reading in survey.readings
    ]
    # The previous release keeps one hold for a container, and that is the last in the file.
    holds = [hold for hold in (*ledger.ended, *ledger.live.values()) if hold.has_devices]
    return {
        "version": 1,
        "node": node.seen.node,
        "configuration": vars(configuration),
        **({"gpus": readings[0], "readings": readings[1:]} if readings else {}),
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


def _device(device: v1.Device) -> HostDevice:
    own, control = (tuple(Attachment(**vars(each)) for each in files) for files in (device.attachments, device.control))
    row = Device.model_validate(vars(device.row))
    return replace(HostDevice(**vars(device)), row=row, attachments=own, control=control)


def _problems(problems: Iterable[v1.Problem]) -> tuple[Problem, ...]:
    return tuple(Problem(**vars(problem)) for problem in problems)


def _reading(reading: v1.Reading) -> Reading:
    source, devices = Source.model_validate(vars(reading.source)), tuple(map(_device, reading.devices))
    return Reading(source, devices, _problems(reading.problems), reading.model_extra or {})


def _hold(hold: v1.Hold) -> Hold:
    assignment = Assignment.model_validate(hold.assignment.to_json() | {"owner": hold.owner, "outcome": hold.outcome})
    return replace(
        Hold.shown_as(assignment, hold.order),
        **hold.model_dump(by_alias=False, exclude={"assignment", "order", "breach", "owner", "outcome"}),
        breach=(DegradedReason(hold.breach[0]), hold.breach[1]) if hold.breach else None,
    )


def restored(state: v1.State) -> NodeSnapshot:
    saved = state.configuration
    spec = saved.spec | {"resources": _resources(saved.spec.get("resources", ()))}
    configuration = Configuration(
        EffectiveSpec.model_validate(spec, extra="ignore"),
        saved.generation,
        _problems(saved.problems),
        saved.profile_versions,
    )
    survey = Survey(
        devices=tuple(map(_device, state.survey.devices)),
        resources=tuple(_resources(state.survey.resources)),
        readings=tuple(_reading(each) for each in (state.gpus, *state.readings) if each),
    )
    offers = [
        Offer.of(resource, _device(device))
        for served in state.served
        for resource in _resources([served.resource])
        for device in served.devices
    ]
    plugins = {
        name: ObservedPlugin([PluginDevice(_device(each.device), each.ids, each.opaque) for each in others])
        for name, others in groupby(state.others, lambda other: other.device.row.resource or "")
    }
    missing = [
        Missing(_device(each.device), next(iter(_resources([each.resource])), None) if each.resource else None)
        for each in state.missing
    ]
    via_dra = frozenset(offer.resource.name for offer in offers if offer.via_dra)
    ledger = Ledger.of([_hold(hold) for hold in state.holds])
    cordons = {device: CordonNote(**vars(cordon)) for device, cordon in state.cordons.items()}
    flaps = Flaps.of(map(_device, state.flapping))
    return NodeSnapshot(
        Observations(state.node, configuration, survey, cordons=cordons),
        replace(
            ledger, retired=frozenset(state.retired), complete_since=state.complete_since, lost_until=state.lost_until
        ),
        index=DeviceIndex(Offers(offers, via_dra=via_dra), plugins, missing, flaps=flaps),
    )
