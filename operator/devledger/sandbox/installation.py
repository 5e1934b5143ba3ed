"""Installs devledger from its shipped manifests, with supervised processes in place of the workloads.

The CRDs, roles and admission policies are the real ones, and each process has its own ServiceAccount's token. Since the
operator and the archive are no pods here, their Services are pointed at TCP relays that the supervisor runs.
"""

import subprocess
import sys
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import yaml

from devledger.api import archive, bundled, names
from devledger.api.model import Json, format_lease_time_now
from devledger.sandbox import control
from devledger.sandbox.api import Api, RefusedError
from devledger.sandbox.control import Launch
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.image import IMAGE
from devledger.sandbox.nodes import CDI_DIR, DEVICE_PLUGIN_DIR, STATE_DIR, Node
from devledger.sandbox.options import CLUSTER_ADDRESS, State
from devledger.sandbox.processes import Component

_WORKLOAD_KINDS = ("Deployment", "DaemonSet", "PersistentVolumeClaim")
_RELAY_BY_SERVICE = {names.WEBHOOK_SERVICE: "webhook", archive.NAME: "archive-service"}
"""For each Service, the key in `State.ports` of the relay that stands in for it."""
_ARCHIVE_OBJECT_NAMES = (archive.NAME, "devledger-hold-reader")
_KINDS_APPLIED_FIRST = ("CustomResourceDefinition", "Namespace")
_DEVLEDGER = (sys.executable, "-m", "devledger")


def _parse_documents(text: str) -> list[Json]:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # The C loader is much faster, but may be missing.
    return [document for document in yaml.load_all(text, loader) if document]


def _kustomize(state: State, base: Path) -> list[Json]:
    """Renders a kustomization, and leaves its workloads out."""
    command = [state.programs[0] / "kubectl", "kustomize", f"--kubeconfig={state.folder / 'kubeconfig'}", base]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        raise SandboxError(f"cannot render {base}: {result.stderr.strip()}; `make generate` writes it")
    return [obj for obj in _parse_documents(result.stdout) if obj["kind"] not in _WORKLOAD_KINDS]


def render_archive(state: State) -> list[Json]:
    return _kustomize(state, bundled.find_bundled_folder("manifests") / "archive")


def render(state: State, checkout: Path | None = None) -> list[Json]:
    """Returns the CRDs and manifests in an order in which they can be applied.

    The workloads are left out, and so is the archive, which a sandbox may do without or start later.
    """
    root = checkout or bundled.find_bundled_folder("manifests").parent
    base = root / "manifests"
    if state.options.pins:
        base /= "pins"
    documents = _kustomize(state, base)
    # The manifests hold a copy of the CRDs. crds/ is read last, so that it wins.
    for file in sorted(root.glob("crds/*.yaml")):
        documents += _parse_documents(file.read_text())
    objects = {}
    for obj in documents:
        if obj["kind"] != "Kustomization" and obj["metadata"]["name"] not in _ARCHIVE_OBJECT_NAMES:
            metadata = obj["metadata"]
            objects[obj["kind"], metadata.get("namespace"), metadata["name"]] = obj
    return sorted(objects.values(), key=lambda obj: obj["kind"] not in _KINDS_APPLIED_FIRST)


def _build_endpoint_slice(service: Json, port: int) -> Json:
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
        "ports": [{"name": service_port.get("name", ""), "port": port} for service_port in service["spec"]["ports"]],
    }


def _route_to_relay(state: State, obj: Json) -> list[Json]:
    """Returns what to apply for an object, so that the API server's calls to a Service reach its relay."""
    relay = _RELAY_BY_SERVICE.get(obj["metadata"]["name"])
    if obj["kind"] == "Service" and relay:
        if state.isolated:
            return [obj, _build_endpoint_slice(obj, state.ports[relay])]
        # With no network namespace there is only the loopback address, which an EndpointSlice may not hold.
        return [obj | {"spec": {"type": "ExternalName", "externalName": "127.0.0.1"}}]
    # An ExternalName Service maps no ports, so whatever refers to one must name the relay's own port.
    if obj["kind"] == "MutatingWebhookConfiguration" and not state.isolated:
        for webhook in obj["webhooks"]:
            webhook["clientConfig"]["service"]["port"] = state.ports["webhook"]
    return [obj]


