"""Every object that the docs and examples show is one that the API server accepts."""

import re

import pytest
import yaml

from tests.support.manual import PAGES, blocks
from tools.manifests import ROOT

# The sandbox has no CRDs for the API groups of other projects.
KNOWN = re.compile(r"v1|(apps|batch|devledger\.io|[a-z.]+\.k8s\.io)/v\w+")


def objects(page):
    texts = [page.read_text()] if page.suffix == ".yaml" else blocks(page, "yaml")
    manifests = []
    for text in texts:
        for document in yaml.safe_load_all(text):
            if KNOWN.fullmatch(document.get("apiVersion", "")) and document["kind"] != "Kustomization":
                manifests.append(document)
    return manifests


FILES = [*PAGES.values(), *sorted(ROOT.glob("examples/*.yaml"))]


@pytest.mark.parametrize("page", list(filter(objects, FILES)), ids=lambda page: page.name)
def test_the_api_server_accepts_the_examples(simulated_cluster, page):
    shown = objects(page)
    for manifest in shown:
        manifest["metadata"].pop("namespace", None)
    done = simulated_cluster.kubectl(
        "apply", "--dry-run=server", "--validate=strict", "-f-", stdin=yaml.safe_dump_all(shown)
    )
    assert done.stdout.count("(server dry run)") == len(shown)
