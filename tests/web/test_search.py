"""Search takes every name that the commands take or the page prints, served and in an export alike."""

import re
from datetime import timedelta

import pytest
import urllib3
from playwright.sync_api import expect
from yarl import URL

from devledger.api.model import now
from tests.support import commands
from tests.web import scene
from tests.web.browser import chromium, serving, tab

NODE = "ip-10-142-37-118.eu-central-1.compute.internal"
OTHER_NODE = "ip-10-142-37-119.eu-central-1.compute.internal"
HARDWARE_ID = "serial:nvidia:card-of-the-trainer"
CARD = scene.rows_of(NODE)[2].replace(hardware_id=HARDWARE_ID, pci_bus_id="0000:d8:00.0")
TRAINER = "vision/resnet-46-x7k2p"
SERVER = "speech/whisper-6d9f7c8b5d-q8ztw"

# Each text, with the pods whose holds it finds, and the number of devices.
FULL_NAMES = {
    "resnet-46-x7k2p": ([TRAINER], 0),
    TRAINER: ([TRAINER], 0),
    "pod/resnet-46-x7k2p": ([TRAINER], 0),
    "vision/po/resnet-46-x7k2p": ([TRAINER], 0),
    "Job/resnet-46": ([TRAINER], 0),
    "jobs.batch/resnet-46": ([TRAINER], 0),
    "vision/resnet-46": ([TRAINER], 0),
    "deploy/whisper": ([SERVER], 0),
    SERVER: ([SERVER], 1),
    "vision": ([TRAINER], 0),
    OTHER_NODE: ([SERVER], 8),
    CARD.id: ([TRAINER], 1),
    CARD.id[:12]: ([TRAINER], 1),
    f"{NODE}/{CARD.id[:12]}": ([TRAINER], 1),
    HARDWARE_ID: ([TRAINER], 1),
    CARD.serial: ([TRAINER], 1),
    "/dev/nvidia2": ([SERVER, TRAINER], 2),
    f"{NODE}/dev/nvidia2": ([TRAINER], 1),
    "d8:00.0": ([TRAINER], 1),
    "00000000:D8:00.0": ([TRAINER], 1),
}
OTHER_TEXTS = {
    "ESNET-4": ([TRAINER], 0),
    "speech/resnet-46": ([], 0),
    "deploy/resnet-46": ([], 0),
    f"{OTHER_NODE}/{CARD.id}": ([], 0),
}


def build_objects():
    end = now()
    start = end - timedelta(hours=5)
    rows = scene.rows_of(NODE)
    rows[2] = CARD
    failure = (start, end - timedelta(hours=4), "Failed: Error, exit code 134")
    trainer = scene.hold(TRAINER, [CARD], *failure, owner="Job/resnet-46")
    trainer = trainer.replace(devices=[trainer.devices[0].replace(hardware_id=HARDWARE_ID, serial=CARD.serial)])
    other_rows = scene.rows_of(OTHER_NODE)
    server = scene.hold(SERVER, [other_rows[2]], end - timedelta(hours=1), owner="ReplicaSet/whisper-6d9f7c8b5d")
    return scene.node_objects(NODE, rows, [trainer], start) + scene.node_objects(
        OTHER_NODE, other_rows, [server], start
    )


@pytest.fixture(scope="module")
def addresses(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    saved = scene.save(folder / "cluster.json", build_objects())
    exports = {"exported": [], "exported for a tenant": ["-n", "speech"]}
    found = {}
    for name, flags in exports.items():
        done = commands.run("ui", "--histories", saved, *flags, "--export", folder / f"{name}.html")
        assert done.returncode == 0, done.stderr
        found[name] = (folder / f"{name}.html").as_uri()
    with serving("--histories", saved) as ui, serving("--histories", saved, "-n", "speech") as tenant_ui:
        yield found | {"served": ui.address, "served for a tenant": tenant_ui.address}


@pytest.fixture(scope="module")
def browser(has_chromium, addresses):
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    with tab(browser) as opened:
        yield opened


def search(page, text):
    """Returns the pods of the holds that are listed, and the number of devices."""
    field = page.get_by_role("searchbox", name="Search")
    field.fill(text)
    field.press("Enter")
    page.locator("main:not(:has(.loading)) h1", has_text=f"“{text}”").wait_for()
    holds = " ".join(page.get_by_role("table", name="Holds").all_text_contents())
    pods = [pod for pod in (SERVER, TRAINER) if pod.partition("/")[2] in holds]
    return pods, page.get_by_role("table", name="Devices").locator("tbody tr").count()


@pytest.mark.parametrize("how", ["served", "exported"])
def test_search_finds_a_run_and_its_card_by_each_of_their_names(page, addresses, how):
    page.goto(addresses[how])
    expected = FULL_NAMES | OTHER_TEXTS
    assert {text: search(page, text) for text in expected} == expected
    expect(page.locator(".blank")).to_contain_text("serial number, path or PCI address")


def test_the_server_finds_a_full_name_without_the_help_of_the_latest_holds(addresses):
    address = URL(addresses["served"])
    for text, (pods, _) in FULL_NAMES.items():
        url = address.with_path("/api/search").with_query(**address.query, q=text)
        rows = urllib3.request("GET", str(url)).json()["rows"]
        assert sorted(f"{row['namespace']}/{row['pod']}" for row in rows) == pods, text


@pytest.mark.parametrize("how", ["served for a tenant", "exported for a tenant"])
def test_a_tenant_finds_only_its_own_runs_and_cards(page, addresses, how):
    page.goto(addresses[how])
    for text in (TRAINER, "Job/resnet-46", "vision", NODE, CARD.serial, "d8:00.0"):
        assert search(page, text) == ([], 0), text
    assert search(page, OTHER_NODE) == ([SERVER], 1)


@pytest.mark.parametrize("how", ["served", "exported"])
def test_one_click_leads_from_the_results_to_a_verdict_or_to_a_device(page, addresses, how):
    page.goto(addresses[how])
    search(page, CARD.serial)
    page.get_by_role("table", name="Holds").get_by_role("link", name=re.compile("why", re.IGNORECASE)).click()
    expect(page).to_have_url(re.compile("#/why"))
    expect(page.locator("main")).to_contain_text("exit code 134")

    page.go_back()
    page.get_by_role("table", name="Devices").get_by_title(CARD.id).click()
    expect(page).to_have_url(re.compile("#/device"))
    expect(page.locator("main")).to_contain_text(CARD.serial)
