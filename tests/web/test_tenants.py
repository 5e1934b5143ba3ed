"""What reaches a tenant from a real API server: an export of its namespace, and a page while its role is revoked."""

import asyncio
import re

import orjson

from devledger.cluster.client import connect
from devledger.queries.census import Scope
from devledger.web import mirror
from devledger.web.main import open_live_page
from tests.support.archive import every, install
from tests.support.cluster import resource
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually


def export_namespace(cluster, folder, *flags):
    """Returns the data of an export, without its time and the device-hours, which grow while a pod runs."""
    cluster.devledger("ui", *flags, "-n", cluster.namespace, "--export", str(folder / "page.html"))
    (text,) = re.findall(r'>(\{"fleet":.*?)</script>', (folder / "page.html").read_text(), flags=re.DOTALL)
    data = orjson.loads(text)
    data["usage"]["bills"] = {by: bill["gaps"] for by, bill in data["usage"]["bills"].items() if "," not in by}
    for page in data["devices"]["pages"]:
        del page["rows"][0]["holds"]["hours"]
    return re.sub(r'"now":"[^"]*"', "", orjson.dumps(data).decode())


def test_an_administrators_export_of_a_namespace_is_that_of_its_tenant(simulated_cluster, tmp_path):
    cluster = simulated_cluster
    install(cluster, f"sqlite:///{tmp_path}/archive.db")
    cluster.serve_cards(cluster.node1)
    theirs = cluster.run_pod("secret-project", namespace=cluster.new_namespace(), resources={SIM_GPU: 1})
    ours = cluster.run_pod("ours", resources={SIM_GPU: 1})
    for pod in (theirs, ours):
        cluster.wait_for_binding(pod, phase="Bound")
    cordon = {"node": cluster.node1.name, "device": ours.cards()[0], "reason": "broke secret-project"}
    cluster.create(resource("DeviceCordon", "broken", spec=cordon))
    cluster.wait_for_inventory(cluster.node1, lambda status: any(row.cordoned for row in status.devices))
    eventually(lambda: every(cluster.api, "deviceholds", cluster.namespace))

    exported = export_namespace(cluster, tmp_path)
    assert exported == export_namespace(cluster, tmp_path, f"--kubeconfig={cluster.kubeconfig(cluster.token('view'))}")
    assert '"pod":"ours"' in exported
    assert "secret-project" not in exported

    # The API server forwards each of a user's groups to the archive in a header of its own.
    groups = [f"--as-group=group-{number:036}" for number in range(2000)]
    assert "ours" in cluster.kubectl("--as=someone", "--as-group=system:masters", *groups, "get", "deviceholds").stdout


async def test_a_tenant_whose_role_is_revoked_gets_no_further_pods(simulated_cluster, monkeypatch):
    cluster = simulated_cluster
    monkeypatch.setattr(mirror, "_WATCH_LIFETIME_SECONDS", 1)

    def run_pod(name):
        cluster.wait_for_binding(cluster.run_pod(name, resources={SIM_GPU: 1}), phase="Bound")

    async def poll_until(page, text):
        """Asks as the browser does, and returns the first answer that has the text."""
        async with asyncio.timeout(20):
            while True:
                answer = orjson.dumps(await page.answer_fleet({})).decode()
                if text in answer:
                    return answer
                await asyncio.sleep(0.1)

    await asyncio.to_thread(cluster.serve_cards, cluster.node1)
    config = cluster.kubeconfig(cluster.token("view"))
    async with connect(config) as client, open_live_page(client, Scope(cluster.namespace)) as page:
        await asyncio.to_thread(run_pod, "before-revocation")
        await poll_until(page, "before-revocation")
        await asyncio.to_thread(run_pod, "while-watching")
        await poll_until(page, "while-watching")

        cluster.delete("rolebindings", None, cluster.namespace)
        await poll_until(page, '"kind":"forbidden"')
        await asyncio.to_thread(run_pod, "after-revocation")
        assert "after-revocation" not in await poll_until(page, '"kind":"forbidden"')
