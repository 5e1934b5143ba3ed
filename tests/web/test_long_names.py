"""The fleet and the timeline with names as long as real ones, and with devices that are in several states."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import commands
from tests.web import long_names, scene
from tests.web.browser import chromium, serving, tab
from tests.web.long_names import JOBS, NAMESPACE, NODES, USB_NODE
from tools.manifests import ROOT


@pytest.fixture(scope="module")
def fleet_file(tmp_path_factory):
    return scene.save(tmp_path_factory.mktemp("long-names") / "saved.json", long_names.objects())


@pytest.fixture(scope="module")
def exports(fleet_file):
    """The export of everything, and that of one namespace. They are made before the browser takes the event loop."""
    paths = {}
    for name, flags in {"all": [], "tenant": ["-n", NAMESPACE]}.items():
        paths[name] = fleet_file.with_name(f"{name}.html")
        done = commands.run("ui", "--histories", fleet_file, "--export", paths[name], *flags)
        assert done.returncode == 0, done.stderr
    return paths


@pytest.fixture(scope="module")
def browser(has_chromium, exports):
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def served_namespace(fleet_file):
    with serving("--histories", fleet_file, "-n", NAMESPACE) as ui:
        yield ui.address


@pytest.fixture(params=["served", "exported"])
def tenant_address(request, served_namespace, exports):
    return served_namespace if request.param == "served" else exports["tenant"].as_uri()


@pytest.fixture
def page(browser):
    with tab(browser, viewport={"width": 1280, "height": 800}) as opened:
        yield opened


def cell(page, device):
    return page.get_by_role("link", name=device)


def read_counts(page):
    """Returns the number on each tile by its label."""
    counts = {}
    for text in page.locator(".tile").all_inner_texts():
        count, _symbol, label = re.fullmatch(r"(\d+)\s*(\S)\s*(.+)", text).groups()
        counts[label] = int(count)
    return counts


def test_states_combine_and_each_count_filters(page, exports):
    page.goto(exports["all"].as_uri())
    expect(cell(page, long_names.CORDONED_AND_UNHEALTHY)).to_contain_text("Unhealthy · Xid79Cordoned · RMA-123")
    expect(cell(page, long_names.IDLE)).to_contain_text("Idle since")
    expect(cell(page, long_names.SHARED_BY_TWO_NAMESPACES)).to_contain_text("70 GiB of 79.6 GiB")
    expect(cell(page, long_names.USED_ONLY_BY_STRANGER)).to_have_accessible_name(re.compile(long_names.STRANGER))
    counts = read_counts(page)
    assert (counts["Free"], counts["In use"], counts["Node not ready"]) == (61, 15, 8)

    for label, devices in {
        "Missing": [long_names.HELD_AND_MISSING, long_names.CORDONED_AND_MISSING],
        "Unhealthy": [long_names.BROKEN_USB, long_names.HELD_AND_UNHEALTHY, long_names.CORDONED_AND_UNHEALTHY],
        "Cordoned": [long_names.CORDONED_AND_UNHEALTHY, long_names.CORDONED_AND_MISSING],
        "Stranger": [long_names.DISTURBED, long_names.USED_ONLY_BY_STRANGER],
        "Idle holder": [long_names.IDLE],
    }.items():
        tile = page.get_by_role("link", name=f"{len(devices)} {label}", exact=True)
        tile.click()
        expect(tile).to_have_attribute("aria-current", "true")
        expect(page.locator(".cell")).to_have_count(len(devices))
        for device in devices:
            expect(cell(page, device)).to_be_visible()

    page.get_by_role("link", name="Fleet").click()
    page.get_by_role("searchbox", name="Filter").press_sequentially("37-201")
    expect(page.locator(".heading p")).to_contain_text("8 of 88 devices")
    assert read_counts(page) == {"Free": 4, "In use": 4}
    free = page.get_by_role("link", name="4 Free")
    free.press("Enter")
    expect(page.locator(".cell")).to_have_count(4)
    expect(free).to_be_focused()


def test_the_51st_device_comes_first_when_it_is_broken_and_all_names_differ(page, exports):
    page.goto(exports["all"].as_uri())
    node = page.get_by_role("region", name=USB_NODE)
    expect(node.locator(".cell").first).to_have_accessible_name(re.compile(f"{long_names.BROKEN_USB}.*Unhealthy"))
    node.get_by_role("button", name="25 more").press("Enter")
    expect(node.get_by_role("button", name="Show fewer")).to_be_focused()
    assert len(set(node.locator(".cell .id").all_inner_texts())) == len(long_names.USB_IDS)

    holder = cell(page, long_names.IDLE).locator(".holder")
    expect(holder).to_have_text([re.compile(r"^found.*pretraining/$"), re.compile(r"^llama.*run-47-0-x7k2p$")])
    is_cut = "elements => elements.filter(element => element.scrollWidth > element.clientWidth).length"
    assert page.locator(".cell > span").evaluate_all(is_cut) == 0

    page.get_by_role("link", name="Timeline").click()
    labels = page.locator(".labels a")
    expect(labels.filter(has_text=NODES[0])).to_be_visible()
    assert labels.evaluate_all(is_cut) == 0
    assert len(set(labels.all_inner_texts())) == labels.count()


@pytest.mark.parametrize(("width", "scheme"), [(360, "dark"), (1060, "light")])
def test_long_names_push_nothing_off_the_screen(browser, exports, width, scheme):
    find_weakest_contrast = (ROOT / "tests/web/contrast.js").read_text()
    with tab(browser, viewport={"width": width, "height": 740}, color_scheme=scheme) as page:
        for view in ("fleet", f"timeline?owner=Job/{JOBS[0]}&namespace={NAMESPACE}", "timeline"):
            page.goto(f"{exports['all'].as_uri()}#/{view}")
            expect(page.locator(".grid" if view == "fleet" else ".holds")).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == width, view
            contrast, text = page.evaluate(find_weakest_contrast)
            assert contrast >= 4.5, (view, text)
        outcome = page.get_by_text("Failed: Error, exit code 134").first.bounding_box()
        assert outcome["x"] + outcome["width"] < width


def test_a_tenant_sees_what_is_wrong_with_its_cards_but_nothing_of_others(page, tenant_address):
    page.goto(tenant_address)
    expect(cell(page, long_names.HELD_AND_UNHEALTHY)).to_contain_text(re.compile("Unhealthy · Xid ?79"))
    expect(cell(page, long_names.HELD_AND_MISSING)).to_contain_text("Missing")
    expect(cell(page, long_names.IDLE)).to_contain_text("Idle since")
    expect(cell(page, long_names.DISTURBED)).to_contain_text("Stranger")
    shared = cell(page, long_names.SHARED_BY_TWO_NAMESPACES)
    expect(shared).to_contain_text("Share: 10 GiB")
    expect(shared.locator("progress")).to_have_count(0)
    for secret in (*long_names.STRANGER.split("/"), "xmrig", "rank-0"):
        assert secret not in page.content()

    page.goto(f"{tenant_address}#/timeline?namespace=search")
    expect(page.locator(".blank")).to_contain_text(f"this page shows only {NAMESPACE}")


def test_an_export_reads_short_names_as_the_server_does(page, tenant_address):
    card = long_names.IDLE
    for query, count in {
        f"owner={JOBS[0]}": 12,
        f"device={card[:12].lower()}": 2,
        f"owner=jobs.batch/{JOBS[1]}": 12,
        f"device={NODES[0]}/{card}&failed=true": 1,
        f"device={NODES[0]}/{card}&failed=false": 2,
        f"pod=pod/{JOBS[0]}-0-x7k2p": 1,
    }.items():
        page.goto(f"{tenant_address}#/timeline?{query}")
        expect(page.locator(".heading p")).to_have_text(re.compile(f"^{count} holds?:"))
