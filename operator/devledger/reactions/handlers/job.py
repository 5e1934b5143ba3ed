"""Starts a Job on the node of a change, from a CronJob's template."""

import copy
from dataclasses import dataclass
from http import HTTPStatus

from devledger.api import names
from devledger.api.model import Json, Metadata, format_time
from devledger.api.status import Change
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import CRON_JOBS, HANDLERS, JOBS
from devledger.reactions.facts import NodeFacts
from devledger.reactions.handlers.channel import Channel, referred
from devledger.reactions.handlers.message import Message

_KEPT_SECONDS = 7 * 86400
_KEPT_AT_LEAST_SECONDS = 600  # Only its name keeps the next leader from making it again.
_NAME_LENGTH = 52  # Leaves room for what is added to it in its pods' names.


def _variables(message: Message) -> list[Json]:
    values = {
        "ID": message.id,
        "NODE": message.node,
        "TIME": format_time(message.time),
        "CHANGE": message.change,
        "DEVICE": message.device,
        "RESOURCE": message.resource or "",
        "MODEL": message.model or "",
        "HOLDERS": ",".join(message.holders),
        "MESSAGE": message.message,
    }
    # The kubelet would put another variable in place of $(NAME), and no container starts with a NUL in one.
    return [
        {"name": f"DEVLEDGER_{name}", "value": value.replace("$", "$$").replace("\0", "")}
        for name, value in values.items()
    ]


def _place(pod: Json, node: str) -> None:
    """Through the scheduler, as for a DaemonSet: on a full node it then waits, and it may ask for devices."""
    for field in ("nodeName", "nodeSelector"):
        pod.pop(field, None)
    terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    pod["affinity"] = pod.get("affinity", {}) | {"nodeAffinity": required}
    pod["tolerations"] = [{"operator": "Exists"}]  # A node with a failed device may have any taint.


def job_of(template: Json, handler: Metadata, message: Message) -> Json:
    spec, given = copy.deepcopy(template["spec"]), template.get("metadata", {})
    pod, variables = spec["template"]["spec"], _variables(message)
    _place(pod, message.node)
    for container in (*pod.get("initContainers", ()), *pod["containers"]):
        own = [each for each in container.get("env", ()) if all(each["name"] != ours["name"] for ours in variables)]
        container["env"] = [*variables, *own]
    spec["ttlSecondsAfterFinished"] = max(spec.get("ttlSecondsAfterFinished", _KEPT_SECONDS), _KEPT_AT_LEAST_SECONDS)
    start = f"{handler.name}-{message.node}".replace(".", "-")
    owner = {"apiVersion": HANDLERS.api_version, "kind": HANDLERS.kind, "name": handler.name, "uid": handler.uid}
    metadata = {
        "name": names.with_hash(start, f"{handler.name}/{message.id}", _NAME_LENGTH),
        "namespace": handler.namespace,
        "labels": given.get("labels", {}) | {names.HANDLER_LABEL: handler.name},
        "annotations": given.get("annotations", {}),
        "ownerReferences": [owner],
    }
    return {"metadata": metadata, "spec": spec}


@dataclass(frozen=True)
class Job(Channel):
    cron_job: str
    handler: Metadata

    def wants(self, node: NodeFacts, change: Change) -> bool:
        return node.node is not None

    async def check(self, client: Client) -> None:
        await referred(client, CRON_JOBS, self.cron_job, self.handler.namespace)

    async def deliver(self, client: Client, message: Message) -> str:
        cron_job = await referred(client, CRON_JOBS, self.cron_job, self.handler.namespace)
        job = job_of(cron_job["spec"]["jobTemplate"], self.handler, message)
        try:
            await client.create(JOBS, job, dry_run=message.test)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
        return "the API server accepts the Job; none was started" if message.test else job["metadata"]["name"]
