"""Reports what the operator needs to keep a cordoned device from the pods of another plugin or DRA driver.

A blocker pod has a live hold like any other pod, so the agent knows its device across restarts. But it uses nothing, so
that hold is shown only here, and is dropped when it ends. It thus reaches no binding, history, bill or reaction.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from devledger.api import limits
from devledger.api.blocking import BlockerHold, Blocking, CordonedId
from devledger.api.names import CORDON_TAINT_KEY
from devledger.ledger.holds import Hold
from devledger.ledger.observations import TaintRule
from devledger.ledger.observed_drivers import ObservedDriver
from devledger.ledger.observed_plugins import ObservedPlugin
from devledger.ledger.plugin_ids import aliyun, hami
from devledger.ledger.snapshot import NodeSnapshot


def list_blocking(node: NodeSnapshot) -> list[Blocking]:
    """Returns an entry for each resource that devledger does not serve, and that has a cordoned device or a blocker."""
    blockers: defaultdict[str, list[Hold]] = defaultdict(list)
    for hold in node.ledger.live.values():
        if hold.is_blocker and hold.has_devices:
            blockers[hold.assignment.resource].append(hold)
    cordoned_ids: defaultdict[str, set[str]] = defaultdict(set)
    if node.seen.cordons:
        for device in node.index.rows.devices:
            if device.row.cordoned and device.row.resource:
                cordoned_ids[device.row.resource].add(device.row.id)

    entries = []
    for resource in sorted({*blockers, *cordoned_ids}):
        if plugin := node.index.plugins.get(resource):
            entries.append(_describe_plugin(node, resource, plugin, cordoned_ids[resource], blockers[resource]))
        elif driver := node.index.drivers.get(resource):
            entries.append(_describe_driver(resource, driver, cordoned_ids[resource], node.seen.taint_rules))
    return entries


def _describe_plugin(
    node: NodeSnapshot, resource: str, plugin: ObservedPlugin, cordoned_ids: Collection[str], blockers: Sequence[Hold]
) -> Blocking:
    offered = set(plugin.report.offered or ()) if plugin.report else set()
    blocker_holds = []
    for hold in sorted(blockers, key=lambda hold: hold.assignment.pod_uid):
        held = hold.assignment.devices[0]
        is_offered = held.kubelet_id in offered
        blocker_holds.append(BlockerHold(pod_uid=hold.assignment.pod_uid, device=held.id, offered=is_offered))
    if plugin.only_counted or resource == aliyun.RESOURCE or hami.are_placeholders(resource, plugin.by_id):
        return Blocking(resource=resource, blockers=blocker_holds, placeholders=True)

    cordoned = []
    free_others = 0
    for kubelet_id in sorted(offered):
        holder = node.ledger.held.get((resource, kubelet_id))
        observed = plugin.by_id.get(kubelet_id)
        if observed and observed.device.row.id in cordoned_ids:
            holder_uid = holder.assignment.pod_uid if holder else None
            cordoned.append(CordonedId(kubelet_id=kubelet_id, device=observed.device.row.id, holder_uid=holder_uid))
        elif holder is None:
            free_others += 1
    # The operator gives up on far fewer replicas than this, so the rest need not be listed.
    cordoned = cordoned[: limits.DEVICES_PER_NODE]
    return Blocking(resource=resource, cordoned=cordoned, blockers=blocker_holds, free_others=free_others)


def _describe_driver(
    name: str, driver: ObservedDriver, cordoned_ids: Collection[str], rules: Sequence[TaintRule]
) -> Blocking:
    tainted_ids = set()
    for rule in rules:
        if rule.driver == name and rule.taint == f"{CORDON_TAINT_KEY}:NoSchedule":
            tainted_ids.add(f"{rule.pool}/{rule.device}")

    cordoned = []
    wrongly_tainted = []
    for observed in driver.devices:
        device_id = observed.device.row.id
        for kubelet_id in observed.ids:
            is_tainted = kubelet_id in tainted_ids
            if device_id in cordoned_ids:
                cordoned.append(CordonedId(kubelet_id=kubelet_id, device=device_id, tainted=is_tainted))
            elif is_tainted:
                wrongly_tainted.append(kubelet_id)
    return Blocking(resource=name, cordoned=cordoned, wrongly_tainted=wrongly_tainted)
