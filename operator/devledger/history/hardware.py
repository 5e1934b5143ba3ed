"""The devices and nodes that a ranking may suspect, each with the plain counts of its holds."""

from dataclasses import dataclass

from devledger.api.status import EndedBy
from devledger.devices.identity import display_name, infer_hardware_id
from devledger.history.records import UNKNOWN, NodeChange
from devledger.history.trials import Card, HardwareError, Trial


@dataclass(slots=True, eq=False)
class Hardware:
    """One physical device, or one node. The holds of a partition count for the card that it is a part of."""

    node: str
    """The node itself, or the node of the device's latest hold."""
    card: Card | None = None
    """The device as its latest hold describes it. It is None for a node."""
    hardware_id: str = ""
    ended_holds: int = 0
    failed_holds: int = 0
    last_failed_at: float | None = None
    interrupted_holds: int = 0
    """The holds that say nothing about it, because the cluster ended them or their end is not known."""
    retries: int = 0
    """The runs that were set aside because they only repeated a failed run."""
    errors: tuple[HardwareError, ...] = ()

    @property
    def is_node(self) -> bool:
        return self.card is None

    @property
    def device_id(self) -> str:
        return (self.card.parent or self.card.id) if self.card else ""

    @property
    def name(self) -> str:
        return f"the node {self.node}" if self.is_node else display_name(self.node, self.device_id)


def has_failed(trial: Trial) -> bool:
    """An exit code of 0 means that the pod was failed by another container than the one with the device."""
    return trial.failed and trial.exit_code != 0


def was_interrupted(trial: Trial) -> bool:
    return trial.ended_at is not None and trial.ended_by not in (EndedBy.WORKLOAD, EndedBy.USER)


class HardwareRegister:
    """Collects the hardware of trials, which must come with the latest first."""

    def __init__(self) -> None:
        self.devices: dict[str, Hardware] = {}
        """By hardware ID, the most recently held first."""
        self.nodes: dict[str, Hardware] = {}

    def add(self, trial: Trial) -> tuple[Hardware, ...]:
        """Counts the trial, and returns its devices and its node. The result is empty if no device is known."""
        held = []
        for card in trial.cards:
            if card.id == UNKNOWN:
                continue
            device = self._register_device(trial.node, card)
            if trial.errors:
                device.errors += tuple(error for error in trial.errors if error.device == card.id)
            if device not in held:
                held.append(device)
        if not held:
            return ()

        if trial.node not in self.nodes:
            self.nodes[trial.node] = Hardware(trial.node)
        held.append(self.nodes[trial.node])
        if trial.ended_at is not None:
            for hardware in held:
                _count_ended_hold(hardware, trial)
        return tuple(held)

    def add_error(self, change: NodeChange) -> None:
        """Adds a change of the type `DeviceError`. Its device may have had no hold at all."""
        hardware_id = change.hardware_id or infer_hardware_id(change.node, change.resource, change.device)
        card = Card(change.device, hardware_id, change.resource or "", model=change.model)
        device = self._register_device(change.node, card)
        device.errors += (HardwareError(change.time.timestamp(), change.code or "no code", change.device),)

    def _register_device(self, node: str, card: Card) -> Hardware:
        hardware_id = infer_hardware_id(node, None, card.parent) if card.parent else card.hardware_id
        if hardware_id not in self.devices:
            self.devices[hardware_id] = Hardware(node, card, hardware_id)
        return self.devices[hardware_id]


def _count_ended_hold(hardware: Hardware, trial: Trial) -> None:
    hardware.ended_holds += 1
    if was_interrupted(trial):
        hardware.interrupted_holds += 1
    if has_failed(trial):
        hardware.failed_holds += 1
        if hardware.last_failed_at is None:
            hardware.last_failed_at = trial.ended_at
