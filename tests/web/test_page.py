"""The page in a browser. What holds for both is tested on the served page and on its export."""

import json
import re
from datetime import timedelta
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from devledger.api.model import now
from devledger.api.status import Change
from tests.support import commands
from tests.support.suspects import build_fleet_with_bad_node
from tests.web import scene
from tests.web.browser import chromium, serving, tab
from tools.manifests import ROOT

MARKUP = "</script><!--<img src=x onerror=\"document.title='ran'\">$style&amp;"
NEW_CARD = "GPU-0000beef-0000-4000-8000-000000000001"
VIEWS = ("fleet", "timeline", "usage", "suspects", "search?q=GPU", f"timeline?device={scene.BAD}")


def odd_objects():
    """Markup in every text that a plugin or a person chooses, estimated times, and a history that is short."""
    end, (row, *_) = now(), scene.rows_of("odd")
    row = row.replace(id=MARKUP, model=MARKUP, serial=MARKUP, message=MARKUP)
    times = end - timedelta(hours=4), end - timedelta(hours=1)
    marked = {"owner": f"Job/{MARKUP}", "labels": {"app": MARKUP}, "end_estimated": True}
    hold = scene.hold("team/odd", [row], *times, f"Failed: {MARKUP}", **marked)
    change = Change(sequence=1, time=end, type="DeviceChanged", device=MARKUP, message=MARKUP)
    return scene.node_objects("odd", [row], [hold], end - timedelta(hours=2), [change])


def objects_with_replacement():
    """Two nodes, on one of which a new card has just replaced the bad one."""
    objects = [obj for obj in scene.objects() if obj["metadata"]["name"] in ("gpu-02", "gpu-03")]
    history, inventory = objects[:2]
    status = inventory["status"]
    status["fingerprint"] = "after-the-replacement"
    status["assignments"] = []
    bad_row = next(row for row in status["devices"] if row["id"] == scene.BAD)
    bad_row.update(id=NEW_CARD, hardwareID=NEW_CARD, serial="1650000000001")
    replacement = Change(
        sequence=1,
        time=now(),
        type="DeviceReplaced",
        device=NEW_CARD,
        hardware_id=NEW_CARD,
        replaced=scene.BAD,
        replaced_hardware_id=scene.BAD,
        message="A new card is in the slot",
    )
    history["changes"] = [replacement.to_json()]
    return objects


@pytest.fixture(scope="module")
def files(saved, tmp_path_factory):
    """The addresses of exports. These commands run before the browser takes this thread's event loop."""
    folder = tmp_path_factory.mktemp("exports")
    inputs = {
        "scene": saved,
        "odd": scene.save(folder / "odd.json", odd_objects()),
        "replaced": scene.save(folder / "replaced.json", objects_with_replacement()),
        "bad-node": scene.save(folder / "bad-node.json", build_fleet_with_bad_node()),
        "empty": scene.save(folder / "empty.json", []),
        "released": ROOT / "tests/upgrade/released/31d9ff5/devicehistories.json",
    }
    for name, histories in inputs.items():
        done = commands.run("ui", "--histories", histories, "--export", folder / f"{name}.html")
        assert done.returncode == 0, done.stderr
    return {name: (folder / f"{name}.html").as_uri() for name in inputs}


@pytest.fixture(scope="module")
def holds(saved):
    return json.loads(commands.run("history", "--histories", saved, "-o", "json").stdout)


@pytest.fixture(scope="module")
def browser(has_chromium, files, holds):
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def served(saved):
    with serving("--histories", saved) as ui:
        yield ui.address


@pytest.fixture(params=["served", "exported"])
def address(request, served, files):
    return served if request.param == "served" else files["scene"]


@pytest.fixture
def page(browser):
    with tab(browser) as opened:
        yield opened


def rows(page, table):
    return page.get_by_role("table", name=table).locator("tbody tr")


def test_the_fleet_tells_each_state_in_words_and_puts_trouble_first(page, address):
    page.goto(address)
    expect(page.locator(".node h2")).to_have_text(["gpu-01", "gpu-04", "gpu-02", "gpu-03", "gpu-05", "gpu-06"])
    for device, words in {
        scene.CORDONED: "Cordoned · RMA-123",
        scene.BROKEN: "Unhealthy · Xid79",
        scene.SHARED: "40 GiB of 79.6 GiB",
    }.items():
        expect(page.get_by_role("link", name=device)).to_contain_text(words)

    page.get_by_role("link", name="1 Unhealthy").click()
    expect(page.locator(".cell")).to_have_count(1)
    page.go_back()
    page.get_by_role("searchbox", name="Filter").press_sequentially("search/rank")
    expect(page.locator(".cell")).to_have_count(1)
    page.reload()
    expect(page.locator(".cell")).to_have_accessible_name(re.compile(scene.SHARED))


