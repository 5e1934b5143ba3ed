"""The query behind `devledger who`: the pods that hold a device, held it, use it or can open it.

The inventories say who holds it and uses it now. With a period, a tier adds the earlier holders: the archive, or
else the nodes' histories. The pods themselves say who can reach the device without holding it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from devledger.cluster import kinds
from devledger.history.records import Holding
from devledger.queries.census import Census, DeviceName, Scope, read_census
from devledger.queries.device_users import (
    DeviceUser,
    annotate_users,
    build_holder,
    find_admins,
    find_bystanders,
    find_future_holders,
    find_keepers,
    find_omitted_strangers,
    find_possible_holders,
    find_strangers,
)
from devledger.queries.earlier_holds import EarlierHolds, merge_past_into_census, read_earlier_holds
from devledger.queries.matching import Matches, match_devices
from devledger.queries.pod_access import SecuredPod
from devledger.queries.query import Answer, select_gaps_of_nodes
from devledger.queries.reader import Reader

_FEW_NODES = 20  # Up to this many nodes, listing the pods of each is cheaper than listing those of the entire cluster.


@dataclass(frozen=True)
class Who:
    device: str
    """An ID, its start, NODE/ID, a hardware ID, a serial number, a PCI address or a path."""
    since: datetime | None = None
    """If this is set, the pods that have held the device since then are listed too."""
    scope: Scope = field(default_factory=Scope)
    node: str | None = None
    """If the caller knows the device's node, no other node's inventory is read."""

    async def answer(self, cluster: Reader) -> Answer[DeviceUser]:
        # An ended hold leaves the inventory once the history has it. Reading the inventories first ensures that a hold
        # which moves in the meantime is seen in at least one of them.
        census = await read_census(cluster, self.scope, self.node)
        matches = match_devices(self.device, census)
        past = None
        if self.since:
            past = await read_earlier_holds(cluster, self.device, self.since, self.scope, census, matches)
        pods = await self._read_pods(cluster, census, _select_present_matches(matches, census))
        census.gaps += cluster.gaps
        return self.answer_from_census(census, past, pods)

    async def _read_pods(self, cluster: Reader, census: Census, present: Matches) -> list[SecuredPod]:
        """Reads the pods on the device's nodes, and the unscheduled ones that a device may be reserved for."""
        nodes = sorted({name.node for name in present})
        field_selectors = [f"spec.nodeName={node}" for node in nodes] if len(nodes) <= _FEW_NODES else [""]
        namespace = census.namespace or self.scope.only_namespace
        pods: list[SecuredPod] = []
        message = "You may not list these nodes' pods, so privileged and hostPath users of the device are missing."
        with cluster.gap_if_forbidden(message):
            for fields in field_selectors:
                pods += [pod async for pod in cluster.read(SecuredPod, kinds.PODS, namespace, fields)]
        if any(census.statuses[node].reservations for node in nodes if node in census.statuses):
            with cluster.gap_if_forbidden(
                "You may not list pods, so pods with a reservation are shown only by their UID."
            ):
                pods += [
                    pod
                    async for pod in cluster.read(SecuredPod, kinds.PODS, self.scope.only_namespace, "spec.nodeName=")
                ]
        return pods

    def answer_from_census(
        self, census: Census, past: EarlierHolds | None = None, pods: Sequence[SecuredPod] = ()
    ) -> Answer[DeviceUser]:
        """Lists the present and earlier holders, the pods with reservations, and those that can open the device."""
        combined = merge_past_into_census(census, past.census) if past else census
        matches = match_devices(self.device, combined)
        holdings = self._select_holdings_in_period(combined, census)
        if not matches:
            return Answer([], [*census.gaps, *combined.find_unknown_device_gaps(holdings)], found=False)
        nodes = {name.node for name in matches}
        holdings = [holding for holding in holdings if holding.record.node in nodes]

        users = [build_holder(holding, holding.use.id) for holding in holdings if _is_matched(holding, matches)]
        possible = list(find_possible_holders(holdings, matches, census))
        users += [build_holder(holding, device_id) for holding, device_id in possible]
        users.sort(key=lambda user: (user.node, user.device, user.namespace, user.pod))
        # The sort is stable: running holds come first, then the ended ones with the latest first, and ties go by name.
        users.sort(key=lambda user: -user.ended_at.timestamp() if user.ended_at else float("-inf"))
        present = _select_present_matches(matches, census)
        future_holders = find_future_holders(present, census, pods)
        strangers = find_strangers(present, census)
        for user in (*strangers, *find_keepers(present, census), *future_holders, *find_admins(present, census)):
            if self.scope.only_namespace in (None, user.namespace):
                users.append(user)
        users += list(find_bystanders(pods, present, users))

        gaps = select_gaps_of_nodes(census.gaps, nodes)
        gaps += combined.find_unknown_device_gaps(holding for holding, _ in possible)
        gaps += find_omitted_strangers(nodes, census)
        if past:
            gaps += [gap for gap in select_gaps_of_nodes(past.census.gaps, nodes) if gap not in gaps]
        return Answer(annotate_users(users, census, gaps), gaps, source=past.source if past else None)

    def _select_holdings_in_period(self, combined: Census, census: Census) -> list[Holding]:
        running_pods = {record.pod_uid for record in census.records if record.ended_at is None}
        holdings = []
        for holding in combined.iter_holdings():
            if self.scope.only_namespace not in (None, holding.record.namespace):
                continue
            if holding.use.ended_at is None:
                # The archive may lag, so only the inventories say who holds a device now.
                in_period = holding.record.pod_uid in running_pods
            else:
                in_period = self.since is not None and holding.use.ended_at >= self.since
            if in_period:
                holdings.append(holding)
        return holdings


def _is_matched(holding: Holding, matches: Matches) -> bool:
    match = matches.get(DeviceName.from_holding(holding))
    return match is not None and match.includes(holding.use)


def _select_present_matches(matches: Matches, census: Census) -> Matches:
    """Returns the matches that are in their nodes now."""
    present = {}
    for node, row in census.devices:
        name = DeviceName(node, row.resource, row.id)
        if name in matches and matches[name].includes(row) and not row.missing_since:
            present[name] = matches[name]
    return present
