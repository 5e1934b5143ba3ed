import os
import shutil

import pytest

from tests.web import scene
from tests.web.browser import MISSING


@pytest.fixture(scope="session")
def has_chromium():
    if not shutil.which("chromium"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(MISSING)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return scene.save(tmp_path_factory.mktemp("scene") / "cluster.json", scene.objects())
