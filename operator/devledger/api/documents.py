"""The one place that reads users' files: YAML or JSON, however it was saved, within the limits of `limits.py`.

`read_text` reads a file of limited size, a `Loader` parses the text into objects, and `parse` validates an object
against a model. Every fault becomes an InputError that names the file and, where possible, the line.

The parsers have no limits of their own, and a small file can make them use a great deal of time and memory. So the
values are counted, and their depth is measured, before they are built: for YAML from the parser's stream of events,
and for large JSON from its punctuation. Small JSON is cheap to build, and is measured afterwards.
"""

import json
import os
import re
import sys
from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from devledger.api import limits
from devledger.api.errors import InputError, describe_validation_error
from devledger.api.model import Json

ModelT = TypeVar("ModelT", bound=BaseModel)

_VALUE_OVERHEAD_BYTES = 16
"""What each value counts in addition to its text, so that a million empty values are not free."""
_MAX_NUMBER_LENGTH = 64
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{]")  # A byte order mark may come first.
_JSON_WHITESPACE = re.compile(r"[ \t\n\r]*")
# Read as signed bytes, an opening bracket becomes +1 and a closing one -1.
_BRACKETS_TO_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ALL_BUT_PUNCTUATION = bytes(set(range(256)).difference(b'[{]}",'))
_ADVICE_BY_PASTING_MISTAKE = {
    r"^```": "remove the Markdown fence around it",
    "\N{NO-BREAK SPACE}": "it has a no-break space; type a plain one",
    r"^ *//": "a comment starts with #, and JSON has none",
    r"^ *\t+ *[-\w]": "it is indented with a tab; use spaces",
}


class LimitError(InputError):
    """The file exceeds a limit. It may or may not be valid otherwise."""


