"""Parses the query parameters of a list request into a `Question`.

kubectl sends `fieldSelector`, `labelSelector`, `limit` and `continue`. devledger's own commands can say more: they send
a complete `Filter` as JSON in `filter`, and `by`, `select`, `unheld`, `splitBy`, `names`, `brief`, `warnings` and
`now`. A request may combine the two forms.
"""

import base64
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

import orjson
from pydantic import TypeAdapter, ValidationError

from devledger.api.errors import InputError, describe_validation_error
from devledger.devices import selector
from devledger.devices.selector import Selector
from devledger.history.filters import Filter
from devledger.history.parsing import parse_label_selector, parse_moment
from devledger.history.usage import DEFAULT_GROUPINGS, UsageOptions

Place = TypeVar("Place", bound=tuple[object, ...])

MAX_PAGE_SIZE = 1000
CHANGE_FIELDS = ("node", "device", "resource", "model", "since", "until")
"""What a field selector on changes may name."""
HOLD_FIELDS = (*CHANGE_FIELDS, "metadata.namespace", "pod", "owner", "failed")
"""What a field selector on holds may name."""
USAGE_FIELDS = (*HOLD_FIELDS, "by", "select", "unheld")
"""What a field selector on usage may name."""
_LIST_FIELDS = ("by", "select")  # A comma ends a term, so the entries of these lists may be terms of their own.

# `NAME=VALUE` or `NAME==VALUE`, up to the next comma. A backslash in the value escapes the next character.
_FIELD_TERM = re.compile(r"(?P<name>[\w.]+)==?(?P<value>(\\.|[^\\,])*)(,|$)")
_ESCAPED_CHARACTER = re.compile(r"\\(.)")
_QUOTED_CHARACTERS = 100


@dataclass(frozen=True)
class Question:
    """What one list request asks for."""

    wanted: Filter
    usage: UsageOptions
    """How usage is added up."""
    selector: Selector
    """Which devices count, in the lists of what is free."""
    now: datetime
    """The time from which durations count back, and up to which a running hold counts."""
    limit: int | None
    continue_token: str | None
    """Where the previous page ended."""
    asks_for_names: bool = False
    """Whether the list of gaps is to have the `KnownNames` too."""
    asks_for_brief_gaps: bool = False
    """Whether the list of gaps may sum up those of many nodes, and leave out which labels were recorded."""
    asks_for_warnings: bool = True
    """devledger's own commands ask for the gaps separately, and finding them takes long in a large fleet."""

    @property
    def page_size(self) -> int:
        return min(self.limit or MAX_PAGE_SIZE, MAX_PAGE_SIZE)

    def decode_continue_token(self, place_type: type[Place]) -> Place | None:
        """Returns the place of the previous page's last row, or None for the first page."""
        if not self.continue_token:
            return None
        with suppress(ValueError):
            place = TypeAdapter(place_type).validate_json(base64.urlsafe_b64decode(self.continue_token))
            if _fits_the_database(place):
                return place
        raise InputError("continue: is not a token that this list gave")


def _fits_the_database(place: tuple[object, ...]) -> bool:
    numbers = [part for part in place if isinstance(part, int)]
    return all(number.bit_length() < 63 for number in numbers)


def encode_continue_token(place: tuple[object, ...]) -> str:
    return base64.urlsafe_b64encode(orjson.dumps(list(place))).decode()


def parse_question(query: Mapping[str, str], selectable_fields: Collection[str], now: datetime) -> Question:
    """Raises an `InputError` that names the parameter, for anything that the list cannot honour."""
    limit = _parse_limit(query.get("limit", ""))
    if "now" in query:
        with _errors_naming("now"):
            now = parse_moment(query["now"], now)
    with _errors_naming("filter"):
        wanted = Filter.model_validate_json(query.get("filter", "{}"))
    with _errors_naming("labelSelector"):
        labels = parse_label_selector(query.get("labelSelector", ""))
        is_about_pods = "pod" in selectable_fields
        if labels and not is_about_pods:
            raise InputError("this list has no labels")
        wanted = wanted.replace(labels=wanted.labels + labels)
    with _errors_naming("fieldSelector"):
        fields = _parse_field_selector(query.get("fieldSelector", ""), selectable_fields)
        wanted = _apply_fields(wanted, fields, now)
    with _errors_naming("select"):
        device_selector = selector.parse(",".join([query.get("select", ""), fields.get("select", "")]))
    return Question(
        wanted=wanted,
        usage=_parse_usage_options({**query, **fields}, device_selector),
        selector=device_selector,
        now=now,
        limit=limit,
        continue_token=query.get("continue"),
        asks_for_names=query.get("names") == "true",
        asks_for_brief_gaps=query.get("brief") == "true",
        asks_for_warnings=query.get("warnings") != "false",
    )


def _parse_usage_options(parameters: Mapping[str, str], device_selector: Selector) -> UsageOptions:
    if parameters.get("unheld", "false") not in ("true", "false"):
        raise InputError("unheld: must be true or false")
    split_by = _split_list(parameters["splitBy"]) if "splitBy" in parameters else None
    with _errors_naming("by"):
        return UsageOptions(
            by=_split_list(parameters.get("by", "")) or DEFAULT_GROUPINGS,
            selector=device_selector,
            unheld=parameters.get("unheld") == "true",
            split_by=split_by,
        )


def _split_list(text: str) -> tuple[str, ...]:
    """Returns the distinct entries of a list that is written with commas."""
    return tuple(dict.fromkeys(entry for entry in text.split(",") if entry))


@contextmanager
def _errors_naming(parameter: str) -> Iterator[None]:
    """Puts the parameter's name in front of any error about its value."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{parameter}: {error}") from None
    except ValidationError as error:
        raise InputError(f"{parameter}: {describe_validation_error(error)}") from None


def _parse_limit(text: str) -> int | None:
    """Returns None for no limit. As in Kubernetes, 0 means that too."""
    if not text:
        return None
    if not re.fullmatch("[0-9]{1,18}", text):
        raise InputError("limit: must be a number")
    return int(text) or None


def _parse_field_selector(text: str, selectable_fields: Collection[str]) -> dict[str, str]:
    fields: dict[str, str] = {}
    position = 0
    while position < len(text):
        term = _FIELD_TERM.match(text, position)
        given_once = fields.keys() - _LIST_FIELDS
        if term is None or term["name"] not in selectable_fields or term["name"] in given_once:
            rest = text[position : position + _QUOTED_CHARACTERS]
            usage = f"FIELD=VALUE, once each, for {', '.join(selectable_fields)}" if selectable_fields else "none"
            raise InputError(f'cannot select by "{rest}"; this list takes {usage}')
        name = term["name"]
        value = _ESCAPED_CHARACTER.sub(r"\1", term["value"])
        fields[name] = f"{fields[name]},{value}" if name in fields else value
        position = term.end()
    return fields


def _apply_fields(wanted: Filter, fields: Mapping[str, str], now: datetime) -> Filter:
    """Returns the filter with the field selector's terms in it. The terms that only usage has are left out."""
    updates: dict[str, object] = {}
    for name, value in fields.items():
        match name:
            case "device":
                updates["devices"] = (value,)
            case "owner":
                updates["owners"] = (value,)
            case "since" | "until":
                updates[name] = parse_moment(value, now)
            case "failed":
                if value != "true":
                    raise InputError("failed can only be true")
                updates["failed"] = True
            case "metadata.namespace":
                updates["namespace"] = value
            case "node" | "resource" | "model" | "pod":
                updates[name] = value
    return wanted.replace(**updates)
