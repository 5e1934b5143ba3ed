"""Writes the Node labels on which the affinity of a pod that was handed off relies. `placement.hand_off` has both.

A label stays for a while after its last use, so that a stream of pods with one pin labels the nodes only once. Each
write changes a Node, which starts the next round. That round sees the label in the cache, and lifts the gate.
"""

from collections import defaultdict
from collections.abc import Awaitable, Iterable, Mapping
from datetime import datetime, timedelta
from itertools import islice

from devledger.api import limits, names
from devledger.api.core import Node, Pod
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, NotFoundError
from devledger.cluster.kinds import NODES, PODS
from devledger.controller.caches import Caches
from devledger.placement import hand_off
from devledger.placement.decision import Decision, Release
from devledger.placement.survey import NodeSurvey
from devledger.runtime.clock import Clock

_MAX_NODES_PER_ROUND = 500
"""Labelling a large fleet for one pod must not hold up the others."""
_IDLE_SECONDS = 600
_SWEEP_SECONDS = 60
_JOINING_TIME = timedelta(hours=1)
"""For how long after its creation a node without the resource is expected to get it, as its drivers are installed."""

_LabelChanges = defaultdict[str, dict[str, str | None]]
"""By node, the `labels` of a merge patch."""


def should_exclude(survey: NodeSurvey, node: Node, time_of_day: datetime) -> bool | None:
    """Whether the node must have the survey's label. Returns None if it makes no difference."""
    if node.name in survey.uniform:
        return False
    if node.name in survey.mixed or node.name in survey.unsuitable:
        return True
    if survey.names_devices:
        return None  # The pod's affinity lists its nodes.
    # The node's devices are unknown. The label has to be there before a plugin offers them to the scheduler.
    if all(resource in node.capacity for resource in survey.resources):
        return True  # A capacity of 0 means that a plugin has left, and may come back with any devices.
    is_joining = node.created_at is not None and time_of_day - node.created_at < _JOINING_TIME
    return True if is_joining else None


