"""Takes the README's picture again, of the simulated fleet: `python -m tests.web.screenshot`."""

import contextlib
import tempfile
from pathlib import Path

from tests.web import scene
from tests.web.browser import chromium, serving, tab
from tools.manifests import ROOT


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        saved = scene.save(Path("simulated-fleet.json"), scene.objects())
        size = {"width": 1280, "height": 860}
        with (
            serving("--histories", saved) as ui,
            chromium() as browser,
            tab(browser, viewport=size, timezone_id="UTC") as page,
        ):
            page.goto(f"{ui.address}#/timeline")
            page.locator(".labels a").first.wait_for()
            chart = page.locator(".chart").bounding_box()
            clip = {"x": 0, "y": 0, "width": size["width"], "height": chart["y"] + chart["height"] + 12}
            page.screenshot(path=ROOT / "docs/images/timeline.png", clip=clip, full_page=True)


if __name__ == "__main__":
    main()
