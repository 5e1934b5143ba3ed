"""Reads a DeviceBinding as the assignments that it shows, for a tenant who may read nothing else."""

from collections import defaultdict

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.kinds import DeviceBinding
from devledger.api.status import Assignment, HeldDevice


def _is_own_label(key: str) -> bool:
    """Returns whether the key's prefix is devledger's domain, or a subdomain of it."""
    domain, slash, _ = key.partition("/")
    return bool(slash) and (domain == names.GROUP or domain.endswith(f".{names.GROUP}"))


def assignments_of(binding: DeviceBinding, pod: Pod | None = None) -> list[Assignment]:
    """Returns one assignment for each container and resource. The pod adds its owner and the time of its creation."""
    status = binding.status
    if status.bound_at is None:
        return []

    devices_by_holder: defaultdict[tuple[str, str, str | None], list[HeldDevice]] = defaultdict(list)
    for device in status.devices:
        for container in device.containers or [""]:
            devices_by_holder[container, device.resource, device.claim].append(device)

    # A binding has copies of its pod's labels beside devledger's own.
    copied_labels = {}
    for key, value in binding.metadata.labels.items():
        if not _is_own_label(key):
            copied_labels[key] = value

    assignments: list[Assignment] = []
    for (container, resource, claim), devices in devices_by_holder.items():
        is_first = not assignments  # The binding's counts are of the whole pod, so only one assignment carries them.
        device_ids = {device.id for device in devices}
        assignment = Assignment(
            namespace=binding.metadata.namespace or "",
            pod=binding.spec.pod_name,
            pod_uid=binding.spec.pod_uid,
            container=container,
            resource=resource,
            claim=claim,
            devices=devices,
            omitted=status.omitted if is_first else 0,
            restarts=status.restarts if is_first else 0,
            started_at=status.bound_at,
            ended_at=status.released_at,
            end_estimated=status.release_estimated,
            verified=status.verified,
            reason=status.reason,
            outcome=status.outcome,
            ended_by=status.ended_by,
            preempted_by=status.preempted_by,
            failed=status.failed,
            exit_code=status.exit_code,
            errors=status.errors,
            health_changes=status.health_changes,
            disturbances=status.disturbances,
            kernel_log=status.kernel_log,
            activity=[entry for entry in status.activity if entry.device in device_ids],
            owner=str(pod.controller) if pod and pod.controller else None,
            labels=copied_labels,
            pod_created_at=pod.created_at if pod else binding.metadata.creation_timestamp,
        )
        assignments.append(assignment)
    return assignments
