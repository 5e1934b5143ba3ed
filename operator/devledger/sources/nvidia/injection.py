"""Decides how a container gets a GPU that can run CUDA.

Device nodes are not enough, since the container also needs the driver's libraries, and each platform has its own way to
supply them. Unless a group sets `givenBy`, the first of these methods that applies is used:

1. `CDI`: a spec of NVIDIA's toolkit names the device and agrees with the host, and the container gets only that name.
2. `DRIVER_MOUNT`: on GKE and WSL2, the driver's directory is mounted into the container.
3. `RUNTIME_CDI`: under GPU Operator, or beside an outdated spec, NVIDIA's runtime generates a CDI spec when the
   container starts.
4. `VARIABLE`: NVIDIA's runtime acts on the UUID in NVIDIA_VISIBLE_DEVICES.

The first method needs a container runtime that is sure to act on CDI names. Under any other, a container gets the name
together with the next method that applies, so that it has its GPU whether the name is ignored or not. The two do not
clash, since the toolkit's spec overrides NVIDIA_VISIBLE_DEVICES if it is applied.
"""

from devledger.api.status import Device, GivenBy
from devledger.devices.device import Attachment, HostDevice
from devledger.sources.nvidia import cdi, runtimes
from devledger.sources.nvidia.driver import GKE_ROOT, WSL_ROOT
from devledger.sources.nvidia.nodes import MIG_MINORS_FILE, find_driver_node, list_mig_capability_nodes
from devledger.sources.nvidia.reading import VISIBLE_DEVICES_VARIABLES
from devledger.sources.nvidia.rows import is_mig_enabled, is_on_wsl
from devledger.sources.rows import add_group_and_mode, make_attachment, mark_node_missing
from devledger.sources.source import Group, ScanContext

_GKE_DRIVER_MOUNT = Attachment(GKE_ROOT, "/usr/local/nvidia", type="Mount", read_only=True)
_WSL_DRIVER_MOUNTS = (
    # The libraries in `lib` are stubs, which load the real ones from /usr/lib/wsl/drivers.
    Attachment(WSL_ROOT, WSL_ROOT, type="Mount", read_only=True),
    Attachment(f"{WSL_ROOT}/lib", "/usr/local/nvidia/lib64", type="Mount", read_only=True),
)
_REQUIRED_CONTROL_NODE = "/dev/nvidiactl"
# The driver creates these when they are first used, which after a boot may be by this very container.
_OPTIONAL_CONTROL_NODES = ("/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")
_NEEDS_NVIDIA_RUNTIME = "runtimeClassName: nvidia, unless NVIDIA's runtime is the node's default"
_POD_NEEDS_BY_METHOD = {
    GivenBy.CDI: None,
    GivenBy.DRIVER_MOUNT: "/usr/local/nvidia/lib64 in LD_LIBRARY_PATH, as CUDA's images have it",
    GivenBy.RUNTIME_CDI: _NEEDS_NVIDIA_RUNTIME,
    GivenBy.VARIABLE: _NEEDS_NVIDIA_RUNTIME,
}


