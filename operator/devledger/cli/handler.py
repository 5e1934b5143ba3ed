"""`devledger handler test`: sends a sample notification through a DeviceHandler.

The operator sends the sample, because only that shows whether it can reach the receiver and read the Secret.
The command writes a request ID to the handler's `status.test`, and polls until the operator adds the results.
"""

from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api import names
from devledger.cli.connection import Connection, add_connection_flags
from devledger.cli.output import Format, OutputFlag, print_result
from devledger.cluster.errors import ConflictError, NoAnswerError, NotFoundError

if TYPE_CHECKING:
    from devledger.api.handler import TestResult
    from devledger.queries.reader import Reader

# How long to wait beyond the webhook's own timeout. It is enough for a new leader to take over.
_GRACE_SECONDS = 20
_POLL_SECONDS = 0.1

app = typer.Typer(no_args_is_help=True, help="Work with DeviceHandlers.")


async def _request_test(cluster: "Reader", name: str, namespace: str) -> list["TestResult"]:
    import asyncio
    import time
    import uuid

    from devledger.api import durations
    from devledger.api.handler import DeviceHandler
    from devledger.cluster.kinds import HANDLERS

    async def read_handler() -> DeviceHandler:
        handler = await cluster.get(DeviceHandler, HANDLERS, name, namespace)
        if handler:
            return handler
        if cluster.gaps:  # The handler exists, but cannot be parsed.
            raise NotFoundError(cluster.gaps[0].message)
        raise NotFoundError(f"{namespace} has no DeviceHandler {name}")

    handler = await read_handler()
    timeout_seconds: float = _GRACE_SECONDS
    if handler.spec.webhook:
        timeout_seconds += durations.parse_duration(handler.spec.webhook.timeout)
    deadline = time.monotonic() + timeout_seconds

    request_id = str(uuid.uuid4())
    request = {"status": {"test": {"id": request_id, "results": None}}}
    await cluster.client.patch(HANDLERS, name, request, namespace, subresource="status")
    while time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
        handler = await read_handler()
        test = handler.status.test
        if test is None or test.id != request_id:
            raise ConflictError(f"another test of {name} has replaced this one; try again")
        if test.results:
            return test.results

    # The request is withdrawn, so that an operator that starts later does not send the sample unexpectedly.
    await cluster.client.patch(HANDLERS, name, {"status": {"test": None}}, namespace, subresource="status")
    raise NoAnswerError(
        f"no operator answered in {timeout_seconds:.0f} s; "
        f"run `devledger doctor` to check that a replica in {namespace} holds the leader Lease"
    )


@app.command("test")
@add_connection_flags(namespace_help=f"The namespace that devledger is installed in, if not {names.DEFAULT_NAMESPACE}.")
def send_sample(
    connection: Connection,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A DeviceHandler.")],
    output: OutputFlag = Format.WIDE,
) -> None:
    """Send a sample notification through a handler, and show the response. It starts no Job and cordons nothing."""
    namespace = connection.namespace or names.DEFAULT_NAMESPACE
    results = connection.run(lambda cluster: _request_test(cluster, name, namespace))
    rows = ((result.action, "ok" if result.passed else "failed", result.answer) for result in results)
    print_result(output, ("ACTION", "RESULT", "ANSWER"), rows, [result.to_json() for result in results])
    if not all(result.passed for result in results):
        raise typer.Exit(1)
