"""What a handler is told of a change. Pure."""

import uuid
from typing import Self

from devledger.api.model import Model, Time, format_time, now
from devledger.api.status import Change, ChangeType
from devledger.reactions.facts import NodeFacts


class Message(Model):
    """The `data` of a CloudEvent."""

    id: str
    """The same at each attempt, under each leader and for each handler."""
    node: str
    sequence: int
    time: Time
    change: ChangeType
    device: str
    resource: str | None
    model: str | None
    holders: tuple[str, ...]
    message: str
    lost: int = 0
    test: bool = False

    @classmethod
    def of(cls, node: NodeFacts, change: Change) -> Self:
        # A sequence can start again, and the entry for lost changes takes over that of the last of them.
        name = uuid.uuid5(uuid.NAMESPACE_OID, f"{node.uid}/{change.sequence}/{format_time(change.time)}/{change.lost}")
        return cls(id=str(name), node=node.name, change=change.type, **change.model_dump(by_alias=False))

    @classmethod
    def sample(cls, test: str, change: ChangeType) -> Self:
        return cls(
            id=test,
            node="sample-node",
            sequence=0,
            time=now(),
            change=change,
            device="sample-device",
            resource="example.com/sample",
            model="Sample",
            holders=("sample/pod",),
            message="This is a test from `devledger handler test`. No device has changed.",
            test=True,
        )
