"""Parses the parts of a filter as people type them: times, time zones, label keys, label selectors and groupings.

An error quotes the text. The caller adds which flag or parameter the text came from.
"""

import difflib
import re
import zoneinfo
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo

from devledger.api import durations
from devledger.api.errors import InputError
from devledger.history.filters import LabelTerm
from devledger.history.usage import BY_LABEL, GROUPINGS, MAX_GROUPINGS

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


def parse_moment(text: str, now: datetime, zone: tzinfo = UTC) -> datetime:
    """Parses a time. A duration means that long before `now`, and a month or a day means its start.

    A date or time that has no zone of its own is in `zone`.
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
    time = time.replace(tzinfo=time.tzinfo or zone, microsecond=0)
    # Some zones change their clocks at midnight. A day still has one first moment, which is the one that Python takes.
    is_start_of_day = time.time() == datetime.min.time()
    if not is_start_of_day and time.utcoffset() != time.replace(fold=1).utcoffset():
        raise InputError(f'the clocks of {zone} skip or repeat "{text}"; add its offset, as in {time.isoformat()}')
    clamped = min(max(time, _EARLIEST), _LATEST)
    return clamped.astimezone(UTC)


def parse_zone(text: str) -> tzinfo:
    """Parses the name of a time zone in any case, or a fixed offset such as +01:00."""
    text = text.strip()
    with suppress(ValueError):
        return datetime.strptime(text, "%z").tzinfo or UTC
    with suppress(zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        return zoneinfo.ZoneInfo(text)

    name_by_lower_case = {name.lower(): name for name in zoneinfo.available_timezones()}
    if text.lower() in name_by_lower_case:
        return zoneinfo.ZoneInfo(name_by_lower_case[text.lower()])
    # The names under Etc/ are never suggested, because Etc/GMT+2 is two hours behind UTC.
    places = [name for name in name_by_lower_case if "/" in name and not name.startswith("etc/")]
    nearest = difflib.get_close_matches(text.lower()[:100], places, n=1)
    example = name_by_lower_case[nearest[0]] if nearest else "Europe/Berlin"
    raise InputError(f'"{text}" is not a time zone; write it like {example}, or as an offset like +01:00')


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


def parse_groupings(text: str) -> tuple[str, ...]:
    """Returns each of the groupings of usage that are written with commas, once."""
    groupings = tuple(dict.fromkeys(_parse_grouping(word.strip()) for word in text.split(",")))
    if len(groupings) > MAX_GROUPINGS:
        raise InputError(f"has {len(groupings)} keys, and may have {MAX_GROUPINGS}")
    return groupings


def _parse_grouping(text: str) -> str:
    if text.lower().startswith(BY_LABEL):
        return BY_LABEL + parse_label_key(text[len(BY_LABEL) :])
    if text.lower() not in GROUPINGS:
        raise InputError(f'"{text}" is not {", ".join(GROUPINGS)} or {BY_LABEL}KEY')
    return text.lower()
