"""Translates the terms of a selector into CEL over the attributes that `dra.py` publishes.

An expression that fails on any one device keeps the pod from being scheduled at all, so each attribute is tested for
its presence and its type before it is used. Text from users appears only in string literals.
"""

import json
import re
from collections.abc import Collection, Iterable

from devledger.devices.dra import DRIVER, attribute_name, attribute_text, is_int64
from devledger.devices.selector import NUMBER_PATTERN, Term, Value, list_case_variants

_ATTRIBUTES = f'device.attributes["{DRIVER}"]'
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_REGEX_SPECIAL = re.compile(r"[\\.+()|\[\]{}^$]")


def _write_literal(value: object) -> str:
    # JSON's strings and lists are valid CEL, with their quotes and backslashes escaped.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _write_attribute(key: str) -> str:
    return f"{_ATTRIBUTES}[{_write_literal(attribute_name(key))}]"


def _write_is_int(key: str) -> str:
    # This uses `in`, because the API server puts no bound on the cost of `==` between types.
    return f"type({_write_attribute(key)}) in [int]"


def write_has_attribute(key: str) -> str:
    """Returns CEL that is true if the device has the attribute."""
    return f"{_write_literal(attribute_name(key))} in {_ATTRIBUTES}"


def write_is_one_of(key: str, texts: Iterable[str]) -> str:
    """Returns CEL that is true if the attribute is exactly one of `texts`."""
    published_texts = sorted(attribute_text(text) for text in texts)
    return f"({write_has_attribute(key)} && {_write_attribute(key)} in {_write_literal(published_texts)})"


def translate_term(term: Term, known: Collection[Value] = ()) -> str:
    """Returns CEL that is true for the devices that meet the term.

    `known` has the values that devices have for the term's key. They are needed where a pattern cannot do the job: for
    integers, and for texts that are too long for a slice.
    """
    if not term.globs:
        return _write_comparison(term)

    integers = []
    texts = []
    for value in known:
        if isinstance(value, int) and is_int64(value):
            integers.append(value)
        else:
            texts.append(str(value))
    integer_match = _write_integer_match(term, integers)
    text_match = _write_text_match(term, texts)
    is_match = f"({write_has_attribute(term.key)} && ({_write_is_int(term.key)} ? {integer_match} : {text_match}))"
    return is_match if term.operator == "=" else f"!{is_match}"


def _write_comparison(term: Term) -> str:
    """Translates a term with >=, <=, > or <. The attribute may be an integer, or a text that spells a number."""
    attribute = _write_attribute(term.key)
    number_regex = _write_literal(f"^{NUMBER_PATTERN}$")
    is_numeric = f"({_write_is_int(term.key)} || {attribute}.matches({number_regex}))"
    return f"({write_has_attribute(term.key)} && {is_numeric} && double({attribute}) {term.operator} {term.bound!r})"


def _write_integer_match(term: Term, known_integers: Iterable[int]) -> str:
    """Lists the integers that match, since the API server refuses a pattern over `string(number)` as too costly."""
    matching = {int(glob) for glob in term.globs if _INTEGER.fullmatch(glob)}
    matching |= {integer for integer in known_integers if term.matches_globs(integer)}
    if not matching:
        return "false"
    return f"{_write_attribute(term.key)} in {_write_literal(sorted(matching))}"


def _write_text_match(term: Term, known_texts: Iterable[str]) -> str:
    """Matches a pattern, and lists the exceptions: long texts for which the slice's cut form gives the wrong answer."""
    wrongly_missed = set()
    wrongly_matched = set()
    for text in known_texts:
        published = attribute_text(text)
        if published == text:
            continue
        should_match = term.matches_globs(text)
        would_match = term.matches_globs(published)
        if should_match and not would_match:
            wrongly_missed.add(published)
        elif would_match and not should_match:
            wrongly_matched.add(published)

    attribute = _write_attribute(term.key)
    expression = f"{attribute}.lowerAscii().matches({_write_literal(_translate_globs(term.globs))})"
    if wrongly_missed:
        expression = f"({expression} || {attribute} in {_write_literal(sorted(wrongly_missed))})"
    if wrongly_matched:
        expression = f"({expression} && !({attribute} in {_write_literal(sorted(wrongly_matched))}))"
    return expression


def _translate_globs(globs: Iterable[str]) -> str:
    """Returns a regular expression, in RE2's syntax, that matches what any of the globs does."""
    alternatives = []
    for glob in globs:
        alternatives.append("".join(_translate_character(character) for character in glob))
    return f"(?s)^({'|'.join(alternatives)})$"


def _translate_character(character: str) -> str:
    if character == "*":
        return ".*"
    if character == "?":
        return "."
    variants = list_case_variants(character)
    if len(variants) > 1:
        return f"[{variants}]"
    return _REGEX_SPECIAL.sub(r"\\\g<0>", variants)
