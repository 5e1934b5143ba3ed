"""Decides which DeviceTaintRules keep the cordoned devices of other DRA drivers on a node. This module does no I/O.

A rule selects a name, and a driver may give its devices other names at any time. So there is one rule for each name
under which the agent reports a cordoned device. While the driver does not offer the device at all, as during a restart,
its last rule stays, unless that name passes to another device.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from devledger.api import names
from devledger.api.blocking import Blocking
from devledger.api.cordon import CordonPhase, EnforcedBy, WaitingFor
from devledger.api.model import Json
from devledger.api.status import Device
from devledger.controller.blocking.verdict import Verdict
from devledger.controller.device_classes import MANAGED_BY_LABEL

_NODE_ANNOTATION = f"{names.GROUP}/node"
_DEVICE_ANNOTATION = f"{names.GROUP}/device"


class Rule(NamedTuple):
    node: str
    driver: str
    kubelet_id: str
    """POOL/DEVICE"""
    device: str
    """The ID of the physical device that had this name when the rule was made."""

    @property
    def name(self) -> str:
        return names.build_hashed_name("devledger-cordon", f"{self.node}/{self.driver}/{self.kubelet_id}")


def parse_rule(obj: Json) -> Rule:
    annotations = obj["metadata"]["annotations"]
    selector = obj["spec"]["deviceSelector"]
    kubelet_id = f"{selector['pool']}/{selector['device']}"
    return Rule(annotations[_NODE_ANNOTATION], selector["driver"], kubelet_id, annotations[_DEVICE_ANNOTATION])


def build_rule(rule: Rule, owner: Json) -> Json:
    pool, _, device_name = rule.kubelet_id.rpartition("/")  # A pool's name may have slashes.
    metadata = {
        "name": rule.name,
        "labels": MANAGED_BY_LABEL,
        "annotations": {_NODE_ANNOTATION: rule.node, _DEVICE_ANNOTATION: rule.device},
        "ownerReferences": [owner],
    }
    spec = {
        "deviceSelector": {"driver": rule.driver, "pool": pool, "device": device_name},
        "taint": {"key": names.CORDON_TAINT_KEY, "effect": "NoSchedule"},
    }
    return {"metadata": metadata, "spec": spec}


def choose_rules(
    node: str, reports: Sequence[Blocking], cordoned_ids: Collection[str], existing: Iterable[Rule]
) -> dict[str, Rule]:
    """Returns, by name, the rules that the node needs. `reports` are those of its DRA drivers."""
    wanted = {}
    offered_devices: set[tuple[str, str]] = set()
    names_of_other_devices: set[tuple[str, str]] = set()
    for report in reports:
        names_of_other_devices.update((report.resource, kubelet_id) for kubelet_id in report.wrongly_tainted)
        for offer in report.cordoned:
            if offer.device in cordoned_ids:
                rule = Rule(node, report.resource, offer.kubelet_id, offer.device)
                wanted[rule.name] = rule
                offered_devices.add((report.resource, offer.device))

    for rule in existing:
        is_withdrawn = rule.device in cordoned_ids and (rule.driver, rule.device) not in offered_devices
        if is_withdrawn and (rule.driver, rule.kubelet_id) not in names_of_other_devices:
            wanted.setdefault(rule.name, rule)
    return wanted


def judge_device(
    node: str, report: Blocking, row: Device, rule_names: Collection[str], obstacle: str | None
) -> Verdict:
    """`rule_names` are those of the rules that exist, and `obstacle` says why no further one can be made."""
    in_force = Verdict(enforced_by=EnforcedBy.DEVICE_TAINT_RULE)
    offers = [offer for offer in report.cordoned if offer.device == row.id]
    have_rules = all(Rule(node, report.resource, offer.kubelet_id, row.id).name in rule_names for offer in offers)
    # Once the agent's watch has delivered a rule, the scheduler's has had the time to do so too.
    if offers and have_rules and all(offer.tainted for offer in offers):
        return in_force
    if obstacle:
        message = f"{obstacle}; {report.resource} can still give it to a pod, unless you run `kubectl cordon {node}`"
        return in_force._replace(phase=CordonPhase.NOT_ENFORCED, message=message)
    if not offers:
        message = f"{report.resource} does not offer it at present; a DeviceTaintRule covers it as soon as it does"
        return in_force._replace(phase=CordonPhase.PENDING, message=message, waiting_for=WaitingFor.PLUGIN)
    return in_force._replace(phase=CordonPhase.PENDING, message="its DeviceTaintRule is taking effect")
