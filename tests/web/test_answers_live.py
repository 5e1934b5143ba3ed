"""The verdict and a device's page on a real API server, as a tenant and as an administrator see them."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.archive import every, install
from tests.support.cluster import resource
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually
from tests.web.browser import chromium, serving, tab

pytestmark = pytest.mark.usefixtures("has_chromium")


def test_a_tenant_gets_its_verdict_and_only_its_own_part_of_the_cards_life(cluster, tmp_path):
    cluster.serve_cards(cluster.node1, path="/dev/sim0", offered=1)
    cluster.run_job("train", job={"backoffLimit": 0}, resources={SIM_GPU: 1}, command="sleep 2; exit 3")
    (failed,) = eventually(lambda: cluster.pods("job-name=train"))
    cluster.wait_for_binding(failed, phase="Released")
    theirs = cluster.run_pod("secret-project", namespace=cluster.new_namespace(), resources={SIM_GPU: 1})
    cluster.wait_for_binding(theirs, phase="Bound")
    cordon = {"node": cluster.node1.name, "device": "SIM-0", "reason": "secret reason"}
    cluster.create(resource("DeviceCordon", "broken", spec=cordon))
    tenant = cluster.kubeconfig(cluster.token("view"))

    def follow_verdict_to_device(page, address):
        page.goto("about:blank")
        page.goto(f"{address}#/why?namespace={cluster.namespace}&name=job/train")
        verdict = page.get_by_role("region", name="Verdict")
        expect(verdict).to_contain_text("exit code 3")
        expect(page.get_by_role("region", name="What to run next")).to_contain_text(f"kubectl logs {failed.name}")
        verdict.get_by_role("link", name="SIM-0").click()
        expect(page.locator("h1")).to_have_text("SIM-0")
        expect(page.get_by_role("table", name="Holds", exact=True)).to_contain_text(failed.name)

    with chromium() as browser:
        with serving("--kubeconfig", cluster.sandbox.kubeconfig) as ui, tab(browser) as page:
            follow_verdict_to_device(page, ui.address)
            expect(page.get_by_role("table", name="Holders and users")).to_contain_text("secret-project")
            expect(page.get_by_role("table", name="Life story")).to_contain_text("secret reason")

        with serving("--kubeconfig", tenant, "-n", cluster.namespace) as ui, tab(browser) as page:
            follow_verdict_to_device(page, ui.address)
            expect(page.locator(".source")).to_contain_text("the bindings")
            expect(page.locator("main")).not_to_contain_text(re.compile(f"secret|{theirs.namespace}"))

            install(cluster, f"sqlite:///{tmp_path}/archive.db")
            eventually(lambda: every(cluster.api, "deviceholds", cluster.namespace))
            follow_verdict_to_device(page, ui.address)
            expect(page.locator(".source")).to_contain_text("From the archive")
            expect(page.locator("main")).not_to_contain_text(re.compile(f"secret|{theirs.namespace}"))
