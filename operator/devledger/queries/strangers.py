"""The check of `devledger doctor` for processes that use a device without holding it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from devledger.api.kinds import DeviceInventory
from devledger.api.unheld import UnheldUse, UseKind
from devledger.api.wording import format_short_list
from devledger.queries.checks import Finding, Level

_REMEDIES = {
    UseKind.USES: (
        "Have the pod request its devices. If it is a monitor, give the agent --allow-process NAMESPACE/NAME."
    ),
    UseKind.HOST_PROCESS: "Stop the process. If it may use the device, give the agent --allow-process NAME.",
    UseKind.LEFTOVER: "Kill the process on the node. If it cannot be killed, reset the device or reboot the node.",
}


def check_strangers(inventories: Iterable[DeviceInventory]) -> Iterator[Finding]:
    """Yields a warning for each pod and each host program, however many devices and nodes it uses."""
    uses_by_user: defaultdict[tuple[UseKind, str], list[tuple[str, UnheldUse]]] = defaultdict(list)
    for inventory in inventories:
        for use in inventory.status.unheld_uses:
            uses_by_user[use.kind, use.pod_uid or use.process].append((inventory.metadata.name, use))

    for uses in uses_by_user.values():
        _, first = uses[0]
        nodes = list(dict.fromkeys(node for node, _ in uses))
        if len(nodes) > 1:
            first = first.replace(pid=None)
        device_ids = list(dict.fromkeys(use.device for _, use in uses))
        message = f"{first.user} uses {format_short_list(device_ids)} without a hold"
        remedy = _REMEDIES.get(first.kind)
        yield Finding(level=Level.WARNING, subject=format_short_list(nodes), message=message, remedy=remedy)
