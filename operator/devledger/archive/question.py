"""What a request asks, from kubectl's selectors or from the parameters that devledger's commands send. Pure."""

import base64
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

import orjson
from pydantic import TypeAdapter, ValidationError

from devledger.api.errors import InputError, describe
from devledger.devices import selector
from devledger.devices.selector import Selector
from devledger.history.filters import Filter
from devledger.history.parsing import label_terms, moment

P = TypeVar("P", bound=tuple[object, ...])

MOST_ROWS = 1000
OF_CHANGES = ("node", "device", "resource", "model", "since", "until")
OF_HOLDS = (*OF_CHANGES, "metadata.namespace", "pod", "owner", "failed")

_FIELD = re.compile(r"(?P<name>[\w.]+)==?(?P<value>(\\.|[^\\,])*)(,|$)")


@dataclass(frozen=True)
class Question:
    wanted: Filter
    by: str
    selector: Selector
    now: datetime
    limit: int | None
    token: str | None
    """Where the page before ended."""

    @property
    def page_size(self) -> int:
        return min(self.limit or MOST_ROWS, MOST_ROWS)

    def after(self, place: type[P]) -> P | None:
        if not self.token:
            return None
        with suppress(ValueError):
            found = TypeAdapter(place).validate_json(base64.urlsafe_b64decode(self.token))
            if all(part.bit_length() < 63 for part in found if isinstance(part, int)):
                return found
        raise InputError("continue: is not a token that this list gave")


def token_of(place: tuple[object, ...]) -> str:
    return base64.urlsafe_b64encode(orjson.dumps(list(place))).decode()


@contextmanager
def _named(parameter: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{parameter}: {error}") from None
    except ValidationError as error:
        raise InputError(f"{parameter}: {describe(error)}") from None


def _fields(text: str, known: Collection[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    position = 0
    while position < len(text):
        term = _FIELD.match(text, position)
        if not (term and term["name"] in known) or term["name"] in found:
            takes = f"FIELD=VALUE, once each, for {', '.join(known)}" if known else "none"
            raise InputError(f'cannot select by "{text[position:][:100]}"; this list takes {takes}')
        found[term["name"]], position = re.sub(r"\\(.)", r"\1", term["value"]), term.end()
    return found


def _narrowed(wanted: Filter, fields: Mapping[str, str], now: datetime) -> Filter:
    changes: dict[str, object] = {}
    for name, value in fields.items():
        match name:
            case "device" | "owner":
                changes[f"{name}s"] = (value,)
            case "since" | "until":
                changes[name] = moment(value, now)
            case "failed" if value != "true":
                raise InputError("failed can only be true")
            case "failed":
                changes[name] = True
            case "node" | "resource" | "model" | "pod" | "metadata.namespace":
                changes[name.removeprefix("metadata.")] = value
    return wanted.replace(**changes)


def parse(query: Mapping[str, str], known: Collection[str], now: datetime) -> Question:
    """`known` are the fields that the list can select by."""
    if not re.fullmatch("[0-9]{0,18}", limit := query.get("limit", "")):
        raise InputError("limit: must be a number")
    with _named("now"):
        now = moment(query["now"], now) if "now" in query else now
    with _named("filter"):
        wanted = Filter.model_validate_json(query.get("filter", "{}"))
    with _named("labelSelector"):
        labels = label_terms(query.get("labelSelector", ""))
        if labels and "pod" not in known:
            raise InputError("this list has no labels")
    with _named("fieldSelector"):
        fields = _fields(query.get("fieldSelector", ""), known)
        wanted = _narrowed(wanted.replace(labels=wanted.labels + labels), fields, now)
    with _named("select"):
        devices = selector.parse(query.get("select", ""))
    by = fields.get("by") or query.get("by", "namespace")
    return Question(wanted, by, devices, now, int(limit or 0) or None, query.get("continue"))
