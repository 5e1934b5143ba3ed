"""A seeded fleet with every kind of sharing, and its bill as counting each second with fractions gives it."""

import random
from collections import Counter, defaultdict
from fractions import Fraction
from functools import cached_property
from itertools import product
from typing import NamedTuple

from devledger.api.activity import DeviceActivity
from devledger.api.status import Assignment, Device, HeldDevice
from devledger.history.buffer import with_changes
from tests.unit.archive.store.builders import at, change, history, hold, inventory

END = 120
ADDED_AT, REMOVED_AT = 30, 70
NODES = ("node-1", "node-2")
GPU, MIG, DRIVER = "example.com/gpu", "example.com/mig", "gpu.example.com"
REPLICAS, MEMORY = 4, 24


class Card(NamedTuple):
    id: str
    resource: str
    model: str
    present: range = range(END)
    parent: str | None = None


CARDS = {
    card.id: card
    for card in (
        Card("whole", GPU, "H100"),
        Card("idle", GPU, "H100"),
        Card("added", GPU, "L4", range(ADDED_AT, END)),
        Card("removed", GPU, "L4", range(REMOVED_AT)),
        Card("sliced", GPU, "T4"),
        Card("upgraded", GPU, "T4"),
        Card("memory", GPU, "A100"),
        Card("claimed", DRIVER, "H100"),
        Card("sliced-claims", DRIVER, "T4"),
        Card("mig-0", MIG, "A100 MIG 1g", parent="divided"),
        Card("mig-1", MIG, "A100 MIG 3g", parent="divided"),
    )
}


class Pod(NamedTuple):
    node: str
    card: Card
    seconds: range
    share: Fraction | None
    """None where the replica count is not recorded."""
    assignment: Assignment
    idle_seconds: range = range(0)
    """The idle period that the pod ends in, or is still in."""

    def build_assignment(self, time):
        """Returns the assignment as the agent reports it at that time."""
        has_ended = self.seconds.stop <= min(time, END - 1)
        assignment = self.assignment if has_ended else self.assignment.replace(ended_at=None, outcome=None)
        if self.card.id == "upgraded":  # It cannot be measured.
            return assignment
        idle_since = at(self.idle_seconds.start) if self.idle_seconds else None
        if has_ended:
            idle = len(self.idle_seconds)
            figures = {"idle_seconds": idle, "active_seconds": len(self.seconds) - idle}
        elif self.idle_seconds and time > self.idle_seconds.start:
            figures = {"idle_seconds": 1, "counted_until": at(self.idle_seconds.start + 1)}
        else:
            return assignment
        return assignment.replace(activity=[DeviceActivity(device=self.card.id, idle_since=idle_since, **figures)])

    def get_key(self, grouping):
        values = {"namespace": self.assignment.namespace, "label:team": self.assignment.labels.get("team", "")}
        return (values | describe_card(self.node, self.card))[grouping]


def describe_card(node, card):
    return {"node": node, "model": card.model, "resource": card.resource, "device": f"{node}/{card.id}"}


def _build_pod(chance, name, node, card, seconds):
    device = HeldDevice(
        id=card.id, hardware_id=f"{node}/{card.id}", kubelet_id=card.id, model=card.model, parent=card.parent
    )
    devices, share, claim = [device], Fraction(1), None
    if card.id == "upgraded" and chance.random() < 0.5:
        share = None
    elif card.model == "T4":
        count = 1 if card.resource == DRIVER else chance.choice([1, 1, 2])
        devices = [device.replace(kubelet_id=f"{name}::{number}", device_replicas=REPLICAS) for number in range(count)]
        share = Fraction(count, REPLICAS)
    elif card.id == "memory":
        memory = chance.randint(1, MEMORY)
        devices, share = [device.replace(memory_mib=memory, device_memory_mib=MEMORY)], Fraction(memory, MEMORY)
    namespace = chance.choice(["team-a", "team-b"])
    if card.id == "claimed":
        namespace, claim = "team-a", "shared"
    elif card.resource == DRIVER:
        claim = chance.choice(["first", "second", "third"])
    labels = chance.choice([{}, {"team": "vision"}, {"team": "speech"}])
    facts = {"namespace": namespace, "labels": labels, "resource": card.resource, "claim": claim}
    end = None if seconds.stop == END else seconds.stop
    idle_seconds = range(0) if card.id == "upgraded" else seconds[random.Random(name).randrange(40) :]
    return Pod(node, card, seconds, share, hold(name, seconds.start, end, devices=devices, **facts), idle_seconds)


