"""Runs `devledger ui` and headless Chromium, and times what the page draws."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from playwright.sync_api import Page

from benchmarks.figures import Figure, milliseconds, percentile
from benchmarks.stage import Stage
from tests.web import browser

# Playwright's own waiting looks only twice a second, which is too coarse for a target of one second.
_UNTIL_SHOWN = """async (selector) => {
  await new Promise((resolve, reject) => {
    const fail = () => reject(new Error(`no ${selector} in: ${document.body.innerText.slice(0, 500)}`));
    const timeout = setTimeout(fail, 240_000);
    const observer = new MutationObserver(check);
    function check() {
      if (!document.querySelector(selector)) return;
      observer.disconnect();
      clearTimeout(timeout);
      resolve();
    }
    observer.observe(document, { subtree: true, childList: true, attributes: true });
    check();
  });
  await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
}"""
_UNTIL_DRAWN = """async (element, [type, given]) => {
  const started = performance.now();
  if (type === "input") element.value = given;
  element.dispatchEvent(type === "input" ? new Event(type) : new KeyboardEvent(type, given));
  await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
  return (performance.now() - started) / 1000;
}"""


class ServedPage(NamedTuple):
    tab: Page
    """It is still blank."""
    address: str
    pid: int


@contextmanager
def serve_page(stage: Stage) -> Iterator[ServedPage]:
    """Yields as soon as a new `devledger ui` has printed its address. The browser is started before it."""
    config = stage.sandbox.environment()["KUBECONFIG"]
    with browser.chromium() as chromium, browser.tab(chromium) as tab, browser.serving("--kubeconfig", config) as ui:
        tab.set_default_timeout(120_000)
        yield ServedPage(tab, ui.address, ui.pid)


def wait_until_shown(tab: Page, selector: str) -> None:
    tab.evaluate(_UNTIL_SHOWN, selector)


def measure_response(what: str, tab: Page, selector: str, events: list[tuple[str, object]]) -> Figure:
    """Sends each event to the element, and times it until the next frame."""
    times = [tab.locator(selector).evaluate(_UNTIL_DRAWN, list(event)) for event in events]
    median = statistics.median(times)
    value = f"{milliseconds(median)}, p95 {milliseconds(percentile(times, 0.95))}"
    return Figure(f"{what}, until it is drawn, median", value, "", "< 100 ms", median < 0.1)
