"""Headless Chromium, and `devledger ui` as a process."""

import contextlib
import shutil
import signal
import subprocess
import sys
from functools import partial

from playwright.sync_api import expect, sync_playwright
from yarl import URL

MISSING = "the page's tests need `chromium` on the PATH"
ZONE = "America/Los_Angeles"
"""The browser's time zone. It is not UTC, so that a time which is counted in the wrong zone shows."""
_OFFLINE = ("quic", "background-networking", "component-update", "sync")


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        raise FileNotFoundError(MISSING)
    flags = ["--disable-gpu", "--disable-lcd-text", "--no-first-run", *(f"--disable-{name}" for name in _OFFLINE)]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=flags) as browser:
        yield browser


@contextlib.contextmanager
def serving(*arguments):
    """Gives the process, with the `address` that it has printed. Ctrl-C ends it, and `said` is then all else."""
    command = [sys.executable, "-m", "devledger", "ui", *map(str, arguments)]
    heeding = partial(
        signal.signal, signal.SIGINT, signal.SIG_DFL
    )  # A shell's background job passes on that it ignores it.
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=heeding
    ) as process:
        try:
            process.address = process.stdout.readline().strip()
            assert process.address, process.stderr.read()
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.said = "".join(process.communicate(timeout=30))
            finally:
                process.kill()


@contextlib.contextmanager
def tab(browser, **options):
    """A page that must raise no error, break no policy, and ask nothing of any other origin."""
    settings = {"viewport": {"width": 1440, "height": 900}, "locale": "en-US", "timezone_id": ZONE}
    with browser.new_context(**settings | options) as context:
        page, errors, asked = context.new_page(), [], set()
        expect.set_options(timeout=30_000)
        page.set_default_timeout(30_000)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda said: "Failed to load resource" in said.text or errors.append(said.text))
        page.on("request", lambda request: request.url.startswith("data:") or asked.add(URL(request.url).authority))
        yield page
        assert not errors
        assert asked <= {URL(page.url).authority}
