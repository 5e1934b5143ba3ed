"""The channel that starts a Job on the node of a change, from the template of a CronJob.

The Job's name follows from the handler and the message, so a retry or a new leader starts no second Job.
"""

import copy
from contextlib import suppress
from dataclasses import dataclass

from devledger.api import names
from devledger.api.model import Json, Metadata, format_time
from devledger.api.status import Change
from devledger.cluster.client import Client
from devledger.cluster.errors import ConflictError
from devledger.cluster.kinds import CRON_JOBS, HANDLERS, JOBS
from devledger.reactions.facts import NodeFacts
from devledger.reactions.handlers.channel import Channel, read_referenced_object
from devledger.reactions.handlers.message import Message

_DEFAULT_TTL_SECONDS = 7 * 24 * 3600
# A finished Job must outlast a change of leader, because only its name keeps the next leader from creating it again.
_MIN_TTL_SECONDS = 600
_MAX_NAME_LENGTH = 52  # Leaves room for the suffixes in the names of the Job's pods.


@dataclass(frozen=True)
class JobChannel(Channel):
    cron_job_name: str
    handler: Metadata

    def wants(self, node: NodeFacts, change: Change) -> bool:
        """A Job could never be scheduled on a node whose Node object is gone."""
        return node.node is not None

    async def check_references(self, client: Client) -> None:
        await self._read_cron_job(client)

    async def deliver(self, client: Client, message: Message) -> str:
        cron_job = await self._read_cron_job(client)
        job = build_job(cron_job["spec"]["jobTemplate"], self.handler, message)
        with suppress(ConflictError):  # An earlier attempt has created the Job.
            await client.create(JOBS, job, dry_run=message.test)
        if message.test:
            return "the API server accepts the Job; none was started"
        return str(job["metadata"]["name"])

    async def _read_cron_job(self, client: Client) -> Json:
        return await read_referenced_object(client, CRON_JOBS, self.cron_job_name, self.handler.namespace)


def build_job(template: Json, handler: Metadata, message: Message) -> Json:
    """Returns the Job for one message, from a CronJob's `jobTemplate`."""
    spec = copy.deepcopy(template["spec"])
    pod_spec = spec["template"]["spec"]
    restrict_to_node(pod_spec, message.node)
    add_variables(pod_spec, _build_variables(message))
    ttl_seconds = spec.get("ttlSecondsAfterFinished", _DEFAULT_TTL_SECONDS)
    spec["ttlSecondsAfterFinished"] = max(ttl_seconds, _MIN_TTL_SECONDS)
    return {"metadata": _build_metadata(template.get("metadata", {}), handler, message), "spec": spec}


def _build_metadata(template_metadata: Json, handler: Metadata, message: Message) -> Json:
    name_prefix = f"{handler.name}-{message.node}".replace(".", "-")
    owner = {"apiVersion": HANDLERS.api_version, "kind": HANDLERS.kind, "name": handler.name, "uid": handler.uid}
    return {
        "name": names.build_hashed_name(name_prefix, f"{handler.name}/{message.id}", _MAX_NAME_LENGTH),
        "namespace": handler.namespace,
        "labels": template_metadata.get("labels", {}) | {names.HANDLER_LABEL: handler.name},
        "annotations": template_metadata.get("annotations", {}),
        "ownerReferences": [owner],
    }


def restrict_to_node(pod_spec: Json, node_name: str) -> None:
    """Uses node affinity, as a DaemonSet does, and not `nodeName`.

    The pod then goes through the scheduler, so it waits on a full node instead of failing, and may ask for devices.
    """
    pod_spec.pop("nodeName", None)
    pod_spec.pop("nodeSelector", None)
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node_name]}]}
    node_affinity = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    pod_spec["affinity"] = pod_spec.get("affinity", {}) | {"nodeAffinity": node_affinity}
    pod_spec["tolerations"] = [{"operator": "Exists"}]  # A node with a failed device may have any taint.


def _build_variables(message: Message) -> dict[str, str]:
    variables = {
        "DEVLEDGER_ID": message.id,
        "DEVLEDGER_NODE": message.node,
        "DEVLEDGER_TIME": format_time(message.time),
        "DEVLEDGER_CHANGE": message.change,
        "DEVLEDGER_DEVICE": message.device,
        "DEVLEDGER_HARDWARE_ID": message.hardware_id or "",
        "DEVLEDGER_RESOURCE": message.resource or "",
        "DEVLEDGER_MODEL": message.model or "",
        "DEVLEDGER_HOLDERS": ",".join(message.holders),
        "DEVLEDGER_MESSAGE": message.message,
    }
    if hold := message.hold:
        variables |= {
            "DEVLEDGER_POD_NAMESPACE": hold.namespace,
            "DEVLEDGER_POD": hold.pod,
            "DEVLEDGER_POD_UID": hold.pod_uid,
            "DEVLEDGER_POD_OWNER": hold.owner or "",
            "DEVLEDGER_POD_LABELS": ",".join(f"{key}={value}" for key, value in sorted(hold.labels.items())),
            "DEVLEDGER_IDLE_DEVICES": ",".join(hold.devices),
            "DEVLEDGER_IDLE_SINCE": format_time(hold.idle_since),
        }
    if use := message.unheld_use:
        variables |= {
            "DEVLEDGER_USE_KIND": use.kind,
            "DEVLEDGER_POD_NAMESPACE": use.namespace or "",
            "DEVLEDGER_POD": use.pod or "",
            "DEVLEDGER_POD_UID": use.pod_uid or "",
            "DEVLEDGER_PROCESS": use.process,
            "DEVLEDGER_PID": str(use.pid or ""),
        }
    return variables


def _escape_value(value: str) -> str:
    """The kubelet would expand $(NAME) to another variable, and no container starts with a NUL in a variable."""
    return value.replace("$", "$$").replace("\0", "")


def add_variables(pod_spec: Json, values: dict[str, str]) -> None:
    """Puts the variables first in each container, so that the template's own can refer to them as $(NAME)."""
    variables = [{"name": name, "value": _escape_value(value)} for name, value in values.items()]
    containers = [*pod_spec.get("initContainers", ()), *pod_spec["containers"]]
    for container in containers:
        kept_variables = [variable for variable in container.get("env", ()) if variable["name"] not in values]
        container["env"] = variables + kept_variables
