"""From a snapshot to the agent's part of the inventory's status."""

from collections import Counter
from collections.abc import Iterator, Sequence

from devledger.api import limits
from devledger.api.reasons import InventoryReason
from devledger.api.status import AgentStatus, Device, Problem, ResourceStatus, ServedBy, Source, Via
from devledger.devices import overview
from devledger.ledger import dra_problems, shown
from devledger.ledger.changes import ChangeLog, at_most
from devledger.ledger.snapshot import NodeSnapshot

_SHORT_ATTRIBUTE = 64


def _offered(node: NodeSnapshot) -> Counter[str]:
    offered = Counter({name: sum(len(each.ids) for each in its if each.healthy) for name, its in node.listings.items()})
    support = node.seen.driver.support
    for offer in (entry.offer for entry in node.pool if support.api):
        replicas = None if dra_problems.SHARING_GATE in support.gates_off else offer.device.row.replicas
        offered[offer.resource.name] += replicas or 1
    return offered


def _allocated(node: NodeSnapshot) -> Counter[str]:
    live, offers = node.ledger.live.values(), node.index.offers
    allocated = Counter(name for name, _ in {(it.assignment.resource, each) for it in live for each in it.kubelet_ids})
    for hold in live:
        allocated[hold.assignment.resource] += hold.size - len(hold.kubelet_ids)
    # Where an ended pod's claim keeps a whole device, the row is withheld instead.
    kept = (
        offers.by_name.get(share.device) for use in node.seen.uses if use.outlives_pod for share in use.claim.shares
    )
    allocated.update(offer.resource.name for offer in kept if offer and offer.device.row.replicas)
    return allocated


def resources(node: NodeSnapshot) -> Iterator[ResourceStatus]:
    offers, offered, allocated = node.index.offers, _offered(node), _allocated(node)
    specs = {resource.name: resource for resource in node.seen.survey.resources}
    for name in sorted({*specs, *offers.resources, *node.index.plugins}):
        spec, served, plugin = specs.get(name), name in offers.resources, node.index.plugins.get(name)
        via_dra = spec.via == "DRA" if spec and spec.serve else name in offers.via_dra
        yield ResourceStatus(
            name=name,
            served_by=ServedBy.DEVLEDGER if served else ServedBy.OTHER,
            via=Via.DRA if via_dra else None,
            share_memory=bool(via_dra and spec and spec.share_memory),
            capacity=plugin.capacity if plugin else offered[name] if served else None,
            allocated=allocated[name],
            topology=spec.topology if spec else None,
            allow_exclusive=bool(spec and spec.allow_exclusive),
            on_change=spec.on_change if spec else None,
        )


def sources(node: NodeSnapshot) -> list[Source]:
    return [*node.seen.survey.sources, *node.seen.sources]


def _problems(node: NodeSnapshot, rows: Sequence[Device]) -> Iterator[Problem]:
    index = node.index
    yield from node.seen.configuration.problems
    if len(index.rows.present) > limits.DEVICES_PER_NODE:
        message = (
            f"the node has {len(index.rows.present)} devices, and only the first {limits.DEVICES_PER_NODE} are listed"
        )
        yield Problem(reason=InventoryReason.TOO_MANY_DEVICES, message=message)
    yield from node.seen.survey.problems
    yield from index.rows.problems
    yield from dra_problems.problems(node)
    for needed in node.seen.survey.needed:
        for resource in [name for name in index.plugins if name.startswith(needed.prefix)][:1]:
            yield needed.problem.replace(message=needed.problem.message.replace("{resource}", resource))
    for row in rows:
        if row.ignored and row.resource in index.plugins and not row.missing_since:
            message = f"{row.id} is ignored, but pods can still get it: another plugin serves {row.resource}"
            yield Problem(reason="IgnoredButOffered", field="ignore", message=message)


def _detected(node: NodeSnapshot) -> list[Device]:
    """Without those that another plugin offers, under their own ID or by their files."""
    if not (detected := node.seen.survey.detected):
        return []
    listed = {each for device in node.index.rows.present for each in (device.hardware, *device.row.paths)}
    unlisted = (device for device in detected if listed.isdisjoint((device.hardware, *device.row.paths)))
    return [node.index.rows.cordoned.marked(device).row for device in unlisted]


def status(node: NodeSnapshot, log: ChangeLog) -> AgentStatus:
    """`log` is as of this snapshot."""
    configuration, index, live = node.seen.configuration, node.index, node.ledger.live.values()
    present = [device.row for device in index.rows.present[: limits.DEVICES_PER_NODE]]
    rows = (
        [device.row for device in index.rows.devices] if len(index.rows.devices) <= limits.DEVICES_PER_NODE else present
    )
    in_use = {(hold.assignment.resource, device) for hold in live for device in hold.assignment.replicas}
    return AgentStatus.model_construct(
        observed_generation=configuration.generation,
        profiles=configuration.spec.profiles,
        profile_versions=dict(configuration.profile_versions),
        fingerprint=log.fingerprint,
        summary=overview.summary(rows, len(in_use)),
        sources=sources(node),
        problems=list(_problems(node, rows))[: limits.PROBLEMS],
        resources=list(resources(node)),
        groups=overview.groups(rows),
        devices=rows,
        detected=_detected(node),
        assignments=shown.assignments(live, node.ledger.ended, {(row.resource, row.id) for row in rows}),
        changes=list(log.changes),
        expect=configuration.spec.expect,
        on_change=configuration.spec.on_change,
        node_labels=configuration.spec.node_labels,
    )


def _size(status: AgentStatus) -> int:
    return len(status.model_dump_json(exclude_defaults=True).encode())


def _with_attributes_up_to(length: int, status: AgentStatus) -> AgentStatus:
    def abridged(row: Device) -> Device:
        kept = {name: value for name, value in row.attributes.items() if len(f"{name}{value}") <= length}
        return row if kept == row.attributes else row.replace(attributes=kept, abridged=True)

    return status.replace(devices=list(map(abridged, status.devices)))


def _smaller(status: AgentStatus) -> Iterator[tuple[str, AgentStatus]]:
    """Ever smaller ones, each with what it lacks. Assignments stay, since bindings are made from them."""
    yield "long attributes", _with_attributes_up_to(_SHORT_ATTRIBUTE, status)
    yield "attributes", (status := _with_attributes_up_to(0, status))
    yield "attributes and older changes", (status := status.replace(changes=at_most(status.changes, limits.CHANGES)))
    while status.devices:
        status = status.replace(devices=status.devices[: len(status.devices) // 2])
        yield f"attributes, older changes and all but {len(status.devices)} devices", status


def fitted(whole: AgentStatus, room: int) -> AgentStatus:
    """The status in at most so many bytes, saying what had to be left out."""
    if _size(whole) <= room:
        return whole
    for lacks, smaller in _smaller(whole):
        message = f"the status would be larger than an object may be, so {lacks} are left out"
        problem = Problem(reason=InventoryReason.STATUS_TOO_LARGE, message=message)
        if _size(status := smaller.replace(problems=[problem, *whole.problems][: limits.PROBLEMS])) <= room:
            break
    return status
