"""Derives workloads and job families from names.

A hold records only its pod's direct controller, such as a ReplicaSet or a Job, while people ask about the Deployment
or CronJob above it. Those objects may be long deleted, but Kubernetes builds the controller's name from theirs.
"""

import re
from datetime import datetime, timedelta

# The characters of a generated suffix or hash: no vowels, and none of the digits that look like one.
_GENERATED_CHARACTER = "[bcdfghjklmnpqrstvwxz2456789]"
_REPLICA_SET_OF_DEPLOYMENT = re.compile(f"ReplicaSet/(?P<deployment>.+)-{_GENERATED_CHARACTER}{{5,10}}")
_TEMPLATE_HASH_LENGTHS = range(5, 11)
_MAX_NAME_LENGTH = 253
_JOB_OF_CRON_JOB = re.compile(r"Job/(?P<cron_job>.+)-(?P<minute>[0-9]{8})")
_MAX_CRON_JOB_DELAY = timedelta(days=30)
_GENERATED_SUFFIX = re.compile(f"-{_GENERATED_CHARACTER}{{5}}$")
# A segment between dashes that is a hash or contains a digit, or else any run of digits.
_VARYING_PART = re.compile(f"-({_GENERATED_CHARACTER}{{5,}}|[a-z]*[0-9][a-z0-9]*)(?=-|$)|[0-9]+")
KUBECTL_NAMES_BY_KIND = {
    "Job": ("job", "jobs"),
    "CronJob": ("cronjob", "cronjobs", "cj"),
    "Deployment": ("deployment", "deployments", "deploy"),
    "ReplicaSet": ("replicaset", "replicasets", "rs"),
    "StatefulSet": ("statefulset", "statefulsets", "sts"),
    "DaemonSet": ("daemonset", "daemonsets", "ds"),
}
POD_KIND_NAMES = ("pod", "pods", "po")


def expand_owner(text: str) -> tuple[str, ...]:
    """Returns the owners that a user may mean, each as a hold records it.

    `deploy/web` means `Deployment/web`, as it does to kubectl. A name without a kind may be of any built-in kind. Text
    with any other kind is taken as it is.
    """
    typed_kind, slash, name = text.rpartition("/")
    if not slash:
        return (*(f"{kind}/{name}" for kind in KUBECTL_NAMES_BY_KIND), *_list_shortened_deployments(name))
    kubectl_name = typed_kind.lower().removesuffix(".apps").removesuffix(".batch")
    for kind, kubectl_names in KUBECTL_NAMES_BY_KIND.items():
        if kubectl_name in kubectl_names:
            shortened = _list_shortened_deployments(name) if kind == "Deployment" else []
            return (f"{kind}/{name}", *shortened)
    return (text,)


def _list_shortened_deployments(name: str) -> list[str]:
    """A ReplicaSet's name has only as much of a long Deployment's name as leaves room for a dash and the hash."""
    lengths = [_MAX_NAME_LENGTH - len("-") - hash_length for hash_length in _TEMPLATE_HASH_LENGTHS]
    return [f"Deployment/{name[:length]}" for length in lengths if length < len(name)]


def strip_generated_suffix(pod: str) -> str:
    """Returns a pod's name without the suffix that `generateName` added."""
    return _GENERATED_SUFFIX.sub("", pod)


def family_of(job: str) -> str:
    """Returns a job's name without numbers, dates and hashes, so that `train-17` and `train-18` give the same."""
    return _VARYING_PART.sub("", job)


def workload_of(owner: str | None, started_at: datetime) -> str | None:
    """Returns the Deployment or CronJob that the name of a pod's controller points to, if there is one."""
    if not owner:
        return None
    if replica_set := _REPLICA_SET_OF_DEPLOYMENT.fullmatch(owner):
        return f"Deployment/{replica_set['deployment']}"
    if job := _JOB_OF_CRON_JOB.fullmatch(owner):
        # A CronJob appends the scheduled time in minutes since the epoch. A date such as 20260301 has eight digits too,
        # but read as minutes it is far from the hold's start.
        scheduled_at = 60 * int(job["minute"])
        if abs(started_at.timestamp() - scheduled_at) < _MAX_CRON_JOB_DELAY.total_seconds():
            return f"CronJob/{job['cron_job']}"
    return None
