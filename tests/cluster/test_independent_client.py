"""devledger's client and models agree with the `kubernetes` package, which shares no code with them."""

from typing import NamedTuple

import kubernetes
import pytest

from devledger.api import archive, names
from devledger.api.cordon import DeviceCordon
from devledger.api.handler import DeviceHandler
from devledger.api.kinds import DeviceBinding, DeviceHistory, DeviceInventory, DeviceProfile
from devledger.cluster import kinds
from devledger.cluster.client import connect
from devledger.sandbox.errors import RefusedError
from tests.support.cluster import resource, sim_resource

NAME = "independent"
TIME = "2026-01-02T03:04:05Z"
WORDS = 'für "später" 🔧'


class Example(NamedTuple):
    kind: kinds.Kind
    model: type
    content: dict
    """Everything but the metadata. No value is a default, so the model must give all of it back."""
    namespaced: bool = False
    status_subresource: bool = True


EXAMPLES = [
    Example(
        kinds.INVENTORIES,
        DeviceInventory,
        {"spec": {"resources": [sim_resource()]}, "status": {"observedGeneration": 1, "profiles": ["cards"]}},
    ),
    Example(
        kinds.PROFILES,
        DeviceProfile,
        {"spec": {"nodeSelector": {"rack": "a"}, "resources": [sim_resource()]}, "status": {"observedGeneration": 1}},
    ),
    Example(
        kinds.BINDINGS,
        DeviceBinding,
        {
            "spec": {"podName": NAME, "podUID": "7", "nodeName": "lab-1"},
            "status": {"phase": "Degraded", "message": WORDS, "deviceIDs": "SIM-0", "boundAt": TIME, "omitted": 2},
        },
        namespaced=True,
        status_subresource=False,
    ),
    Example(
        kinds.HISTORIES,
        DeviceHistory,
        {"sequence": 2**53 + 1, "copiedLabels": ["team"], "completeSince": TIME},
        status_subresource=False,
    ),
    Example(
        kinds.CORDONS,
        DeviceCordon,
        {
            "spec": {"node": "lab-1", "device": "SIM-0", "reason": WORDS, "drain": True},
            "status": {
                "phase": "Draining",
                "since": TIME,
                "holders": [{"namespace": "team", "pod": "train", "podUID": "7", "state": "Evicted"}],
            },
        },
    ),
    Example(
        kinds.HANDLERS,
        DeviceHandler,
        {
            "spec": {"for": "5m", "webhook": {"url": "https://hooks.test/devices", "format": "Slack"}},
            "status": {"delivered": 3, "lastError": WORDS, "lastDroppedTime": TIME},
        },
        namespaced=True,
    ),
]
for_every_kind = pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.kind.kind)


@pytest.fixture
def package(bare_cluster, tmp_path):
    """The package's dynamic client, which reads the kubeconfig and discovers the kinds by itself."""
    configuration = kubernetes.client.Configuration()
    kubernetes.config.load_kube_config(str(bare_cluster.sandbox.kubeconfig), client_configuration=configuration)
    configuration.proxy = None
    with kubernetes.client.ApiClient(configuration) as client:
        yield kubernetes.dynamic.DynamicClient(client, cache_file=str(tmp_path / "discovery.json"))


@pytest.fixture
def namespace(bare_cluster, example):
    """Where the example goes. It is deleted afterwards."""
    yield bare_cluster.namespace if example.namespaced else None
    bare_cluster.delete(example.kind.plural, NAME)


def content_of(obj):
    return {key: value for key, value in obj.items() if key not in ("apiVersion", "kind", "metadata")}


def test_there_is_an_example_of_every_crd(bare_cluster):
    crds = bare_cluster.list("customresourcedefinitions")
    installed = {crd["spec"]["names"]["kind"] for crd in crds if crd["spec"]["group"] == names.GROUP}
    assert {example.kind.kind for example in EXAMPLES} == installed


@for_every_kind
async def test_devledger_reads_what_the_package_writes(bare_cluster, package, example, namespace):
    served = package.resources.get(api_version=names.API_VERSION, kind=example.kind.kind)
    written = served.create(resource(example.kind.kind, NAME, **example.content), namespace=namespace).to_dict()
    if example.status_subresource:
        with_status = written | {"status": example.content["status"]}
        written = served.status.replace(with_status, namespace=namespace).to_dict()

    async with connect(bare_cluster.sandbox.kubeconfig) as client:
        read = await client.get(example.kind, NAME, namespace)
        listed = [obj async for obj in client.items(example.kind, namespace, f"metadata.name={NAME}")]

    assert [read] == listed == [written]
    parsed = example.model.model_validate(read)
    assert parsed.metadata.uid == written["metadata"]["uid"]
    assert content_of(parsed.to_json()) == example.content


@for_every_kind
async def test_the_package_reads_what_devledger_writes(bare_cluster, package, example, namespace):
    body = example.model.model_validate({"metadata": {"name": NAME}, **example.content}).to_json()
    async with connect(bare_cluster.sandbox.kubeconfig) as client:
        written = await client.create(example.kind, body, namespace)
        if example.status_subresource:
            status = {"status": body["status"]}
            written = await client.patch(example.kind, NAME, status, namespace, subresource="status")

    served = package.resources.get(api_version=names.API_VERSION, kind=example.kind.kind)
    read = served.get(name=NAME, namespace=namespace).to_dict()

    assert read == written
    assert content_of(read) == example.content


def test_every_kind_agrees_with_the_servers_discovery(package):
    declared = [value for value in vars(kinds).values() if isinstance(value, kinds.Kind)]
    unserved = []
    for kind in declared:
        matches = package.resources.search(api_version=kind.api_version, kind=kind.kind)
        if not matches:
            unserved.append(kind)
            continue
        (served,) = [match for match in matches if match.group_version == kind.api_version]
        namespace = "team" if served.namespaced else None
        assert kind.plural == served.name
        assert kind.path(namespace, "name") == served.path("name", namespace)
    # The archive is not installed here, and this version of Kubernetes has taint rules only in its alpha API.
    unexpected = [kind for kind in unserved if kind.api_version != archive.API_VERSION]
    assert unexpected == [kinds.TAINT_RULES]


def test_the_sandboxs_client_applies_any_text_and_watches_it(bare_cluster):
    body = resource("ConfigMap", NAME, "v1", data={"note": WORDS})
    applied = bare_cluster.apply(body)
    events = bare_cluster.api.watch("cm", bare_cluster.namespace, fields=f"metadata.name={NAME}")
    assert next(events) == {"type": "ADDED", "object": applied}
    assert applied["data"] == {"note": WORDS}
    events.close()


def test_the_sandboxs_client_gives_the_servers_own_words_and_ignores_proxies(bare_cluster, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", bare_cluster.sandbox.server)  # It would refuse to act as one.
    for variable in ("NO_PROXY", "no_proxy", "https_proxy"):
        monkeypatch.delenv(variable, raising=False)
    api = bare_cluster.api_as(bare_cluster.api.token)
    with pytest.raises(RefusedError, match=r'\Anamespaces "default" already exists\Z') as refusal:
        api.create(resource("Namespace", "default", "v1"))
    assert refusal.value.status == 409
