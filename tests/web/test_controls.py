"""The page's controls, used as people use them: menus, date fields, keys and the Back button."""

import pytest
from playwright.sync_api import expect

from tests.web.browser import chromium, serving, tab


@pytest.fixture(scope="module")
def browser(has_chromium):
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def served(saved):
    with serving("--histories", saved) as ui:
        yield ui.address


@pytest.fixture
def page(browser):
    with tab(browser) as opened:
        yield opened


def test_a_menu_shows_what_was_chosen_by_mouse_by_key_and_by_going_back(page, served):
    page.goto(f"{served}#/timeline")
    menu = page.get_by_label("Period", exact=True)
    menu.select_option("Last month")
    expect(page.get_by_text("No holds found").or_(page.get_by_role("application"))).to_be_visible()
    expect(menu).to_have_value("Last month")

    menu.focus()
    for option in ("This month", "Last week", "This week"):
        page.keyboard.press("ArrowUp")
        expect(page.locator(".loading")).to_have_count(0)
        expect(menu).to_have_value(option)
    expect(menu).to_be_focused()
    page.go_back()
    expect(menu).to_have_value("Last week")
