"""What a handler is told of a change."""

import uuid
from typing import Self

from pydantic import Field

from devledger.api.activity import IdleHold
from devledger.api.model import Model, Time, format_time, now
from devledger.api.status import Change, ChangeType
from devledger.api.unheld import UnheldUse, UseKind
from devledger.reactions.facts import NodeFacts


class Message(Model):
    """One change with the name of its node. A webhook's receiver gets these fields as the `data` of a CloudEvent."""

    id: str
    """The same at each attempt, under each leader and for each handler, so a receiver can drop duplicates."""
    node: str
    sequence: int
    time: Time
    change: ChangeType
    device: str
    hardware_id: str | None
    replaced: str | None
    """For `DeviceReplaced`, the ID of the device that has left."""
    resource: str | None
    model: str | None
    holders: tuple[str, ...]
    """The pods that held the device, each as NAMESPACE/NAME."""
    hold: IdleHold | None = Field(default=None, exclude_if=lambda hold: hold is None)
    """For `HoldIdle`, the pod and its idle devices."""
    unheld_use: UnheldUse | None = Field(default=None, exclude_if=lambda use: use is None)
    """For `UnheldUse`, the pod or host program that uses the device."""
    message: str
    lost: int = 0
    """Above zero, the message stands for this many changes that the agent dropped before they were handled."""
    test: bool = False
    """Whether this is a sample for `devledger handler test`."""

    @classmethod
    def from_change(cls, node: NodeFacts, change: Change) -> Self:
        # The sequence number alone is not unique. It can start again, and the entry that stands for lost changes
        # takes over the number of the last of them.
        unique_text = f"{node.uid}/{change.sequence}/{format_time(change.time)}/{change.lost}"
        message_id = str(uuid.uuid5(uuid.NAMESPACE_OID, unique_text))
        return cls(id=message_id, node=node.name, change=change.type, **change.model_dump(by_alias=False))

    @classmethod
    def sample(cls, test_id: str, change_type: ChangeType) -> Self:
        """Builds the message that `devledger handler test` has the operator deliver."""
        hold = None
        if change_type is ChangeType.IDLE:
            hold = IdleHold(
                namespace="sample",
                pod="pod",
                pod_uid="sample-uid",
                devices=["sample-device"],
                held_devices=1,
                idle_since=now(),
            )
        return cls(
            id=test_id,
            node="sample-node",
            sequence=0,
            time=now(),
            change=change_type,
            device="sample-device",
            hardware_id="sample-node/sample-slot",
            replaced=None,
            resource="example.com/sample",
            model="Sample",
            holders=("sample/pod",),
            hold=hold,
            unheld_use=_build_sample_use() if change_type is ChangeType.UNHELD_USE else None,
            message="This is a test from `devledger handler test`. No device has changed.",
            test=True,
        )


def _build_sample_use() -> UnheldUse:
    return UnheldUse(
        kind=UseKind.USES,
        device="sample-device",
        since=now(),
        namespace="sample",
        pod="other-pod",
        pod_uid="sample-uid",
        container="main",
        process="sample",
    )