class Fleet:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.pods = []
        for node in NODES:
            for card in CARDS.values():
                for seconds in self._draw_times(card):
                    self.pods.append(_build_pod(self.chance, f"pod-{len(self.pods)}", node, card, seconds))

    def _draw_times(self, card):
        if card.id == "idle":
            return []
        times = [*self.chance.sample(card.present, 11), card.present.stop]
        is_shared = card.model in ("T4", "A100") or card.resource == DRIVER
        if not is_shared:
            times.sort()
        return [range(*sorted(pair)) for pair in zip(times[::2], times[1::2], strict=True)]

    def _list_changes(self, node, time):
        changes = []
        for card, event, event_time in (("added", "DeviceAdded", ADDED_AT), ("removed", "DeviceRemoved", REMOVED_AT)):
            if event_time <= time:
                facts = {"device": card, "hardware_id": f"{node}/{card}", "resource": GPU, "model": "L4"}
                changes.append(change(len(changes) + 1, event_time, type=event, **facts))
        return changes

    def build_inventory(self, node, time):
        """Returns the inventory at that time. The pods that have ended are deleted already."""
        running = []
        for pod in self.pods:
            if pod.node == node and min(time, END - 1) in pod.seconds:
                running.append(pod.build_assignment(time))
        rows = []
        for card in (*CARDS.values(), Card("divided", GPU, "A100")):
            row = Device(
                id=card.id,
                hardware_id=f"{node}/{card.id}",
                source="path",
                health="Healthy",
                resource=card.resource,
                model=card.model,
                parent=card.parent,
                type="mig" if card.parent else "gpu",
                attributes={"memoryMiB": 81920 if card.model == "H100" else 16384},
            )
            if time >= card.present.start:
                has_left = card.id == "removed" and time >= REMOVED_AT
                rows.append(row.replace(missing_since=at(REMOVED_AT)) if has_left else row)
        return inventory(*running, node=node, devices=rows, changes=self._list_changes(node, time))

    def build_history(self, node, time):
        assignments = [pod.build_assignment(time) for pod in self.pods if pod.node == node]
        ended = [assignment for assignment in assignments if assignment.ended_at]
        ended.sort(key=lambda assignment: assignment.ended_at)
        return with_changes(history(*ended, node=node, whole_from=0), self._list_changes(node, time))

    def copy_to(self, store):
        """The histories lag, so the archive first guesses the ends of many holds, and learns the true ones later."""
        for node in NODES:
            for time in (0, *sorted(self.chance.sample(range(END), 3)), END):
                store.copy_inventory(self.build_inventory(node, time), at(time))
                if self.chance.random() < 0.5:
                    store.copy_history(self.build_history(node, max(time - 20, 0)))
            store.copy_history(self.build_history(node, END))

    @cached_property
    def _seconds_by_holder(self):
        """By node, card and pod's name, the billed seconds. The name None has the unheld ones."""
        totals = Counter()
        for node, card in product(NODES, CARDS.values()):
            pods = [pod for pod in self.pods if (pod.node, pod.card) == (node, card)]
            for second in card.present:
                shares = _divide([pod for pod in pods if second in pod.seconds])
                for pod, share in shares:
                    totals[node, card, pod.assignment.pod] += share
                totals[node, card, None] += 1 - sum(share for _, share in shares)
        return totals

    def count_seconds(self, by):
        """Returns the device-seconds by whether they are unheld and by the groupings' values."""
        pod_by_name = {pod.assignment.pod: pod for pod in self.pods}
        totals = Counter()
        for (node, card, name), seconds in self._seconds_by_holder.items():
            if name:
                totals[False, tuple(map(pod_by_name[name].get_key, by))] += seconds
            else:
                totals[True, tuple(describe_card(node, card).get(grouping, "") for grouping in by)] += seconds
        return +totals

    def count_idle_seconds(self, since, until):
        """Returns the billed seconds of the period in which the pod was idle, by namespace and device."""
        totals = Counter()
        for node, card in product(NODES, CARDS.values()):
            pods = [pod for pod in self.pods if (pod.node, pod.card) == (node, card)]
            for second in range(since, until):
                for pod, share in _divide([pod for pod in pods if second in pod.seconds]):
                    if second in pod.idle_seconds:
                        totals[pod.get_key("namespace"), pod.get_key("device")] += share
        return totals


def _divide(pods):
    pods_by_holder = defaultdict(list)
    for pod in pods:
        pods_by_holder[pod.assignment.namespace, pod.assignment.claim or pod.assignment.pod].append(pod)
    shares = []
    for sharers in pods_by_holder.values():
        for pod in sharers:
            shares.append((pod, (pod.share or Fraction(1, len(pods_by_holder))) / len(sharers)))
    excess = max(sum(share for _, share in shares), 1)
    return [(pod, share / excess) for pod, share in shares]
