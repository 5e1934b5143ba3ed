"""Every relative link and anchor in the project's Markdown files resolves, and the index lists every page."""

import re

import pytest

from tests.support.manual import DOCS, PAGES, prose
from tools.manifests import ROOT

FILES = sorted({*ROOT.glob("*.md"), *PAGES.values()})


def relative_links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def anchors(page):
    """The anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", FILES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    (tmp_path / "other.md").write_text("## 2. Write `a.yaml`\n\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    good = ["#title", "other.md", "other.md#2-write-ayaml", "https://example.com/#anything"]
    bad = ["#subtitle", "gone.md", "other.md#title", "other.md#comment"]
    page.write_text("# Title\n\n" + " ".join(f"[text]({link})" for link in good + bad))
    assert broken_links(page) == bad


def test_the_index_lists_every_page():
    listed = {DOCS / link for link in relative_links(DOCS / "README.md")}
    assert set(DOCS.glob("*/*.md")) - listed == set()
