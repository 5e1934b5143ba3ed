"""The page on a real API server. Each test starts its browser itself, after the sandbox, which needs an event loop."""

import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from devledger.sandbox.credentials import write_kubeconfig
from tests.support.archive import every, install
from tests.support.manual import examples, shell
from tests.support.pods import SIM_GPU
from tests.support.proxy import fault_proxy
from tests.support.waiting import eventually
from tests.web.browser import chromium, serving, tab

pytestmark = pytest.mark.usefixtures("has_chromium")


def test_the_page_follows_the_cluster_by_watches_and_through_an_outage(simulated_cluster, tmp_path):
    cluster, sandbox = simulated_cluster, simulated_cluster.sandbox
    cluster.serve_cards(cluster.node1)
    with fault_proxy(sandbox) as proxy:
        config = write_kubeconfig(tmp_path / "config", proxy.url, sandbox.authority, cluster.api.token)
        with chromium() as browser, ExitStack() as stack:
            with proxy.cut():
                ui = stack.enter_context(serving("--kubeconfig", config))
                page = stack.enter_context(tab(browser))
                page.goto(ui.address)
                expect(page.locator(".blank")).to_contain_text("The cluster does not answer")
            expect(page.locator("#link")).to_contain_text("Live")
            card = page.get_by_role("link", name=re.compile("^SIM-0"))
            card.focus()

            pod = cluster.run_pod("train", resources={SIM_GPU: 8})
            expect(card).to_contain_text("train")
            expect(card).to_be_focused()
            card.click()
            page.get_by_role("link", name="See everything that ran on it").click()
            hold = page.get_by_role("row").filter(has_text=f"{cluster.namespace}/train")
            expect(hold).to_contain_text("Running")
            expect(page.locator(".source")).to_contain_text("DeviceHistories")
            eventually(lambda: proxy.watches() == {"deviceinventories": 1, "devicehistories": 1})

            with proxy.cut():
                expect(page.get_by_role("alert")).to_contain_text("may be out of date")
                cluster.delete("pods", pod, grace=0)
                expect(hold).to_contain_text("Running")
            expect(hold).to_contain_text("Deleted")
            expect(page.get_by_role("alert")).to_have_count(0)


def test_a_tenant_sees_its_namespace_and_a_stranger_what_to_ask_for(simulated_cluster, tmp_path):
    cluster = simulated_cluster
    tenant = cluster.kubeconfig(cluster.token("view"))
    cluster.serve_cards(cluster.node1)
    theirs = cluster.run_pod("theirs", namespace=cluster.new_namespace(), resources={SIM_GPU: 1})
    cluster.wait_for_binding(theirs, phase="Bound")
    with chromium() as browser:
        with serving("--kubeconfig", tenant, "-n", cluster.namespace) as ui, tab(browser) as page:
            page.goto(ui.address)
            expect(page.locator(".blank")).to_contain_text(f"No pod in {cluster.namespace} holds a device")
            expect(page.locator(".notice")).to_contain_text("You may not list deviceinventories")
            ours = cluster.run_pod("ours", resources={SIM_GPU: 1})
            expect(page.locator(".cell")).to_contain_text("ours")
            page.get_by_role("link", name="Timeline").click()
            expect(page.locator("tbody tr")).to_contain_text(f"{cluster.namespace}/ours")
            expect(page.locator(".source")).to_contain_text(f"the bindings in {cluster.namespace}")

            install(cluster, f"sqlite:///{tmp_path}/archive.db")
            eventually(lambda: every(cluster.api, "deviceholds", cluster.namespace))
            cluster.delete("pods", ours, grace=0)
            expect(page.locator("tbody tr")).to_have_text(re.compile("/ours.*Deleted"))
            expect(page.locator(".source")).to_contain_text("From the archive")

        with serving("--kubeconfig", tenant, "-n", theirs.namespace) as ui, tab(browser) as page:
            page.goto(ui.address)
            expect(page.locator(".blank")).to_have_text(re.compile("You may not see this.*devledger ui -n NAMESPACE"))

        _, exports = examples("tasks/browse-the-timeline.md")
        shell(exports, tmp_path, cluster.sandbox.environment())
        with tab(browser) as page:
            for name in ("incident.html", "saved.html"):
                page.goto((tmp_path / name).as_uri())
                expect(page.locator(".cell.held")).to_contain_text("theirs")
