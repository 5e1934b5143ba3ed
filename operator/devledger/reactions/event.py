"""The reaction that posts a Kubernetes Event on a node's inventory for each change.

An `UnheldUse` also gets one on the pod that uses the device.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from devledger.api.model import format_time
from devledger.api.status import Change, ChangeType
from devledger.api.unheld import UnheldUse, UseKind
from devledger.cluster import events
from devledger.cluster.client import Client
from devledger.cluster.errors import BadRequestError, ForbiddenError, InvalidError
from devledger.cluster.kinds import INVENTORIES, PODS
from devledger.reactions.facts import FAULT_CHANGES, NodeFacts
from devledger.reactions.reaction import Action

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PostEvent(Action):
    subject: events.Subject
    event: events.Event

    async def apply(self, client: Client) -> bool:
        await events.post(client, self.subject, self.event)
        return True


@dataclass(frozen=True)
class PostEventOnPod(PostEvent):
    node_name: str

    async def apply(self, client: Client) -> bool:
        """An agent could name any pod, so the pod's UID and node are checked first."""
        try:
            pod = await client.get(PODS, self.subject.name, self.subject.namespace)
            if pod and pod["metadata"]["uid"] == self.subject.uid and pod["spec"].get("nodeName") == self.node_name:
                await events.post(client, self.subject, self.event)
        except (BadRequestError, ForbiddenError, InvalidError) as error:
            # A tenant's quota or policy must not hold up the node's later changes.
            log.warning("cannot post an Event for the pod %s/%s: %s", self.subject.namespace, self.subject.name, error)
        return True


class EventReaction:
    name = "event"
    follows_changes = True

    def plan(self, node: NodeFacts, new_changes: Sequence[Change]) -> list[PostEvent]:
        actions: list[PostEvent] = []
        for change in new_changes:
            use = change.unheld_use
            if use and use.pod and use.pod_uid:
                pod = events.Subject(PODS, use.pod, use.pod_uid, use.namespace)
                actions.append(PostEventOnPod(pod, _build_event_for_user(use), node.name, sequence=change.sequence))
            if hold := change.hold:
                pod = events.Subject(PODS, hold.pod, hold.pod_uid, hold.namespace)
                event = events.Event(change.type, change.message, f"{change.device}/{format_time(change.time)}")
                actions.append(PostEventOnPod(pod, event, node.name, sequence=change.sequence))
            actions.append(PostEvent(refer_to_inventory(node), _build_event(change), sequence=change.sequence))
        return actions


def refer_to_inventory(node: NodeFacts) -> events.Subject:
    """Returns the node's inventory as the object that an Event is about."""
    return events.Subject(INVENTORIES, node.name, node.uid)


def _build_event(change: Change) -> events.Event:
    """The Event's name follows from the change's sequence number, so posting it again adds no second Event."""
    if change.unheld_use:  # An inventory's Events are in the namespace `default`, which a tenant may have.
        return events.Event(change.type, change.unheld_use.anonymous_description, str(change.sequence), warning=True)
    if change.hold:
        return events.Event(change.type, change.hold.anonymous_description, str(change.sequence))
    is_warning = change.type in (*FAULT_CHANGES, ChangeType.ERROR, ChangeType.SUSPECT) or change.lost > 0
    return events.Event(change.type, change.message, str(change.sequence), is_warning)


def _build_event_for_user(use: UnheldUse) -> events.Event:
    """The Event says nothing of the device's holders, who may be another tenant's."""
    process = f"The process {use.process}"
    if use.container:
        process += f" in the container {use.container}"
    if use.kind is UseKind.LEFTOVER:
        message = f"{process} still uses {use.device}, although this pod has ended. An admin may have to kill it."
    else:
        message = (
            f"{process} uses {use.device}, which this pod does not hold. "
            "Request the devices that the pod needs, and use only those."
        )
    occasion = f"{use.device}/{use.kind}/{format_time(use.since)}"
    return events.Event(ChangeType.UNHELD_USE, message, occasion, warning=True)
