"""The kinds of the aggregated API: what answers each, what it selects by, and how kubectl shows it."""

from typing import Any

from devledger.api import names
from devledger.api.model import Metadata
from devledger.api.wording import format_short_list
from devledger.archive.answers import Answers
from devledger.archive.question import CHANGE_FIELDS, HOLD_FIELDS, USAGE_FIELDS
from devledger.archive.wire import Resource
from devledger.cluster import kinds
from devledger.history.records import HoldRecord
from devledger.history.usage import UsageTotal

_DEVICES_SHOWN = 8


def _build_metadata(prefix: str, *identity: object) -> Metadata:
    """Makes up a name for a row, since every object needs one. The same row always gets the same name."""
    return Metadata(name=names.build_hashed_name(names.sanitize_id(prefix), repr((prefix, *identity))))


def _build_hold_metadata(hold: HoldRecord) -> Metadata:
    metadata = _build_metadata(hold.pod, hold.node, hold.pod_uid)
    return metadata.replace(namespace=hold.namespace, labels=hold.labels, creation_timestamp=hold.started_at)


def _build_usage_metadata(total: UsageTotal) -> Metadata:
    _, *further_keys = total.keys.values()
    if total.unheld:
        return _build_metadata("unheld", total.keys)
    return _build_metadata(total.key, *further_keys)


def _format_keys(total: UsageTotal) -> str:
    """Joins the values of all groupings, since a kind's table has the same columns for every request."""
    values = [value or "<none>" for value in total.keys.values()]
    if total.unheld:
        values.append("<unheld>")
    return ",".join(values)


def _format_hours(hours: float | None) -> str | None:
    return None if hours is None else f"{hours:.2f}"


def _format_devices(hold: HoldRecord) -> str:
    return format_short_list(hold.devices, _DEVICES_SHOWN).replace(", ", ",")


def _format_models(hold: HoldRecord) -> str:
    models = [use.model for use in hold.uses if use.model]
    return ",".join(dict.fromkeys(models))


def build_resources(answers: Answers) -> list[Resource[Any]]:
    return [
        Resource(
            kind=kinds.HOLDS,
            answer=answers.list_holds,
            selectable_fields=HOLD_FIELDS,
            build_metadata=_build_hold_metadata,
            columns={
                "Pod": lambda hold: hold.pod,
                "Node": lambda hold: hold.node,
                "Devices": _format_devices,
                "Started": lambda hold: hold.started_at,
                "Ended": lambda hold: hold.ended_at,
                "Outcome": lambda hold: hold.outcome or "Running",
                "Owner": lambda hold: hold.owner,
                "Models": _format_models,
                "Estimated": lambda hold: "yes" if hold.start_estimated or hold.end_estimated else "no",
                "Active-Seconds": lambda hold: hold.active_seconds,
                "Idle-Seconds": lambda hold: hold.idle_seconds,
                "Peak-Memory-MiB": lambda hold: hold.peak_memory_mib,
                "Energy-Wh": lambda hold: hold.energy_wh,
                "Idle-Since": lambda hold: hold.idle_since,
            },
            wide_columns=(
                "Owner",
                "Models",
                "Estimated",
                "Active-Seconds",
                "Idle-Seconds",
                "Peak-Memory-MiB",
                "Energy-Wh",
                "Idle-Since",
            ),
        ),
        Resource(
            kind=kinds.USAGES,
            answer=answers.list_usage,
            selectable_fields=USAGE_FIELDS,
            build_metadata=_build_usage_metadata,
            columns={
                "Key": _format_keys,
                "Device-Hours": lambda total: _format_hours(total.device_hours),
                "Estimated": lambda total: _format_hours(total.estimated_hours),
                "Idle": lambda total: _format_hours(total.idle_hours),
                "Measured": lambda total: _format_hours(total.measured_hours),
            },
        ),
        Resource(
            kind=kinds.SUSPECTS,
            answer=answers.list_suspects,
            selectable_fields=HOLD_FIELDS,
            build_metadata=lambda suspect: _build_metadata(suspect.device or suspect.node, suspect.hardware_id),
            columns={
                "Node": lambda suspect: suspect.node,
                "Device": lambda suspect: f"{suspect.label} (gone)" if suspect.gone else suspect.label,
                "Holds": lambda suspect: suspect.holds,
                "Failed": lambda suspect: suspect.failed,
                "Suspect": lambda suspect: suspect.verdict,
                "Evidence": lambda suspect: suspect.evidence,
            },
            wide_columns=("Evidence",),
        ),
        Resource(
            kind=kinds.ARCHIVE_GAPS,
            answer=answers.list_gaps,
            selectable_fields=("node", "since"),
            build_metadata=lambda lapse: _build_metadata(lapse.node or "all", lapse.since, lapse.until),
            columns={
                "Node": lambda lapse: lapse.node,
                "Since": lambda lapse: lapse.since,
                "Until": lambda lapse: lapse.until,
            },
        ),
        Resource(
            kind=kinds.FREE_DEVICES,
            answer=answers.list_free_devices,
            selectable_fields=("node", "resource", "model"),
            build_metadata=lambda device: _build_metadata(device.device, device.node, device.resource),
            columns={
                "Node": lambda device: device.node,
                "Device": lambda device: device.device,
                "Resource": lambda device: device.resource,
                "Model": lambda device: device.model,
                "Free": lambda device: device.free,
                "Memory-Free-MiB": lambda device: device.memory_free_mib,
                "Pin": lambda device: f"{names.USE_ANNOTATION}: {device.pin}" if device.pin else None,
            },
            wide_columns=("Memory-Free-MiB",),
        ),
        Resource(
            kind=kinds.CAPACITIES,
            answer=answers.list_capacities,
            selectable_fields=(),
            build_metadata=lambda capacity: _build_metadata(capacity.resource, capacity.model),
            columns={
                "Resource": lambda capacity: capacity.resource,
                "Model": lambda capacity: capacity.model,
                "Capacity": lambda capacity: capacity.capacity,
                "Free": lambda capacity: capacity.free,
                "Most-On-A-Node": lambda capacity: capacity.most_on_a_node,
            },
        ),
        # The last two are cluster-scoped, so a tenant cannot list them. A change names the pods that held its device.
        Resource(
            kind=kinds.CHANGES,
            answer=answers.list_changes,
            selectable_fields=CHANGE_FIELDS,
            build_metadata=lambda change: _build_metadata(change.node, change.time, change.sequence),
            columns={
                "Time": lambda change: change.time,
                "Node": lambda change: change.node,
                "Type": lambda change: change.type,
                "Device": lambda change: change.device,
                "Message": lambda change: change.message,
                "Holders": lambda change: ",".join(change.holders),
            },
            wide_columns=("Holders",),
            namespaced=False,
        ),
        Resource(
            kind=kinds.ARCHIVE_STATUSES,
            answer=answers.list_status,
            selectable_fields=(),
            build_metadata=lambda _: Metadata(name="archive"),
            columns={
                "Database": lambda status: status.database,
                "Kept-Since": lambda status: status.kept_since,
                "Behind": lambda status: format_short_list(status.behind),
                "Problem": lambda status: status.problem,
            },
            namespaced=False,
        ),
    ]
