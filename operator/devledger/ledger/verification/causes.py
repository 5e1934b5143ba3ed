"""Names the likely cause of a missing file and its remedy, from how the file was to reach the container."""

from devledger.api.core import Pod
from devledger.api.status import GivenBy
from devledger.devices.identity import is_gpu
from devledger.ledger.holds import Hold
from devledger.ledger.observations import Observations

_TURN_ON_CDI = "turn CDI on in the runtime (containerd: enable_cdi = true)"
_TURN_ON_GATE = "turn on the feature gate DRAExtendedResource in the kubelet"
_CDI_IS_OFF = f"the container runtime probably ignores CDI: {_TURN_ON_CDI}, and replace the pod"


def explain_other_device(path: str) -> str:
    return (
        f"another device is at {path}, probably because two devices have that path or a CDI spec is outdated: "
        "correct that, and replace the pod"
    )


def explain_missing_file(hold: Hold, pod: Pod, device_id: str, seen: Observations, *, served: bool) -> str:
    if hold.assignment.claim:
        return _explain_claim(hold, pod, seen)

    row = next((held.device.row for held in hold.resolved if held.device.row.id == device_id), None)
    if row and row.given_by is GivenBy.CDI:
        return _CDI_IS_OFF
    if hold.assignment.borrowed or not (served or hold.device_paths):
        if row and is_gpu(row):
            return _explain_nvidia_runtime(pod)
        return f"its plugin names no device file and may rely on CDI: {_TURN_ON_CDI}, and replace the pod"
    if row and is_gpu(row) and not served and not set(row.paths).intersection(hold.device_paths):
        return _explain_nvidia_runtime(pod)
    return "the file was probably removed, or is hidden by a volume: check the pod's volumeMounts, and replace the pod"


def _explain_claim(hold: Hold, pod: Pod, seen: Observations) -> str:
    """A kubelet without the gate prepares no claim that stands for a plain limit, and starts the pod all the same."""
    claim_name = hold.assignment.claim
    if pod.extended_claim is None or pod.extended_claim.resource_claim_name != claim_name:
        return _CDI_IS_OFF
    for use in seen.uses:
        if use.pod_uid != pod.uid or use.claim.name != claim_name:
            continue
        if use.claim.uid in seen.driver.ever_prepared_uids and not use.pod_started_first:
            return _CDI_IS_OFF
        if not use.pod_started_first:
            return f"the kubelet has not prepared its devices: {_TURN_ON_GATE}, and replace the pod"
    return f"the kubelet or the runtime has ignored its claim: {_TURN_ON_GATE}, {_TURN_ON_CDI}, and replace the pod"


def _explain_nvidia_runtime(pod: Pod) -> str:
    if pod.runtime_class:
        return (
            f"its RuntimeClass {pod.runtime_class} probably does not run NVIDIA's runtime: check that class's handler "
            "and NVIDIA's container toolkit on the node, and replace the pod"
        )
    return (
        "it probably runs without NVIDIA's runtime: give the pod `runtimeClassName: nvidia`, "
        "or make that runtime the node's default"
    )
