"""`devledger handler`."""

from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api import names
from devledger.cli.connection import Connection, connected
from devledger.cli.output import Format, Output, show
from devledger.cluster.errors import ConflictError, NoAnswerError, NotFoundError

if TYPE_CHECKING:
    from devledger.api.handler import TestResult
    from devledger.queries.reader import Reader

_GRACE_SECONDS = 20  # Beyond the webhook's own time limit. A new leader has taken over by then.
_POLL_SECONDS = 0.1

app = typer.Typer(no_args_is_help=True, help="Work with DeviceHandlers.")


async def _sample(cluster: "Reader", name: str, namespace: str) -> list["TestResult"]:
    """The operator sends it, since only that shows whether the operator can reach the receiver and read the Secret."""
    import asyncio
    import time
    import uuid

    from devledger.api import durations
    from devledger.api.handler import DeviceHandler
    from devledger.cluster.kinds import HANDLERS

    async def read() -> DeviceHandler:
        if handler := await cluster.get(DeviceHandler, HANDLERS, name, namespace):
            return handler
        raise NotFoundError(cluster.gaps[0].message if cluster.gaps else f"{namespace} has no DeviceHandler {name}")

    webhook, asked = (await read()).spec.webhook, str(uuid.uuid4())
    patience = _GRACE_SECONDS + (durations.seconds(webhook.timeout) if webhook else 0)
    deadline = time.monotonic() + patience
    request = {"status": {"test": {"id": asked, "results": None}}}
    await cluster.client.patch(HANDLERS, name, request, namespace, subresource="status")
    while time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
        if (test := (await read()).status.test) is None or test.id != asked:
            raise ConflictError(f"somebody else is testing {name}; try again")
        if test.results:
            return test.results
    await cluster.client.patch(HANDLERS, name, {"status": {"test": None}}, namespace, subresource="status")
    raise NoAnswerError(
        f"no operator answered in {patience:.0f} s; `devledger doctor` tells if one leads in {namespace}"
    )


@app.command("test")
@connected(namespace=f"The namespace that devledger is installed in, if not {names.DEFAULT_NAMESPACE}.")
def send_sample(
    connection: Connection,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A DeviceHandler.")],
    output: Output = Format.WIDE,
) -> None:
    """Have the operator send a handler a sample, and show the answer. No Job is started and nothing is cordoned."""
    results = connection.run(lambda cluster: _sample(cluster, name, connection.namespace or names.DEFAULT_NAMESPACE))
    rows = ((each.action, "ok" if each.passed else "failed", each.answer) for each in results)
    show(output, ("ACTION", "RESULT", "ANSWER"), rows, [each.to_json() for each in results])
    if not all(each.passed for each in results):
        raise typer.Exit(1)
