"""The page as one HTML document that loads nothing. The server sends it bare, and an export has its answers within."""

import re
import secrets
from base64 import b64encode
from importlib.resources import files
from importlib.resources.abc import Traversable
from string import Template
from typing import NamedTuple

import orjson

from devledger.api.model import Json

# A module at a data: address has no neighbours, so the import map knows each by its bare name.
_NEIGHBOUR = re.compile(r'(?<= from ")\./')


class Document(NamedTuple):
    html: str
    policy: str
    """Its Content-Security-Policy. It allows only the page's own code, and forbids that to make markup of text."""


def _inert(value: object) -> str:
    """JSON in which nothing can end the element that holds it."""
    return orjson.dumps(value).decode().replace("<", "\\u003c")


def _address(file: Traversable) -> str:
    module = f"{_NEIGHBOUR.sub('', file.read_text('utf-8'))}//# sourceURL={file.name}"
    return f"data:text/javascript;charset=utf-8;base64,{b64encode(module.encode()).decode()}"


def document(recorded: Json | None = None) -> Document:
    page = files("devledger.web") / "page"
    modules = {each.name: _address(each) for each in page.iterdir() if each.name.endswith(".js")}
    nonce = secrets.token_urlsafe()
    directives = (
        "default-src 'none'",
        f"script-src 'nonce-{nonce}'",
        f"style-src 'nonce-{nonce}'",
        "img-src data:",
        "connect-src 'none'" if recorded else "connect-src 'self'",
        "base-uri 'none'",
        "form-action 'none'",
        "require-trusted-types-for 'script'",
    )
    policy = "; ".join(directives)
    html = Template((page / "index.html").read_text("utf-8")).substitute(
        policy=policy,
        nonce=nonce,
        style=(page / "page.css").read_text("utf-8"),
        modules=_inert({"imports": modules}),
        recorded=_inert(recorded),
    )
    return Document(html, policy)
