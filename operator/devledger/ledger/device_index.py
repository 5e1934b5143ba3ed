"""The index of all of a node's devices, whoever serves them. It tells which device a kubelet ID stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from devledger.api.core import Pod
from devledger.devices.device import HostDevice
from devledger.devices.identity import with_hardware_id
from devledger.ledger.arrivals import Arrivals
from devledger.ledger.device_errors.faults import Mark
from devledger.ledger.flapping import Flaps
from devledger.ledger.holds import Hold, ResolvedId
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.missing import Missing, update_missing
from devledger.ledger.observations import Moment, Observations
from devledger.ledger.observed_drivers import ObservedDriver, is_driver, observe_drivers
from devledger.ledger.observed_plugins import ObservedPlugin, PluginDevice, observe_plugins
from devledger.ledger.offers import KUBELET_LAG_SECONDS, Offers, update_offers
from devledger.ledger.plugin_ids import aliyun, hami, volcano
from devledger.ledger.plugin_ids.node_devices import make_unknown_device
from devledger.ledger.plugin_ids.resolve import Resolver, make_opaque_device
from devledger.ledger.rows import Rows
from devledger.ledger.taint_rules import find_rule_taints
from devledger.ledger.twins import Twins


@dataclass(frozen=True)
class DeviceIndex:
    offers: Offers = field(default_factory=Offers)
    """The devices that devledger serves."""
    plugins: Mapping[str, ObservedPlugin] = field(default_factory=dict)
    """The devices that other device plugins serve, by resource."""
    missing: Sequence[Missing] = ()
    own_registrations_until: Mapping[str, float] = field(default_factory=dict)
    """By resource, the clock's reading until which the kubelet's list of it counts as devledger's own.

    The kubelet goes on listing a resource for a moment after devledger has stopped serving it. That must not be taken
    for another plugin.
    """
    rows: Rows = field(default_factory=Rows)
    flaps: Flaps = field(default_factory=Flaps)
    drivers: Mapping[str, ObservedDriver] = field(default_factory=dict)
    """The devices that other DRA drivers serve, by driver."""

    @property
    def settling(self) -> bool:
        """Whether a timer is running, so that the index may change although nothing new is observed."""
        if any(plugin.may_fall_silent for plugin in self.plugins.values()):
            return True
        if any(driver.may_fall_silent for driver in self.drivers.values()):
            return True
        no_longer_served = self.own_registrations_until.keys() - self.offers.resources
        return bool(no_longer_served or self.rows.stand_ins)

    def list_devices_of_others(self) -> list[PluginDevice]:
        """Returns the devices of other plugins and drivers, including those without a row."""
        devices: list[PluginDevice] = []
        for plugin in self.plugins.values():
            devices.extend(plugin.devices)
        for driver in self.drivers.values():
            devices.extend(driver.devices)
        return devices

    def resolve(self, node: str, hold: Hold, pod: Pod | None, resolver: Resolver) -> tuple[ResolvedId, ...]:
        """Returns what each of the hold's kubelet IDs stands for.

        An opaque ID is left out if the hold's assignment has no room to show it.
        """
        resource = hold.assignment.resource
        if resource in volcano.QUANTITY_RESOURCES:
            return ()
        if hold.assignment.amount:
            return (self._resolve_amount(hold, pod),)
        if driver := self.drivers.get(resource):
            return self._apply_stand_ins(driver.resolve(hold))
        may_have_placeholders = resource not in self.offers.resources and not hold.assignment.claim
        if may_have_placeholders:
            chosen_by_hami = hami.resolve(hold, pod, self.rows.present)
            if chosen_by_hami:
                return chosen_by_hami

        memory_by_shown_id = {device.kubelet_id: device.memory_mib for device in hold.assignment.devices}
        share_by_shown_id = {device.kubelet_id: device.share for device in hold.assignment.devices}
        plugin = self.plugins.get(resource)
        resolved = []
        for kubelet_id in hold.kubelet_ids:
            memory_mib = memory_by_shown_id.get(kubelet_id)
            if offer := self.offers.by_id.get(hold.get_offer_key(kubelet_id)):
                share = share_by_shown_id.get(kubelet_id)
                resolved.append(ResolvedId(kubelet_id, offer.device, memory_mib=memory_mib, share=share))
                continue
            if plugin:
                if observed := plugin.by_id.get(kubelet_id):
                    resolved.append(ResolvedId(kubelet_id, observed.device, observed.opaque, memory_mib=memory_mib))
                    continue
            elif device := resolver.resolve(resource, kubelet_id, hold):
                resolved.append(ResolvedId(kubelet_id, with_hardware_id(node, device)))
                continue
            if kubelet_id in memory_by_shown_id:
                resolved.append(ResolvedId(kubelet_id, make_opaque_device(resource, kubelet_id), opaque=True))
        return self._apply_stand_ins(resolved)

    def _apply_stand_ins(self, resolved: Sequence[ResolvedId]) -> tuple[ResolvedId, ...]:
        if self.rows.stand_ins or self.rows.marks:
            return tuple(held._replace(device=self.rows.get_shown_device(held.device)) for held in resolved)
        return tuple(resolved)

    def _resolve_amount(self, hold: Hold, pod: Pod | None) -> ResolvedId:
        resource = hold.assignment.resource
        if resource != aliyun.RESOURCE:
            return ResolvedId(hold.kubelet_ids[0], make_unknown_device(resource), opaque=True, unknown=True)
        plugin = self.plugins.get(resource, ObservedPlugin())
        supply = aliyun.count_supply(plugin.rows, plugin.capacity, self.rows.present)
        return aliyun.resolve(hold, pod, supply, self.rows.present)


def index_devices(
    before: DeviceIndex,
    seen_before: Observations,
    seen: Observations,
    ledger: Ledger,
    arrivals: Arrivals,
    resolver: Resolver,
    marks: Sequence[Mark],
    now: Moment,
) -> DeviceIndex:
    """Returns the index for `seen`. `before` is the index that was made from `seen_before`."""
    offers = update_offers(
        before.offers,
        seen.survey,
        ledger.held,
        in_flight_ids=arrivals.in_flight_ids | arrivals.claimed.active_ids,
        resolver=resolver,
        clock=now.clock,
        ids_kept_by_ended_pods=arrivals.claimed.ids_kept_by_ended_pods,
    )
    offers = Twins(offers, ledger.live.values(), seen).withhold()
    own_registrations_until = _update_own_registrations(before, offers, seen, now.clock)

    other_resources = {*seen.kubelet.registered, *before.plugins} - own_registrations_until.keys()
    other_resources.update(key.resource for key in ledger.live if not is_driver(key.resource))
    other_resources -= offers.resources
    host_unchanged = seen.survey is seen_before.survey and seen.answers is seen_before.answers
    plugins = observe_plugins(
        before.plugins, other_resources, seen, ledger.held, resolver, now.clock, host_unchanged=host_unchanged
    )
    drivers = observe_drivers(before.drivers, seen, ledger.live.values(), now.clock, host_unchanged=host_unchanged)

    observed = _list_observed_devices(plugins, drivers)
    observed_before = _list_observed_devices(before.plugins, before.drivers)
    missing = update_missing(before.missing, seen_before, seen, observed_before, observed, now.time)

    rows = Rows(
        offers=offers.current,
        served=offers.resources,
        observed=observed,
        surveyed=seen.survey.devices,
        missing=missing,
        ignore=seen.configuration.spec.ignore,
        cordons=seen.cordons,
        marks=marks,
        taints=find_rule_taints(seen, offers, drivers),
    )
    flaps = before.flaps.update(before.rows.merged, rows.merged, _find_edited_resources(seen_before, seen), now.clock)
    if stand_ins := flaps.stand_ins:
        rows = replace(rows, stand_ins=stand_ins)
    if rows == before.rows:
        rows = before.rows  # That object has its cached properties already computed.
    return DeviceIndex(offers, plugins, missing, own_registrations_until, rows, flaps, drivers)


def _update_own_registrations(
    before: DeviceIndex, offers: Offers, seen: Observations, clock: float
) -> dict[str, float]:
    deadlines = dict(before.own_registrations_until)
    for resource in offers.resources:
        deadlines[resource] = clock + KUBELET_LAG_SECONDS
    registered = {resource for resource, registration in seen.kubelet.registered.items() if registration.ids}
    return {resource: until for resource, until in deadlines.items() if until > clock and resource in registered}


def _list_observed_devices(
    plugins: Mapping[str, ObservedPlugin], drivers: Mapping[str, ObservedDriver]
) -> list[HostDevice]:
    devices: list[HostDevice] = []
    for plugin in plugins.values():
        devices.extend(plugin.rows)
    for driver in drivers.values():
        devices.extend(driver.rows)
    return devices


def _find_edited_resources(seen_before: Observations, seen: Observations) -> set[str]:
    """Returns the names of the resources whose spec was added, removed or changed."""
    old_specs = seen_before.configuration.spec.resources
    new_specs = seen.configuration.spec.resources
    if old_specs is new_specs:
        return set()
    removed = {spec.name for spec in old_specs if spec not in new_specs}
    added = {spec.name for spec in new_specs if spec not in old_specs}
    return removed | added
