"""Finds, in one reading, the processes that have no right to the device that they are on.

Where the agent cannot tell whether a pod holds the device, the pod gets the benefit of the doubt.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devledger.api.status import SourceState
from devledger.api.unheld import UnheldUse, UseKind
from devledger.devices.device import HostDevice
from devledger.devices.globs import is_below
from devledger.devices.identity import hardware_id_in_inventory
from devledger.devices.processes import ProcessId
from devledger.devices.use import Access, DeviceProcess, DeviceUse, Method, UseReading
from devledger.ledger import admin_access
from devledger.ledger.attribution import Attribution, Attributor, Origin
from devledger.ledger.holds import Hold
from devledger.ledger.snapshot import NodeSnapshot
from devledger.ledger.strangers.allowances import is_for_everyone, is_node_daemon
from devledger.ledger.strangers.tracker import Sighting, Sightings

# A container runs for a moment before its pod's status has its ID, or before the agent has read its pod's claim.
_STARTING_SECONDS = 10
_SHORT_CONTAINER_ID_LENGTH = 12
_KIND_BY_ORIGIN = {
    Origin.OTHER_POD: UseKind.USES,
    Origin.ENDED_POD: UseKind.LEFTOVER,
    Origin.HOST: UseKind.HOST_PROCESS,
}


class _ReadDevice(NamedTuple):
    """A physical device, with what the reading says about it."""

    variants: Sequence[HostDevice]
    """The device as each resource that offers it lists it."""
    use: DeviceUse

    @property
    def main(self) -> HostDevice:
        return self.variants[0]

    @property
    def resources(self) -> set[str | None]:
        return {variant.row.resource for variant in self.variants}


def find_sightings(node: NodeSnapshot, reading: UseReading) -> Sightings:
    variants_by_hardware: defaultdict[str, list[HostDevice]] = defaultdict(list)
    for device in node.index.rows.present:
        variants_by_hardware[hardware_id_in_inventory(device.row)].append(device)

    held_hardware: set[str] = set()
    for hold in node.ledger.in_use:
        held_hardware.update(hardware_id_in_inventory(held.device.row) for held in hold.resolved)

    judge = _Judge(node, reading)
    found: list[Sighting] = []
    unread_hardware = set()
    for hardware_id, variants in variants_by_hardware.items():
        # Another plugin may hand out an ignored device. Its holder can then be disturbed like any other.
        is_set_aside = hardware_id not in held_hardware and all(device.row.ignored for device in variants)
        if is_set_aside or all(is_for_everyone(device) for device in variants):
            continue
        use = reading.devices.get(variants[0].hardware)
        if use is None or use.processes is None:
            unread_hardware.add(hardware_id)
        elif use.processes:
            found.extend(judge.find_strangers(_ReadDevice(variants, use)))
    return Sightings(found, unread_hardware)


class _Judge:
    def __init__(self, node: NodeSnapshot, reading: UseReading) -> None:
        self._node = node
        self._reading = reading
        self._allowances = node.seen.allowances
        self._attributor = Attributor(node.ledger.live.values(), node.seen.pods)
        self._admin_access = list(admin_access.list_admin_access(node))

    def find_strangers(self, device: _ReadDevice) -> Iterator[Sighting]:
        for process in device.use.processes or ():
            attribution = self._attributor.attribute(process, device.main)
            if attribution.origin in _KIND_BY_ORIGIN and not self._is_entitled(process, attribution, device):
                yield self._build_sighting(process, attribution, device.main)

    def _is_entitled(self, process: DeviceProcess, attribution: Attribution, device: _ReadDevice) -> bool:
        # Monitors and display managers of any name keep a GPU's file open, and neither take its memory nor work on it.
        only_watches = device.use.method is Method.DRM and process.access is Access.OPEN
        if attribution.origin is Origin.HOST:
            return only_watches or self._allowances.allows_on_host(process.name)
        pod = attribution.pod
        if pod is None or pod.ended:
            return False
        if self._allowances.allows_in_pod(process.name, pod) or (only_watches and is_node_daemon(pod)):
            return True
        if self._has_admin_access(pod.uid, device) or self._may_have_unknown_hold(pod.uid, device):
            return True
        holds = self._attributor.list_holds_of_pod(pod.uid)
        return any(self._hold_reaches(hold, process, device) for hold in holds)

    def _has_admin_access(self, pod_uid: str, device: _ReadDevice) -> bool:
        names: set[str | None] = set()
        for variant in device.variants:
            names.update((variant.row.id, variant.row.parent))
        return any(access.pod_uid == pod_uid and names.intersection(access.devices) for access in self._admin_access)

    def _may_have_unknown_hold(self, pod_uid: str, device: _ReadDevice) -> bool:
        """Tells whether the kubelet may have given the pod this device, although the agent has no hold for that."""
        pod = self._node.seen.pods.by_uid.get(pod_uid)
        if pod is None:
            return False
        for _container, resource, _count in pod.requests():
            has_hold = any(hold.assignment.resource == resource for hold in self._attributor.list_holds_of_pod(pod_uid))
            if not has_hold and not pod.extended_claim and resource in device.resources:
                return True
        claims_are_unread = any(
            source.name == "dra" and source.state is SourceState.FAILED for source in self._node.seen.sources
        )
        return claims_are_unread and bool(pod.claims or pod.extended_claim)

    def _hold_reaches(self, hold: Hold, process: DeviceProcess, device: _ReadDevice) -> bool:
        """Tells whether a hold on something else explains why the pod's process is on this device."""
        if _may_be_hold_on(hold, device) or _gives_files_of(hold, device):
            return True
        row = device.main.row
        for held in hold.resolved:
            held_row = held.device.row
            if held_row.parent == row.id or row.parent == held_row.id:
                return True
            if row.parent is None or held_row.parent != row.parent:
                continue
            # Partitions share files, so only NVML can tell which of them a process is on.
            if device.use.method is not Method.NVML or self._is_on(process, held.device):
                return True
        return False

    def _is_on(self, process: DeviceProcess, device: HostDevice) -> bool:
        use = self._reading.devices.get(device.hardware)
        if use is None or use.processes is None:
            return True
        return any(other.pid == process.pid for other in use.processes)

    def _build_sighting(self, process: DeviceProcess, attribution: Attribution, device: HostDevice) -> Sighting:
        namespace, pod_name = self._find_pod_name(attribution)
        container = attribution.container
        if attribution.origin is Origin.HOST and process.container_id:
            container = process.container_id[:_SHORT_CONTAINER_ID_LENGTH]
        use = UnheldUse(
            kind=_KIND_BY_ORIGIN[attribution.origin],
            device=device.row.id,
            hardware_id=hardware_id_in_inventory(device.row),
            resource=device.row.resource,
            model=device.row.model,
            since=self._reading.time,
            namespace=namespace,
            pod=pod_name,
            pod_uid=attribution.pod_uid,
            container=container,
            process="".join(character if character.isprintable() else "?" for character in process.name),
            pid=process.pid,
        )
        return Sighting(use, ProcessId(process.pid, process.start_ticks), self._find_end_of_doubt(process, attribution))

    def _find_pod_name(self, attribution: Attribution) -> tuple[str | None, str | None]:
        if attribution.pod:
            return attribution.pod.namespace, attribution.pod.name
        for hold in self._node.ledger.ended:  # The pod may have been deleted while no agent ran.
            if hold.assignment.pod_uid == attribution.pod_uid:
                return hold.assignment.namespace, hold.assignment.pod
        return None, None

    def _find_end_of_doubt(self, process: DeviceProcess, attribution: Attribution) -> float:
        """Returns the clock's reading until which the process may belong to a pod that is just starting or ending."""
        pod = attribution.pod
        if pod and pod.ended:
            return pod.stopping_until
        has_unreported_container = process.container_id is not None and pod is None
        device_pod = self._node.seen.pods.by_uid.get(attribution.pod_uid or "")
        may_await_hold = device_pod is not None and bool(
            device_pod.claims or device_pod.extended_claim or device_pod.kai_role
        )
        if has_unreported_container or may_await_hold:
            return self._reading.clock + _STARTING_SECONDS
        return 0