class NodeLabeller:
    def __init__(self, client: Client, caches: Caches, clock: Clock) -> None:
        self.incomplete_labels: set[str] = set()
        """The exclusion labels that some node still lacked in the latest round."""
        self._refused_labels: set[str] = set()
        """Those of them that the API server has refused to write in that round."""
        self._client = client
        self._caches = caches
        self._clock = clock
        self._last_needed_at: dict[str, float] = {}
        """By key, for the labels that are on some node."""
        self._next_sweep_at = 0.0

    def select_surveys(self, pods: Iterable[Pod], surveys: Mapping[str, NodeSurvey]) -> dict[str, NodeSurvey]:
        """Leaves out the surveys of the gated pods for whose label there is no room. Those pods are steered instead."""
        labels = {key for key in self._last_needed_at if key.startswith(names.EXCLUDED_LABEL_PREFIX)}
        selected = {}
        for pod in pods:
            survey = surveys.get(pod.uid)
            if survey is None:
                continue
            if pod.gates and not pod.claimed and not survey.names_devices and survey.exclusion_label not in labels:
                if len(labels) >= limits.EXCLUSION_LABELS:
                    continue
                labels.add(survey.exclusion_label)
            selected[pod.uid] = survey
        return selected

    def list_exclusion_writes(
        self, pods: Iterable[Pod], decisions: Mapping[str, Decision], surveys: Mapping[str, NodeSurvey]
    ) -> list[Awaitable[None]]:
        """Returns the writes that bring the labels up to date for the pods that are handed off, or about to be."""
        surveys_by_label = {}
        for pod in pods:
            survey = surveys.get(pod.uid)
            decision = decisions.get(pod.uid)
            is_released = isinstance(decision, Release) and decision.exclusion_label
            if survey and (is_released or hand_off.is_handed_off(pod)):
                surveys_by_label[survey.exclusion_label] = survey

        now = self._clock.monotonic()
        time_of_day = self._clock.now()
        changes = _LabelChanges(dict)
        self.incomplete_labels = set()
        self._refused_labels = set()
        for label, survey in surveys_by_label.items():
            for name, node in self._caches.nodes.items():
                is_excluded = should_exclude(survey, node, time_of_day)
                if is_excluded or (is_excluded is None and label in node.labels):
                    self._last_needed_at[label] = now
                if is_excluded and label not in node.labels:
                    changes[name][label] = ""
                    self.incomplete_labels.add(label)
                elif is_excluded is False and label in node.labels:
                    changes[name][label] = None
        if now >= self._next_sweep_at:
            self._next_sweep_at = now + _SWEEP_SECONDS
            self._sweep(changes, now)
        return self._list_writes(changes)

    def _sweep(self, changes: _LabelChanges, now: float) -> None:
        """Adds the removal of long idle labels to `changes`, and takes note of those that an earlier leader has left.

        An invitation lasts as long as its pod, because a kubelet that restarts checks its pods' affinity again.
        """
        last_needed_at = {label: at for label, at in self._last_needed_at.items() if now - at < _IDLE_SECONDS}
        for name, node in self._caches.nodes.items():
            for label in node.labels:
                if not label.startswith(hand_off.LABEL_PREFIXES):
                    continue
                last_needed_at[label] = self._last_needed_at.get(label, now)
                if label.startswith(names.INVITED_LABEL_PREFIX) and self._invites_bound_pod(name, label):
                    last_needed_at[label] = now
                if now - last_needed_at[label] >= _IDLE_SECONDS:
                    changes[name][label] = None
        self._last_needed_at = last_needed_at

    def _invites_bound_pod(self, node: str, label: str) -> bool:
        bindings = self._caches.bindings.on_node(node)
        return any(hand_off.build_invitation_label(binding.pod_uid) == label for _, binding in bindings)

    def is_failing(self, release: Release) -> bool:
        """Whether a label that the release needs could not be written in the latest round."""
        return release.exclusion_label in self._refused_labels

    def is_invited(self, pod: Pod, node_name: str) -> bool:
        node = self._caches.nodes.get(node_name)
        return node is not None and hand_off.build_invitation_label(pod.uid) in node.labels

    def list_invitation_writes(
        self, unbound_pods: Iterable[Pod], node_by_invited_uid: Mapping[str, str]
    ) -> list[Awaitable[None]]:
        """Returns the writes that invite each pod to the node that it is to go to, if there is one, and to no other."""
        changes = _LabelChanges(dict)
        for pod in unbound_pods:
            label = hand_off.build_invitation_label(pod.uid)
            inviting_node = node_by_invited_uid.get(pod.uid)
            if inviting_node:
                self._last_needed_at[label] = self._clock.monotonic()
            elif label not in self._last_needed_at:
                continue
            for name, node in self._caches.nodes.items():
                if name == inviting_node and label not in node.labels:
                    changes[name][label] = ""
                elif name != inviting_node and label in node.labels:
                    changes[name][label] = None
        return self._list_writes(changes)

    def _list_writes(self, changes: _LabelChanges) -> list[Awaitable[None]]:
        return [self._patch(node, labels) for node, labels in islice(changes.items(), _MAX_NODES_PER_ROUND)]

    async def _patch(self, node: str, labels: Mapping[str, str | None]) -> None:
        try:
            invitations = await self._invite_running_pods(node, labels)
            await self._client.patch(NODES, node, {"metadata": {"labels": {**labels, **invitations}}})
        except NotFoundError:
            return
        except ApiError:
            self._refused_labels.update(labels)
            raise

    async def _invite_running_pods(self, node: str, labels: Mapping[str, str | None]) -> dict[str, str]:
        """Returns invitations for the pods that came to the node before these labels excluded them from it.

        A kubelet that restarts fails every pod whose affinity the node no longer matches.
        """
        added = [
            key for key, value in labels.items() if value is not None and key.startswith(names.EXCLUDED_LABEL_PREFIX)
        ]
        if not added or not any(binding.pin for _, binding in self._caches.bindings.on_node(node)):
            return {}
        invitations = {}
        async for manifest in self._client.items(PODS, fields=f"spec.nodeName={node}", labels=names.PINNED_LABEL):
            pod = Pod.model_validate(manifest)
            if not pod.ended and any(hand_off.refers_to_label(pod, key) for key in added):
                invitations[hand_off.build_invitation_label(pod.uid)] = ""
        return invitations
