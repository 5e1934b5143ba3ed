"""Installs devledger from its shipped manifests, with supervised processes in place of the workloads."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from devledger.api import archive, bundled, names
from devledger.api.model import Json, lease_time
from devledger.sandbox import control
from devledger.sandbox.api import Api, RefusedError
from devledger.sandbox.control import CLUSTER_NAMESPACES, Launch
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.image import IMAGE
from devledger.sandbox.nodes import CDI_DIR, DEVICE_PLUGIN_DIR, STATE_DIR, Node
from devledger.sandbox.options import CLUSTER_ADDRESS, State
from devledger.sandbox.processes import Component

_WORKLOADS = ("Deployment", "DaemonSet", "PersistentVolumeClaim")
_RELAYS = {names.WEBHOOK_SERVICE: "webhook", archive.NAME: "archive-service"}
"""For each Service, the port of the relay that stands in for it."""
_FIRST = ("CustomResourceDefinition", "Namespace")
_DEVLEDGER = (sys.executable, "-m", "devledger")


def _documents(text: str) -> list[Json]:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return [document for document in yaml.load_all(text, loader) if document]


def _kustomize(state: State, base: Path) -> list[Json]:
    command = [state.programs[0] / "kubectl", "kustomize", f"--kubeconfig={state.folder / 'kubeconfig'}", base]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise SandboxError(f"cannot render {base}: {done.stderr.strip()}; `make generate` writes it")
    return [each for each in _documents(done.stdout) if each["kind"] not in _WORKLOADS]


def render_archive(state: State) -> list[Json]:
    return _kustomize(state, bundled.folder("manifests") / "archive")


def render(state: State, checkout: Path | None = None) -> list[Json]:
    """What the manifests and CRDs hold but for the workloads, in an order in which it can be applied."""
    root = checkout or bundled.folder("manifests").parent
    base = root / "manifests" / ("pins" if state.options.pins else "")
    files = sorted(root.glob("crds/*.yaml"))
    # The manifests hold a copy of the CRDs; crds/ comes last, so that it wins.
    found = [*_kustomize(state, base), *(each for file in files for each in _documents(file.read_text()))]
    objects = {
        (each["kind"], each["metadata"].get("namespace"), each["metadata"]["name"]): each
        for each in found
        if each["kind"] != "Kustomization"
    }
    return sorted(objects.values(), key=lambda each: each["kind"] not in _FIRST)


def _endpoint_slice(service: Json, port: int) -> Json:
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {
            "name": f"{service['metadata']['name']}-sandbox",
            "namespace": names.DEFAULT_NAMESPACE,
            "labels": {"kubernetes.io/service-name": service["metadata"]["name"]},
        },
        "addressType": "IPv4",
        "endpoints": [{"addresses": [CLUSTER_ADDRESS], "conditions": {"ready": True}}],
        "ports": [{"name": each.get("name", ""), "port": port} for each in service["spec"]["ports"]],
    }


def _routed(state: State, each: Json) -> list[Json]:
    """The object, changed or joined by what leads the API server to the supervisor's relay."""
    if each["kind"] == "Service" and (relay := _RELAYS.get(each["metadata"]["name"])):
        if state.isolated:
            return [each, _endpoint_slice(each, state.ports[relay])]
        # With no network namespace there is only the loopback address, which an EndpointSlice may not hold.
        return [each | {"spec": {"type": "ExternalName", "externalName": "127.0.0.1"}}]
    if each["kind"] == "MutatingWebhookConfiguration" and not state.isolated:
        for webhook in each["webhooks"]:
            webhook["clientConfig"]["service"]["port"] = state.ports["webhook"]
    if each["kind"] == "APIService" and not state.isolated:
        each["spec"]["service"]["port"] = state.ports["archive-service"]
    return [each]


def apply_manifests(state: State, api: Api, objects: list[Json]) -> None:
    for each in objects:
        for routed in _routed(state, each):
            api.apply(routed)
    for each in objects:
        if each["kind"] == "CustomResourceDefinition":
            api.path(each["spec"]["names"]["plural"])


