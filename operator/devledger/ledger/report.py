"""Builds the agent's part of the inventory's status from a snapshot, and shrinks it if it is too large to store."""

from collections import Counter
from collections.abc import Iterator, Sequence

from devledger.api import limits
from devledger.api.reasons import InventoryReason
from devledger.api.status import AgentStatus, Device, Problem, ResourceStatus, ServedBy, Source, Via
from devledger.devices import overview
from devledger.ledger import admin_access, blocking, dra_problems, shown
from devledger.ledger.changes import ChangeLog, truncate_changes
from devledger.ledger.holds import KubeletKey
from devledger.ledger.snapshot import NodeSnapshot

_SHORT_ATTRIBUTE_LENGTH = 64


def build_agent_status(node: NodeSnapshot, log: ChangeLog) -> AgentStatus:
    """Returns the status. `log` must be up to date with this snapshot."""
    configuration = node.seen.configuration
    live_holds = node.ledger.in_use
    rows = _list_rows(node)
    listed_devices = {(row.resource, row.id) for row in rows}
    devices_in_use: set[tuple[str, str]] = set()
    for hold in live_holds:
        devices_in_use.update((hold.assignment.resource, device_id) for device_id in hold.assignment.replicas)

    # Every part is valid already, and validating it again would delay each binding.
    return AgentStatus.model_construct(
        observed_generation=configuration.generation,
        profiles=configuration.spec.profiles,
        profile_versions=dict(configuration.profile_versions),
        fingerprint=log.fingerprint,
        summary=overview.summarize_devices(rows, len(devices_in_use)),
        sources=list_source_statuses(node),
        problems=list(_list_problems(node, rows))[: limits.PROBLEMS],
        resources=list(list_resource_statuses(node)),
        groups=overview.count_groups(rows),
        devices=rows,
        detected=_list_detected_devices(node),
        assignments=shown.list_assignments(live_holds, node.ledger.ended.shown_assignments, listed_devices),
        admin_access=list(admin_access.list_admin_access(node)),
        unheld_uses=list(node.strangers.shown),
        unheld_uses_omitted=len(node.strangers.listed) > len(node.strangers.shown),
        blocking=blocking.list_blocking(node),
        changes=list(log.changes),
        expect=configuration.spec.expect,
        on_change=configuration.spec.on_change,
        node_labels=configuration.spec.node_labels,
    )


def list_source_statuses(node: NodeSnapshot) -> list[Source]:
    """Returns the health of each source of devices, and of the agent's own parts."""
    return [*node.seen.survey.sources, *node.seen.sources]


def list_resource_statuses(node: NodeSnapshot) -> Iterator[ResourceStatus]:
    """Yields the status of each resource that the spec names or that anyone serves."""
    offers = node.index.offers
    offered_counts = _count_offered(node)
    allocated_counts = _count_allocated(node)
    specs = {resource.name: resource for resource in node.seen.survey.resources}
    for name in sorted({*specs, *offers.resources, *node.index.plugins, *node.index.drivers}):
        spec = specs.get(name)
        served = name in offers.resources
        via_dra = spec.via == "DRA" if spec and spec.serve else name in offers.via_dra
        capacity = None
        if plugin := node.index.plugins.get(name) or node.index.drivers.get(name):
            capacity = plugin.capacity
        elif served:
            capacity = offered_counts[name]
        yield ResourceStatus(
            name=name,
            served_by=ServedBy.DEVLEDGER if served else ServedBy.OTHER,
            via=Via.DRA if via_dra else None,
            share_memory=bool(via_dra and spec and spec.share_memory),
            capacity=capacity,
            allocated=allocated_counts[name],
            topology=spec.topology if spec else None,
            allow_exclusive=bool(spec and spec.allow_exclusive),
            on_change=spec.on_change if spec else None,
            last_run_failed=list(node.ledger.ended.last_run_failed.get(name, ())) if served else [],
        )


def _count_offered(node: NodeSnapshot) -> Counter[str]:
    """Counts the holders that each served resource has room for, whether or not that room is taken."""
    counts: Counter[str] = Counter()
    for resource, listings in node.listings.items():
        counts[resource] = sum(len(listing.ids) for listing in listings if listing.healthy)
    support = node.seen.driver.support
    if support.api:
        can_share = dra_problems.SHARING_GATE not in support.gates_off
        for entry in node.pool:
            replicas = entry.offer.device.row.replicas if can_share else None
            counts[entry.offer.resource.name] += replicas or 1
    return counts