def apply_manifests(state: State, api: Api, objects: list[Json]) -> None:
    for obj in objects:
        for routed in _route_to_relay(state, obj):
            api.apply(routed)
    for obj in objects:
        if obj["kind"] == "CustomResourceDefinition":
            api.path(obj["spec"]["names"]["plural"])  # This waits until the new kind is served.


def relay_services(state: State) -> None:
    """Starts the relays that stand in for the Services of the webhook and the archive."""
    webhooks = [f"{name}-webhook" for name in state.options.operator_names]
    for relay, backends in (("webhook", webhooks), ("archive-service", ["archive-api"])):
        listen = (CLUSTER_ADDRESS if state.isolated else "127.0.0.1", state.ports[relay])
        targets = [("127.0.0.1", state.ports[name]) for name in backends]
        control.call(state.folder, "relay", listen=listen, targets=targets, inward=False)


def probe_archive(api: Api) -> None:
    """Makes the API server look at the archive now. In a cluster, a change of its pod's readiness does that."""
    api.patch(
        "apiservices", archive.API_SERVICE, {"metadata": {"annotations": {"sandbox/probed": format_lease_time_now()}}}
    )


def archive_answers(api: Api) -> bool:
    try:
        probe_archive(api)
        return bool(api.text(f"/apis/{archive.API_VERSION}")) and api.offers(archive.GROUP)
    except RefusedError:
        return False


def webhook_answers(api: Api) -> bool:
    """Tells whether the API server can call the webhook, by a dry run of a pinned pod."""
    pod = {
        "metadata": {"generateName": "trial-", "annotations": {names.AVOID_ANNOTATION: "none"}},
        "spec": {"containers": [{"name": "main", "image": IMAGE}]},
    }
    try:
        api.request("POST", "/api/v1/namespaces/default/pods?dryRun=All", pod)
    except RefusedError as error:
        return error.status < HTTPStatus.INTERNAL_SERVER_ERROR  # A webhook that denies the pod has answered too.
    return True


def _build_environment(component: Component, **settings: str) -> dict[str, str]:
    """Turns settings into variables. Flags override variables, so any flag that the caller adds wins."""
    settings |= {"kubeconfig": str(component.kubeconfig), "listen": component.url.removeprefix("http://")}
    return {f"DEVLEDGER_{name.upper()}": value for name, value in settings.items()}


def start_operator(state: State, api: Api, operator: Component) -> None:
    options = state.options
    operator.write_kubeconfig(token=api.issue_token(names.DEFAULT_NAMESPACE, "devledger-operator"))
    scratch = state.folder / operator.name
    scratch.mkdir(exist_ok=True)
    webhook = f"127.0.0.1:{state.ports[f'{operator.name}-webhook']}"
    env = _build_environment(
        operator, identity=operator.name, pins=str(options.pins).lower(), webhook_listen=webhook, blocker_image=IMAGE
    )
    launch = Launch(
        command=[*_DEVLEDGER, "operator", *options.operator_flags],
        env=env | {"TMPDIR": str(scratch)} | options.operator_env,
        within=state.namespace_holder,
        host_network=True,
    )
    operator.launch(launch)


def start_archive(state: State, api: Api, process: Component, flags: Sequence[str]) -> None:
    process.write_kubeconfig(token=api.issue_token(names.DEFAULT_NAMESPACE, archive.NAME))
    scratch = state.folder / process.name
    scratch.mkdir(exist_ok=True)
    database = f"sqlite:///{scratch / 'archive.db'}"
    env = _build_environment(process, api_listen=f"127.0.0.1:{state.ports['archive-api']}", database_url=database)
    if not state.isolated:  # Its ExternalName Service maps no ports.
        env["DEVLEDGER_SERVICE_PORT"] = str(state.ports["archive-service"])
    process.launch(Launch(command=[*_DEVLEDGER, "archive", *flags], env=env | {"TMPDIR": str(scratch)}))


def renew_agent_token(api: Api, node: Node) -> None:
    node.agent.write_kubeconfig(token=api.issue_token(names.DEFAULT_NAMESPACE, "devledger-agent", node.name))


def start_agent(state: State, api: Api, node: Node) -> None:
    options = state.options
    renew_agent_token(api, node)
    env = _build_environment(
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
