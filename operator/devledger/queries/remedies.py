"""What `doctor` tells the user to do, for each reason that an inventory or a binding can report.

In the remedies for an inventory, `{name}` stands for the node and `{namespace}` for devledger's namespace.
"""

from collections.abc import Mapping

from devledger.api.reasons import DegradedReason, InventoryReason, Waiting

_CHECK_AGENT_POD = "`kubectl -n {namespace} get pods -o wide` should show a running agent on the node; read its log."
REMEDIES: Mapping[str, str] = {
    InventoryReason.WAITING_FOR_AGENT: f"{_CHECK_AGENT_POD} Without one, check the DaemonSet's tolerations.",
    InventoryReason.AGENT_SILENT: _CHECK_AGENT_POD,
    InventoryReason.NODE_NOT_FOUND: "Delete the inventory if the node is gone for good, or correct its name.",
    InventoryReason.INVALID_SPEC: "Correct that field. Until then the resource's last good configuration serves.",
    InventoryReason.TOO_MANY_DEVICES: "Narrow the resource's globs, or lower its `count`.",
    InventoryReason.STATUS_TOO_LARGE: "Shorten the devices' attributes, or list fewer devices on this node.",
    InventoryReason.STATUS_NOT_WRITTEN: "Mend what the API server refuses. Until then the inventory is out of date.",
    "DeviceInTwoResources": "List the device in one resource only, or two pods may get it at once.",
    "MixedDevices": "Pair the group's paths as the message says, or a pod gets parts of two devices.",
    "GlobMatchesNothing": "Correct the glob, unless this node is meant to lack the device.",
    "DRAUnavailable": "Upgrade Kubernetes to 1.34 or later, or remove `via: DRA` from the resource.",
    "FeatureGateOff": "Add the gate to --feature-gates of the components that the message names, and restart them.",
    "DeviceClassMissing": "The operator makes the class. Check that it runs, and that its role covers deviceclasses.",
    "PluginRemembered": "Nothing: the operator removes the entry as soon as the kubelet allows it.",
    "StaleAllocatable": "If this lasts, check that the operator runs and may patch nodes/status.",
    "ClaimOutlivesPod": "Delete the finished pod. For a Job, set ttlSecondsAfterFinished.",
    "ClaimNotServed": "Delete the pod, so that its replacement gets a device that is still offered.",
    "VariablesIncomplete": "Put the container's devices into one claim, and let it take that whole.",
    "NoMemoryToShare": "Give the group the attribute memoryMiB, or remove shareMemory.",
    "AttributesNotPublished": "Give the devices fewer attributes, or select by none of these.",
    InventoryReason.SOURCE_FAILED: "Mend what the message names. The agent tries again by itself.",
    InventoryReason.DEVICES_MISSING: "Look at `devledger devices --node {name}`. Repair the device, or lower `expect`.",
    InventoryReason.BUDGET_EXCEEDED: "Find why so many nodes fail at once, or raise --disruption-budget.",
    DegradedReason.WRONG_DEVICE: "The pod is failed so that its controller replaces it. Create a bare pod again.",
    DegradedReason.DOUBLE_ALLOCATED: "Delete one of the pods, and look for an exporter polling the kubelet's List.",
    DegradedReason.DEVICE_REMOVED: "Plug the device in again, or delete the pod.",
    DegradedReason.DEVICE_UNHEALTHY: "Repair the device. `devledger devices -o wide` gives the cause.",
    DegradedReason.DEVICE_MOVED: "Delete the pod, so that its replacement gets the device under its new number.",
    DegradedReason.PIN_VIOLATED: "Delete the pod. A pin holds only where devledger serves or picks the node.",
    DegradedReason.DEVICE_CORDONED: "`kubectl get dcordon` says who took the device out of service, and why. "
    "`devledger uncordon ID` puts it back.",
    DegradedReason.DEVICE_FULL: "Delete the pod, so that its replacement gets a device with room.",
    Waiting.CARD_UUID_MISMATCH: "Compare the pin with `devledger devices`, and create the pod again with other IDs.",
    Waiting.CARD_TYPE_MISMATCH: "Try the selector with `devledger devices --select`, and create the pod again.",
    Waiting.INSUFFICIENT_MEMORY: "Wait for the shares that `devledger who ID` names, ask for less, or set shareMemory.",
    Waiting.CLAIM_REFUSED: "Mend what the API server objects to. For a quota, raise it or wait.",
    Waiting.EXCLUSIVE_CONFLICT: "Wait for the device's other holders, or set allowExclusive where it is missing.",
    Waiting.DEVICE_BUSY: "Nothing: the pod starts when the holders that `devledger who ID` names have ended.",
    Waiting.NUMA_NOT_FIT: "Ask for a number that the topology accepts, or wait until such a set is free.",
    Waiting.NOT_STEERABLE: "List all of a node's devices in `use`, or let devledger serve the resource.",
    Waiting.NO_ELIGIBLE_NODE: "Change the pod's selector, affinity or tolerations, or bring the node back.",
    Waiting.INVALID_PIN: "Create the pod again with the annotation corrected.",
    Waiting.OTHER_GATES: "Nothing: the owner of the other gate lifts it first.",
    Waiting.UNSCHEDULABLE: "Make room on that node, or create the pod again. Its Events say what is lacking.",
}
