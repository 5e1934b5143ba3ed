from datetime import UTC, datetime, timedelta

from devledger.api.status import Assignment

GPU = "example.com/gpu"
UUID = "GPU-8a2f0c1e-0000-4000-8000-000000000001"


def hour(number):
    return datetime(2026, 3, 1, tzinfo=UTC) + timedelta(hours=number)


def held(*devices, pod="train", start=0, end=1, **fields):
    """A device is an ID, or the fields of one."""
    rows = [{"id": each} if isinstance(each, str) else each for each in devices]
    ending = {} if end is None else {"endedAt": hour(end), "outcome": "Succeeded"}
    names = {"namespace": "team-a", "pod": pod, "podUID": f"uid-{pod}", "container": "main", "resource": GPU}
    given = {"devices": [{"kubeletID": row["id"]} | row for row in rows], "startedAt": hour(start)}
    return Assignment.model_validate(names | given | {"podCreatedAt": hour(start)} | ending | fields)
