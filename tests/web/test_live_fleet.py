"""The Fleet view on a real API server, while cards are tested and pulled."""

import json
import re

import pytest
from playwright.sync_api import expect

from devledger.api import names
from tests.support.cluster import resource
from tests.support.pods import SIM_GPU, pod_manifest
from tests.web.browser import chromium, serving, tab

pytestmark = pytest.mark.usefixtures("has_chromium")


def test_the_fleet_shows_a_card_under_test_and_tells_a_tenant_that_its_card_was_pulled(simulated_cluster):
    cluster = simulated_cluster
    cluster.serve_cards(cluster.node1)
    pod = cluster.run_pod("train", resources={SIM_GPU: 1})
    (held,) = cluster.wait_for_binding(pod, phase="Bound").status.devices
    tested = "SIM-7" if held.id != "SIM-7" else "SIM-6"
    template = {"spec": pod_manifest(resources={SIM_GPU: 1}, command="sleep inf")["spec"]}
    spec = {"schedule": "@yearly", "suspend": True, "jobTemplate": {"spec": {"template": template}}}
    cluster.create(resource("CronJob", "burn", "batch/v1", spec=spec), names.DEFAULT_NAMESPACE)
    cluster.devledger("sandbox", "pull", held.id, "--dir", cluster.sandbox.folder)

    with chromium() as browser:
        with serving("--kubeconfig", cluster.kubeconfig(cluster.api.token)) as ui, tab(browser) as page:
            page.goto(ui.address)
            expect(page.get_by_role("link", name="7 Free")).to_be_visible()
            cordon = {"node": cluster.node1.name, "device": tested, "reason": "RMA-7"}
            cluster.create(resource("DeviceCordon", "rma", spec=cordon))
            expect(page.get_by_role("link", name="1 Cordoned")).to_be_visible()
            request = json.dumps({"spec": {"test": {"id": "first", "fromCronJob": "burn"}}})
            cluster.kubectl("patch", "devicecordon", "rma", "--type=merge", "-p", request)
            page.get_by_role("link", name="1 Under test").click()
            expect(page.locator(".cell")).to_have_accessible_name(re.compile(f"{tested}.*RMA-7.*The test burn began"))
            cluster.kubectl("delete", "devicecordon", "rma", "--wait=false")
            expect(page.get_by_role("link", name="0 Under test")).to_be_visible()

            page.get_by_role("link", name="1 Missing").click()
            expect(page.locator(".cell")).to_have_accessible_name(re.compile(f"{cluster.namespace}/train"))

        tenant = cluster.kubeconfig(cluster.token("view"))
        with serving("--kubeconfig", tenant, "-n", cluster.namespace) as ui, tab(browser) as page:
            page.goto(ui.address)
            expect(page.locator(".cell")).to_have_text(re.compile(f"{held.id}Missing.*train"))
