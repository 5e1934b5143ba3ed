"""The scheme of generic-device-plugin, whose IDs are hashes of host paths."""

from devledger.api.reasons import DegradedReason
from devledger.api.status import Health
from devledger.devices import ids
from devledger.devices.device import HostDevice
from devledger.devices.identity import REPORTED
from devledger.ledger.holds import Hold
from devledger.ledger.plugin_ids import gdp_hashes
from devledger.ledger.plugin_ids.gdp_hashes import HashTable, Paths
from devledger.ledger.plugin_ids.node_devices import NodeDevices, make_reported_device
from devledger.ledger.plugin_ids.scheme import IdQuery, IdScheme


class GenericDevicePluginScheme(IdScheme):
    """Finds the paths behind a hash, and then the device that has those paths."""

    def __init__(self, devices: NodeDevices) -> None:
        super().__init__(devices)
        self._tables_by_resource: dict[str, list[HashTable]] = {}
        self._device_by_paths: dict[tuple[str, Paths], HostDevice] = {}
        """By resource and paths, so that all replicas of a device share one object."""

    def identify(self, query: IdQuery) -> HostDevice | None:
        if not gdp_hashes.is_hash(query.kubelet_id):
            return None
        paths = self._find_hashed_paths(query)
        if paths is None:
            return None
        if (query.resource, paths) not in self._device_by_paths:
            device = self._find_listed_device(query.resource, paths)
            if device is None:
                device = self._describe_unlisted_device(query.resource, _pick_main_path(paths, query.hold), paths)
            self._device_by_paths[query.resource, paths] = device
        return self._device_by_paths[query.resource, paths]

    def _find_hashed_paths(self, query: IdQuery) -> Paths | None:
        hold, resource = query.hold, query.resource
        if hold:
            paths = gdp_hashes.recover_paths(query.kubelet_id, hold.device_paths, hold.mount_paths, hold.size)
            if paths:
                return paths
        if resource not in self._tables_by_resource:
            listed = self.devices.get_listed(resource).values()
            replicas = {device.hashed or "": device.row.replicas or 1 for device in listed}
            device_nodes = self.devices.inquiry.list_device_nodes()
            self._tables_by_resource[resource] = gdp_hashes.build_hash_tables(resource, replicas, device_nodes)
        return gdp_hashes.guess_paths(query.kubelet_id, self._tables_by_resource[resource])

    def _find_listed_device(self, resource: str, paths: Paths) -> HostDevice | None:
        hashed_text = "".join(paths)
        for device in self.devices.get_listed(resource).values():
            if device.hashed == hashed_text:
                return device
        return self.devices.find_by_paths(resource, paths)

    def _describe_unlisted_device(self, resource: str, main_path: str, paths: Paths) -> HostDevice:
        """Builds a device from what the host says about its main file, or else from the path alone."""
        device = self.devices.inquiry.get_device_at(main_path)
        if device:
            main_path_first = list(dict.fromkeys((main_path, *paths)))
            device = device.replace_in_row(source=REPORTED, resource=resource, paths=main_path_first)
        else:
            device = make_reported_device(resource, ids.make_path_id(main_path), f"path:{main_path}")
            device = device.replace_in_row(index=ids.find_index(main_path), paths=list(paths))
            if self.devices.inquiry.has_vanished(main_path):
                device = device.replace_in_row(health=Health.UNHEALTHY, reason=DegradedReason.DEVICE_REMOVED.value)
        return device.replace(hashed="".join(paths))


def _pick_main_path(paths: Paths, hold: Hold | None) -> str:
    """Returns the first path that is not known to be a mount, or the very first if all are."""
    mount_paths = hold.mount_paths if hold else ()
    for path in paths:
        if path not in mount_paths:
            return path
    return paths[0]
