"""`devledger cleanup`: removes what an uninstall leaves behind and is safe to remove, and lists the rest."""

from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api import names
from devledger.cli.connection import Connection, add_pod_scope_flags
from devledger.cli.name_check import report_unknown_name
from devledger.cli.output import Format, OutputFlag, print_result, say, warn_about_gaps
from devledger.cluster.errors import ConflictError

if TYPE_CHECKING:
    from devledger.cluster.client import Client
    from devledger.queries.leftovers import Leftover
    from devledger.queries.reader import Reader

_TAINT_PATCH_ATTEMPTS = 8

# What to tell the user about each kind of leftover that the command does not remove itself.
_ADVICE_BY_STATE = {
    "Gated": "Gated pods never start without the operator. Delete them, and create them again without their pins.",
    "Installed": "No pinned pod can be created while the webhook is configured and no operator answers. "
    f"Run `kubectl delete mutatingwebhookconfiguration {names.WEBHOOK_CONFIGURATION}`.",
    "Registered": "The archive is still installed. `kubectl delete -k manifests/archive` removes it. Its data stays.",
    "Retained": "That volume holds the archive's data. For a new installation to use it, first run "
    """`kubectl patch pv NAME -p '{"spec":{"claimRef":{"uid":null}}}'`. """
    "To delete it with its disk, set its persistentVolumeReclaimPolicy to Delete.",
}


async def _remove_taint(client: "Client", leftover: "Leftover") -> "Leftover":
    """Removes devledger's taint from a node.

    A patch replaces the whole list of taints, which other controllers write too. So it names the resourceVersion that
    was read, and is tried again after a conflict.
    """
    from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_random

    from devledger.cluster.kinds import NODES

    attempts = AsyncRetrying(
        retry=retry_if_exception_type(ConflictError),
        stop=stop_after_attempt(_TAINT_PATCH_ATTEMPTS),
        wait=wait_random(0, 0.2),
        reraise=True,
    )
    async for attempt in attempts:
        with attempt:
            node = await client.get(NODES, leftover.name)
            if node:
                other_taints = [taint for taint in node["spec"].get("taints", ()) if taint["key"] != names.TAINT_KEY]
                patch = {
                    "metadata": {"resourceVersion": node["metadata"]["resourceVersion"]},
                    "spec": {"taints": other_taints or None},
                }
                await client.patch(NODES, leftover.name, patch)
    return leftover.replace(state="TaintRemoved")


async def _remove_labels(client: "Client", leftover: "Leftover") -> "Leftover":
    from devledger.cluster.kinds import NODES

    node = await client.get(NODES, leftover.name)
    if node:
        model_labels = [key for key in node["metadata"].get("labels", ()) if key.startswith(names.MODEL_LABEL_PREFIX)]
        # A merge patch removes the keys that it sets to null.
        await client.patch(NODES, leftover.name, {"metadata": {"labels": dict.fromkeys(model_labels, None)}})
    return leftover.replace(state="LabelsRemoved")


async def _remove_api_service(client: "Client", leftover: "Leftover") -> "Leftover":
    from devledger.cluster.kinds import API_SERVICES

    await client.delete(API_SERVICES, leftover.name)
    return leftover.replace(state="Removed")


# Each function removes one kind of leftover, and returns the leftover with its new state.
_REMOVAL_BY_STATE = {"Tainted": _remove_taint, "Labelled": _remove_labels, "Stranded": _remove_api_service}


@add_pod_scope_flags
def cleanup(
    connection: Connection,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what is left.")] = False,
    output: OutputFlag = Format.TABLE,
) -> None:
    """After an uninstall, remove devledger's taints, node labels and APIService, and list pods that are still gated."""
    from devledger.queries.leftovers import Leftovers, is_operator_running

    async def clean(cluster: "Reader") -> list["Leftover"]:
        if await is_operator_running(cluster):
            say("The operator seems to be still running. It will restore the taints and labels that it needs.")
        answer = await Leftovers(connection.scope.only_namespace).answer(cluster)
        warn_about_gaps(answer.gaps)
        results = []
        for leftover in answer.rows:
            remove = _REMOVAL_BY_STATE.get(leftover.state)
            if remove and not dry_run:
                results.append(await remove(cluster.client, leftover))
            else:
                results.append(leftover)
        return results

    leftovers = connection.run(clean)
    rows = [(leftover.kind, leftover.namespace, leftover.name, leftover.state) for leftover in leftovers]
    document = [leftover.to_json() for leftover in leftovers]
    print_result(output, ("KIND", "NAMESPACE", "NAME", "STATE"), rows, document, "Nothing is left.")
    if not any(leftover.namespace for leftover in leftovers):
        report_unknown_name(connection)
    for state, advice in _ADVICE_BY_STATE.items():
        if any(leftover.state == state for leftover in leftovers):
            say(advice)