class _RepeatedKeyError(Exception):
    """A JSON object has the same key twice. The decoder does not tell where."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key


def describe_path(path: Path | str) -> str:
    """Returns what messages call the file. The path `-` means standard input."""
    return "standard input" if str(path) == "-" else str(path)


def read_text(path: Path | str, limit: int = limits.SPEC_FILE_BYTES) -> str:
    """Reads a file of at most `limit` bytes, in UTF-8, UTF-16 or UTF-32."""
    data = _read_bytes(path, limit)
    encoding = json.detect_encoding(data)
    if len(data) > limits.SPEC_FILE_BYTES and encoding.startswith("utf-8") and _JSON_START.match(data):
        _measure_json(data, describe_path(path))
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{describe_path(path)}: line {line}: not UTF-8; save the file as UTF-8") from None


def _read_bytes(path: Path | str, limit: int) -> bytes:
    is_stdin = str(path) == "-"
    try:
        with open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin) as file:
            # A file that is too large is refused unread. A pipe has no size, so what was read is checked too.
            if os.fstat(file.fileno()).st_size <= limit:
                data = file.read(limit + 1)
                if len(data) <= limit:
                    return data
    except OSError as error:
        raise InputError(f"{describe_path(path)}: {error.strerror}") from None
    raise LimitError(f"{describe_path(path)}: larger than the limit of {limit // 2**20} MiB")


def _measure_json(data: bytes, where: str, chunk_size: int = 2**16) -> None:
    """Refuses a JSON dump that has too many values or is too deep, judging by its punctuation alone.

    To build its values first would take a minute and gigabytes. For speed, no Python code runs for each byte.
    """
    depth = 0
    comma_count = 0
    bracket_count = 0
    for punctuation in _extract_json_punctuation(data, chunk_size):
        depth_changes = array("b", punctuation.translate(None, b","))
        comma_count += len(punctuation) - len(depth_changes)
        bracket_count += len(depth_changes)
        if max(comma_count, bracket_count // 2) > limits.DUMP_FILE_VALUES:
            raise _make_count_error(where, limits.DUMP_FILE_VALUES)
        if max(accumulate(depth_changes, initial=depth)) > limits.FILE_DEPTH:
            raise _make_depth_error(where)
        opening_count = punctuation.count(b"\x01")
        closing_count = len(depth_changes) - opening_count
        depth += opening_count - closing_count


def _extract_json_punctuation(data: bytes, chunk_size: int) -> Iterator[bytes]:
    """Yields, for each chunk, the commas and brackets that are outside strings. A bracket is given as +1 or -1."""
    # A chunk may end within an escape sequence or a string. What began that is put before the next chunk.
    open_escape = b""
    open_quote = b""
    for start in range(0, len(data), chunk_size):
        chunk = open_escape + data[start : start + chunk_size]
        # Without escaped backslashes and escaped quotes, every quote begins or ends a string.
        chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if chunk.endswith(b"\\") else b""

        punctuation = open_quote + chunk.translate(_BRACKETS_TO_DEPTH_CHANGES, _ALL_BUT_PUNCTUATION)
        # Most strings are empty by now, and dropping them makes the split much cheaper.
        parts = punctuation.replace(b'""', b"").split(b'"')
        # The parts are alternately outside and inside a string.
        open_quote = b'"' if len(parts) % 2 == 0 else b""
        yield b"".join(parts[::2])


def read_documents(path: Path | str) -> list[Json]:
    """Returns every object in the file. A List is replaced by its items."""
    return Loader().parse_documents(read_text(path), describe_path(path))


def parse(model: type[ModelT], document: object, where: str) -> ModelT:
    """Validates a document against a model. `where` begins the message of the InputError."""
    try:
        return model.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{where}: {describe_validation_error(error)}") from None


@dataclass(slots=True)
class _YamlValue:
    """The measurements of a YAML value, as they would be with its aliases written out."""

    size: int = _VALUE_OVERHEAD_BYTES
    depth: int = 1
    is_complete: bool = False
    """False for a list or a mapping whose end has not been reached yet."""
    text: str | None = None
    """A scalar's text, and None for any other value."""
    keys: set[str] | None = None
    """A mapping's keys so far, and None for any other value."""
    member_count: int = 0
    """A mapping's keys and values both count as members."""

    def note_key(self, member: "_YamlValue") -> bool:
        """Remembers the next member if it is a key of this mapping. Returns whether the mapping had it already."""
        if self.keys is None or self.member_count % 2 == 1:
            return False
        if member.text is None or member.text == "<<":  # A mapping may merge several others.
            return False
        is_repeated = member.text in self.keys
        self.keys.add(member.text)
        return is_repeated

    def add_member(self, member: "_YamlValue") -> None:
        self.member_count += 1
        self.size += member.size
        if member.depth >= self.depth:
            self.depth = member.depth + 1


