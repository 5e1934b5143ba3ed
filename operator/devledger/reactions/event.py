"""The reaction that posts a Kubernetes Event on a node's inventory for each hardware change."""

from collections.abc import Sequence
from dataclasses import dataclass

from devledger.api.status import Change, ChangeType
from devledger.cluster import events
from devledger.cluster.client import Client
from devledger.cluster.kinds import INVENTORIES
from devledger.reactions.facts import FAULT_CHANGES, NodeFacts
from devledger.reactions.reaction import Action


@dataclass(frozen=True)
class PostEvent(Action):
    subject: events.Subject
    event: events.Event

    async def apply(self, client: Client) -> bool:
        await events.post(client, self.subject, self.event)
        return True


class EventReaction:
    name = "event"
    follows_changes = True

    def plan(self, node: NodeFacts, new_changes: Sequence[Change]) -> list[PostEvent]:
        actions = []
        for change in new_changes:
            actions.append(PostEvent(refer_to_inventory(node), _build_event(change), sequence=change.sequence))
        return actions


def refer_to_inventory(node: NodeFacts) -> events.Subject:
    """Returns the node's inventory as the object that an Event is about."""
    return events.Subject(INVENTORIES, node.name, node.uid)


def _build_event(change: Change) -> events.Event:
    """The Event's name follows from the change's sequence number, so posting it again adds no second Event."""
    is_warning = change.type in (*FAULT_CHANGES, ChangeType.ERROR, ChangeType.SUSPECT) or change.lost > 0
    return events.Event(change.type, change.message, str(change.sequence), is_warning)