def test_links_lead_from_a_failed_job_to_all_that_ran_on_its_card(page, address, holds):
    on_card = [hold for hold in holds if scene.BAD in hold["devices"]]
    job = next(hold["owner"] for hold in on_card if hold.get("failed"))
    page.goto(address)
    page.keyboard.press("/")
    page.keyboard.type(f"{job.removeprefix('Job/')[1:].upper()}\n")

    page.get_by_role("link", name=job, exact=True).click()
    expect(page.locator("h1")).to_have_text(job)
    rows(page, "Holds").get_by_title(scene.BAD).click()
    expect(page.locator("h1")).to_have_text(scene.BAD)
    page.get_by_role("link", name="See everything that ran on it").click()

    expect(rows(page, "Holds").locator("td:first-child")).to_have_text(
        [f"{hold['namespace']}/{hold['pod']}" for hold in on_card]
    )
    expect(page.locator(".labels a")).to_have_text(["gpu-02", scene.BAD[:12]])
    expect(page.locator(".portrait")).to_contain_text("NVIDIA H100")
    expect(page.locator(".source")).to_contain_text("cluster.json")


def test_usage_and_suspects(page, address):
    page.goto(f"{address}#/usage")
    expect(rows(page, "Usage")).to_have_count(4)
    page.get_by_label("Grouping", exact=True).select_option("By label app")
    expect(rows(page, "Usage").filter(has_text="None")).to_contain_text("4.5")  # Two quarters of a card, for 9 hours.

    page.get_by_role("link", name="Suspects").click()
    expect(page.get_by_role("article")).to_have_text(re.compile(rf"{scene.BAD}.*Suspect\d+ of \d+ runs failed"))
    expect(page.get_by_role("article")).to_contain_text(f"devledger cordon {scene.BAD[:12]}")
    page.get_by_role("link", name="See everything that ran on it").click()
    expect(page.locator("h1")).to_have_text(scene.BAD)


def test_a_bad_node_is_a_suspect_of_its_own_with_the_command_for_a_node(page, files):
    page.goto(f"{files['bad-node']}#/suspects")
    suspect = page.get_by_role("article")
    expect(suspect.get_by_role("heading")).to_contain_text("node-2 (whole node)")
    expect(suspect.locator("code")).to_have_text("kubectl cordon node-2")


def test_a_replaced_suspect_has_no_cordon_command_and_both_cards_show_the_replacement(page, files):
    page.goto(f"{files['replaced']}#/suspects")
    suspect = page.get_by_role("article")
    expect(suspect).to_have_text(re.compile(f"{scene.BAD}.*This device is gone from gpu-02"))
    expect(suspect).not_to_contain_text("cordon")

    page.goto(f"{files['replaced']}#/timeline?node=gpu-02")
    expect(rows(page, "Hardware changes")).to_have_count(1)
    chart = page.get_by_role("application")
    replacement_tip = page.locator(".tip").filter(has_text="A new card is in the slot")
    for card in (scene.BAD, NEW_CARD):
        # The replacement is the latest mark of its row, so it is found by moving along the row from the right.
        label = page.locator(".labels a").filter(has_text=card[:12])
        label.scroll_into_view_if_needed()
        row, canvas = label.bounding_box(), chart.bounding_box()
        for from_right in range(2, 60, 3):
            page.mouse.move(canvas["x"] + canvas["width"] - from_right, row["y"] + row["height"] / 2)
            if replacement_tip.is_visible():
                break
        expect(replacement_tip).to_be_visible()
        page.mouse.move(0, 0)
        expect(replacement_tip).to_be_hidden()


def test_the_keyboard_reaches_a_cell_and_each_bar(page, files, holds):
    page.goto(files["scene"])
    page.get_by_role("link", name="gpu-04").focus()
    for key in ("Tab", "ArrowDown", *["ArrowRight"] * 5, "Enter"):
        page.keyboard.press(key)
    expect(page.locator("h1")).to_have_text(scene.BAD)
    expect(page.locator("main")).to_be_focused()

    page.get_by_role("link", name="See everything that ran on it").press("Enter")
    page.get_by_role("application").focus()
    for hold in [hold for hold in holds if scene.BAD in hold["devices"]][:3]:
        page.keyboard.press("ArrowLeft")
        expect(page.locator(".chosen")).to_contain_text(hold["pod"])

    page.goto(f"{files['scene']}#/timeline?node=gpu-04")
    expect(rows(page, "Hardware changes")).to_contain_text("Xid 79")
    page.get_by_role("application").focus()
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("h1")).to_have_text(scene.BROKEN)