class Loader:
    """Parses one file. The files within it, as in a ConfigMap, go through the same loader and share its limits.

    `verbatim` leaves numbers as the text that was written: the USB ID 0403 is then neither 259 nor 403.
    """

    def __init__(self, max_values: int = limits.SPEC_FILE_VALUES, *, verbatim: bool = False) -> None:
        self._max_values = max_values
        self._verbatim = verbatim
        self._value_count = 0
        self._alias_bytes = 0

    def parse_documents(self, text: str, where: str) -> list[Json]:
        """Returns every object in the text. A List is replaced by its items."""
        try:
            values = self._parse_json(text, where)
        except ValueError:
            # It is either YAML or faulty JSON, and YAML's parser tells where a fault is.
            values = self._parse_yaml(text, where)
        return list(_flatten_objects(values, where))

    def _count_values(self, count: int, where: str) -> None:
        self._value_count += count
        if self._value_count > self._max_values:
            raise _make_count_error(where, self._max_values)

    def _parse_json(self, text: str, where: str) -> list[object]:
        """Parses one value, or several in a row as `jq` prints them."""
        parse_number = str if self._verbatim else None
        decoder = json.JSONDecoder(object_pairs_hook=_build_object, parse_int=parse_number, parse_float=parse_number)
        values = []
        position = _skip_whitespace(text, 0)
        try:
            while position < len(text):
                value, end = decoder.raw_decode(text, position)
                values.append(value)
                self._count_values(1, where)
                position = _skip_whitespace(text, end)
        except RecursionError:
            raise _make_depth_error(where) from None
        except _RepeatedKeyError as error:
            # YAML's parser raises the same error with its line, but is too slow for a large file.
            if text.count(",") < self._max_values:
                earlier_lines = "\n" * text.count("\n", 0, position)
                self._parse_yaml(earlier_lines + text[position:], where)
            raise _make_repeated_key_error(where, error.key) from None
        self._measure_built_values(values, where)
        return values

    def _measure_built_values(self, values: list[object], where: str) -> None:
        """Counts the members of the values, one level of nesting at a time."""
        level = values
        for _ in range(limits.FILE_DEPTH):
            self._count_values(sum(len(_get_members(value)) for value in level), where)
            next_level: list[object] = []
            for value in level:
                for member in _get_members(value):
                    if isinstance(member, dict | list):
                        next_level.append(member)
            if not next_level:
                return
            level = next_level
        raise _make_depth_error(where)

    def _parse_yaml(self, text: str, where: str) -> list[object]:
        try:
            self._measure_yaml(text, where)
            return list(yaml.load_all(text, Loader=_VerbatimLoader if self._verbatim else _KubernetesLoader))
        except yaml.MarkedYAMLError as error:
            line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
            raise InputError(f"{where}: {line}not valid YAML or JSON: {_explain_yaml_error(error, text)}") from None
        except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
            # The library raises built-in errors too, as for a value that does not fit its tag.
            first_line = str(error).splitlines()[0]
            raise InputError(f"{where}: not valid YAML or JSON: {first_line[:200]}") from None

    def _measure_yaml(self, text: str, where: str) -> None:
        """Checks the limits on the parser's stream of events, before any value is built."""
        # The lists and mappings around the current event, outermost first. The first entry stands for the file.
        enclosing = [_YamlValue()]
        anchors: dict[str | None, _YamlValue] = {}
        for event in yaml.parse(text, Loader=_KubernetesLoader):
            if isinstance(event, yaml.CollectionEndEvent):
                value = enclosing.pop()
                value.is_complete = True
                enclosing[-1].add_member(value)
            elif isinstance(event, yaml.NodeEvent):
                self._count_values(1, where)
                value = self._begin_value(event, anchors, where)
                is_repeated_key = enclosing[-1].note_key(value)
                if is_repeated_key:
                    raise _make_repeated_key_error(_add_line(where, event), value.text or "")
                if len(enclosing) - 1 + value.depth > limits.FILE_DEPTH:
                    raise _make_depth_error(_add_line(where, event))
                if value.is_complete:
                    enclosing[-1].add_member(value)
                else:
                    enclosing.append(value)
            else:
                self._count_values(1 if isinstance(event, yaml.DocumentStartEvent) else 0, where)

    def _begin_value(self, event: yaml.NodeEvent, anchors: dict[str | None, _YamlValue], where: str) -> _YamlValue:
        if isinstance(event, yaml.AliasEvent):
            return self._expand_alias(event, anchors, where)
        if isinstance(event, yaml.ScalarEvent):
            value = _YamlValue(_VALUE_OVERHEAD_BYTES + len(event.value), depth=0, is_complete=True, text=event.value)
        elif isinstance(event, yaml.MappingStartEvent):
            value = _YamlValue(keys=set())
        else:
            value = _YamlValue()
        if event.anchor:
            anchors[event.anchor] = value
        return value

    def _expand_alias(self, event: yaml.AliasEvent, anchors: dict[str | None, _YamlValue], where: str) -> _YamlValue:
        # An alias without an anchor passes here. The library reports it when it builds the values.
        value = anchors.get(event.anchor) or _YamlValue(is_complete=True)
        if not value.is_complete:
            raise LimitError(f"{_add_line(where, event)}: the alias *{event.anchor!s:.40} is inside its own anchor")
        self._alias_bytes += value.size
        if self._alias_bytes > limits.ALIAS_BYTES:
            limit_mib = limits.ALIAS_BYTES // 2**20
            raise LimitError(f"{_add_line(where, event)}: its aliases expand to more than the limit of {limit_mib} MiB")
        return value


def _add_line(where: str, event: yaml.Event) -> str:
    return f"{where}: line {event.start_mark.line + 1}" if event.start_mark else where