def prepare_for_serving(scan: ScanContext, group: Group, device: HostDevice, gpu: HostDevice) -> HostDevice:
    """Returns `device`, which is `gpu` itself or one of its MIG devices, with all that a container must get for it."""
    paths = gpu.row.paths + list_mig_capability_nodes(scan, gpu, device)
    # A MIG device needs its capability nodes beside the node of its GPU.
    all_paths_known = device is gpu or len(paths) > 1
    method, cdi_name = _choose_method(scan, group, device.row)
    nodes = {}
    for path in paths:
        node = find_driver_node(scan, path)
        if node and scan.check_path_allowed(group, path, node.file.path, f"{group.field_path}.nvml", node.root):
            nodes[path] = node
    gpu_node = nodes.get(gpu.row.paths[0]) if gpu.row.paths else None

    pod_needs = _POD_NEEDS_BY_METHOD[method]
    if pod_needs and cdi_name:
        pod_needs += "; or nothing, if CDI is turned on in the container runtime"
    # A GPU in MIG mode can be used only through its MIG devices, so it is withheld.
    row = device.row.replace(withheld=is_mig_enabled(device.row), given_by=method, pod_needs=pod_needs)
    if gpu_node:
        row = add_group_and_mode(row, gpu_node.file)
    elif not cdi_name:
        cause = f"{paths[0]} is missing" if gpu.row.paths else "NVML does not tell its minor number"
        row = mark_node_missing(row, cause)
    # On GKE there is no NVIDIA runtime that would add missing nodes.
    if method is GivenBy.DRIVER_MOUNT and (not all_paths_known or len(nodes) < len(paths)):
        row = mark_node_missing(row, f"its nodes in /dev/nvidia-caps are missing, or {MIG_MINORS_FILE} is")

    attachments = tuple(make_attachment(path, node.file, permissions="rw") for path, node in nodes.items())
    # Under CDI a container gets none of these. They are listed all the same, because a device whose files change counts
    # as moved, and the method may change under a running pod.
    if method in (GivenBy.DRIVER_MOUNT, GivenBy.CDI):
        attachments += _list_driver_mounts(scan, row)
    device = device.replace(row=row, attachments=attachments, variables=(), cdi_name=cdi_name)
    if method is GivenBy.CDI:
        return device
    if gpu_node and not is_on_wsl(row):
        device = device.replace(control=_list_control_nodes(gpu_node.root))
    return _add_variables(device, method)


def _list_driver_mounts(scan: ScanContext, row: Device) -> tuple[Attachment, ...]:
    """Returns the mounts of the method `DRIVER_MOUNT`, or none on a platform where it does not apply."""
    if is_on_wsl(row):
        return _WSL_DRIVER_MOUNTS
    if scan.host.find_or_none(GKE_ROOT):
        return (_GKE_DRIVER_MOUNT,)
    return ()


def _list_control_nodes(driver_root: str) -> tuple[Attachment, ...]:
    control = []
    for path in (_REQUIRED_CONTROL_NODE, *_OPTIONAL_CONTROL_NODES):
        optional = path in _OPTIONAL_CONTROL_NODES
        control.append(Attachment(path, path, permissions="rw", optional=optional, root=driver_root))
    return tuple(control)


def _add_variables(device: HostDevice, method: GivenBy) -> HostDevice:
    if method is GivenBy.RUNTIME_CDI:
        value = f"runtime.nvidia.com/gpu={device.row.id}"
        return device.replace(values=tuple((variable, value) for variable in VISIBLE_DEVICES_VARIABLES))
    if method is GivenBy.DRIVER_MOUNT and is_on_wsl(device.row):
        # No file tells the GPUs apart, so only CUDA can keep a container to its own. NVIDIA_VISIBLE_DEVICES stays
        # unset, since NVIDIA's runtime has nothing to add, and some of its releases accept only `all` under WSL2.
        return device.replace(variables=("CUDA_VISIBLE_DEVICES",))
    return device.replace(variables=VISIBLE_DEVICES_VARIABLES)


def _choose_method(scan: ScanContext, group: Group, row: Device) -> tuple[GivenBy, str | None]:
    """Returns the method for one device, and its CDI name if a container is to get one."""
    assert group.spec.nvml
    if group.spec.nvml.given_by:
        return GivenBy(group.spec.nvml.given_by), None
    cdi_names = scan.remember(cdi.find_names, group.source)
    cdi_name = cdi_names.by_uuid.get(row.id)
    # A claim reaches its container only through CDI, so another method would gain nothing there.
    if cdi_name and (group.resource.via == "DRA" or runtimes.has_cdi_by_default(scan.get_container_runtime())):
        return GivenBy.CDI, cdi_name
    if _list_driver_mounts(scan, row):
        return GivenBy.DRIVER_MOUNT, cdi_name
    if cdi_names.has_gpu_operator_spec or cdi_names.has_outdated_spec:
        # In CDI mode, NVIDIA's runtime would look for a bare UUID in that spec. GPU Operator's has only `all`, and an
        # outdated one may give another GPU.
        return GivenBy.RUNTIME_CDI, cdi_name
    return GivenBy.VARIABLE, cdi_name
