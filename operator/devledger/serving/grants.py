"""Works out the files and the environment variables that a container gets with its devices."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from devledger.api import names
from devledger.api.status import GivenBy
from devledger.devices.device import Attachment
from devledger.kubelet.plugin import DeviceNode, Grant, Mount, RefusalError
from devledger.ledger.offers import Offer
from devledger.sources.contents import walk_device_directory
from devledger.sources.control import resolve_control_attachments
from devledger.sources.host import Host, describe_os_error


def _sort_distinct(offers: Iterable[Offer]) -> list[Offer]:
    """Returns one offer for each device, since a container may have several replicas of it, in the order of indexes."""
    offer_by_device = {offer.device.key: offer for offer in offers}
    return sorted(offer_by_device.values(), key=lambda offer: (offer.device.row.index or 0, offer.device.row.id))


def _build_device_variables(offer: Offer) -> dict[str, str]:
    """Returns the variables that a container would get if this were its only device."""
    variables = {}
    for name in (names.ids_variable(offer.resource.name), offer.resource.env, *offer.device.variables):
        if name:
            variables[name] = offer.device.row.id
    variables.update(offer.device.values)
    return variables


def build_variables(offers: Iterable[Offer], memory_mib: Mapping[str, int]) -> dict[str, str]:
    """Returns a container's variables. Each has the values of all its devices, joined by commas.

    `memory_mib` has the container's share of each device whose memory is divided, by the device's name in the slice.
    """
    values_by_variable: dict[str, list[str]] = {}
    shares_by_variable: dict[str, list[int]] = {}
    for offer in _sort_distinct(offers):
        for name, value in _build_device_variables(offer).items():
            values_by_variable.setdefault(name, []).append(value)
        memory_variable = names.memory_variable(offer.resource.name)
        shares_by_variable.setdefault(memory_variable, []).append(memory_mib.get(offer.ids[0], 0))

    for name, shares in shares_by_variable.items():
        if not any(shares):
            continue
        # Equal shares are given as a single number.
        shown_shares = shares[:1] if len(set(shares)) == 1 else shares
        values_by_variable[name] = [str(share) for share in shown_shares]
    return {name: ",".join(values) for name, values in values_by_variable.items()}


def build_grant(host: Host, offers: Sequence[Offer], variables: Mapping[str, str]) -> Grant:
    """Collects the devices' own files and their control files. The latter are looked up on the host each time."""
    devices = [offer.device for offer in _sort_distinct(offers)]
    try:
        control_files = resolve_control_attachments(host, devices)
    except OSError as error:
        raise RefusalError(f"devledger cannot give {offers[0].resource.name} to the container: {error}") from None

    files: list[Attachment] = []
    cdi_names = []
    for device in devices:
        if device.cdi_name:
            cdi_names.append(device.cdi_name)
        if device.row.given_by is not GivenBy.CDI:  # Otherwise the vendor's CDI spec has the device's files.
            files.extend(device.attachments)
    files.extend(control_files)

    device_nodes = []
    mounts = []
    for file in dict.fromkeys(files):  # Devices may have files in common.
        if file.type == "Device":
            device_nodes.append(DeviceNode(file.host_path, file.container_path, file.permissions))
        else:
            mounts.append(Mount(file.host_path, file.container_path, file.read_only))
    return Grant(variables, device_nodes, mounts, cdi_names)


def expand_directories(host: Host, grant: Grant) -> Grant:
    """Replaces each directory among the grant's devices with the device nodes in it.

    The runtime does that by itself for a device plugin, but a CDI spec may name only device nodes.
    """
    device_nodes = []
    directories = []
    try:
        for device in grant.devices:
            file = host.find_or_none(device.host_path)
            if file is None or not file.is_directory:
                device_nodes.append(device)
                continue
            directories.append(file.path)
            for inner in walk_device_directory(host, file.path):
                if inner.is_directory:
                    directories.append(inner.path)
                elif inner.device_number:
                    container_path = device.container_path + inner.path.removeprefix(file.path)
                    device_nodes.append(DeviceNode(inner.path, container_path, device.permissions))
    except OSError as error:
        raise RefusalError(f"devledger cannot list the container's devices: {describe_os_error(error)}") from None
    local_directories = [host.to_local_path(directory) for directory in directories]
    return replace(grant, devices=device_nodes, listed_directories=local_directories)
