"""The page's controls, used as people use them: menus, date fields, keys, taps and the Back button."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.web import scene
from tests.web.browser import ZONE, chromium, serving, tab

NEW_YEARS_EVE = datetime(2026, 1, 1, 5, tzinfo=UTC)
"""In the browser's zone, it is still Wednesday, the 31st of December."""
WINTER_RUNS = {
    "utc-night": datetime(2025, 12, 21, 2, tzinfo=UTC),
    "pacific-morning": datetime(2025, 12, 21, 17, tzinfo=UTC),
    "november": datetime(2025, 12, 1, 3, tzinfo=UTC),
}


def winter_objects():
    rows = scene.rows_of("winter")
    holds = []
    for pod, start in WINTER_RUNS.items():
        holds.append(scene.hold(f"team/{pod}", rows[:1], start, start + timedelta(hours=1), "Succeeded"))
    return scene.node_objects("winter", rows, holds, datetime(2025, 1, 1, tzinfo=UTC))


@pytest.fixture(scope="module")
def browser(has_chromium):
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def served(saved):
    with serving("--histories", saved) as ui:
        yield ui.address


@pytest.fixture(scope="module")
def winter(tmp_path_factory):
    with serving("--histories", scene.save(tmp_path_factory.mktemp("winter") / "saved.json", winter_objects())) as ui:
        yield ui.address


@pytest.fixture
def page(browser):
    with tab(browser) as opened:
        yield opened


def pods(page):
    return page.get_by_role("table", name="Holds").locator("tbody td:first-child")


def scroll_position(page):
    return page.evaluate("scrollY")


def test_the_period_menu_shows_what_was_chosen_by_mouse_by_key_and_by_going_back(page, winter):
    page.clock.set_fixed_time(NEW_YEARS_EVE)
    page.goto(f"{winter}#/timeline")
    menu = page.get_by_label("Period", exact=True)
    ends = page.locator(".ends")
    menu.select_option("Last month")
    expect(pods(page)).to_have_text(["team/november"])
    expect(menu).to_have_value("Last month")
    expect(ends).to_have_text(f"From Nov 1, 2025, 00:00 until Dec 1, 2025, 00:00 ({ZONE})")
    expect(page.get_by_label("Last day")).to_have_value("2025-11-30")

    menu.focus()
    for option, start in {"This month": "Dec 1,", "Last week": "Dec 22,", "This week": "Dec 29,"}.items():
        page.keyboard.press("ArrowUp")
        expect(ends).to_contain_text(f"From {start}")
        expect(menu).to_have_value(option)
    expect(menu).to_be_focused()
    page.go_back()
    expect(menu).to_have_value("Last week")


def test_typed_dates_are_counted_in_the_zone_that_labels_them(page, winter):
    page.goto(f"{winter}#/timeline")
    expect(pods(page)).to_have_count(3)
    for field in ("First day", "Last day"):
        page.get_by_label(field).focus()
        page.keyboard.type("12212025")
    expect(page.locator(".ends")).to_have_text(f"From Dec 21, 2025, 00:00 until Dec 22, 2025, 00:00 ({ZONE})")
    expect(pods(page)).to_have_text(["team/pacific-morning"])
    expect(page.get_by_label("Period", exact=True)).to_have_value("Custom period")

    page.get_by_role("link", name="Usage").click()
    usage = page.get_by_role("table", name="Usage")
    expect(usage).to_contain_text("1.00")
    page.get_by_label("Time zone").select_option("UTC")
    expect(page.locator(".ends")).to_contain_text("(UTC)")
    expect(usage).to_contain_text("2.00")


def test_an_address_means_what_the_commands_flags_mean(page, winter):
    page.goto(f"{winter}#/timeline?failed=false&since=2025-12-21T00:00")
    expect(pods(page)).to_have_text(["team/pacific-morning"])
    expect(page.get_by_role("link", name="Failed only")).not_to_have_attribute("aria-current", "true")
    for query, message in {
        "since=2025-12-22&until=2025-12-21": "is not before its end",
        "failed=maybe": '"maybe" is neither true nor false',
        "since=1d&timezone=Mars": '"Mars" is not a time zone',
    }.items():
        page.goto(f"{winter}#/timeline?{query}")
        expect(page.locator(".blank")).to_contain_text(message)


def test_the_zoom_buttons_stay_put_and_failed_only_keeps_the_zoom_the_scroll_and_the_focus(page, served):
    page.goto(f"{served}#/timeline")
    box = page.get_by_role("button", name="Zoom in").bounding_box()
    ranges = set()
    for _ in range(3):
        page.mouse.click(box["x"] + 10, box["y"] + 10)
        ranges.add(page.locator(".range").inner_text())
    assert len(ranges) == 3
    assert page.get_by_role("button", name="Zoom in").bounding_box() == box
    zoomed = page.locator(".range").inner_text()

    page.evaluate("scrollTo(0, 40)")
    failed_only = page.get_by_role("link", name="Failed only")
    failed_only.click()
    expect(page.locator(".heading p")).to_have_text(re.compile(r"^(\d+) holds: \1 failed"))
    expect(page.locator(".range")).to_have_text(zoomed)
    expect(failed_only).to_be_focused()
    assert scroll_position(page) == 40


