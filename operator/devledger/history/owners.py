"""A hold names its pod's controller. People name the workload above it, which the controller's own name tells."""

import re
from datetime import datetime, timedelta

# What Kubernetes adds to a name has no vowels, and none of the digits that look like one.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
_OF_DEPLOYMENT = re.compile(f"ReplicaSet/(.+)-{_RANDOM}{{5,10}}")
_OF_CRON_JOB = re.compile(r"Job/(.+)-([0-9]{8})")
_LONGEST_WAIT = timedelta(days=30)
_GENERATED = re.compile(f"-{_RANDOM}{{5}}$")
_VARYING = re.compile(f"-({_RANDOM}{{5,}}|[a-z]*[0-9][a-z0-9]*)(?=-|$)|[0-9]+")
_KINDS = {
    "Job": ("job", "jobs"),
    "CronJob": ("cronjob", "cronjobs", "cj"),
    "Deployment": ("deployment", "deployments", "deploy"),
    "ReplicaSet": ("replicaset", "replicasets", "rs"),
    "StatefulSet": ("statefulset", "statefulsets", "sts"),
    "DaemonSet": ("daemonset", "daemonsets", "ds"),
}


def spellings(text: str) -> tuple[str, ...]:
    """The owners that a user may mean by KIND/NAME as kubectl takes it, or by a name alone."""
    kind, slash, name = text.rpartition("/")
    plain = kind.lower().removesuffix(".apps").removesuffix(".batch")
    return tuple(f"{each}/{name}" for each, words in _KINDS.items() if plain in words or not slash) or (text,)


def without_suffix(pod: str) -> str:
    """A pod's name without what `generateName` added."""
    return _GENERATED.sub("", pod)


def family_of(job: str) -> str:
    """What stays of a name that recurs with another number, date or hash."""
    return _VARYING.sub("", job)


def workload_of(owner: str | None, started_at: datetime) -> str | None:
    if named := _OF_DEPLOYMENT.fullmatch(owner or ""):
        return f"Deployment/{named[1]}"
    named = _OF_CRON_JOB.fullmatch(owner or "")
    # A CronJob appends the minute for which the Job was due, which tells it from a date.
    if named and abs(started_at.timestamp() - 60 * int(named[2])) < _LONGEST_WAIT.total_seconds():
        return f"CronJob/{named[1]}"
    return None
