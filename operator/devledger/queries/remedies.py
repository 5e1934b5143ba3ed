"""What `doctor` tells the user to do, for each reason that an inventory or a binding can report.

In the remedies for an inventory, `{name}` stands for the node and `{namespace}` for devledger's namespace.
"""

from collections.abc import Mapping

from devledger.api.reasons import DegradedReason, InventoryReason, Waiting

_CHECK_AGENT_POD = "Find the node's agent with `kubectl -n {namespace} get pods -o wide`, and read its log."

REMEDIES: Mapping[str, str] = {
    # The conditions and problems of an inventory.
    InventoryReason.WAITING_FOR_AGENT: f"{_CHECK_AGENT_POD} If the node has none, check the DaemonSet's tolerations.",
    InventoryReason.AGENT_SILENT: _CHECK_AGENT_POD,
    InventoryReason.NODE_NOT_FOUND: "If the node is gone for good, delete the inventory. Otherwise correct its name.",
    InventoryReason.INVALID_SPEC: "Correct that field. Until then, the resource keeps its last valid configuration.",
    InventoryReason.TOO_MANY_DEVICES: "Narrow the resource's globs, or lower its `count`.",
    InventoryReason.STATUS_TOO_LARGE: "Shorten the devices' attributes, or list fewer devices on this node.",
    InventoryReason.STATUS_NOT_WRITTEN: (
        "Fix the error that the API server reports. Until then, the inventory is out of date."
    ),
    InventoryReason.SOURCE_FAILED: "Fix the cause that the message gives. The agent retries by itself.",
    InventoryReason.DEVICES_MISSING: (
        "Run `devledger devices --node {name}` to see the node's devices. Repair the missing one, or lower `expect`."
    ),
    InventoryReason.BUDGET_EXCEEDED: (
        "Find out why so many devices are failing at once, or raise the operator's --disruption-budget."
    ),
    "DeviceInTwoResources": "List the device in only one resource, so that the scheduler counts it once.",
    "MixedDevices": "Pair the group's paths as the message says. Otherwise a pod gets parts of two devices.",
    "GlobMatchesNothing": "Correct the glob, unless this node is not meant to have the device.",
    "DRAUnavailable": "Upgrade Kubernetes to 1.34 or later, or remove `via: DRA` from the resource.",
    "FeatureGateOff": "Add the gate to --feature-gates of the components that the message names, and restart them.",
    "DeviceClassMissing": (
        "The operator creates the DeviceClass. Check that it is running, and that its role covers deviceclasses."
    ),
    "DeviceClassConflict": "Remove extendedResourceName from the other driver's class, or rename the resource.",
    "PluginRemembered": "No action is needed. The operator removes the entry as soon as the kubelet allows it.",
    "StaleAllocatable": "If this lasts, check that the operator is running and may patch nodes/status.",
    "ClaimOutlivesPod": "Delete the finished pod. For a Job, set ttlSecondsAfterFinished.",
    "ClaimNotServed": "Delete the pod, so that its replacement gets a device that is still offered.",
    "VariablesIncomplete": "Put all of the container's devices into one claim, and let it use the entire claim.",
    "NoMemoryToShare": "Give the group the attribute memoryMiB, or remove shareMemory.",
    "AttributesNotPublished": "Give the devices fewer attributes, or do not select devices by these attributes.",
    # The reasons of a degraded binding.
    DegradedReason.WRONG_DEVICE: (
        "devledger fails the pod so that its controller replaces it. If it has no controller, create it again."
    ),
    DegradedReason.DOUBLE_ALLOCATED: (
        "Delete one of the pods. Then look for an exporter that polls the kubelet's PodResources List method."
    ),
    DegradedReason.DEVICE_REMOVED: "Plug the device in again, or delete the pod.",
    DegradedReason.DEVICE_UNHEALTHY: "Repair the device. `devledger devices -o wide` shows the cause.",
    DegradedReason.DEVICE_MOVED: "Delete the pod, so that its replacement gets the device under its new number.",
    DegradedReason.DEVICE_NOT_IN_CONTAINER: (
        "The device is not at fault. Correct the node's runtime or the pod as the message says, and replace the pod."
    ),
    DegradedReason.PIN_VIOLATED: (
        "Delete the pod. A pin is enforced only if devledger serves the resource or picks the node."
    ),
    DegradedReason.DEVICE_CORDONED: (
        "`kubectl get dcordon` shows who took the device out of service, and why. `devledger uncordon ID` puts it back."
    ),
    DegradedReason.DEVICE_FULL: "Delete the pod, so that its replacement gets a device with room for it.",
    # The reasons of a pending binding.
    Waiting.CARD_UUID_MISMATCH: "Compare the pin with `devledger devices`, and create the pod again with other IDs.",
    Waiting.CARD_TYPE_MISMATCH: "Test the selector with `devledger devices --select`, and create the pod again.",
    Waiting.INSUFFICIENT_MEMORY: (
        "Wait for the pods that `devledger who ID` lists to end, request less memory, or set shareMemory."
    ),
    Waiting.CLAIM_REFUSED: "Fix the error that the API server reports. If it is a quota, raise the quota or wait.",
    Waiting.EXCLUSIVE_CONFLICT: "Wait for the device's other holders to end, or set allowExclusive if it is not set.",
    Waiting.DEVICE_BUSY: "No action is needed. The pod starts when the holders listed by `devledger who ID` end.",
    Waiting.NUMA_NOT_FIT: "Request a number of devices that the topology accepts, or wait until such a set is free.",
    Waiting.NOT_STEERABLE: "List all of a node's devices in `use`, or let devledger serve the resource.",
    Waiting.NO_ELIGIBLE_NODE: "Change the pod's selector, affinity or tolerations, or bring the node back.",
    Waiting.INVALID_PIN: "Correct the annotation, and create the pod again.",
    Waiting.OTHER_GATES: "No action is needed. The pod is placed once its other scheduling gates are removed.",
    Waiting.UNSCHEDULABLE: "Make room on that node, or create the pod again. The pod's Events say what the node lacks.",
}
