"""A namespace's export and the archive's answers to its tenant have no text that belongs to another namespace.

Every text of the other namespace, and of what only administrators may read, contains the word in `FOREIGN`.
"""

import asyncio
import json
import re
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from devledger.api import archive
from devledger.api.device_errors import DeviceError
from devledger.api.kinds import CordonEvent
from devledger.api.status import CordonNote, Device, HeldDevice, ResourceStatus
from devledger.cluster import kinds
from devledger.controller.bindings.plan import build_binding
from devledger.queries.census import Scope
from devledger.web import export
from devledger.web.main import build_cluster_page, build_file_page
from tests.support.memory_client import MemoryClient
from tests.unit.archive.store.builders import at, change, history, hold, inventory
from tests.unit.archive.world import ArchiveWorld, InlineExecutor

OWN = "vision"
FOREIGN = "foreign"
GPU = "example.com/gpu"
CARDS = ("GPU-0", "GPU-1")
TENANT_KINDS = (kinds.HOLDS, kinds.USAGES, kinds.SUSPECTS, kinds.ARCHIVE_GAPS, kinds.FREE_DEVICES, kinds.CAPACITIES)

POD_STATES = ("running", "succeeded", "failed", "unknown device", "cut list")
PODS = st.lists(
    st.tuples(st.sampled_from([OWN, FOREIGN]), st.sampled_from(CARDS), st.sampled_from(POD_STATES)), max_size=6
)
EVERY_POD = [(namespace, CARDS[0], state) for namespace in (OWN, FOREIGN) for state in POD_STATES]
READY_REASONS = st.sampled_from(["Ready", "AgentSilent"])


def build_hold(number, namespace, card, state):
    fields = {
        "namespace": namespace,
        "container": f"{namespace}-container",
        "owner": f"Job/{namespace}-job-{number}",
        "labels": {f"{namespace}-key": f"{namespace}-value", "team": f"{namespace}-team"},
    }
    if state == "failed":
        fields |= {"outcome": f"Failed: {namespace}-error, exit code 3", "exit_code": 3}
        error = DeviceError(device=card, code="Xid 79", cause="Hardware", time=at(number + 5), message=namespace)
        fields["errors"] = [error]
    if state == "unknown device":
        fields["devices"] = [HeldDevice(id="opaque", kubelet_id="opaque", unknown=True)]
    if state == "cut list":
        fields["omitted"] = 3
    end = number + 5 if state in ("succeeded", "failed") else None
    return hold(f"{namespace}-pod-{number}", number, end, card, **fields)


def build_objects(pods, ready_reason):
    """Returns a node's history and inventory. The tenant always has a running and a failed pod on a cordoned card."""
    own_pods = [(OWN, CARDS[0], "running"), (OWN, CARDS[0], "failed")]
    holds = [build_hold(number, *pod) for number, pod in enumerate([*own_pods, *pods])]
    cordon = CordonNote(name=f"{FOREIGN}-cordon", reason=f"broke {FOREIGN}/pod", by=f"{FOREIGN}-admin")
    facts = {"resource": GPU, "source": "paths", "model": "A100", "replicas": 8}
    devices = [
        Device(id=CARDS[0], health="Unhealthy", message=f"{FOREIGN} Xid", cordoned=True, cordon=cordon, **facts),
        Device(id=CARDS[1], health="Healthy", **facts),
    ]
    changes = [change(1, 2, message=f"{FOREIGN} change", holders=[f"{FOREIGN}/pod"])]
    resources = [ResourceStatus(name=GPU, served_by="devledger", capacity=16)]
    ended = [assignment for assignment in holds if assignment.ended_at]
    of_cordon = {"time": at(3), "device": CARDS[0], "resource": GPU, "cordon_uid": FOREIGN, "reason": FOREIGN}
    log = [CordonEvent(type=kind, message=FOREIGN, **of_cordon) for kind in ("DeviceCordoned", "DeviceTested")]
    return (
        history(*ended, changes=changes, cordon_log=log, copied_labels=["team", f"{FOREIGN}-key"]),
        inventory(*holds, reason=ready_reason, devices=devices, resources=resources, changes=changes),
    )