def _make_depth_error(where: str) -> LimitError:
    return LimitError(f"{where}: nested more deeply than the limit of {limits.FILE_DEPTH} levels")


def _make_count_error(where: str, max_values: int) -> LimitError:
    return LimitError(f"{where}: has more than the limit of {max_values:,} values")


def _make_repeated_key_error(where: str, key: str) -> InputError:
    return InputError(f"{where}: the key {key[:80]!r} is there twice; join the two, or remove one")


def _skip_whitespace(text: str, position: int) -> int:
    whitespace = _JSON_WHITESPACE.match(text, position)
    return whitespace.end() if whitespace else position


def _build_object(pairs: list[tuple[str, object]]) -> Json:
    """Builds a JSON object. The decoder's own way would silently keep the last value of a repeated key."""
    mapping: Json = {}
    for key, value in pairs:
        if key in mapping:
            raise _RepeatedKeyError(key)
        mapping[key] = value
    return mapping


def _get_members(value: object) -> Collection[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list):
        return value
    return ()


def _explain_yaml_error(error: yaml.MarkedYAMLError, text: str) -> str:
    """Looks for a pasting mistake on the faulty line and the one before it.

    What pasting leaves in a file is often invisible, and the parser's own message does not name it.
    """
    line = error.problem_mark.line if error.problem_mark else 0
    lines = text.split("\n", line + 1)
    nearby_text = "\n".join(lines[max(0, line - 1) : line + 1])
    for pattern, advice in _ADVICE_BY_PASTING_MISTAKE.items():
        if re.search(pattern, nearby_text, re.MULTILINE):
            return advice
    return str(error.problem)


class _KubernetesLoader(yaml.CSafeLoader):
    """Reads YAML as Kubernetes does. Dates stay text, and so does 0000:01:00.0, a number in base 60 to YAML 1.1."""

    def resolve(self, kind: type[yaml.Node], value: str | None, implicit: object) -> object:
        if value and len(value) > _MAX_NUMBER_LENGTH:
            # The library's pattern for base 60 would take 70 times the text's size in memory.
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def construct_text(self, node: yaml.ScalarNode) -> object:
        return self.construct_scalar(node)

    def construct_number(self, node: yaml.ScalarNode) -> object:
        if ":" in node.value or len(node.value) > _MAX_NUMBER_LENGTH:
            return self.construct_text(node)
        return yaml.CSafeLoader.yaml_constructors[node.tag](self, node)


class _VerbatimLoader(_KubernetesLoader):
    """Also leaves all numbers and booleans as text."""


_KubernetesLoader.add_constructor("tag:yaml.org,2002:timestamp", _KubernetesLoader.construct_text)
_KubernetesLoader.add_constructor("tag:yaml.org,2002:value", _KubernetesLoader.construct_text)
_KubernetesLoader.add_constructor("tag:yaml.org,2002:int", _KubernetesLoader.construct_number)
_KubernetesLoader.add_constructor("tag:yaml.org,2002:float", _KubernetesLoader.construct_number)
# These must come last, because a subclass copies its parent's constructors when it gets its first own one.
_VerbatimLoader.add_constructor("tag:yaml.org,2002:int", _KubernetesLoader.construct_text)
_VerbatimLoader.add_constructor("tag:yaml.org,2002:float", _KubernetesLoader.construct_text)
_VerbatimLoader.add_constructor("tag:yaml.org,2002:bool", _KubernetesLoader.construct_text)


def _flatten_objects(values: list[object], where: str) -> Iterator[Json]:
    """Yields the objects among the values, including those within arrays and Kubernetes Lists."""
    for value in values:
        if isinstance(value, list):
            yield from _flatten_objects(value, where)
        elif isinstance(value, dict) and str(value.get("kind", "")).endswith("List") and "items" in value:
            # The items of a typed list, as the API server sends it, do not repeat their kind.
            kind = str(value["kind"]).removesuffix("List")
            for item in _flatten_objects([value["items"]], where):
                yield {"kind": kind, **item} if kind else item
        elif isinstance(value, dict):
            yield value
        elif value is not None:
            raise InputError(f"{where}: expected YAML or JSON objects, but found {str(value)[:40]!r}")
