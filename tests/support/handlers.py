"""DeviceHandlers for tests, and what they refer to."""

from devledger.api.handler import DeviceHandler
from devledger.api.names import DEFAULT_NAMESPACE
from tests.support.cluster import resource
from tests.support.pods import pod_manifest
from tests.support.waiting import eventually


def status_of(cluster, name):
    return DeviceHandler.model_validate(cluster.get("devicehandlers", name, DEFAULT_NAMESPACE)).status


def wait_for_handler(cluster, name, reason="Ready", **fields):
    __tracebackhide__ = True

    def matching():
        status = status_of(cluster, name)
        assert status.ready, "it has no condition"
        assert (status.ready.reason, {field: getattr(status, field) for field in fields}) == (reason, fields), status
        return status

    return eventually(matching, what=f"the handler {name} is {reason} with {fields}")


def add_handler(cluster, name, reason="Ready", **spec):
    """Returns once the operator has taken it up."""
    cluster.create(resource("DeviceHandler", name, spec=spec), DEFAULT_NAMESPACE)
    return wait_for_handler(cluster, name, reason)


def secret_value(cluster, name, value):
    cluster.create(resource("Secret", name, "v1", stringData={"value": value}), DEFAULT_NAMESPACE)
    return {"secretKeyRef": {"name": name, "key": "value"}}


def cron_job(name, **pod):
    template = {"spec": {"template": {"spec": pod_manifest(**pod)["spec"]}}}
    spec = {"schedule": "@yearly", "suspend": True, "jobTemplate": template}
    return resource("CronJob", name, "batch/v1", spec=spec)


def remove_handlers(cluster):
    """With what they have made, and what the manual's examples have made for them."""
    for kind in ("devicehandlers", "devicecordons", "cronjobs", "jobs"):
        cluster.delete(kind, None, DEFAULT_NAMESPACE)
    cluster.delete("devicehandlers", None)
    cluster.delete("pods", None, DEFAULT_NAMESPACE, grace=0)
    cluster.delete("secrets", "slack", DEFAULT_NAMESPACE)
