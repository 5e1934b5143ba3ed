"""The language in which pods and commands choose devices: `model=*H100*|*H200*, memory>=80G, numaNode!=1`.

A selector is a list of terms, all of which must hold. A term compares one fact of a device, which is a field or an
attribute of its row. `=` and `!=` take globs, separated by `|`, and ignore case. `>=`, `<=`, `>` and `<` take a number.

`selector_cel.py` translates terms for the scheduler, and must give the same answer for every device.
"""

import fnmatch
import math
import operator
import re
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

from devledger.api import limits
from devledger.api.errors import InputError
from devledger.api.quantities import quantity
from devledger.api.status import Device
from devledger.devices.dra import MEMORY_ATTRIBUTE

Value = int | str
Column = tuple[Value | None, ...]
"""The values of one fact for several devices, with None for a device that lacks it."""

NUMBER_PATTERN = r"-?[0-9]{1,19}(\.[0-9]{1,19})?"
"""A text of this form is compared as the number that it spells."""
RESOURCE = "resource"

# The fields of a row that a selector can ask for, each with its name on `Device`.
_FIELDS = {
    "id": "id",
    RESOURCE: "resource",
    "vendor": "vendor",
    "type": "type",
    "model": "model",
    "serial": "serial",
    "index": "index",
    "parent": "parent",
    "numaNode": "numa_node",
    "pciBusID": "pci_bus_id",
}
_get_field_values = operator.attrgetter(*_FIELDS.values())  # One call reads all of them, which matters in large fleets.
STANDARD_KEYS = frozenset((*_FIELDS, MEMORY_ATTRIBUTE))
"""The keys of the fields and the memory. Any other key is that of an attribute which a source or a spec adds."""
_KEY_BY_LOWER_CASE = {key.lower(): key for key in (*_FIELDS, "memory", MEMORY_ATTRIBUTE)}
# A slice uses these two names itself, in place of any attribute of the row that has one of them.
_ADVICE_BY_RESERVED_KEY = {
    "node": "use a nodeSelector, or --node",
    "island": "use index, or the pin devledger.io/together",
}
_COMPARISONS: Mapping[str, Callable[[float, float], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_TERM = re.compile(r"(?P<key>[^\s=!<>|*?\"']+)\s*(?P<operator>[=!<>]+)\s*(?P<operand>.*)", re.DOTALL)
_FURTHER_TERM = re.compile(r"[\s;&|][\w.]+\s*(!?=|[<>])")
_QUOTED = re.compile(r"""(["']).*\1""")
_BOUND = re.compile(r"-?[0-9]{1,19}(\.[0-9]+)?")
_NANOBYTES_PER_BYTE = 10**9  # Kubernetes keeps nine decimal places of a quantity.
# CEL can lower only ASCII letters, so values are lowered in the same way here.
_LOWER_ASCII = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_MAX_TEXTS_COMPARED = 200  # There may be very many serial numbers, and one is as near to a glob as another.


def collect_facts(row: Device) -> dict[str, Value]:
    """Returns all that a selector can ask of a device. An attribute that is named like a field is left out."""
    fields = {key: value for key, value in zip(_FIELDS, _get_field_values(row), strict=True) if value is not None}
    attributes = {key: value for key, value in row.attributes.items() if key not in _FIELDS}
    return fields | attributes


def collect_columns(rows: Sequence[Device]) -> dict[str, Column]:
    """Returns the `facts` of the rows as one column for each key. There must be at least one row."""
    attributes_by_row = [row.attributes for row in rows]
    attribute_keys = set().union(*attributes_by_row)
    column_by_key: dict[str, Column] = {}
    for key in sorted(attribute_keys):
        column_by_key[key] = tuple([attributes.get(key) for attributes in attributes_by_row])

    field_values_by_row = [_get_field_values(row) for row in rows]
    field_columns = zip(*field_values_by_row, strict=True)
    column_by_key.update(zip(_FIELDS, field_columns, strict=True))
    return column_by_key


def guess_intended_key(unknown_key: str, known_keys: Collection[str]) -> str | None:
    """Returns the one of the devices' `known_keys` of which `unknown_key` is probably a misspelling."""
    from difflib import get_close_matches  # Imported here, because an agent rarely needs it.

    if unknown_key in STANDARD_KEYS:
        return None
    keys_by_lower_case = {key.lower(): key for key in sorted(known_keys)}
    if MEMORY_ATTRIBUTE in known_keys:
        keys_by_lower_case["memory"] = "memory"
    word = unknown_key.lower()
    if close_matches := get_close_matches(word, keys_by_lower_case, n=1, cutoff=0.8):
        return keys_by_lower_case[close_matches[0]]
    # In a short word, two swapped letters fall below the cutoff.
    for lower_case, key in keys_by_lower_case.items():
        if sorted(lower_case) == sorted(word):
            return key
    return None


def list_case_variants(character: str) -> str:
    """Returns the characters that one character of a glob matches, in a text whose ASCII letters are lower case."""
    cases = (character, character.lower(), character.upper())
    # Some letters become several in the other case, as ß becomes SS. Those forms are ignored.
    variants = {case.translate(_LOWER_ASCII) for case in cases if len(case) == 1}
    return "".join(sorted(variants))


def _to_fnmatch_glob(glob: str) -> str:
    """Rewrites a glob so that fnmatch ignores case, and takes `[` literally."""
    pieces = []
    for character in glob:
        has_cases = character.lower() != character.upper()
        if has_cases or character == "[":
            pieces.append(f"[{list_case_variants(character)}]")
        else:
            pieces.append(character)
    return "".join(pieces)


@dataclass(frozen=True)
class Term:
    text: str
    """The term as the user wrote it."""
    key: str
    operator: str
    globs: tuple[str, ...] = ()
    """The alternatives of `=` or `!=`. `*` and `?` are the only characters that do not stand for themselves."""
    bound: float = 0
    """The number that the other operators compare with."""

    def matches(self, value: Value | None) -> bool:
        """Tells whether a device with this value meets the term. A device that lacks the fact meets only `!=`."""
        if value is None:
            return self.operator == "!="
        if self.globs:
            is_match = self.matches_globs(value)
            return is_match if self.operator == "=" else not is_match
        number = _parse_number(value)
        return number is not None and _COMPARISONS[self.operator](number, self.bound)

    def matches_globs(self, value: Value) -> bool:
        return bool(self._pattern.match(str(value).translate(_LOWER_ASCII)))

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        # fnmatch's translation does not backtrack, however many stars there are.
        alternatives = [fnmatch.translate(_to_fnmatch_glob(glob)) for glob in self.globs]
        return re.compile("|".join(alternatives))

    def describe_nearest(self, values: Collection[Value]) -> str:
        """Says, for a message, which of the devices' values comes closest to a term that none of them meets."""
        is_memory = self.key == MEMORY_ATTRIBUTE
        if not values:
            return "none has memory" if is_memory else f"none has {self.key}"
        sorted_values = sorted(values, key=str)
        nearest = self._find_nearest_number(sorted_values)
        if nearest is None and self.globs:
            nearest = self._find_most_similar_text(sorted_values)
        if nearest is None:
            return f"{self.key} is not a number, but text like {str(sorted_values[0])[:80]}: use = with a glob"
        if is_memory:
            return f"the nearest is memory={nearest}Mi"
        return f"the nearest is {self.key}={str(nearest)[:80]}"

    def _find_nearest_number(self, values: Sequence[Value]) -> Value | None:
        """Returns None unless both the term's operand and at least one of the values are numbers."""
        target = _parse_number(self.globs[0]) if self.globs else self.bound
        if target is None:
            return None
        distances = {}
        for value in values:
            number = _parse_number(value)
            if number is not None:
                distances[value] = abs(number - target)
        return min(distances, key=lambda value: distances[value], default=None)

    def _find_most_similar_text(self, values: Sequence[Value]) -> Value:
        target = self.globs[0].strip("*").lower()[:100]

        from difflib import SequenceMatcher  # Imported here, because an agent rarely needs it.

        def measure_similarity(value: Value) -> float:
            return SequenceMatcher(None, target, str(value).lower()[:100]).ratio()

        return max(values[:_MAX_TEXTS_COMPARED], key=measure_similarity)


@dataclass(frozen=True, slots=True)
class Selector:
    terms: tuple[Term, ...]
    """A device must meet all of them."""

    def __str__(self) -> str:
        return ", ".join(term.text for term in self.terms)

    def matches(self, row: Device) -> bool:
        if not self.terms:
            return True  # The common empty selector need not gather the facts.
        return self.matches_facts(collect_facts(row))

    def matches_facts(self, device_facts: Mapping[str, Value]) -> bool:
        return all(term.matches(device_facts.get(term.key)) for term in self.terms)

    @property
    def reads_attributes(self) -> bool:
        """Whether any term asks for an attribute, as opposed to a field."""
        return any(term.key not in _FIELDS for term in self.terms)

    def matches_resource(self, resource: str) -> bool:
        """Tells whether the terms about `resource` hold, which can be known without a device."""
        return all(term.matches(resource) for term in self.terms if term.key == RESOURCE)

    def explain_mismatch(self, devices: Sequence[Mapping[str, Value | None]], what: str = "device") -> str | None:
        """Explains why none of the devices, given as their facts, matches. Returns None if one does.

        It applies the terms in turn, and names the one that rules out the last devices.
        """
        remaining = devices
        for position, term in enumerate(self.terms):
            passing = [device for device in remaining if term.matches(device.get(term.key))]
            if passing:
                remaining = passing
                continue
            values = {device.get(term.key) for device in remaining}
            nearest = term.describe_nearest({value for value in values if value is not None})
            subject = what
            if position > 0:
                earlier_terms = str(Selector(self.terms[:position]))
                subject = f"{what} with {earlier_terms[:200]}"
            return f"no {subject} matches {term.text[:200]} ({nearest})"
        return None


MATCH_ALL = Selector(())
"""The selector that matches every device."""


def parse(text: str) -> Selector:
    """Parses a selector. An InputError does not say where the text came from, so the caller must add that."""
    if len(text) > limits.SELECTOR_LENGTH:
        raise InputError(f"has {len(text)} characters, and a selector may have {limits.SELECTOR_LENGTH}")
    term_texts = [part.strip() for part in text.split(",")]
    terms = tuple(_parse_term(term_text) for term_text in term_texts if term_text)
    if len(terms) > limits.SELECTOR_TERMS:
        raise InputError(f"has {len(terms)} terms, and a selector may have {limits.SELECTOR_TERMS}")
    return Selector(terms)


def _parse_term(text: str) -> Term:
    quoted = ascii(text[:80])
    if not text.isprintable():
        raise InputError(f"{quoted} has a line break or another unprintable character; write commas between terms")
    parts = _TERM.fullmatch(text)
    if parts is None:
        advice = "write one like model=*H100* or memory>=80G, with | between alternatives"
        raise InputError(f"{quoted} is not a valid term; {advice}")

    key = _KEY_BY_LOWER_CASE.get(parts["key"].lower(), parts["key"])
    if key in _ADVICE_BY_RESERVED_KEY:
        raise InputError(f"{quoted}: a selector cannot ask for the {key}; {_ADVICE_BY_RESERVED_KEY[key]}")
    sign = parts["operator"]
    if sign not in ("=", "!=", *_COMPARISONS):
        raise InputError(f"{quoted}: {sign[:8]} is not an operator; write =, !=, >=, <=, > or <")

    alternatives = _split_operand(parts["operand"], quoted)
    if key == "memory":
        key = MEMORY_ATTRIBUTE
        alternatives = tuple(f"{parse_mebibytes(alternative):f}" for alternative in alternatives)
    if sign not in _COMPARISONS:
        return Term(text, key, sign, globs=alternatives)
    if len(alternatives) > 1 or not _BOUND.fullmatch(alternatives[0]):
        raise InputError(f"{quoted}: {sign} takes one number; for a text, use = with a glob")
    return Term(text, key, sign, bound=float(alternatives[0]))


def _split_operand(operand: str, quoted_term: str) -> tuple[str, ...]:
    """Returns the alternatives. It rejects common mistakes that would otherwise pass for a glob and match nothing."""
    if _FURTHER_TERM.search(operand):
        raise InputError(f"{quoted_term} looks like several terms; write commas between them")
    if _QUOTED.fullmatch(operand):
        raise InputError(f"{quoted_term}: write the value without quotes")
    alternatives = tuple(part.strip() for part in operand.split("|"))
    if not all(alternatives):
        raise InputError(f"{quoted_term} lacks a value")
    return alternatives


def _parse_number(value: Value) -> float | None:
    return float(value) if re.fullmatch(NUMBER_PATTERN, str(value)) else None


def parse_mebibytes(text: str) -> Decimal:
    """Parses a Kubernetes quantity of memory, such as 80G or 20Gi, into mebibytes."""
    not_an_amount = InputError(f"{text[:80]!a} is not an amount of memory; write one like 80G, 20Gi or 512Mi")
    try:
        nanobytes = quantity(text, _NANOBYTES_PER_BYTE)
    except ValueError:
        raise not_an_amount from None
    if nanobytes < 0:
        raise not_an_amount

    amount_mib = Decimal(nanobytes) / _NANOBYTES_PER_BYTE / 2**20
    if 0 < amount_mib < 1 and re.fullmatch(NUMBER_PATTERN, text):
        raise InputError(f"{text} means bytes; add a unit, as in {text}Mi or {text}Gi")
    if 0 < amount_mib < 1 and text.endswith("m"):
        raise InputError(f"{text[:80]} means thousandths of a byte; write M or Mi for megabytes")
    if math.ceil(amount_mib) >= 2**40:
        raise InputError(f"{text[:80]} is more memory than any device has")
    return amount_mib.normalize()
