"""A hold names its pod's controller. People name the workload above it, which the controller's own name tells."""

import re
from datetime import datetime, timedelta

# A template's hash has no vowels, and none of the digits that look like one.
_OF_DEPLOYMENT = re.compile(r"ReplicaSet/(.+)-[bcdfghjklmnpqrstvwxz2456789]{5,10}")
_OF_CRON_JOB = re.compile(r"Job/(.+)-([0-9]{8})")
_LONGEST_WAIT = timedelta(days=30)


def workload_of(owner: str | None, started_at: datetime) -> str | None:
    if named := _OF_DEPLOYMENT.fullmatch(owner or ""):
        return f"Deployment/{named[1]}"
    named = _OF_CRON_JOB.fullmatch(owner or "")
    # A CronJob appends the minute for which the Job was due, which tells it from a date.
    if named and abs(started_at.timestamp() - 60 * int(named[2])) < _LONGEST_WAIT.total_seconds():
        return f"CronJob/{named[1]}"
    return None