def _may_be_hold_on(hold: Hold, device: _ReadDevice) -> bool:
    """Tells whether one of the hold's IDs that lead to no known device could stand for this one."""
    is_gpu = device.use.method is not Method.OPEN_FILES
    if is_gpu and any(held.unknown for held in hold.resolved):  # Only plugins that share GPUs hand out placeholders.
        return True
    has_unlisted_ids = hold.has_devices and not hold.assignment.amount and len(hold.resolved) < hold.size
    if not has_unlisted_ids and not any(held.opaque for held in hold.resolved):
        return False
    return hold.assignment.resource in device.resources or device.resources == {None}


def _gives_files_of(hold: Hold, device: _ReadDevice) -> bool:
    """Tells whether the container got the device's files with the hold, as with a control file or a directory."""
    given_paths = [*hold.device_paths, *hold.mount_paths]
    for held in hold.resolved:
        given_paths.extend(held.device.row.paths)
        given_paths.extend(file.host_path for file in (*held.device.attachments, *held.device.control))

    def is_given(path: str) -> bool:
        return any(is_below(path, given_path) for given_path in given_paths)

    main = device.main
    if device.use.method is Method.NVML:  # The process is on this very GPU, which takes all of its files.
        return main.row.parent is None and bool(main.row.paths) and all(map(is_given, main.row.paths))
    own_paths = [*main.row.paths, *(file.host_path for file in main.attachments)]
    return any(map(is_given, own_paths))