def _count_allocated(node: NodeSnapshot) -> Counter[str]:
    """Counts the allocated IDs of each resource. An ID that several containers have counts once."""
    counts: Counter[str] = Counter()
    held_ids: set[KubeletKey] = set()
    for hold in node.ledger.in_use:
        resource = hold.assignment.resource
        if resource in node.index.drivers:  # A driver may have several names for one device.
            held_ids.update((resource, device.id) for device in hold.assignment.devices)
            continue
        held_ids.update((resource, kubelet_id) for kubelet_id in hold.kubelet_ids)
        counts[resource] += hold.size - len(hold.kubelet_ids)  # These IDs are only counted.
        if hold.assignment.amount:
            counts[resource] += hold.assignment.amount - hold.size
    counts.update(resource for resource, _kubelet_id in held_ids)

    # An ended pod's claim may keep a replica. Where it keeps a whole device, the row is withheld instead.
    for use in node.seen.uses:
        if not use.outlives_pod:
            continue
        for share in use.claim.shares:
            offer = node.index.offers.by_name.get(share.device)
            if offer and offer.device.row.replicas:
                counts[offer.resource.name] += 1
    return counts


def _list_rows(node: NodeSnapshot) -> list[Device]:
    """Returns the rows that the status has room for. Those of missing devices are the first to be left out."""
    devices = node.index.rows.devices
    if len(devices) > limits.DEVICES_PER_NODE:
        devices = node.index.rows.present[: limits.DEVICES_PER_NODE]
    return [device.row for device in devices]


def _list_problems(node: NodeSnapshot, rows: Sequence[Device]) -> Iterator[Problem]:
    index = node.index
    yield from node.seen.configuration.problems
    device_count = len(index.rows.present)
    if device_count > limits.DEVICES_PER_NODE:
        message = f"the node has {device_count} devices, and only the first {limits.DEVICES_PER_NODE} are listed"
        yield Problem(reason=InventoryReason.TOO_MANY_DEVICES, message=message)
    yield from node.seen.survey.problems
    yield from index.rows.problems
    yield from dra_problems.list_problems(node)

    # These problems of the survey matter only if another plugin serves a matching resource.
    for needed in node.seen.survey.needed:
        matching = [name for name in index.plugins if name.startswith(needed.prefix)]
        if matching:
            yield needed.problem.replace(message=needed.problem.message.replace("{resource}", matching[0]))
    for row in rows:
        is_served_by_other = row.resource in index.plugins or row.resource in index.drivers
        if row.ignored and is_served_by_other and not row.missing_since:
            message = f"{row.id} is ignored, but pods can still get it: another plugin serves {row.resource}"
            yield Problem(reason="IgnoredButOffered", field="ignore", message=message)


def _list_detected_devices(node: NodeSnapshot) -> list[Device]:
    """Returns the devices that no spec names, except those that have a row because another plugin offers them."""
    if not node.seen.survey.detected:
        return []
    listed_hardware_and_paths = set()
    for device in node.index.rows.present:
        listed_hardware_and_paths.add(device.hardware)
        listed_hardware_and_paths.update(device.row.paths)
    rows = []
    for device in node.seen.survey.detected:
        if listed_hardware_and_paths.isdisjoint((device.hardware, *device.row.paths)):
            rows.append(node.index.rows.cordoned.marked(device).row)
    return rows


# Fitting the status into an object


def shrink_to_fit(complete: AgentStatus, max_bytes: int) -> AgentStatus:
    """Returns the status in at most `max_bytes` if it can, with a problem that says what had to be left out."""
    if _measure_bytes(complete) <= max_bytes:
        return complete
    for left_out, smaller in _list_smaller_versions(complete):
        message = f"the status would be larger than an object may be, so {left_out} are left out"
        problem = Problem(reason=InventoryReason.STATUS_TOO_LARGE, message=message)
        candidate = smaller.replace(problems=[problem, *complete.problems][: limits.PROBLEMS])
        if _measure_bytes(candidate) <= max_bytes:
            break
    return candidate


def _measure_bytes(status: AgentStatus) -> int:
    return len(status.model_dump_json(exclude_defaults=True).encode())


def _list_smaller_versions(status: AgentStatus) -> Iterator[tuple[str, AgentStatus]]:
    """Yields ever smaller versions, each with what it lacks. Assignments stay, since bindings are made from them."""
    yield "long attributes", _drop_attributes_longer_than(_SHORT_ATTRIBUTE_LENGTH, status)
    status = _drop_attributes_longer_than(0, status)
    yield "attributes", status
    status = status.replace(changes=truncate_changes(status.changes, limits.CHANGES))
    yield "attributes and older changes", status
    while status.devices:
        status = status.replace(devices=status.devices[: len(status.devices) // 2])
        yield f"attributes, older changes and all but {len(status.devices)} devices", status


def _drop_attributes_longer_than(length: int, status: AgentStatus) -> AgentStatus:
    rows = []
    for row in status.devices:
        kept = {name: value for name, value in row.attributes.items() if len(f"{name}{value}") <= length}
        rows.append(row if kept == row.attributes else row.replace(attributes=kept, abridged=True))
    return status.replace(devices=rows)
