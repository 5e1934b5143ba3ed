"""Looks at a host once, without an agent, for `devledger discover`."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from devledger.api.merge import EffectiveSpec
from devledger.api.model import Json
from devledger.api.spec import InventorySpec, ResourceSpec
from devledger.api.status import AgentStatus, Device, Health, ResourceStatus, ServedBy
from devledger.devices import overview
from devledger.devices.fingerprint import fingerprint
from devledger.devices.survey import Reading, Survey
from devledger.sources.builtin import create_sources
from devledger.sources.host import Host, describe_os_error
from devledger.sources.readers import read_source
from devledger.sources.source import ScanContext, Source
from devledger.sources.surveyor import Surveyor


async def suggest_spec(host: Host) -> tuple[InventorySpec, list[str]]:
    """Returns a spec that serves the host's devices, and a message for each source that could not read the host."""
    sources = create_sources()
    scan = ScanContext(host)
    scan.readings = await _read_sources(host, sources)
    groups_by_resource: dict[str, list[Json]] = defaultdict(list)
    errors = []
    for source in sources:
        try:
            for resource_name, selector in source.suggest(scan):
                group = {source.name: selector}
                if group not in groups_by_resource[resource_name]:
                    groups_by_resource[resource_name].append(group)
        except OSError as error:
            errors.append(f"the source {source.name} has failed: {describe_os_error(error)}")
    resources = [{"name": name, "groups": groups} for name, groups in groups_by_resource.items()]
    return InventorySpec.model_validate({"resources": resources}), errors


async def preview_status(host: Host, spec: EffectiveSpec) -> AgentStatus:
    """Returns the status that an agent would publish under this spec while no pod holds a device.

    Unlike an agent's status, it lists the devices that are only detected among its `devices`.
    """
    sources = create_sources()
    readings = await _read_sources(host, sources)
    survey = Surveyor(host, sources, Survey()).survey(spec, readings)
    all_rows = [device.row for device in (*survey.devices, *survey.detected)]
    rows, ignore_problems = overview.apply_ignore(all_rows, spec.ignore)
    offered_rows = [row for row in rows if row.health == Health.HEALTHY and not row.ignored and not row.withheld]
    return AgentStatus(
        profiles=spec.profiles,
        fingerprint=fingerprint(rows),
        summary=overview.summarize_devices(rows, in_use=0),
        sources=list(survey.sources),
        problems=[*survey.problems, *ignore_problems],
        resources=[_build_resource_status(resource, offered_rows) for resource in survey.resources],
        groups=overview.count_groups(rows),
        devices=rows,
        expect=spec.expect,
        on_change=spec.on_change,
        node_labels=spec.node_labels,
    )


async def _read_sources(host: Host, sources: Sequence[Source]) -> dict[str, Reading]:
    calls = [read_source(source, host, None) for source in sources]
    readings = await asyncio.gather(*calls)
    return {reading.source.name: reading for reading in readings if reading}


def _build_resource_status(resource: ResourceSpec, offered_rows: Sequence[Device]) -> ResourceStatus:
    if resource.serve:
        served_by = ServedBy.DEVLEDGER
        capacity = sum(row.replicas or 1 for row in offered_rows if row.resource == resource.name)
    else:
        served_by = ServedBy.OTHER
        capacity = None  # Only the kubelet knows what another plugin offers.
    return ResourceStatus(
        name=resource.name,
        served_by=served_by,
        capacity=capacity,
        topology=resource.topology,
        allow_exclusive=resource.allow_exclusive,
        on_change=resource.on_change,
    )
