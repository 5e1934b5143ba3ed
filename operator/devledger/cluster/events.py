"""Kubernetes Events whose names follow from their cause, so that posting one again adds nothing."""

from contextlib import suppress
from dataclasses import dataclass

from devledger.api import names
from devledger.api.model import format_time, now
from devledger.cluster.client import Client
from devledger.cluster.errors import ConflictError, NamespaceTerminatingError, NotFoundError
from devledger.cluster.kinds import EVENTS, Kind


@dataclass(frozen=True, slots=True)
class Subject:
    kind: Kind
    name: str
    uid: str
    namespace: str | None = None


@dataclass(frozen=True, slots=True)
class Event:
    reason: str
    message: str
    occasion: str
    """Tells this event from the subject's others with the same reason."""
    warning: bool = False


async def post(client: Client, subject: Subject, event: Event) -> None:
    time = format_time(now())
    start = subject.name[:200].rstrip(".-")
    body = {
        "metadata": {
            "name": names.with_hash(start, f"{subject.uid}/{event.reason}/{event.occasion}", 253),
            # The API server wants the events of an object without a namespace in `default`.
            "namespace": subject.namespace or "default",
        },
        "involvedObject": {
            "apiVersion": subject.kind.api_version,
            "kind": subject.kind.kind,
            "name": subject.name,
            "namespace": subject.namespace,
            "uid": subject.uid,
        },
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": event.message[:1024],
        "source": {"component": names.OPERATOR_MANAGER},
        "reportingComponent": names.OPERATOR_MANAGER,
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    }
    with suppress(NotFoundError, ConflictError, NamespaceTerminatingError):
        await client.create(EVENTS, body)
