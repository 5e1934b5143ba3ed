"""A process of the host, and the pod and container that it runs in."""

from typing import NamedTuple


class Cgroup(NamedTuple):
    """Where a process runs. One that is in no container has neither field.

    Some layouts of cgroups name only the container, which must then be sought in the statuses of the node's pods.
    """

    pod_uid: str | None = None
    container_id: str | None = None


class ProcessId(NamedTuple):
    """The identity of a process. The kernel gives a PID out again, but never with the same start time."""

    pid: int
    start_ticks: int
    """When the process started, in clock ticks since the host booted."""


class Process(NamedTuple):
    id: ProcessId
    command: str
    """The kernel's name for it, of at most 15 bytes. A process can set its own name, so this is a user's text."""
    cgroup: Cgroup
    parent_pid: int = 0
