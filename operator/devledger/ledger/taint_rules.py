"""Applies the cluster's DeviceTaintRules, by which an administrator keeps new claims off DRA devices.

A rule says nothing about a device's health, so it marks the row and leaves the holders alone.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from devledger.devices import dra
from devledger.ledger.observations import Observations, TaintRule
from devledger.ledger.observed_drivers import ObservedDriver
from devledger.ledger.offers import DeviceKey, Offers


def find_rule_taints(
    seen: Observations, offers: Offers, drivers: Mapping[str, ObservedDriver]
) -> dict[DeviceKey, list[str]]:
    """Returns the value of `Device.taints` for each device that a rule selects."""
    if not seen.taint_rules:
        return {}
    taints = {}
    for name, offer in offers.by_name.items():
        taints[offer.device.key] = list(_list_taints(seen.taint_rules, dra.DRIVER, [f"{seen.node}/{name}"]))
    for driver_name, driver in drivers.items():
        for observed in driver.devices:
            taints[observed.device.key] = list(_list_taints(seen.taint_rules, driver_name, observed.ids))
    return {key: descriptions for key, descriptions in taints.items() if descriptions}


def _list_taints(rules: Iterable[TaintRule], driver: str, kubelet_ids: Sequence[str]) -> Iterator[str]:
    for rule in rules:
        if any(_selects(rule, driver, kubelet_id) for kubelet_id in kubelet_ids):
            yield f"{rule.taint} (DeviceTaintRule {rule.name})"


def _selects(rule: TaintRule, driver: str, kubelet_id: str) -> bool:
    pool, _, device = kubelet_id.rpartition("/")  # A pool's name may have slashes.
    return rule.driver in (None, driver) and rule.pool in (None, pool) and rule.device in (None, device)
