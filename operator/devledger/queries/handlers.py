"""`doctor`'s check of the DeviceHandlers."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from devledger.api.handler import DeviceHandler, HandlerReason
from devledger.api.model import now
from devledger.cluster.errors import ForbiddenError, NotFoundError
from devledger.cluster.kinds import HANDLERS
from devledger.queries.budget import BUDGET_REMEDY
from devledger.queries.checks import Finding, Level
from devledger.queries.reader import Reader

_REPORT_DROPS_FOR = timedelta(days=1)
_STATUS_GRACE_PERIOD = timedelta(minutes=1)  # How long the operator may take to give a new handler a status.
_REMEDIES: dict[str, str] = {
    HandlerReason.INVALID_SPEC: "Correct that field.",
    HandlerReason.BROKEN_REFERENCE: "Create or correct the object that the message names, in the handler's namespace.",
    HandlerReason.FAILING: "Fix the cause, and test the handler with `devledger handler test {name}`.",
    HandlerReason.BUDGET_EXCEEDED: BUDGET_REMEDY,
    HandlerReason.RANKING_FAILED: "Check that `devledger suspects` works. A large fleet needs the archive.",
}


def check_handler(handler: DeviceHandler, namespace: str, at: datetime) -> Iterator[Finding]:
    """Yields what is wrong with one handler. `namespace` is the operator's, the only one in which handlers work."""
    metadata, status = handler.metadata, handler.status
    age = at - (metadata.creation_timestamp or at)

    def build_finding(level: Level, message: str, remedy: str) -> Finding:
        return Finding(level=level, subject=f"{metadata.namespace}/{metadata.name}", message=message, remedy=remedy)

    if metadata.namespace != namespace:
        yield build_finding(Level.WARNING, "handlers in this namespace are ignored", f"Create it in {namespace}.")
    elif status.ready and status.ready.status != "True":
        remedy = _REMEDIES.get(status.ready.reason, "").format(name=metadata.name)
        yield build_finding(Level.PROBLEM, f"{status.ready.reason}: {status.ready.message}", remedy)
    elif not status.ready and age > _STATUS_GRACE_PERIOD:
        remedy = "Check that the operator is the same release as this command, and that its Role covers devicehandlers."
        yield build_finding(Level.PROBLEM, "the operator has not processed it", remedy)
    if status.last_dropped_time and at - status.last_dropped_time < _REPORT_DROPS_FOR:
        message = f"it has dropped {status.dropped} of its actions; the last was {status.last_dropped}"
        yield build_finding(Level.WARNING, message, "The operator's log lists them. Carry them out by hand.")


async def check_handlers(cluster: Reader, namespace: str) -> list[Finding]:
    try:
        handlers = await _read_handlers(cluster, namespace)
    except NotFoundError:  # The CRD is not installed, so there are no handlers.
        return []
    findings: list[Finding] = []
    for handler in handlers:
        findings += check_handler(handler, namespace, now())
    return findings


async def _read_handlers(cluster: Reader, namespace: str) -> list[DeviceHandler]:
    """Reads all namespaces if the user may, to find handlers that were created in the wrong one."""
    try:
        return [handler async for handler in cluster.read(DeviceHandler, HANDLERS)]
    except ForbiddenError:
        return [handler async for handler in cluster.read(DeviceHandler, HANDLERS, namespace)]
