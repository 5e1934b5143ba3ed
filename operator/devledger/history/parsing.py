"""The parts of a filter as people type them. An error names the text, and the caller where it stood."""

import re
from datetime import UTC, datetime, timedelta

from devledger.api import durations
from devledger.api.errors import InputError
from devledger.history.filters import LabelTerm

_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
_WORD = r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?"
_KEY = rf"({_WORD}/)?{_WORD}"
_TERM = re.compile(
    rf"\s*(!\s*(?P<absent>{_KEY})|(?P<key>{_KEY})"
    rf"(\s*(?P<sign>==?|!=)\s*(?P<value>({_WORD})?)|\s+(?P<word>in|notin)\s*\((?P<values>[\w\s.,-]*)\))?)\s*",
    re.ASCII,
)


def moment(text: str, now: datetime) -> datetime:
    """So long before `now`; or the start of a month or a day, or a time. Without a zone it is UTC."""
    text = text.strip()
    if re.fullmatch(durations.PATTERN, text):
        return now - min(timedelta(seconds=int(durations.seconds(text))), now - _EARLIEST)
    try:
        told = datetime.fromisoformat(f"{text}-01" if re.fullmatch("[0-9]{4}-[0-9]{2}", text) else text.upper())
    except ValueError:
        forms = "12h or 7d, 2026-03-01, or 2026-03-01T22:00:00Z"
        raise InputError(f'"{text}" is not a duration, a date or a time; write it like {forms}') from None
    return min(max(told.replace(tzinfo=told.tzinfo or UTC, microsecond=0), _EARLIEST), _LATEST).astimezone(UTC)


def label_key(text: str) -> str:
    if not re.fullmatch(_KEY, text, re.ASCII):
        raise InputError(f'"{text}" is not the key of a label; write it like team or example.com/team')
    return text


def label_terms(selector: str) -> tuple[LabelTerm, ...]:
    """As kubectl's -l takes them."""
    return tuple(map(_term, re.split(r",(?![^(]*\))", selector))) if selector.strip() else ()


def _term(text: str) -> LabelTerm:
    if not (term := _TERM.fullmatch(text)):
        raise InputError(f'"{text}" does not select by a label; write it like app=web, app!=web, app in (a,b) or !app')
    if not (term["sign"] or term["word"]):
        return LabelTerm(key=term["key"] or term["absent"], operator="Exists" if term["key"] else "DoesNotExist")
    values = [term["value"]] if term["sign"] else [value.strip() for value in term["values"].split(",")]
    negated = term["sign"] == "!=" or term["word"] == "notin"
    return LabelTerm(key=term["key"], operator="NotIn" if negated else "In", values=tuple(values))
