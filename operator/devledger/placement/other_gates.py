"""Says which scheduling gates of other programs a pinned pod has to pass before its devices are picked.

devledger's gate normally goes last. Kueue, for example, adds a node selector as it lifts its own gate, and no device
should be kept for a pod that its queue has not admitted. Volcano is the exception. It looks at a pod only once its
queue gate is the only one left, so that gate has to go after devledger's.
"""

from devledger.api import names
from devledger.api.core import Pod

VOLCANO_GATE = "scheduling.volcano.sh/queue-allocation-gate"


def list_gates_ahead(pod: Pod) -> list[str]:
    """Returns the gates that must be gone before devices are picked for the pod."""
    gates = [gate.name for gate in pod.gates]
    if names.SCHEDULING_GATE not in gates:
        return gates
    return [gate for gate in gates if gate not in (names.SCHEDULING_GATE, VOLCANO_GATE)]


def waits_in_volcano_queue(pod: Pod) -> bool:
    """Whether Volcano's queue gate is the only gate that the pod has left."""
    return [gate.name for gate in pod.gates] == [VOLCANO_GATE]
