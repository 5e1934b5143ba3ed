"""`devledger cleanup`: removes what an uninstall leaves behind and is safe to remove, and lists the rest."""

from http import HTTPStatus
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api import names
from devledger.cli.connection import Connection, about_pods
from devledger.cli.output import Format, Output, say, show, tell
from devledger.cluster.errors import ApiError

if TYPE_CHECKING:
    from devledger.cluster.client import Client
    from devledger.queries.leftovers import Leftover
    from devledger.queries.reader import Reader

_ADVICE = {
    "Gated": "Gated pods never start without the operator. Delete them, and create them again without their pins.",
    "Installed": "No pinned pod can be created while the webhook is configured and no operator answers. "
    f"Run `kubectl delete mutatingwebhookconfiguration {names.WEBHOOK_CONFIGURATION}`.",
    "Registered": "The archive is still installed. `kubectl delete -k manifests/archive` removes it, with its volume.",
}


async def _untaint(client: "Client", node: "Leftover") -> "Leftover":
    """Taints are one list that others write too, so the patch holds only for the version that was read."""
    from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_random

    from devledger.cluster.kinds import NODES

    conflict = retry_if_exception(lambda error: isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT)
    async for attempt in AsyncRetrying(
        retry=conflict, stop=stop_after_attempt(8), wait=wait_random(0, 0.2), reraise=True
    ):
        with attempt:
            if found := await client.get(NODES, node.name):
                kept = [taint for taint in found["spec"].get("taints", ()) if taint["key"] != names.TAINT_KEY]
                version = {"resourceVersion": found["metadata"]["resourceVersion"]}
                await client.patch(NODES, node.name, {"metadata": version, "spec": {"taints": kept or None}})
    return node.replace(state="TaintRemoved")


async def _unlabel(client: "Client", node: "Leftover") -> "Leftover":
    from devledger.cluster.kinds import NODES

    if found := await client.get(NODES, node.name):
        ours = [key for key in found["metadata"].get("labels", ()) if key.startswith(names.MODEL_LABEL_PREFIX)]
        await client.patch(NODES, node.name, {"metadata": {"labels": dict.fromkeys(ours)}})
    return node.replace(state="LabelsRemoved")


async def _unregister(client: "Client", service: "Leftover") -> "Leftover":
    from devledger.cluster.kinds import API_SERVICES

    await client.delete(API_SERVICES, service.name)
    return service.replace(state="Removed")


_REMOVALS = {"Tainted": _untaint, "Labelled": _unlabel, "Stranded": _unregister}


@about_pods
def cleanup(
    connection: Connection,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what is left.")] = False,
    output: Output = Format.TABLE,
) -> None:
    """After an uninstall, remove devledger's taints, node labels and APIService, and list the pods that it gates."""
    from devledger.queries.leftovers import Leftovers, operator_runs

    async def clean(cluster: "Reader") -> list["Leftover"]:
        if await operator_runs(cluster):
            say("An operator seems to be running still. It will put back the taints and labels that it needs.")
        left = await Leftovers(connection.scope.only).answer(cluster)
        tell(left.gaps)
        return [
            await _REMOVALS[one.state](cluster.client, one) if one.state in _REMOVALS and not dry_run else one
            for one in left.rows
        ]

    found = connection.run(clean)
    rows = ((one.kind, one.namespace, one.name, one.state) for one in found)
    show(output, ("KIND", "NAMESPACE", "NAME", "STATE"), rows, [one.to_json() for one in found], "Nothing is left.")
    for state, advice in _ADVICE.items():
        if any(one.state == state for one in found):
            say(advice)
