"""What a test does with a sandbox. One `Cluster` serves one test, in a namespace of its own."""

import secrets

from devledger.api import names
from devledger.api.kinds import DeviceBinding, DeviceInventory
from devledger.sandbox.nodes import CARDS
from tests.support import commands, plugins
from tests.support.pods import SIM_GPU, Pod, name_of, pod_manifest
from tests.support.waiting import TIMEOUT, eventually, until_passes


def sim_resource(name=SIM_GPU, *, path="/dev/sim[0-9]*", group=None, **fields):
    """A spec's resource that serves the simulated cards as SIM-0 to SIM-7. `group` and `fields` override."""
    cards = {"paths": [{"path": path}], "id": "SIM-{number}", "model": "Simulated A100"}
    return {"name": name, "env": "SIM_VISIBLE_DEVICES", "groups": [cards | (group or {})], **fields}


def resource(kind, name, api_version=names.API_VERSION, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


class Cluster:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.api = sandbox.api
        self.nodes = sandbox.nodes
        self.real = sandbox.state.isolated
        self.namespaces = []
        self.made = []
        self.plugins = []
        self.dra_drivers = []
        self.namespace = self.new_namespace()

    @property
    def node1(self):
        return self.nodes[0]

    @property
    def node2(self):
        return self.nodes[1]

    @property
    def operator(self):
        return self.sandbox.operators[0]

    def new_namespace(self, name=None):
        name = name or f"test-{secrets.token_hex(4)}"
        self.api.create(resource("Namespace", name, "v1"))
        # Sooner than waiting for the controller manager to make it.
        self.api.apply(resource("ServiceAccount", "default", "v1"), name)
        self.namespaces.append(name)
        return name

    # Objects, as plain JSON. The namespace is the test's unless one is given; `namespace=""` lists all.

    def _in(self, namespace):
        return self.namespace if namespace is None else namespace

    def _remember(self, made):
        if made["metadata"].get("namespace") not in self.namespaces and made["kind"] != "DeviceInventory":
            self.made.append(made)
        return made

    def create(self, body, namespace=None):
        return self._remember(self.api.create(body, self._in(namespace)))

    def apply(self, body, namespace=None, **options):
        metadata = body["metadata"]
        existed = self.get(body["kind"], metadata["name"], metadata.get("namespace", namespace))
        applied = self.api.apply(body, self._in(namespace), **options)
        return applied if existed else self._remember(applied)

    def get(self, kind, name, namespace=None):
        return self.api.get(kind, name_of(name), self._in(namespace))

    def list(self, kind, namespace=None, **selectors):
        return self.api.items(kind, self._in(namespace), **selectors)

    def patch(self, kind, name, body, namespace=None, **options):
        return self.api.patch(kind, name_of(name), body, self._in(namespace), **options)

    def delete(self, kind, name, namespace=None, **options):
        self.api.delete(kind, name_of(name), self._in(namespace), **options)

    def refuse(self, name, group, kind, operation, *, when):
        self.enforce(name, group, kind, operation, [{"expression": f"!({when})"}])

    def enforce(self, name, group, kind, operation, validations, **constraints):
        """Makes an admission policy and its binding, both of this name. They take a moment to come into force."""
        rule = {"apiGroups": [group], "apiVersions": ["*"], "operations": [operation], "resources": [kind]}
        policy = {"matchConstraints": {"resourceRules": [rule], **constraints}, "validations": validations}
        binding = {"policyName": name, "validationActions": ["Deny"]}
        version = "admissionregistration.k8s.io/v1"
        self.create(resource("ValidatingAdmissionPolicy", name, version, spec=policy))
        self.create(resource("ValidatingAdmissionPolicyBinding", name, version, spec=binding))

    def events(self, about, reason=None):
        """The Events about a pod, or about the inventory of a node."""
        if isinstance(about, Pod):
            fields = f"involvedObject.uid={about.uid}"
        else:
            fields = f"involvedObject.kind=DeviceInventory,involvedObject.name={name_of(about)}"
        return self.api.items("events", fields=fields + (f",reason={reason}" if reason else ""))

    # Pods and bindings

    def run_pod(self, name=None, *, namespace=None, **manifest):
        """Creates a pod and returns at once. The arguments are those of `pod_manifest`."""
        return Pod(self.sandbox, self.create(pod_manifest(name, **manifest), namespace))

    def run_job(self, name, *, job=None, **manifest):
        pod = pod_manifest(**manifest)
        del pod["metadata"]["generateName"]
        template = {"metadata": pod["metadata"], "spec": pod["spec"]}
        return self.create(resource("Job", name, "batch/v1", spec={"template": template, **(job or {})}))

    def pods(self, labels=""):
        return [Pod(self.sandbox, each) for each in self.list("pods", labels=labels)]

    def binding(self, pod):
        """The pod's binding, or None. That of an earlier pod of the same name does not count."""
        found = self.get("devicebindings", pod.name, pod.namespace)
        return DeviceBinding.model_validate(found) if found and found["spec"]["podUID"] == pod.uid else None

    def bindings(self, **selectors):
        return [DeviceBinding.model_validate(each) for each in self.list("devicebindings", **selectors)]

    def wait_for_binding(self, pod, *, timeout=TIMEOUT, **status):
        """The binding, once these fields of its status are so: `phase="Bound"`, `reason=...`, `device_ids=...`."""
        __tracebackhide__ = True

        def matching():
            binding = self.binding(pod)
            assert binding, f"no binding; the pod's status is {pod.status}"
            assert {field: getattr(binding.status, field) for field in status} == status, binding.status.to_json()
            return binding

        return eventually(matching, timeout, f"the binding of {pod} has {status}")

    # Nodes and inventories

    def inventory(self, node):
        found = eventually(lambda: self.get("deviceinventories", node), what=f"{name_of(node)} has an inventory")
        return DeviceInventory.model_validate(found | {"spec": {}})  # The spec may be wrong on purpose.

    def wait_for_inventory(self, node, check, timeout=TIMEOUT):
        """The inventory, once `check(inventory.status)` is true."""
        __tracebackhide__ = True

        def matching():
            inventory = self.inventory(node)
            assert check(inventory.status), inventory.status.to_json()
            return inventory

        return eventually(matching, timeout, f"the inventory of {name_of(node)} passes the check")

    def wait_for_condition(self, node, kind="Ready", status="True", reason=None, timeout=TIMEOUT):
        """The inventory's condition, once it is so and speaks of the present spec."""
        __tracebackhide__ = True

        def matching():
            inventory = self.inventory(node)
            condition = inventory.status.condition(kind)
            assert condition, f"there is no condition {kind}"
            assert (condition.status, condition.reason) == (status, reason or condition.reason), condition
            assert condition.observed_generation == inventory.metadata.generation, condition
            return condition

        return eventually(matching, timeout, f"{name_of(node)} has {kind}={status} {reason or ''}")

    def allocatable(self, node, name=SIM_GPU):
        return int(self.get("nodes", node)["status"]["allocatable"].get(name, "0").replace("k", "000"))

    def wait_for_allocatable(self, node, count, name=SIM_GPU, timeout=TIMEOUT):
        __tracebackhide__ = True

        def matches():
            assert (found := self.allocatable(node, name)) == count, found

        until_passes(matches, timeout, f"{name_of(node)} offers {count} of {name}")

    def set_spec(self, node, spec, *, allocatable=None, wait=True):
        """Replaces the inventory's spec, then waits until the agent has read it and the node offers `allocatable`."""
        __tracebackhide__ = True
        self.inventory(node)
        patched = self.patch("deviceinventories", node, [{"op": "add", "path": "/spec", "value": spec}], how="json")
        if wait:
            generation = patched["metadata"]["generation"]
            self.wait_for_inventory(node, lambda status: status.observed_generation == generation)
        for name, count in (allocatable or {}).items():
            self.wait_for_allocatable(node, count, name)

    def serve_cards(self, *nodes, offered=None, spec=None, **fields):
        """Serves `sim_resource(**fields)` on these nodes, by default all, and waits until they offer it."""
        __tracebackhide__ = True
        served = sim_resource(**fields)
        for node in nodes or self.nodes:
            self.set_spec(node, {"resources": [served], **(spec or {})}, wait=False)
        count = CARDS * served["groups"][0].get("count", 1) if offered is None else offered
        for node in nodes or self.nodes:
            self.wait_for_allocatable(node, count, served["name"])
            self.wait_for_condition(node)

    # Other programs on a node

    def device_plugin(self, node, name, **settings):
        """Starts another vendor's device plugin, and waits until the node offers its devices."""
        plugin = plugins.DevicePlugin(node, name, **settings)
        self.plugins.append((node, plugin))
        self.wait_for_allocatable(node, plugin.healthy_count, name)
        return plugin

    def dra_driver(self, node, **settings):
        driver = plugins.DraDriver(self, node, **settings)
        self.dra_drivers.append(driver)
        return driver

    def list_pod_resources(self, node):
        """Calls the kubelet's List from another program: {(namespace, pod): {container: {resource: [ID]}}}."""
        return plugins.list_pod_resources(node, self.sandbox.state.options.kubelet_root)

    # Command lines and identities

    def kubectl(self, *arguments, stdin=None, check=True):
        """Runs kubectl in the test's namespace, and returns the CompletedProcess."""
        done = self.sandbox.kubectl(f"--namespace={self.namespace}", *arguments, stdin=stdin)
        assert not (check and done.returncode), done.stderr + done.stdout
        return done

    def devledger(self, *arguments, stdin="", check=True, env=None):
        """Runs the command line against this cluster, and returns the CompletedProcess."""
        done = commands.run(*arguments, stdin=stdin, env=self.sandbox.environment() | (env or {}))
        assert not (check and done.returncode), done.stderr + done.stdout
        return done

    def token(self, role=None, namespace=None):
        """The token of a new ServiceAccount that has this ClusterRole in one namespace only."""
        namespace, name = self._in(namespace), f"user-{secrets.token_hex(3)}"
        self.create(resource("ServiceAccount", name, "v1"), namespace)
        if role:
            group = "rbac.authorization.k8s.io"
            subjects = [{"kind": "ServiceAccount", "name": name, "namespace": namespace}]
            reference = {"apiGroup": group, "kind": "ClusterRole", "name": role}
            self.create(resource("RoleBinding", name, f"{group}/v1", subjects=subjects, roleRef=reference), namespace)
        return self.api.issue_token(namespace, name)

    def agent_token(self, node):
        return self.api.issue_token(names.DEFAULT_NAMESPACE, "devledger-agent", name_of(node))

    def api_as(self, token):
        return self.sandbox.api_as(token)

    def kubeconfig(self, token):
        return self.sandbox.write_kubeconfig(self.sandbox.folder / "kubeconfigs" / secrets.token_hex(4), token)
