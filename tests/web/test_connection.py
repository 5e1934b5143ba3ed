"""The page never says "Live" over stale data, and tells the real cause when it has none."""

import contextlib
import re
import signal
import time

import pytest
import yaml
from playwright.sync_api import expect
from yarl import URL

from devledger.sandbox.credentials import write_kubeconfig
from tests.support.archive import every, install
from tests.support.pods import SIM_GPU
from tests.support.proxy import fault_proxy
from tests.support.waiting import eventually
from tests.web import scene
from tests.web.browser import chromium, serving, tab

pytestmark = pytest.mark.usefixtures("has_chromium")

LONGEST_DELAY_SECONDS = 15


@contextlib.contextmanager
def suspended(process):
    """As Ctrl-Z and `fg` do."""
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def expect_disconnected_in_time(page, since, cause):
    seconds_left = since + LONGEST_DELAY_SECONDS - time.monotonic()
    expect(page.locator("#link")).to_contain_text("Disconnected", timeout=max(seconds_left, 1) * 1000)
    expect(page.get_by_role("alert")).to_contain_text(cause)


def test_a_restart_on_the_same_port_says_what_to_open_also_after_a_reload(tmp_path):
    saved = scene.save(tmp_path / "empty.json", [])
    with chromium() as browser, tab(browser) as page:
        with serving("--histories", saved) as first:
            page.goto(first.address)
            expect(page.locator("#link")).to_contain_text("From a file")
        expect(page.locator("body")).to_contain_text("devledger ui has stopped")

        with serving("--histories", saved, "--port", URL(first.address).port) as second:
            expect(page.locator("body")).to_contain_text(re.compile("was restarted.*Open the address that"))
            expect(page.locator("#link")).to_contain_text("Disconnected")
            page.reload()
            expect(page.get_by_role("heading")).to_have_text("devledger ui was restarted")
            expect(page.locator("main")).to_contain_text("Open the address that devledger ui has printed")
            page.goto(second.address)
            expect(page.locator("#link")).to_contain_text("From a file")


def test_a_suspended_server_and_a_silent_cluster_show_as_disconnected_within_15_seconds(simulated_cluster, tmp_path):
    cluster, sandbox = simulated_cluster, simulated_cluster.sandbox
    cluster.serve_cards(cluster.node1)
    with fault_proxy(sandbox) as proxy:
        config = write_kubeconfig(tmp_path / "config", proxy.url, sandbox.authority, cluster.api.token)
        with (
            serving("--kubeconfig", config) as running_ui,
            serving("--kubeconfig", config) as suspended_ui,
            chromium() as browser,
            tab(browser) as page_of_running,
            tab(browser) as page_of_suspended,
        ):
            for page, ui in ((page_of_running, running_ui), (page_of_suspended, suspended_ui)):
                page.goto(ui.address)
                expect(page.locator("#link")).to_contain_text("Live")

            with proxy.stall(), suspended(suspended_ui):
                since = time.monotonic()
                cluster.run_pod("unseen", resources={SIM_GPU: 1})
                expect_disconnected_in_time(page_of_running, since, "The cluster does not answer")
                expect_disconnected_in_time(page_of_suspended, since, "suspended it with Ctrl-Z")

            for page in (page_of_running, page_of_suspended):
                expect(page.locator(".cell.held")).to_contain_text("unseen")
                expect(page.locator("#link")).to_contain_text("Live")


def test_each_refusal_of_the_cluster_has_its_own_cause_and_remedy(simulated_cluster, tmp_path):
    cluster, sandbox = simulated_cluster, simulated_cluster.sandbox
    failing_login = cluster.kubeconfig("unused")
    config = yaml.safe_load(failing_login.read_text())
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "false", "interactiveMode": "Never"}
    config["users"][0]["user"] = {"exec": plugin}
    failing_login.write_text(yaml.safe_dump(config))
    refusals = {
        cluster.kubeconfig("expired"): "does not accept your credentials.*Unauthorized.*Log in again",
        failing_login: "does not accept your credentials.*false.*Log in again",
        cluster.kubeconfig(cluster.token()): "You may not see this.*cannot list.*devledger-cluster-reader",
    }
    with fault_proxy(sandbox) as proxy, chromium() as browser:
        for kubeconfig, message in refusals.items():
            with serving("--kubeconfig", kubeconfig) as ui, tab(browser) as page:
                page.goto(ui.address)
                expect(page.locator(".blank")).to_have_text(re.compile(message, re.DOTALL))

        proxied = write_kubeconfig(tmp_path / "config", proxy.url, sandbox.authority, cluster.api.token)
        with contextlib.ExitStack() as stack:
            with proxy.refuse(404, "NotFound"):  # A cluster without the CRDs answers so.
                ui = stack.enter_context(serving("--kubeconfig", proxied))
                page = stack.enter_context(tab(browser))
                page.goto(ui.address)
                expect(page.locator(".blank")).to_have_text(re.compile("devledger is not installed.*--context"))
            expect(page.locator("#link")).to_contain_text("Live")
            with proxy.refuse(401, "Unauthorized"):  # The token expires while the page is open.
                expect(page.get_by_role("alert")).to_contain_text("does not accept your credentials")


@pytest.mark.long
def test_search_in_the_archive_takes_a_path_and_shows_a_tenant_only_its_own(simulated_cluster, tmp_path):
    cluster = simulated_cluster
    cluster.serve_cards(cluster.node1)
    install(cluster, f"sqlite:///{tmp_path}/archive.db")
    theirs = cluster.run_pod("train-theirs", namespace=cluster.new_namespace(), resources={SIM_GPU: 1})
    cluster.run_pod("train-ours", resources={SIM_GPU: 1})
    (device,) = cluster.wait_for_binding(theirs, phase="Bound").status.devices
    eventually(lambda: every(cluster.api, "deviceholds", cluster.namespace))
    eventually(lambda: every(cluster.api, "deviceholds", theirs.namespace))
    admin = cluster.kubeconfig(cluster.api.token)
    tenant = cluster.kubeconfig(cluster.token("view"))

    with chromium() as browser:
        with serving("--kubeconfig", admin) as ui, tab(browser) as page:
            page.goto(f"{ui.address}#/timeline?device={cluster.node1.name}{device.paths[0]}")
            expect(page.get_by_role("table", name="Holds")).to_contain_text("train-theirs")
            page.get_by_role("searchbox", name="Search").fill(f"{cluster.node1.name}{device.paths[0]}")
            page.keyboard.press("Enter")
            expect(page.get_by_role("table", name="Devices")).to_contain_text(device.id)
            expect(page.get_by_role("table", name="Holds")).to_contain_text("train-theirs")
            expect(page.locator(".source")).to_contain_text("From the archive")

        with serving("--kubeconfig", tenant, "-n", cluster.namespace) as ui, tab(browser) as page:
            page.goto(f"{ui.address}#/search?q=train-")
            expect(page.get_by_role("table", name="Holds")).to_contain_text("train-ours")
            expect(page.locator("main")).not_to_contain_text("theirs")
            page.goto(f"{ui.address}#/search?q={theirs.namespace}/train-theirs")
            expect(page.locator(".blank")).to_contain_text("Nothing matches this search")