def relay_services(state: State) -> None:
    webhooks = [f"{name}-webhook" for name in state.options.operator_names]
    for relay, backends in (("webhook", webhooks), ("archive-service", ["archive-api"])):
        listen = (CLUSTER_ADDRESS if state.isolated else "127.0.0.1", state.ports[relay])
        targets = [("127.0.0.1", state.ports[name]) for name in backends]
        control.call(state.folder, "relay", listen=listen, targets=targets, inward=False)


def probe_archive(api: Api) -> None:
    """Makes the API server look at the archive now. In a cluster, a change of its pod's readiness does that."""
    api.patch("apiservices", archive.API_SERVICE, {"metadata": {"annotations": {"sandbox/probed": lease_time()}}})


def archive_answers(api: Api) -> bool:
    probe_archive(api)
    try:
        return bool(api.text(f"/apis/{archive.API_VERSION}")) and api.offers(archive.GROUP)
    except RefusedError:
        return False


def webhook_answers(api: Api) -> bool:
    pod = {
        "metadata": {"generateName": "trial-", "annotations": {names.AVOID_ANNOTATION: "none"}},
        "spec": {"containers": [{"name": "main", "image": IMAGE}]},
    }
    try:
        api.request("POST", "/api/v1/namespaces/default/pods?dryRun=All", pod)
    except RefusedError as error:
        return error.status < 500
    return True


def _variables(component: Component, **settings: str) -> dict[str, str]:
    """The sandbox's settings are variables, so that any flag of the caller's wins."""
    settings |= {"kubeconfig": str(component.kubeconfig), "listen": component.url.removeprefix("http://")}
    return {f"DEVLEDGER_{name.upper()}": value for name, value in settings.items()}


def start_operator(state: State, api: Api, operator: Component) -> None:
    options = state.options
    operator.write_kubeconfig(token=api.issue_token(names.DEFAULT_NAMESPACE, "devledger-operator"))
    scratch = state.folder / operator.name
    scratch.mkdir(exist_ok=True)
    webhook = f"127.0.0.1:{state.ports[f'{operator.name}-webhook']}"
    env = _variables(operator, identity=operator.name, pins=str(options.pins).lower(), webhook_listen=webhook)
    launch = Launch(
        command=[*_DEVLEDGER, "operator", *options.operator_flags],
        env=env | {"TMPDIR": str(scratch)} | options.operator_env,
        within=CLUSTER_NAMESPACES if state.isolated else None,
        host_network=True,
    )
    operator.launch(launch)


def start_archive(state: State, api: Api, process: Component, flags: Sequence[str]) -> None:
    process.write_kubeconfig(token=api.issue_token(names.DEFAULT_NAMESPACE, archive.NAME))
    scratch = state.folder / process.name
    scratch.mkdir(exist_ok=True)
    database = f"sqlite:///{scratch / 'archive.db'}"
    env = _variables(process, api_listen=f"127.0.0.1:{state.ports['archive-api']}", database_url=database)
    process.launch(Launch(command=[*_DEVLEDGER, "archive", *flags], env=env | {"TMPDIR": str(scratch)}))


def renew_agent_token(api: Api, node: Node) -> None:
    node.agent.write_kubeconfig(token=api.issue_token(names.DEFAULT_NAMESPACE, "devledger-agent", node.name))


def start_agent(state: State, api: Api, node: Node) -> None:
    options = state.options
    renew_agent_token(api, node)
    env = _variables(
        node.agent,
        node_name=node.name,
        host_root="/" if node.real else str(node.path("/")),
        device_plugin_dir=node.inner_path(DEVICE_PLUGIN_DIR),
        kubelet_root=node.inner_path(options.kubelet_root),
        cdi_dir=node.inner_path(CDI_DIR),
        state_dir=node.inner_path(STATE_DIR),
    )
    command = [*_DEVLEDGER, "agent", *options.agent_flags]
    node.agent.launch(node.launch(command, env | options.agent_env, host_network=True))