def test_show_more_and_back_keep_the_place(page, served):
    page.goto(f"{served}#/timeline")
    expect(pods(page)).to_have_count(50)
    page.locator(".rows").evaluate("rows => rows.scrollTo(0, 500)")
    more = page.get_by_role("button", name="Show more")
    more.focus()
    position = scroll_position(page)
    page.keyboard.press("Enter")
    expect(pods(page)).to_have_count(100)
    expect(more).to_be_focused()
    assert scroll_position(page) == position

    pod = pods(page).nth(80).get_by_role("link")
    pod.focus()
    position = scroll_position(page)
    page.keyboard.press("Enter")
    expect(pods(page)).to_have_count(1)
    assert scroll_position(page) == 0
    page.go_back()
    expect(pod).to_be_focused()
    assert scroll_position(page) == position
    expect(page.locator(".rows")).to_have_js_property("scrollTop", 500)


def test_a_tapped_bar_shows_its_details_on_a_phones_screen(browser, served):
    with tab(browser, viewport={"width": 360, "height": 640}, has_touch=True, is_mobile=True) as page:
        page.goto(f"{served}#/timeline?pod=rank-0")
        expect(pods(page)).to_have_count(1)
        chart = page.get_by_role("application")
        chart.evaluate("canvas => canvas.scrollIntoView({block: 'end'})")
        box = chart.bounding_box()
        page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + 37)

        details = page.locator(".chosen")
        expect(details).to_contain_text("search/rank-0")
        expect(details).to_be_in_viewport(ratio=0.99)
        assert chart.bounding_box()["y"] + 45 <= details.bounding_box()["y"]
        page.get_by_role("button", name="Close the details").tap()
        expect(details).to_contain_text("Choose a bar")


def test_a_live_update_leaves_the_focus_on_its_card_and_half_typed_text_alone(page, served):
    with page.expect_response("**/api/fleet*") as first:
        page.goto(served)
    fleet = first.value.json()
    (node,) = [node for node in fleet["nodes"] if node["name"] == "gpu-05"]

    def send_update():
        fleet.update(nodes=[node], revision=fleet["revision"] + 1)
        page.route("**/api/fleet*", lambda route: route.fulfill(json=fleet))

    card = page.get_by_role("link", name=node["devices"][3]["id"])
    card.focus()
    node["devices"] = node["devices"][1:]
    node["devices"][0]["health"] = "Unhealthy"
    send_update()
    expect(page.locator(".node h2").nth(2)).to_have_text("gpu-05")
    expect(card).to_be_focused()

    page.get_by_role("link", name="Timeline").click()
    expect(pods(page)).to_have_count(50)
    notes = page.locator(".source details")
    notes.locator("summary").click()
    first_day = page.get_by_label("First day")
    first_day.focus()
    page.keyboard.type("1221")
    with page.expect_response("**/api/timeline*"):
        node["devices"][0]["health"] = "Healthy"
        send_update()
    expect(notes).to_have_attribute("open", "")
    page.keyboard.type("2025")
    expect(first_day).to_have_value("2025-12-21")


def test_a_redraw_gives_each_kind_of_control_the_state_that_its_view_asks_for(page, served):
    page.goto(served)
    page.evaluate(
        """async () => {
          const { h, patch } = await import("dom.js");
          const form = document.body.appendChild(h("div"));
          window.draw = (checked, text, options, chosen) => patch(
            form,
            h("input", { type: "checkbox", checked, "aria-label": "Box", "data-key": "box" }),
            h("input", { value: text, "aria-label": "Text" }),
            h("select", { "aria-label": "Menu" }, options.map((name) =>
              h("option", { selected: name === chosen, "data-key": name }, name))),
          );
          draw(false, "one", ["a", "b"], "a");
        }"""
    )
    box, text, menu = (page.get_by_label(name, exact=True) for name in ("Box", "Text", "Menu"))
    box.check()
    text.fill("typed")
    page.evaluate("draw(false, 'one', ['x', 'y', 'z'], 'y')")
    expect(box).not_to_be_checked()
    expect(text).to_have_value("typed")
    expect(menu).to_have_value("y")
    page.evaluate("draw(true, 'two', ['y', 'x'], 'x')")
    expect(box).to_be_checked()
    expect(text).to_have_value("two")
    expect(menu).to_have_value("x")
