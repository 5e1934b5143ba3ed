"""Parses the parts of a filter as people type them: times, label keys and label selectors.

An error quotes the text. The caller adds which flag or parameter the text came from.
"""

import re
from datetime import UTC, datetime, timedelta

from devledger.api import durations
from devledger.api.errors import InputError
from devledger.history.filters import LabelTerm

# Times are clamped to this range, so that no later arithmetic or change of time zone overflows.
_EARLIEST = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST = datetime(9999, 1, 1, tzinfo=UTC)
_MONTH = "[0-9]{4}-[0-9]{2}"

_LABEL_WORD = r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?"
_LABEL_KEY = rf"({_LABEL_WORD}/)?{_LABEL_WORD}"
_ABSENCE = rf"!\s*(?P<absent_key>{_LABEL_KEY})"
_EQUALITY = rf"\s*(?P<equality_operator>==?|!=)\s*(?P<value>({_LABEL_WORD})?)"
_MEMBERSHIP = r"\s+(?P<set_operator>in|notin)\s*\((?P<values>[\w\s.,-]*)\)"
_TERM = re.compile(rf"\s*({_ABSENCE}|(?P<key>{_LABEL_KEY})({_EQUALITY}|{_MEMBERSHIP})?)\s*", re.ASCII)
_COMMA_OUTSIDE_PARENTHESES = r",(?![^(]*\))"


def parse_moment(text: str, now: datetime) -> datetime:
    """Parses a time. A duration means that long before `now`, and a month or a day means its start.

    A time without a zone is in UTC.
    """
    text = text.strip()
    if re.fullmatch(durations.PATTERN, text):
        duration = timedelta(seconds=int(durations.parse_duration(text)))
        return now - min(duration, now - _EARLIEST)

    iso_text = f"{text}-01" if re.fullmatch(_MONTH, text) else text.upper()
    try:
        time = datetime.fromisoformat(iso_text)
    except ValueError:
        examples = "12h or 7d, 2026-03-01, or 2026-03-01T22:00:00Z"
        raise InputError(f'"{text}" is not a duration, a date or a time; write it like {examples}') from None
    time = time.replace(tzinfo=time.tzinfo or UTC, microsecond=0)
    clamped = min(max(time, _EARLIEST), _LATEST)
    return clamped.astimezone(UTC)


def parse_label_key(text: str) -> str:
    """Returns the text if it is a valid label key, and raises `InputError` otherwise."""
    if not re.fullmatch(_LABEL_KEY, text, re.ASCII):
        raise InputError(f'"{text}" is not the key of a label; write it like team or example.com/team')
    return text


def parse_label_selector(selector: str) -> tuple[LabelTerm, ...]:
    """Parses a label selector in the syntax of `kubectl -l`."""
    if not selector.strip():
        return ()
    return tuple(_parse_term(text) for text in re.split(_COMMA_OUTSIDE_PARENTHESES, selector))


def _parse_term(text: str) -> LabelTerm:
    term = _TERM.fullmatch(text)
    if term is None:
        raise InputError(f'"{text}" does not select by a label; write it like app=web, app!=web, app in (a,b) or !app')
    if term["absent_key"]:
        return LabelTerm(key=term["absent_key"], operator="DoesNotExist")

    if term["equality_operator"]:
        is_negated = term["equality_operator"] == "!="
        values = [term["value"]]
    elif term["set_operator"]:
        is_negated = term["set_operator"] == "notin"
        values = [value.strip() for value in term["values"].split(",")]
    else:
        return LabelTerm(key=term["key"], operator="Exists")
    return LabelTerm(key=term["key"], operator="NotIn" if is_negated else "In", values=tuple(values))
