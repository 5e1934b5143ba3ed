"""Builds the page as one HTML document that loads no other file.

The style sheet is inlined, and each JavaScript module becomes a data: URL in an import map. The served page requests
its data from the API. An exported page has the data embedded as JSON.
"""

import re
import secrets
from base64 import b64encode
from importlib.resources import files
from importlib.resources.abc import Traversable
from string import Template
from typing import NamedTuple

import orjson

from devledger.api.model import Json

# A module at a data: URL cannot resolve `./dom.js`, so the `./` is removed and the import map resolves `dom.js`.
_RELATIVE_IMPORT_PREFIX = re.compile(r'(?<= from ")\./')


class Document(NamedTuple):
    html: str
    policy: str
    """The Content-Security-Policy. It allows only the page's own code, and forbids turning strings into markup."""


def _to_script_json(value: object) -> str:
    """Returns JSON that is safe in a <script> element: `<` is escaped, so that no string can close the element."""
    return orjson.dumps(value).decode().replace("<", "\\u003c")


def _to_data_url(file: Traversable) -> str:
    source = _RELATIVE_IMPORT_PREFIX.sub("", file.read_text("utf-8"))
    module = f"{source}//# sourceURL={file.name}"  # Stack traces then show the file's name in place of the URL.
    return f"data:text/javascript;charset=utf-8;base64,{b64encode(module.encode()).decode()}"


def build_document(recorded: Json | None = None) -> Document:
    """Returns the document with a new nonce. `recorded` is the data of an export, which may make no requests."""
    page = files("devledger.web") / "page"
    modules = {file.name: _to_data_url(file) for file in page.iterdir() if file.name.endswith(".js")}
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
        modules=_to_script_json({"imports": modules}),
        recorded=_to_script_json(recorded),
    )
    return Document(html, policy)
