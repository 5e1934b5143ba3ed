"""Pods for tests: their manifests, and what their containers saw."""

from devledger.sandbox.image import IMAGE
from devledger.sandbox.inside import reporting_command
from devledger.sandbox.nodes import CARDS
from tests.support.waiting import TIMEOUT, eventually, until_passes

SIM_GPU = "example.com/sim-gpu"
FOREVER = "sleep inf"


def container(name="main", resources=None, command=FOREVER, claims=(), **fields):
    """A container that logs its variables and device files, then runs the shell command."""
    limits = {resource: str(count) for resource, count in (resources or {}).items()}
    return {
        "name": name,
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": reporting_command(command),
        "resources": {"limits": limits, "claims": [{"name": claim} for claim in claims]},
        **fields,
    }


def pod_manifest(
    name=None,
    *,
    resources=None,
    command=FOREVER,
    on=None,
    node_name=None,
    annotations=None,
    labels=None,
    containers=None,
    init=(),
    claims=None,
    spec=None,
):
    """`on` selects a node through the scheduler, and `node_name` bypasses the scheduler.

    `claims` maps a name to {"resourceClaimName": ...} or {"resourceClaimTemplateName": ...}.
    """
    claims = claims or {}
    metadata = {"name": name} if name else {"generateName": "pod-"}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata | {"annotations": annotations or {}, "labels": labels or {}},
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "hostNetwork": True,  # The sandbox's own network. One for each pod would slow every start and end.
            "terminationGracePeriodSeconds": 2,
            "initContainers": list(init),
            "containers": containers or [container("main", resources, command, claims)],
            "resourceClaims": [{"name": claim, **source} for claim, source in claims.items()],
            **({"nodeSelector": {"kubernetes.io/hostname": name_of(on)}} if on else {}),
            **({"nodeName": name_of(node_name)} if node_name else {}),
            **(spec or {}),
        },
    }


def name_of(thing):
    return getattr(thing, "name", thing)


class Pod:
    def __init__(self, sandbox, manifest):
        self.name = manifest["metadata"]["name"]
        self.namespace = manifest["metadata"]["namespace"]
        self.uid = manifest["metadata"]["uid"]
        self.created = manifest
        self._sandbox = sandbox
        self._node_name = manifest["spec"].get("nodeName")
        self._seen = {}

    def __repr__(self):
        return f"Pod({self.name})"

    def get(self):
        """The pod as it is now, or None once it is gone."""
        found = self._sandbox.api.get("pods", self.name, self.namespace)
        if found is None or found["metadata"]["uid"] != self.uid:
            return None
        self._node_name = found["spec"].get("nodeName")
        return found

    @property
    def status(self):
        return (self.get() or {}).get("status", {})

    @property
    def phase(self):
        return self.status.get("phase")

    @property
    def node(self):
        """Its node, once it has one."""
        eventually(lambda: self._node_name or (self.get() and self._node_name), what=f"{self} is scheduled")
        return self._sandbox.node(self._node_name)

    def wait_for(self, *phases, timeout=TIMEOUT):
        __tracebackhide__ = True

        def is_in_phase():
            status = self.status
            assert status.get("phase") in phases, status

        until_passes(is_in_phase, timeout, f"{self} is {' or '.join(phases)}")
        return self

    def _container(self, name):
        return name or self.created["spec"]["containers"][0]["name"]

    def log(self, container=None):
        return self.node.container_log(self.created, self._container(container))

    def has_started(self, container=None):
        scheduled = self._node_name or (self.get() and self._node_name)
        return bool(scheduled) and self.node.inside(self.created, self._container(container)) is not None

    def inside(self, container=None, timeout=TIMEOUT):
        """What the container saw when it started. It is remembered, since the log goes with the pod."""
        __tracebackhide__ = True
        name = self._container(container)

        def report():
            inside = self.node.inside(self.created, name)
            assert inside, self.status
            return inside

        if name not in self._seen:
            self._seen[name] = eventually(report, timeout, f"container {name} of {self} has started")
        return self._seen[name]

    def env(self, variable, container=None):
        return self.inside(container).env.get(variable)

    def devices(self, container=None):
        """`major:minor` by path in the container."""
        return self.inside(container).devices

    def cards(self, container=None):
        """The simulated cards that it can open, as `SIM-3`, told by device number alone."""
        numbers = self.devices(container).values()
        return [f"SIM-{index}" for index in range(CARDS) if set(self.node.card_numbers(index)) & set(numbers)]

    def delete(self, *, grace=None, wait=True):
        self._sandbox.api.delete("pods", self.name, self.namespace, grace=grace)
        if wait:
            eventually(lambda: self.get() is None, what=f"{self} is gone")
