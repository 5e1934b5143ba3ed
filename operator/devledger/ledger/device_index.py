"""Every device of the node, whoever serves it, and which one a kubelet ID means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from devledger.api.core import Pod
from devledger.devices.identity import with_hardware_id
from devledger.ledger import offers
from devledger.ledger.arrivals import Arrivals
from devledger.ledger.flapping import Flaps
from devledger.ledger.holds import Hold, Resolved
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.missing import Missing, still_missing
from devledger.ledger.observations import Moment, Observations
from devledger.ledger.observed_plugins import ObservedPlugin, observe_all
from devledger.ledger.offers import Offers
from devledger.ledger.plugin_ids import hami, volcano
from devledger.ledger.plugin_ids.resolve import Resolver, make_opaque_device
from devledger.ledger.rows import Rows


@dataclass(frozen=True)
class DeviceIndex:
    offers: Offers = field(default_factory=Offers)
    plugins: Mapping[str, ObservedPlugin] = field(default_factory=dict)
    missing: Sequence[Missing] = ()
    echoes: Mapping[str, float] = field(default_factory=dict)
    """The kubelet goes on listing a resource for a moment after devledger has stopped serving it. Until when."""
    rows: Rows = field(default_factory=Rows)
    flaps: Flaps = field(default_factory=Flaps)

    @property
    def settling(self) -> bool:
        quiet = any(it.quiet_since is not None and it.report and not it.report.silent for it in self.plugins.values())
        return quiet or bool(self.echoes.keys() - self.offers.resources or self.rows.stand_ins)

    def resolve(self, node: str, hold: Hold, pod: Pod | None, resolver: Resolver) -> tuple[Resolved, ...]:
        """What each of the hold's kubelet IDs stands for. Opaque ones that no binding has room for are left out."""
        resource, shown = hold.assignment.resource, hold.assignment.devices
        if resource in volcano.QUANTITY_RESOURCES:
            return ()
        placeholders = resource not in self.offers.resources and not hold.assignment.claim
        if placeholders and (chosen := hami.resolve(hold, pod, self.rows.present)):
            return chosen
        memory = {device.kubelet_id: device.memory_mib for device in shown}
        plugin, resolved = self.plugins.get(resource), []
        for each in hold.kubelet_ids:
            if offer := self.offers.by_id.get(hold.offered_as(each)):
                resolved.append(Resolved(each, offer.device, memory_mib=memory.get(each)))
            elif plugin and (known := plugin.by_id.get(each)):
                resolved.append(Resolved(each, known.device, known.opaque, memory_mib=memory.get(each)))
            elif not plugin and (device := resolver.resolve(resource, each, hold)):
                resolved.append(Resolved(each, with_hardware_id(node, device)))
            elif each in memory:
                resolved.append(Resolved(each, make_opaque_device(resource, each), opaque=True))
        if self.rows.stand_ins:
            return tuple(held._replace(device=self.rows.stand_in(held.device)) for held in resolved)
        return tuple(resolved)


def _edited(then: Observations, seen: Observations) -> set[str]:
    old, new = then.configuration.spec.resources, seen.configuration.spec.resources
    return set() if old is new else {each.name for each in (*old, *new) if (each in old) != (each in new)}


def index_devices(
    before: DeviceIndex,
    then: Observations,
    seen: Observations,
    ledger: Ledger,
    arrivals: Arrivals,
    resolver: Resolver,
    now: Moment,
) -> DeviceIndex:
    """`before` was made from `then`."""
    passing, outliving = arrivals.passing | arrivals.claimed.kept, arrivals.claimed.outliving
    served = offers.settle(before.offers, seen.survey, ledger.held, passing, resolver, now.clock, outliving)
    registered = {name for name, listed in seen.kubelet.registered.items() if listed.ids}
    echoes = {**before.echoes, **dict.fromkeys(served.resources, now.clock + offers.ECHO_SECONDS)}
    echoes = {name: until for name, until in echoes.items() if until > now.clock and name in registered}
    names = {*seen.kubelet.registered, *seen.slices, *before.plugins} - echoes.keys()
    names = (names | {key[2] for key in ledger.live}) - served.resources
    same_host = seen.survey is then.survey and seen.answers is then.answers
    plugins = observe_all(before.plugins, names, seen, ledger.held, resolver, now.clock, same_host=same_host)
    were, observed = ([it for plugin in each.values() for it in plugin.rows] for each in (before.plugins, plugins))
    missing = still_missing(before.missing, then, seen, were, observed, now.time)

    ignore = seen.configuration.spec.ignore
    rows = Rows(served.current, served.resources, observed, seen.survey.devices, missing, ignore, seen.cordons)
    flaps = before.flaps.after(before.rows.merged, rows.merged, _edited(then, seen), now.clock)
    if stand_ins := flaps.stand_ins:
        rows = replace(rows, stand_ins=stand_ins)
    return DeviceIndex(served, plugins, missing, echoes, before.rows if rows == before.rows else rows, flaps)
