"""`devledger who`: the pods that have, had, or can reach a device."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api import durations
from devledger.api.errors import InputError
from devledger.api.kinds import DeviceHistory
from devledger.api.model import Model, Time, format_time, now
from devledger.api.status import Device, HeldDevice
from devledger.cli.connection import AllNamespaces, Context, Kubeconfig, Namespace, open_cluster
from devledger.cli.documents import parse
from devledger.cli.ledger import Hold, Ledger, holds_of, merged, read_ledger, tell_gaps
from devledger.cli.output import Cell, Column, Format, Output, say, show
from devledger.cli.pod_access import SecuredPod, reach
from devledger.cluster import kinds

if TYPE_CHECKING:
    from devledger.cli.cluster_access import Cluster

# Up to here, a list of pods for each node is cheaper than one for the whole cluster.
_FEW_NODES = 20
_LONGEST = timedelta(days=36_500)

Matches = dict[tuple[str, str], set[str]]
"""Devices by node and ID, with their paths."""


class User(Model):
    node: str
    device: str
    namespace: str
    pod: str
    pod_uid: str
    containers: list[str]
    state: str
    """`Holds`, how the hold ended, or for a pod that never asked `Privileged` or `HostPath`."""
    resource: str | None = None
    started_at: Time | None = None
    ended_at: Time | None = None
    owner: str | None = None


def matching(query: str, ledger: Ledger) -> Matches:
    """The devices that `query` names, and their MIG devices. It is read as a prefix only if it names none whole."""
    known: list[tuple[str, Device | HeldDevice]] = [*ledger.devices, *((one.node, one.device) for one in ledger.holds)]
    named = {
        (node, device.id)
        for node, device in known
        for spelling in _spellings(device)
        if query in (spelling, f"{node}/{spelling}") or (spelling.startswith("/") and query == node + spelling)
    }
    if not named:
        start = query.lower()
        named = {
            (node, device.id)
            for node, device in known
            for one in filter(None, (device.id, device.parent))
            if one.lower().startswith(start) or ("/" in start and f"{node}/{one}".lower().startswith(start))
        }
    matches: Matches = {}
    for node, device in known:
        if (node, device.id) in named or (node, device.parent) in named:
            matches.setdefault((node, device.id), set()).update(device.paths)
    return matches


def _spellings(device: Device | HeldDevice) -> Iterator[str]:
    other = device.kubelet_id if isinstance(device, HeldDevice) else device.pci_bus_id
    return filter(None, (device.id, device.parent, device.serial, other, *device.paths))


def holders(holds: Iterable[Hold], matches: Matches, since: datetime | None) -> list[User]:
    """The present holders, and after them those that ended `since` then, the latest first."""
    users = [
        User(
            device=hold.device.id,
            state=(hold.outcome or "Ended") if hold.ended_at else "Holds",
            **{name: value for name, value in hold if name not in ("device", "outcome")},
        )
        for hold in merged(hold for hold in holds if (hold.node, hold.device.id) in matches)
        if hold.ended_at is None or (since and hold.ended_at >= since)
    ]
    users.sort(key=lambda user: (user.node, user.device, user.namespace, user.pod))
    return sorted(users, key=lambda user: -user.ended_at.timestamp() if user.ended_at else float("-inf"))


def bystanders(pods: Iterable[SecuredPod], matches: Matches, users: Iterable[User]) -> Iterator[User]:
    """The running pods that can get at a matched device which they do not hold."""
    held = {(user.pod_uid, user.device) for user in users}
    on_node: defaultdict[str | None, dict[str, set[str]]] = defaultdict(dict)
    for (node, device), paths in matches.items():
        on_node[node][device] = paths
    for pod in pods:
        for device, paths in on_node[None if pod.ended else pod.node_name].items():
            if (pod.uid, device) not in held and (how := reach(pod, paths)):
                yield User(
                    node=pod.node_name or "",
                    device=device,
                    namespace=pod.namespace,
                    pod=pod.name,
                    pod_uid=pod.uid,
                    containers=how[1],
                    state=how[0],
                    started_at=pod.started_at,
                )


def _past_holds(cluster: "Cluster", query: str, nodes: set[str]) -> Iterator[Hold]:
    """A card may have been in another node, so every history is read, but only a promising one is parsed."""
    trace = json.dumps(query.partition("/")[2] or query)[1:-1].lower()
    try:
        for item in cluster.items(kinds.HISTORIES):
            name = item["metadata"]["name"]
            if name in nodes or trace in json.dumps(item.get("holds")).lower():
                yield from holds_of(name, parse(DeviceHistory, item, f"DeviceHistory/{name}").holds)
    except cluster.Forbidden:
        say("You may not list devicehistories, so pods that have been deleted are missing.")


def _pods_on(cluster: "Cluster", nodes: set[str], namespace: str | None) -> Iterator[SecuredPod]:
    try:
        for fields in [f"spec.nodeName={node}" for node in sorted(nodes)] if len(nodes) <= _FEW_NODES else [""]:
            yield from cluster.read(SecuredPod, kinds.PODS, namespace, fields)
    except cluster.Forbidden:
        say("You may not list these nodes' pods, so any that reach the device without asking are missing.")


def _start(since: str) -> datetime:
    try:
        return now() - min(timedelta(seconds=durations.seconds(since)), _LONGEST)
    except ValueError as error:
        raise InputError(f"--since: {error}") from None


def _show(output: Format, users: list[User], past: bool, empty: str) -> None:
    columns: tuple[Column | str, ...] = (
        *("NODE", "DEVICE", "NAMESPACE", "POD", "STATE", "FROM", Column("UNTIL", wide=not past)),
        *(Column(header, wide=True) for header in ("CONTAINERS", "RESOURCE", "OWNER")),
    )

    def cells(user: User) -> tuple[Cell, ...]:
        times = (format_time(moment) if moment else None for moment in (user.started_at, user.ended_at))
        details = ",".join(user.containers), user.resource, user.owner
        return user.node, user.device, user.namespace, user.pod, user.state, *times, *details

    show(output, columns, map(cells, users), [user.to_json() for user in users], empty)


def _complete(ctx: typer.Context, incomplete: str) -> list[str]:
    try:
        with open_cluster(ctx.params.get("kubeconfig"), ctx.params.get("context")) as cluster:
            ledger = read_ledger(cluster, ctx.params.get("namespace"), all_namespaces=False)
    except Exception:  # Whatever went wrong, a shell that is completing a word cannot show it.
        return []
    spelt = {f"{node}/{row.id}" if "/" in incomplete else row.id for node, row in ledger.devices}
    # Another plugin may report any text, and the shell splits and expands what it is given.
    return sorted(one for one in spelt if one.startswith(incomplete) and shlex.quote(one) == one)


def who(
    device: Annotated[
        str,
        typer.Argument(metavar="ID", autocompletion=_complete, help="An ID, its start, NODE/ID, a serial or a path."),
    ],
    since: Annotated[str | None, typer.Option(metavar="DURATION", help="Past holders too, like 1h or 7d.")] = None,
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Name the pods that hold a device, or can reach it without asking."""
    if not (query := device.strip()):
        raise InputError("ID: is empty; `devledger devices` lists the IDs")
    start = None if since is None else _start(since)
    scope = None if all_namespaces else namespace
    with open_cluster(kubeconfig, context) as cluster:
        ledger = read_ledger(cluster, namespace, all_namespaces)
        if ledger.only_bindings and not all_namespaces:
            scope = namespace or cluster.namespace
        if start:
            ledger.holds += _past_holds(cluster, query, {node for node, _ in matching(query, ledger)})
        matches = matching(query, ledger)
        nodes = {node for node, _ in matches}
        users = holders((hold for hold in ledger.holds if scope in (None, hold.namespace)), matches, start)
        present = {key: matches[key] for node, row in ledger.devices if (key := (node, row.id)) in matches}
        users += list(bystanders(_pods_on(cluster, {node for node, _ in present}, scope), present, users))
    tell_gaps(ledger, nodes)
    if not matches:
        say(f'devledger: no device matches "{query}"; `devledger devices` lists them')
        raise typer.Exit(1)
    _show(
        output,
        users,
        bool(start),
        f"No pod has held {query} in the last {since}." if start else f"No pod holds {query}.",
    )
