"""Lets a pure step ask about the host.

Which files matter becomes clear only during a step, from the kubelet's IDs and the holds. So the step looks each
question up in the `Answers` that it was given, and notes that it asked. If an answer was missing, the step goes on with
an empty one. The agent then discards the result, answers the noted `Questions`, and runs the step again.
"""

from collections.abc import Sequence

from devledger.api.spec import ResourceSpec
from devledger.devices.device import HostDevice
from devledger.ledger.observations import Answers, Questions


class Inquiry:
    """The questions of one step."""

    def __init__(self, answers: Answers) -> None:
        self._answers = answers
        self._asked_paths: set[str] = set()
        self._asked_for_nodes = False
        self._asked_specs: list[ResourceSpec] = []

    def get_device_at(self, path: str) -> HostDevice | None:
        """Returns the device at this host path, if it can be described."""
        self._asked_paths.add(path)
        return self._answers.files.get(path)

    def has_vanished(self, path: str) -> bool:
        """Tells whether the path is known not to exist.

        The agent sees the host's /dev, but not every directory that another plugin may mount.
        """
        if not path.startswith("/dev/"):
            return False
        self._asked_paths.add(path)
        return path in self._answers.absent

    def list_device_nodes(self) -> tuple[str, ...]:
        """Returns the paths of everything below /dev."""
        self._asked_for_nodes = True
        return self._answers.nodes

    def list_devices_of_earlier_spec(self, spec: ResourceSpec) -> Sequence[HostDevice]:
        """Returns the devices that a spec which is no longer in force would find now."""
        if spec not in self._asked_specs:
            self._asked_specs.append(spec)
        for answered_spec, devices in zip(self._answers.asked.earlier, self._answers.earlier, strict=True):
            if answered_spec == spec:
                return devices
        return ()

    def repeat_previous_questions(self) -> None:
        """Keeps the previous questions about files open, for a result that is reused and still depends on them."""
        self._asked_paths |= self._answers.asked.paths
        self._asked_for_nodes |= self._answers.asked.nodes

    def questions(self) -> Questions:
        """Returns all that has been asked so far."""
        return Questions(frozenset(self._asked_paths), self._asked_for_nodes, tuple(self._asked_specs))
