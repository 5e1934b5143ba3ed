"""The kinds of the aggregated API: what answers each, what it selects by, and how kubectl shows it."""

from typing import Any

from devledger.api import names
from devledger.api.model import Metadata
from devledger.archive.answers import Answers
from devledger.archive.question import OF_CHANGES, OF_HOLDS
from devledger.archive.wire import Resource
from devledger.cluster import kinds
from devledger.history.records import HoldRecord
from devledger.placement.pins import format_short_list


def _named(start: str, *rest: object) -> Metadata:
    return Metadata(name=names.with_hash(names.clean(start), repr((start, *rest))))


def _of_hold(hold: HoldRecord) -> Metadata:
    named = _named(hold.pod, hold.node, hold.pod_uid)
    return named.replace(namespace=hold.namespace, labels=hold.labels, creation_timestamp=hold.started_at)


def resources(answers: Answers) -> list[Resource[Any]]:
    return [
        Resource(
            kinds.HOLDS,
            answers.holds,
            OF_HOLDS,
            _of_hold,
            {
                "Pod": lambda hold: hold.pod,
                "Node": lambda hold: hold.node,
                "Devices": lambda hold: format_short_list(hold.devices, 8).replace(", ", ","),
                "Started": lambda hold: hold.started_at,
                "Ended": lambda hold: hold.ended_at,
                "Outcome": lambda hold: hold.outcome or "Running",
                "Owner": lambda hold: hold.owner,
                "Models": lambda hold: ",".join(dict.fromkeys(use.model for use in hold.uses if use.model)),
                "Estimated": lambda hold: "yes" if hold.start_estimated or hold.end_estimated else "no",
            },
            wide=("Owner", "Models", "Estimated"),
        ),
        Resource(
            kinds.USAGES,
            answers.usage,
            (*OF_HOLDS, "by"),
            lambda total: _named(total.key),
            {
                "Key": lambda total: total.key,
                "Device-Hours": lambda total: f"{total.device_hours:.2f}",
                "Estimated": lambda total: f"{total.estimated_hours:.2f}",
            },
        ),
        Resource(
            kinds.SUSPECTS,
            answers.suspects,
            OF_HOLDS,
            lambda row: _named(row.device, row.hardware_id),
            {
                "Node": lambda row: row.node,
                "Device": lambda row: f"{row.device} (gone)" if row.gone else row.device,
                "Holds": lambda row: row.holds,
                "Failed": lambda row: row.failed,
                "Suspect": lambda row: row.verdict,
                "Evidence": lambda row: row.evidence,
            },
            wide=("Evidence",),
        ),
        Resource(
            kinds.ARCHIVE_GAPS,
            answers.gaps,
            ("node", "since"),
            lambda lapse: _named(lapse.node or "all", lapse.since, lapse.until),
            {"Node": lambda lapse: lapse.node, "Since": lambda lapse: lapse.since, "Until": lambda lapse: lapse.until},
        ),
        Resource(
            kinds.FREE_DEVICES,
            answers.free_devices,
            ("node", "resource", "model"),
            lambda row: _named(row.device, row.node, row.resource),
            {
                "Node": lambda row: row.node,
                "Device": lambda row: row.device,
                "Resource": lambda row: row.resource,
                "Model": lambda row: row.model,
                "Free": lambda row: row.free,
                "Memory-Free-MiB": lambda row: row.memory_free_mib,
                "Pin": lambda row: row.pin and f"{names.USE_ANNOTATION}: {row.pin}",
            },
            wide=("Memory-Free-MiB",),
        ),
        Resource(
            kinds.CAPACITIES,
            answers.capacities,
            (),
            lambda row: _named(row.resource, row.model),
            {
                "Resource": lambda row: row.resource,
                "Model": lambda row: row.model,
                "Capacity": lambda row: row.capacity,
                "Free": lambda row: row.free,
                "Most-On-A-Node": lambda row: row.most_on_a_node,
            },
        ),
        # These two are in no namespace, and so beyond a tenant. A change names the pods that held its device.
        Resource(
            kinds.CHANGES,
            answers.changes,
            OF_CHANGES,
            lambda change: _named(change.node, change.time, change.sequence),
            {
                "Time": lambda change: change.time,
                "Node": lambda change: change.node,
                "Type": lambda change: change.type,
                "Device": lambda change: change.device,
                "Message": lambda change: change.message,
                "Holders": lambda change: ",".join(change.holders),
            },
            wide=("Holders",),
            namespaced=False,
        ),
        Resource(
            kinds.ARCHIVE_STATUSES,
            answers.status,
            (),
            lambda _: Metadata(name="archive"),
            {
                "Database": lambda status: status.database,
                "Kept-Since": lambda status: status.kept_since,
                "Behind": lambda status: format_short_list(status.behind),
                "Problem": lambda status: status.problem,
            },
            namespaced=False,
        ),
    ]
