"""Evicts the victims of a preemption, and tells each of them why.

The Eviction API enforces PodDisruptionBudgets, but takes one pod at a time. So every eviction is first tried as a dry
run, and none is carried out unless all would succeed.
"""

import logging
from contextlib import suppress

from devledger.api.core import Pod
from devledger.api.model import Json, format_time
from devledger.cluster import events
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, ForbiddenError, InvalidError, NotFoundError
from devledger.cluster.kinds import PODS
from devledger.controller.pins.victims import Preemption, name_preemptor
from devledger.history.outcomes import PREEMPTION_TARGET, Outcome
from devledger.reactions.evict import evict_pod
from devledger.runtime.clock import Clock

log = logging.getLogger(__name__)


async def evict_victims(client: Client, preemptor: Pod, preemption: Preemption, clock: Clock) -> None:
    """Raises `ApiError` if a request fails. A pod that is not evicted after all loses its mark again."""
    for victim in preemption.victims:
        await client.evict(PODS, victim.pod.name, victim.pod.namespace, victim.pod.uid, dry_run=True)

    marked: list[Pod] = []
    try:
        for victim in preemption.victims:
            condition = {
                "type": PREEMPTION_TARGET,
                "status": "True",
                "reason": Outcome.PREEMPTED,
                "message": name_preemptor(preemptor, victim.pod),
                "lastTransitionTime": format_time(clock.now()),
            }
            await _replace_mark(client, victim.manifest, [condition])
            marked.append(victim.pod)
        for pod in list(marked):
            cause = f"preempted by {preemptor.namespace}/{preemptor.name}"
            await evict_pod(client, pod.namespace, pod.name, pod.uid, cause)
            marked.remove(pod)
            await _post_event(client, pod, preemptor, preemption.node)
    except ApiError:
        for pod in marked:
            await _remove_mark(client, pod)
        raise


async def _replace_mark(client: Client, pod: Json, marks: list[Json]) -> None:
    """Patches the pod's conditions. A merge patch replaces the entire list, so it applies only to this version."""
    metadata = pod["metadata"]
    conditions = [entry for entry in pod["status"].get("conditions", ()) if entry["type"] != PREEMPTION_TARGET]
    patch = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": {"conditions": conditions + marks}}
    await client.patch(PODS, metadata["name"], patch, metadata["namespace"], subresource="status")


async def _remove_mark(client: Client, pod: Pod) -> None:
    stored = await client.get(PODS, pod.name, pod.namespace)
    # An eviction whose answer was lost has taken effect, and its pod needs the mark.
    if stored and stored["metadata"]["uid"] == pod.uid and not stored["metadata"].get("deletionTimestamp"):
        with suppress(NotFoundError):
            await _replace_mark(client, stored, [])


async def _post_event(client: Client, victim: Pod, preemptor: Pod, node: str) -> None:
    message = f"Preempted by pod {name_preemptor(preemptor, victim)} on node {node}, whose pin needs this pod's devices"
    subject = events.Subject(PODS, victim.name, victim.uid, victim.namespace)
    try:
        await events.post(client, subject, events.Event(Outcome.PREEMPTED, message, occasion=""))
    except (ForbiddenError, InvalidError) as error:  # A tenant's quota or policy must not stop the preemption halfway.
        log.warning("cannot post an Event for the pod %s/%s: %s", victim.namespace, victim.name, error)