class AdminClient(MemoryClient):
    """May read everything, and forwards the requests for the aggregated API to the archive if there is one."""

    identity = SimpleNamespace(endpoint=SimpleNamespace(server="https://cluster.test"))

    def __init__(self, world):
        super().__init__()
        self._world = world

    async def get(self, kind, name, namespace=None):
        if kind.api_version == archive.API_VERSION:
            return {} if self._world else None
        return await super().get(kind, name, namespace)

    async def pages(self, kind, namespace=None, *selectors, parameters=None, **options):
        if kind.api_version == archive.API_VERSION:
            yield (await self._world.list(kind, namespace, **parameters)).body
            return
        async for page in super().pages(kind, namespace, *selectors, **options):
            yield page


def build_admin_client(node_history, node_inventory, world=None):
    client = AdminClient(world)
    client.put(kinds.HISTORIES, node_history.to_json())
    client.put(kinds.INVENTORIES, node_inventory.to_json())
    for assignment in node_inventory.status.assignments:
        binding = build_binding(node_inventory.metadata.name, [assignment])
        metadata = {"namespace": assignment.namespace, "name": assignment.pod}
        client.put(
            kinds.BINDINGS, {"metadata": metadata, "spec": binding.spec.to_json(), "status": binding.status.to_json()}
        )
    return client


async def export_data(page):
    """Returns the data that an export embeds. The page's own code is the same for everyone."""
    (data,) = re.findall(r'>(\{"fleet":.*?)</script>', "".join(await page.export({})), flags=re.DOTALL)
    return data


async def collect_answers(folder, pods, ready_reason):
    """Returns, by its source, each text that would be given to the tenant."""
    asyncio.get_running_loop().set_default_executor(InlineExecutor())
    objects = build_objects(pods, ready_reason)
    saved = folder / "saved.json"
    items = [{"kind": type(obj).__name__} | obj.to_json() for obj in objects]
    saved.write_text(json.dumps({"kind": "List", "items": items}))
    scope = Scope(OWN)
    answers = {
        "export of a file": await export_data(build_file_page([str(saved)], scope, for_export=True)),
        "export without the archive": await export_data(build_cluster_page(build_admin_client(*objects), scope)),
    }

    world = ArchiveWorld(folder / "archive.db")
    with closing(world.store):
        world.create_namespace(OWN)
        for obj in objects:
            await world.put(obj)
        await world.start()
        client = build_admin_client(*objects, world)
        answers["export with the archive"] = await export_data(build_cluster_page(client, scope))
        replies = [await world.list(kind, OWN) for kind in TENANT_KINDS]
        replies.append(await world.list(kinds.ARCHIVE_GAPS, OWN, names="true"))
        replies += [await world.list(kinds.USAGES, OWN, by=by) for by in ("label:team", "device", "node")]
        replies += [await world.list(kinds.HOLDS, OWN, fieldSelector=f"device={card}") for card in CARDS]
        assert {reply.status for reply in replies} == {200}
        answers["API"] = json.dumps(replies)
        await world.stop()
    return answers


@settings(max_examples=4)
@given(PODS, READY_REASONS)
@example(EVERY_POD, "Ready")
def test_exports_and_answers_for_a_namespace_have_its_own_text_and_no_other(pods, ready_reason):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "MAX_ANSWERS_OF_A_KIND", 2)
        patch.setattr(export, "SECONDS_FOR_A_KIND", 600)
        answers = asyncio.run(collect_answers(Path(folder), pods, ready_reason))
    leaks = {source: re.findall(f".{{0,40}}{FOREIGN}.{{0,20}}", text) for source, text in answers.items()}
    assert leaks == {source: [] for source in answers}
    for source, text in answers.items():
        assert f"{OWN}-pod-0" in text, source
        if source != "API":
            exported = json.loads(text)
            assert [answer for answer in exported["verdicts"].values() if answer["rows"]], source
            assert exported["devices"]["pages"], source
        assert f"{OWN}-key" in text or source == "export without the archive", source
