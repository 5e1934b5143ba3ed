"""Posts Kubernetes Events.

An Event's name is computed from its subject and its cause. Posting it again, after a retry or a restart, therefore gets
a conflict and adds nothing.
"""

from contextlib import suppress
from dataclasses import dataclass

from devledger.api import names
from devledger.api.model import format_time, now
from devledger.cluster.client import Client
from devledger.cluster.errors import ConflictError, NamespaceTerminatingError, NotFoundError
from devledger.cluster.kinds import EVENTS, Kind

_MAX_NAME_LENGTH = 253
_MAX_NAME_PREFIX_LENGTH = 200
_MAX_MESSAGE_LENGTH = 1024


@dataclass(frozen=True, slots=True)
class Subject:
    """The object that an Event is about."""

    kind: Kind
    name: str
    uid: str
    namespace: str | None = None


@dataclass(frozen=True, slots=True)
class Event:
    reason: str
    message: str
    occasion: str
    """Distinguishes this Event from others with the same subject and reason, and is hashed into its name."""
    warning: bool = False


async def post(client: Client, subject: Subject, event: Event) -> None:
    """Creates the Event, unless it exists already or its namespace is gone or terminating."""
    time = format_time(now())
    name_prefix = subject.name[:_MAX_NAME_PREFIX_LENGTH].rstrip(".-")
    cause = f"{subject.uid}/{event.reason}/{event.occasion}"
    body = {
        "metadata": {
            "name": names.build_hashed_name(name_prefix, cause, _MAX_NAME_LENGTH),
            # The API server requires the Events of a cluster-scoped object to be in `default`.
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
        "message": event.message[:_MAX_MESSAGE_LENGTH],
        "source": {"component": names.OPERATOR_MANAGER},
        "reportingComponent": names.OPERATOR_MANAGER,
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    }
    with suppress(NotFoundError, ConflictError, NamespaceTerminatingError):
        await client.create(EVENTS, body)
