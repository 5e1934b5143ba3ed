"""Every object that the docs and examples show is one that the API server accepts."""

import re
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
# Those of other projects have no CRD in the sandbox.
KNOWN = re.compile(r"v1|(apps|batch|devledger\.io|[a-z.]+\.k8s\.io)/v\w+")


def objects(page):
    text = page.read_text()
    blocks = (
        [text] if page.suffix == ".yaml" else re.findall(r"^ *```yaml\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    )
    documents = (document for block in blocks for document in yaml.safe_load_all(block))
    return [
        each for each in documents if KNOWN.fullmatch(each.get("apiVersion", "")) and each["kind"] != "Kustomization"
    ]


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*.yaml"))]


@pytest.mark.parametrize("page", list(filter(objects, PAGES)), ids=lambda page: page.name)
def test_the_api_server_accepts_the_examples(simulated_cluster, page):
    shown = objects(page)
    for each in shown:
        each["metadata"].pop("namespace", None)
    done = simulated_cluster.kubectl(
        "apply", "--dry-run=server", "--validate=strict", "-f-", stdin=yaml.safe_dump_all(shown)
    )
    assert done.stdout.count("(server dry run)") == len(shown)


@pytest.mark.parametrize("page", [page for page in PAGES if page.suffix == ".md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]
