"""What `doctor` says of the DeviceHandlers."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from http import HTTPStatus

from devledger.api.handler import DeviceHandler, HandlerReason
from devledger.api.model import now
from devledger.cluster.errors import ApiError, ForbiddenError
from devledger.cluster.kinds import HANDLERS
from devledger.queries.checks import Finding, Level
from devledger.queries.reader import Reader

_DROPS_ARE_NEWS = timedelta(days=1)
_STATUS_PATIENCE = timedelta(minutes=1)
_REMEDIES: dict[str, str] = {
    HandlerReason.INVALID_SPEC: "Correct that field.",
    HandlerReason.BROKEN_REFERENCE: "Create or correct what the message names, in the handler's namespace.",
    HandlerReason.FAILING: "Mend what the message names, and try it with `devledger handler test {name}`.",
}


def judge(handler: DeviceHandler, namespace: str, present: datetime) -> Iterator[Finding]:
    metadata, status = handler.metadata, handler.status

    def finding(level: Level, message: str, remedy: str) -> Finding:
        return Finding(level=level, subject=f"{metadata.namespace}/{metadata.name}", message=message, remedy=remedy)

    if metadata.namespace != namespace:
        yield finding(Level.WARNING, "it does nothing in this namespace", f"Create it in {namespace}.")
    elif status.ready and status.ready.status != "True":
        remedy = _REMEDIES.get(status.ready.reason, "").format(name=metadata.name)
        yield finding(Level.PROBLEM, f"{status.ready.reason}: {status.ready.message}", remedy)
    elif not status.ready and present - (metadata.creation_timestamp or present) > _STATUS_PATIENCE:
        remedy = "Check that the operator is of this release, and that its Role covers devicehandlers."
        yield finding(Level.PROBLEM, "the operator has not taken it up", remedy)
    if status.last_dropped_time and present - status.last_dropped_time < _DROPS_ARE_NEWS:
        message = f"it has given up {status.dropped}, the last being {status.last_dropped}"
        yield finding(Level.WARNING, message, "The operator's log names each. Act on them by hand.")


async def handlers(cluster: Reader, namespace: str) -> list[Finding]:
    try:
        try:
            found = [each async for each in cluster.read(DeviceHandler, HANDLERS)]
        except ForbiddenError:
            found = [each async for each in cluster.read(DeviceHandler, HANDLERS, namespace)]
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:  # Without the CRD there are none.
            raise
        found = []
    return [finding for handler in found for finding in judge(handler, namespace, now())]
