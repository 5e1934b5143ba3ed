"""Builds the page as one HTML document that loads no other file.

The style sheets are inlined, and each JavaScript module becomes a data: URL in an import map. The served page requests
its data from the API. An exported page has the data embedded as JSON.
"""

import re
import secrets
from base64 import b64encode
from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from string import Template
from typing import NamedTuple

import orjson

from devledger.api.model import Json

# A module at a data: URL cannot resolve `./dom.js`, so the `./` is removed and the import map resolves `dom.js`.
_RELATIVE_IMPORT_PREFIX = re.compile(r'(?<= from ")\./')
_EXPORT_PLACEHOLDER = "\0"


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


def _read_style_sheets(page: Traversable) -> str:
    """Joins the style sheets. page.css comes first, so that the sheet of a view can override it."""
    sheets = [file for file in page.iterdir() if file.name.endswith(".css")]
    sheets.sort(key=lambda file: (file.name != "page.css", file.name))
    return "".join(file.read_text("utf-8") for file in sheets)


def iter_export(recorded: Json) -> Iterator[str]:
    """Yields a document with the data embedded. It comes in pieces, because it can be as large as a dump."""
    before_data, _, after_data = build_document(is_export=True).html.rpartition(_EXPORT_PLACEHOLDER)
    yield before_data
    yield from _iter_script_json(recorded)
    yield after_data


def _iter_script_json(value: object) -> Iterator[str]:
    """Yields the same text as `_to_script_json`, with each element of a list or an iterator as a piece of its own."""
    if isinstance(value, dict):
        yield "{"
        for position, (key, member) in enumerate(value.items()):
            separator = "," if position else ""
            yield f"{separator}{_to_script_json(key)}:"
            yield from _iter_script_json(member)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for position, element in enumerate(value):
            separator = "," if position else ""
            yield separator + _to_script_json(element)
        yield "]"
    else:
        yield _to_script_json(value)


def build_document(*, is_export: bool = False) -> Document:
    """Returns the document with a new nonce. An export may make no requests, and has a placeholder for its data."""
    page = files("devledger.web") / "page"
    modules = {file.name: _to_data_url(file) for file in page.iterdir() if file.name.endswith(".js")}
    nonce = secrets.token_urlsafe()
    directives = (
        "default-src 'none'",
        f"script-src 'nonce-{nonce}'",
        f"style-src 'nonce-{nonce}'",
        "img-src data:",
        "connect-src 'none'" if is_export else "connect-src 'self'",
        "base-uri 'none'",
        "form-action 'none'",
        "require-trusted-types-for 'script'",
    )
    policy = "; ".join(directives)
    html = Template((page / "index.html").read_text("utf-8")).substitute(
        policy=policy,
        nonce=nonce,
        style=_read_style_sheets(page),
        modules=_to_script_json({"imports": modules}),
        recorded=_EXPORT_PLACEHOLDER if is_export else "null",
    )
    return Document(html, policy)
