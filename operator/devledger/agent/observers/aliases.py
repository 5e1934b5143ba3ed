"""Turns the alias of a device under test back into its usual resource. `ledger/retests.py` explains aliases."""

from dataclasses import replace

from devledger.api.core import Container, ContainerStatus, Pod
from devledger.api.names import is_retest_alias, resolve_retest_alias
from devledger.kubelet.allocation import Allocation


def resolve_in_allocation(allocation: Allocation) -> Allocation:
    if not is_retest_alias(allocation.resource):
        return allocation
    return replace(allocation, resource=resolve_retest_alias(allocation.resource))


def resolve_in_pod(pod: Pod) -> Pod:
    if not any(map(is_retest_alias, pod.resources)):
        return pod
    return pod.replace(
        init_containers=[_resolve_in_container(container) for container in pod.init_containers],
        containers=[_resolve_in_container(container) for container in pod.containers],
        init_statuses=[_resolve_in_status(status) for status in pod.init_statuses],
        statuses=[_resolve_in_status(status) for status in pod.statuses],
    )


def _resolve_in_container(container: Container) -> Container:
    limits = {resolve_retest_alias(resource): count for resource, count in container.devices.items()}
    return container.replace(limits=limits, requests={})


def _resolve_in_status(status: ContainerStatus) -> ContainerStatus:
    reported = [entry.replace(name=resolve_retest_alias(entry.name)) for entry in status.allocated_resources_status]
    return status.replace(allocated_resources_status=reported)
