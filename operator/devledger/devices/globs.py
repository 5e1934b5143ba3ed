"""Matches globs by the rules of Go's `path.Match`, for which generic-device-plugin's configurations are written.

Python's `fnmatch` has other rules: Go negates a set with `^`, escapes with a backslash, and rejects an unclosed `[`.
So a glob is split into tokens here, and translated into a regular expression.
"""

import os
import re
from collections.abc import Callable

_SET_MEMBER = r"(?:\\.|[^\\\]-])"  # One character within brackets, perhaps escaped.
_SET_RANGE = re.compile(rf"({_SET_MEMBER})(?:-({_SET_MEMBER}))?", re.DOTALL)
_TOKEN = re.compile(
    r"(?P<star>\*+)"
    r"|(?P<any>\?)"
    rf"|\[(?P<negated>\^?+)(?P<set>(?:{_SET_MEMBER}(?:-{_SET_MEMBER})?)++)\]"
    r"|(?P<plain>\\.|[^\\\[])",
    re.DOTALL,
)
_SPECIAL_CHARACTER = re.compile(r"[*?\[\\]")


class BadGlobError(ValueError):
    """The glob has an unclosed or empty set, or ends in a backslash."""


class TooManyMatchesError(ValueError):
    """The glob matches more files than the limit allows."""


def normalise_path(path: str) -> str:
    """Returns the path as an absolute one, without `.`, `..` and needless slashes."""
    return os.path.normpath("/" + path.lstrip("/"))


def is_below(path: str, prefix: str) -> bool:
    """Tells whether the path is `prefix` itself or lies within it."""
    return path == prefix or path.startswith(prefix.rstrip("/") + "/")


def is_glob(text: str) -> bool:
    return _SPECIAL_CHARACTER.search(text) is not None


def _translate_set(members: str, negated: bool) -> str:
    """Translates what stands between a glob's brackets into a regular expression."""
    ranges = ""
    for first_member, last_member in _SET_RANGE.findall(members):
        # A member's last character is the one that it means, since a backslash may precede it.
        low = first_member[-1]
        high = (last_member or first_member)[-1]
        if low <= high:  # In Go a reversed range is valid, and matches nothing.
            ranges += f"{re.escape(low)}-{re.escape(high)}"
    if not ranges:
        return "." if negated else "(?!)"
    return f"[^{ranges}]" if negated else f"[{ranges}]"


def compile_glob(glob: str) -> re.Pattern[str]:
    """Compiles the glob for one component of a path. Use the result with `fullmatch`."""
    chunks = [""]  # The regular expressions for what stands before, between and after the stars.
    position = 0
    while position < len(glob):
        token = _TOKEN.match(glob, position)
        if token is None:
            raise BadGlobError(f"`{glob}` is not a valid glob; close each [ ], and write \\[ for a bracket")
        position = token.end()
        if token["star"]:
            chunks.append("")
        elif token["set"]:
            chunks[-1] += _translate_set(token["set"], bool(token["negated"]))
        elif token["any"]:
            chunks[-1] += "."
        else:
            chunks[-1] += re.escape(token["plain"][-1])

    pattern = chunks[0]
    for chunk in chunks[1:-1]:
        # An atomic group keeps a glob with many stars from taking exponential time.
        pattern += f"(?>.*?{chunk})"
    if len(chunks) > 1:
        pattern += f".*{chunks[-1]}"
    return re.compile(pattern, re.DOTALL)


def make_matcher(glob: str) -> Callable[[str], bool]:
    """Returns a test for IDs and model names. These may contain brackets, so the glob's own text matches too."""
    try:
        pattern = compile_glob(glob) if is_glob(glob) else None
    except BadGlobError:
        pattern = None

    def is_match(text: str) -> bool:
        if text == glob:
            return True
        return pattern is not None and pattern.fullmatch(text) is not None

    return is_match


def get_fixed_prefix(glob: str) -> str:
    """Returns the glob's leading components that have no special character. Every match is that path or is below it."""
    path = normalise_path(glob)
    first_special = _SPECIAL_CHARACTER.search(path)
    if first_special is None:
        return path
    directory, _, _ = path[: first_special.start()].rpartition("/")
    return normalise_path(directory)


def validate(glob: str) -> None:
    """Raises BadGlobError if any component of the path is not a valid glob."""
    for component in normalise_path(glob).split("/"):
        compile_glob(component)
