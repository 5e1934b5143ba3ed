"""Enforces the cordons of one node where others serve the devices, and returns a verdict on each cordon.

Everything that it needs is in the node's inventory, the pods and the rules, so another replica can take over between
any two writes. Only the time limit of an attempt starts anew.
"""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime, timedelta

from devledger.api import names
from devledger.api.blocking import Blocking
from devledger.api.cordon import DeviceCordon
from devledger.api.reasons import DegradedReason
from devledger.api.status import Device, InventoryStatus, ServedBy
from devledger.cluster.client import Client
from devledger.controller.blocking import blocker_plan, rule_plan
from devledger.controller.blocking.blocker_plan import Scene
from devledger.controller.blocking.blockers import BlockerWriter
from devledger.controller.blocking.pods import BlockingPod, Role
from devledger.controller.blocking.rules import RuleWriter
from devledger.controller.blocking.verdict import Verdict, combine_verdicts
from devledger.controller.settings import OperatorSettings
from devledger.reactions.facts import NodeFacts
from devledger.runtime.clock import Clock

_CLOSED_AFTER_DEFEAT = timedelta(seconds=30)
"""For how long after a pod has beaten the blockers the barrier stands, in case that pod ends soon."""
_RULE_RETRY_SECONDS = 60

Coverage = Sequence[tuple[DeviceCordon, Sequence[Device]]]
"""Each cordon of a node, with the rows that it covers."""


class Enforcer:
    def __init__(
        self, client: Client, options: OperatorSettings, on_change: Callable[[str], None], clock: Clock
    ) -> None:
        """`on_change` is called with the name of each node whose pods or rules have changed."""
        self._blockers = BlockerWriter(client, options, on_change, clock)
        self._rules = RuleWriter(client, options.watch_timeout, on_change)
        self._clock = clock
        self._recheck_times: dict[str, float] = {}
        """By node, when its plan may change although no watch announces anything."""

    async def run_watches(self) -> None:
        """Runs until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._blockers.watch.run())
            tasks.create_task(self._rules.watch.run())

    async def wait_until_synced(self) -> None:
        await self._blockers.watch.synced.wait()
        await self._rules.watch.settled.wait()

    def has_objects_on(self, node_name: str) -> bool:
        return bool(self._blockers.list_pods(node_name) or self._rules.get_rules(node_name))

    def list_nodes_to_recheck(self) -> set[str]:
        """Returns the nodes on which a time limit has passed."""
        now = self._clock.monotonic()
        due_nodes = {node_name for node_name, recheck_time in self._recheck_times.items() if recheck_time <= now}
        return due_nodes | self._blockers.list_nodes_with_expired_timers()

    async def enforce(self, node_name: str, node: NodeFacts | None, coverage: Coverage) -> dict[str, Verdict]:
        """Returns the verdicts by each cordon's name."""
        if node is None or node.node is None:  # Whatever is left of a node that is gone is removed.
            node = NodeFacts(node_name, "", InventoryStatus(), None)
            coverage = ()
        self._recheck_times.pop(node_name, None)
        rows_by_cordon = {}
        device_ids_by_cordon = {}
        for cordon, covered_rows in coverage:
            rows_by_cordon[cordon.metadata.name] = _select_rows_of_others(node.status, covered_rows)
            device_ids_by_cordon[cordon.metadata.uid or ""] = {cordon.spec.device, *(row.id for row in covered_rows)}

        rows_by_resource: dict[str, dict[str, Device]] = {}
        for rows in rows_by_cordon.values():
            for row in rows:
                rows_by_resource.setdefault(row.resource or "", {})[row.id] = row
        verdicts = await self._enforce_by_blockers(node, coverage, rows_by_resource, device_ids_by_cordon)
        verdicts |= await self._enforce_by_rules(node, rows_by_resource, set().union(*device_ids_by_cordon.values()))

        verdicts_by_cordon = {}
        for cordon, _ in coverage:
            rows = rows_by_cordon[cordon.metadata.name]
            verdict = combine_verdicts([verdicts[row.resource or "", row.id] for row in rows])
            blockers = {*verdict.blockers, *self._list_unreported_blockers(node, cordon)}
            verdicts_by_cordon[cordon.metadata.name] = verdict._replace(blockers=tuple(sorted(blockers)))
        return verdicts_by_cordon

    async def _enforce_by_blockers(
        self,
        node: NodeFacts,
        coverage: Coverage,
        rows_by_resource: Mapping[str, Mapping[str, Device]],
        device_ids_by_cordon: Mapping[str, Collection[str]],
    ) -> dict[tuple[str, str], Verdict]:
        """Returns the verdicts by resource and device ID."""
        holder_uids = {hold.pod_uid for hold in node.status.assignments if hold.ended_at is None}
        self._blockers.forget_deleted_tests(node.name, holder_uids)
        pods = self._blockers.list_pods(node.name)
        resources = {resource for resource in rows_by_resource if names.is_extended_resource(resource)}
        resources |= self._blockers.list_resources_with_timers(node.name)
        for pod in pods:
            if pod.role is not Role.TEST:
                resources |= pod.resources

        verdicts = {}
        for resource in sorted(resources):
            rows = list(rows_by_resource.get(resource, {}).values())
            scene = _build_scene(node, resource, rows, coverage, device_ids_by_cordon, pods, self._clock.now())
            if scene.was_just_beaten:
                self._recheck_times[node.name] = self._clock.monotonic()
            standing = await self._blockers.reconcile(scene)
            for row in rows:
                verdicts[resource, row.id] = blocker_plan.judge_device(standing, row)
        return verdicts

    async def _enforce_by_rules(
        self, node: NodeFacts, rows_by_resource: Mapping[str, Mapping[str, Device]], cordoned_ids: Collection[str]
    ) -> dict[tuple[str, str], Verdict]:
        """Returns the verdicts by driver and device ID."""
        reports = [report for report in node.status.blocking if not names.is_extended_resource(report.resource)]
        obstacle = await self._rules.reconcile(node.name, reports, cordoned_ids)
        rule_names = self._rules.get_rules(node.name).keys()
        verdicts = {}
        for driver, rows in rows_by_resource.items():
            if names.is_extended_resource(driver):
                continue
            if obstacle:
                self._recheck_times.setdefault(node.name, self._clock.monotonic() + _RULE_RETRY_SECONDS)
            report = _find_report(node.status, driver)
            for row in rows.values():
                verdicts[driver, row.id] = rule_plan.judge_device(node.name, report, row, rule_names, obstacle)
        return verdicts

    def _list_unreported_blockers(self, node: NodeFacts, cordon: DeviceCordon) -> list[str]:
        """Returns the names of the cordon's blockers that still run, although the agent has lost track of them."""
        reported_uids: set[str] = set()
        for report in node.status.blocking:
            reported_uids.update(hold.pod_uid for hold in report.blockers)
        blocker_names = []
        for pod in self._blockers.list_pods(node.name):
            if pod.name in cordon.status.blockers and pod.uid not in reported_uids and not (pod.ending or pod.ended):
                blocker_names.append(pod.name)
        return blocker_names


