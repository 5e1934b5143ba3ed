"""Picks the pods that a name stands for.

A hold records its owner's name and no UID, and people submit `Job/train` again and again. So an owner's holds are split
into runs, and only one run is judged. The pods that still exist add what the holds lack.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from itertools import chain

from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.history.merge import close_record
from devledger.history.outcomes import ending_of
from devledger.history.owners import workload_of
from devledger.history.records import HoldRecord

_LONGEST_PAUSE = timedelta(minutes=10)
"""The Job controller replaces a failed pod within six minutes. A pod that is created later begins another run."""


def parse_subject_name(argument: str) -> str:
    """Returns the name of a pod or an owner that a user has typed, or raises an InputError."""
    name = argument.strip()
    if not all(name.split("/")) or name.count("/") > 1:
        raise InputError(f'NAME: "{name}" is not a pod or an owner; write it like train-0 or Job/train')
    return name


def get_creation_time(hold: HoldRecord) -> datetime:
    return hold.pod_created_at or hold.started_at


def split_into_runs(holds: Iterable[HoldRecord], owner_created_at: datetime | None = None) -> list[list[HoldRecord]]:
    """Returns the runs of one owner, the earliest first. `owner_created_at` is known for a Job that still exists."""
    runs: list[list[HoldRecord]] = []
    present_run = []
    busy_until: datetime | None = None  # It is None while a pod of the run still runs.
    for hold in sorted(holds, key=lambda hold: (get_creation_time(hold), hold.pod)):
        created_at = get_creation_time(hold)
        if owner_created_at and created_at >= owner_created_at:
            present_run.append(hold)
            continue
        follows_pause = busy_until is not None and created_at - busy_until > _LONGEST_PAUSE
        if not runs or follows_pause or _is_another_job(hold, runs[-1][-1]):
            runs.append([])
            busy_until = created_at
        runs[-1].append(hold)
        busy_until = max(busy_until, hold.ended_at) if busy_until and hold.ended_at else None
    return [*runs, present_run] if present_run else runs


def _is_another_job(hold: HoldRecord, previous: HoldRecord) -> bool:
    """Each Job of a CronJob is a run of its own. The ReplicaSets of a Deployment are not."""
    return hold.owner != previous.owner and (hold.owner or "").startswith("Job/")


def list_earlier_holds(runs: Sequence[Sequence[HoldRecord]]) -> list[HoldRecord]:
    return list(chain.from_iterable(runs[:-1]))


def add_failed_pods(holds: Iterable[HoldRecord], pods: Iterable[Pod]) -> list[HoldRecord]:
    """Returns the holds, with the failures that only the pods themselves show.

    A pod that the kubelet refused has no hold, and neither has a job's launcher that needs no device. And the record of
    a pod that has only just failed may still say that it runs.
    """
    hold_by_uid = {hold.pod_uid: hold for hold in holds}
    for pod in pods:
        if pod.phase != "Failed" or pod.created_at is None or not pod.node_name:
            continue
        hold = hold_by_uid.get(pod.uid) or _build_record_without_devices(pod, pod.node_name, pod.created_at)
        if hold.ended_at is None:
            containers = hold.containers or [container.name for container in pod.containers]
            ended = close_record(hold, pod.finished_at or hold.started_at)
            ending = ending_of(pod, containers)._asdict()
            hold_by_uid[pod.uid] = ended.replace(end_estimated=pod.finished_at is None, **ending)
    return list(hold_by_uid.values())


def _build_record_without_devices(pod: Pod, node: str, created_at: datetime) -> HoldRecord:
    owner = str(pod.controller) if pod.controller else None
    return HoldRecord(
        node=node,
        namespace=pod.namespace,
        pod=pod.name,
        pod_uid=pod.uid,
        owner=owner,
        workload=workload_of(owner, created_at),
        devices=[],
        uses=[],
        started_at=pod.started_at or created_at,
        pod_created_at=created_at,
    )
