"""Finds unknown annotations under `devledger.io/`, so that a misspelled pin does not silently leave a pod unpinned."""

from collections.abc import Iterable

from devledger.api import names

_PREFIX = f"{names.GROUP}/"
_PIN_WORDS = [key.removeprefix(_PREFIX) for key in names.PIN_ANNOTATIONS]


def find_unknown_keys(keys: Iterable[str]) -> list[str]:
    """Returns, sorted, the annotation keys that have devledger's prefix but mean nothing to devledger."""
    return sorted(key for key in keys if key.lower().startswith(_PREFIX) and key not in names.POD_ANNOTATIONS)


def guess_intended_key(unknown_key: str) -> str | None:
    """Returns the pin annotation of which `unknown_key` is probably a misspelling."""
    from difflib import get_close_matches  # Imported here, because an agent rarely needs it.

    word = unknown_key.lower().removeprefix(_PREFIX)
    if close_matches := get_close_matches(word, _PIN_WORDS, n=1, cutoff=0.8):
        return _PREFIX + close_matches[0]
    # In a short word, two swapped letters fall below the cutoff.
    for pin_word in _PIN_WORDS:
        if sorted(pin_word) == sorted(word):
            return _PREFIX + pin_word
    return None