def test_zoom_and_pan_have_an_address_and_the_server_answers_for_that_period(page, served, holds):
    page.goto(f"{served}#/timeline")
    shown, box = page.locator(".range"), page.get_by_role("application").bounding_box
    whole = shown.inner_text()
    page.get_by_role("button", name="Zoom in").click()
    page.wait_for_url(re.compile("from="))
    zoomed = page.url
    page.mouse.move(box()["x"] + 500, box()["y"] + 50)
    page.mouse.down()
    page.mouse.move(box()["x"] + 800, box()["y"] + 50)
    page.mouse.up()
    page.wait_for_url(lambda url: url < zoomed)  # Earlier, since times sort as text.
    panned = shown.inner_text()
    page.reload()
    expect(shown).to_have_text(panned)
    assert panned != whole

    page.get_by_role("button", name="Only this period").click()
    expect(page.get_by_label("Period")).to_have_value("Custom period")
    expect(page.locator(".heading p")).to_have_text(re.compile(r"\d+ holds: \d+ failed, 0 running"))
    assert 0.4 < int(page.locator(".heading p").inner_text().split()[0]) / len(holds) < 0.7


def test_a_bar_tells_of_itself_and_of_what_is_estimated_or_missing(page, files):
    page.goto(f"{files['odd']}#/timeline")
    expect(page.locator(".source summary")).to_have_text(re.compile(r"Data before .+ may be missing \(1 node\)"))
    expect(page.locator(".labels a")).to_have_count(2)
    chart = page.get_by_role("application")
    width = chart.bounding_box()["width"]
    # The row's margin has no bar, so what is faint there is the hatching. It ends two of the four hours ago.
    opacity = chart.evaluate("(it) => [...it.getContext('2d').getImageData(0, 25, it.width, 1).data]")[3::4]
    assert max(x for x, alpha in enumerate(opacity) if 0 < alpha < 255) == pytest.approx(width / 2, abs=10)

    chart.hover(position={"x": width / 2, "y": 37})
    expect(page.locator(".tip")).to_contain_text("team/odd")
    chart.click(position={"x": width / 2, "y": 37})
    expect(page.locator(".chosen")).to_contain_text("Lasted~3h")


def test_markup_stays_text(page, files):
    named = (f"timeline?{urlencode({'device': MARKUP})}", f"search?{urlencode({'q': MARKUP})}")
    for view in ("fleet", "timeline", "usage?by=label:app", "usage?by=device", "suspects", *named):
        page.goto("about:blank")
        page.goto(f"{files['odd']}#/{view}")
        expect(page.locator("main .card").filter(has_text=MARKUP).first).to_be_visible()
        expect(page.locator("img")).to_have_count(0)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_view_fits_a_phone_and_is_legible(browser, files, scheme):
    weakest = (ROOT / "tests/web/contrast.js").read_text()
    with tab(browser, viewport={"width": 360, "height": 740}, color_scheme=scheme) as page:
        for view in VIEWS:
            page.goto("about:blank")
            page.goto(f"{files['scene']}#/{view}")
            expect(page.locator("main .card").first).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == 360, view
            contrast, text = page.evaluate(weakest)
            assert contrast >= 4.5, (view, text)


def test_an_empty_page_says_what_to_do(page, files):
    page.goto(files["empty"])
    expect(page.locator(".blank")).to_contain_text("A pod shows here as soon as it gets a device")
    for view, advice in {"Fleet": "kubectl get dhist,dinv", "Usage": "longer", "Suspects": "longer"}.items():
        page.get_by_role("link", name=view).click()
        expect(page.locator(".blank")).to_contain_text(advice)


def test_histories_of_the_released_version(page, files):
    page.goto(files["released"])
    expect(rows(page, "Holds").filter(has_text="SIM-2").first).to_contain_text("node-1")
    expect(page.locator(".notice")).to_contain_text("An earlier release recorded")


def test_the_page_says_when_it_waits_when_its_address_is_wrong_and_when_its_server_has_ended(page, saved):
    with serving("--histories", saved) as ui:
        page.route("**/api/usage*", lambda route: None)  # The request is held back until the route is taken away.
        with page.expect_request("**/api/usage*"):
            page.goto(f"{ui.address}#/usage?since=soon")
        expect(page.locator(".blank")).to_contain_text("Loading")
        page.unroute_all()
        expect(page.locator(".blank")).to_contain_text('"soon" is not a duration')
        page.get_by_role("link", name="Fleet").click()
    expect(page.get_by_role("alert")).to_contain_text("Start devledger ui again")
    expect(page.locator("#link")).to_contain_text("Disconnected")
    expect(page.locator(".cell")).to_have_count(48)