def _select_rows_of_others(status: InventoryStatus, covered_rows: Sequence[Device]) -> list[Device]:
    """Returns the rows that another plugin or driver serves, once the agent has taken note of their cordon."""
    resources_of_others = {resource.name for resource in status.resources if resource.served_by is ServedBy.OTHER}
    rows = [row for row in covered_rows if row.resource in resources_of_others and row.cordoned]
    # A GPU that has been partitioned anew leaves rows behind, which never come back.
    return [row for row in rows if not row.missing_since] or rows


def _find_report(status: InventoryStatus, resource: str) -> Blocking:
    for report in status.blocking:
        if report.resource == resource:
            return report
    return Blocking(resource=resource)


def _build_scene(
    node: NodeFacts,
    resource: str,
    rows: Sequence[Device],
    coverage: Coverage,
    device_ids_by_cordon: Mapping[str, Collection[str]],
    pods: Sequence[BlockingPod],
    now: datetime,
) -> Scene:
    status = node.status
    confirmed_blockers: set[str] = set()
    for cordon, _ in coverage:
        confirmed_blockers.update(cordon.status.blockers)

    was_just_beaten = False
    for hold in status.assignments:
        if hold.resource == resource and hold.ended_at is None and DegradedReason.DEVICE_CORDONED in hold.reasons:
            was_just_beaten |= abs(now - hold.started_at) < _CLOSED_AFTER_DEFEAT

    offered = sum(listed.capacity or 0 for listed in status.resources if listed.name == resource)
    listed_replicas = sum(row.replicas or 1 for row in status.devices if row.resource == resource)
    # If a plugin hangs up, the kubelet's checkpoint keeps its IDs, and only the Node shows that none is offered.
    is_allocatable = node.node is not None and resource not in node.node.unavailable_resources
    return Scene(
        node=node.name,
        report=_find_report(status, resource),
        rows=rows,
        device_ids_by_cordon=device_ids_by_cordon,
        pods=[pod for pod in pods if resource in pod.resources],
        confirmed_blockers=confirmed_blockers,
        assigned_uids={hold.pod_uid for hold in status.assignments},
        replicas=max(offered, listed_replicas),
        plugin_is_offering=offered > 0 and is_allocatable,
        was_just_beaten=was_just_beaten,
        obstacle=f"{node.name} is {node.untrusted.reason}" if node.untrusted else None,
    )
