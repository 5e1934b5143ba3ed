"""The manual's pages, and the examples in them."""

import os
import re
import subprocess

from tools.manifests import ROOT

DOCS = ROOT / "docs"
PAGES = {"README.md": ROOT / "README.md", "docs/README.md": DOCS / "README.md"}
"""Every page by its name. That of a page in one of the manual's folders is like `tasks/bill-teams.md`."""
PAGES |= {page.relative_to(DOCS).as_posix(): page for page in sorted(DOCS.glob("*/*.md"))}
# These need a registry, or would change the Python that runs the tests.
_SKIPPED = ("docker ", "pip ")


def blocks(page, language):
    """The text of each fenced block in this language."""
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)


def examples(name):
    """The scripts in the page's `sh` blocks."""
    return blocks(PAGES[name], "sh")


def transcript(name):
    """Each command in the page's `console` blocks, paired with the output that the page shows for it."""
    text = "".join(blocks(PAGES[name], "console"))
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)


def prose(page):
    """The page's text without its fenced blocks."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def table_rows(page):
    """The cells of each row in the page's tables, without the header rows."""
    rows = []
    for line in prose(page).splitlines():
        if line.startswith("|---"):
            rows.pop()
        elif line.startswith("|"):
            cells = re.split(r"(?<!\\)\|", line)[1:-1]
            rows.append([cell.strip() for cell in cells])
    return rows


def shell(script, folder, env):
    """Runs the script and returns what it prints. Each of its commands must succeed."""
    lines = "\n".join(line for line in script.splitlines() if not line.startswith(_SKIPPED))
    command = ["bash", "-euo", "pipefail", "-c", lines]
    done = subprocess.run(command, cwd=folder, env=os.environ | env, input="", capture_output=True, text=True)
    assert done.returncode == 0, f"{lines}\n{done.stdout}{done.stderr}"
    return done.stdout
