"""Reads users' files: YAML or JSON, however it was saved, within the limits of `limits.py`.

`read_text` reads a small file, a `Loader` parses the text into objects, and `parse` validates an object against a
model. `dumps.py` uses the same parts to read a large file one object at a time. Every fault becomes an InputError that
names the file and, where possible, the line.

The parsers have no limits of their own, and a small YAML file can make them use a great deal of time and memory. So its
values are counted, and their depth is measured, from the parser's stream of events before they are built. Small JSON is
cheap to build, and is measured afterwards.
"""

import io
import json
import os
import re
import stat
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, TextIO, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from devledger.api import limits
from devledger.api.errors import InputError, describe_validation_error
from devledger.api.model import Json

ModelT = TypeVar("ModelT", bound=BaseModel)

NEARBY_LINES = 3
"""The parser may notice a mistake two lines late, as it does a `//` comment above a line with only `{`."""
_VALUE_OVERHEAD_BYTES = 16
"""What each value counts in addition to its text, so that a million empty values are not free."""
_MAX_NUMBER_LENGTH = 64
_CHUNK_BYTES = 2**16
_JSON_WHITESPACE = re.compile(r"[ \t\n\r]*")
_ADVICE_BY_PASTING_MISTAKE = {
    r"^```": "remove the Markdown fence around it",
    "\N{NO-BREAK SPACE}": "it has a no-break space; type a plain one",
    r"^ *//": "a comment starts with #, and JSON has none",
    r"^ *\t+ *[-\w]": "it is indented with a tab; use spaces",
}


class LimitError(InputError):
    """The file exceeds a limit. It may or may not be valid otherwise."""


class ParseError(InputError):
    """The text is neither YAML nor JSON. Lines count from 1."""

    def __init__(self, where: str, line: int, problem: str, nearby_text: str) -> None:
        """`nearby_text` is the faulty line with those just before it."""
        advice = _find_pasting_mistake(nearby_text)
        super().__init__(f"{where}: line {line}: not valid YAML or JSON: {advice or problem}")
        self.line = line


class _RepeatedKeyError(Exception):
    """A JSON object has the same key twice. The decoder does not tell where."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key


def describe_path(path: Path | str) -> str:
    """Returns what messages call the file. The path `-` means standard input."""
    return "standard input" if str(path) == "-" else str(path)


def read_text(path: Path | str) -> str:
    """Returns the text of a spec file."""
    with open_text(path, limits.SPEC_FILE_BYTES) as text:
        return text.read()


@contextmanager
def open_text(path: Path | str, limit: int) -> Iterator[TextIO]:
    """Opens a file of at most `limit` bytes as seekable text. An error in reading it becomes an InputError."""
    where = describe_path(path)
    try:
        with _open_seekable(path, limit) as file:
            first_bytes = file.read(4)
            file.seek(0)
            text = io.TextIOWrapper(file, json.detect_encoding(first_bytes))
            try:
                yield text
            except UnicodeDecodeError as error:
                line = _find_undecodable_line(file, error)
                raise InputError(f"{where}: line {line}: not UTF-8; save the file as UTF-8") from None
    except OSError as error:
        raise InputError(f"{where}: {error.strerror}") from None


@contextmanager
def _open_seekable(path: Path | str, limit: int) -> Iterator[IO[bytes]]:
    """Opens a file, or a temporary copy of a pipe's contents. A file that is too large is refused unread."""
    too_large = LimitError(f"{describe_path(path)}: larger than the limit of {limit // 2**20} MiB")
    is_stdin = str(path) == "-"
    with open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin) as file:
        status = os.fstat(file.fileno())
        if status.st_size > limit:
            raise too_large
        if stat.S_ISREG(status.st_mode) and file.tell() == 0:
            yield file
            return
        with SpooledTemporaryFile(limits.SPEC_FILE_BYTES) as copy:
            while chunk := file.read(_CHUNK_BYTES):
                copy.write(chunk)
                if copy.tell() > limit:
                    raise too_large
            copy.seek(0)
            yield copy


def _find_undecodable_line(file: IO[bytes], error: UnicodeDecodeError) -> int:
    """Returns the line of the error, whose own position is only within the chunk that was read last."""
    bytes_left = file.tell() - len(error.object) + error.start
    file.seek(0)
    line = 1
    while chunk := file.read(min(bytes_left, _CHUNK_BYTES)):
        line += chunk.count(b"\n")
        bytes_left -= len(chunk)
    return line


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


@dataclass(slots=True)
class Budget:
    """How much of its limits a file has used."""

    max_values: int
    value_count: int = 0
    alias_bytes: int = 0

    def count_values(self, count: int, where: str) -> None:
        self.value_count += count
        if self.value_count > self.max_values:
            raise LimitError(f"{where}: has more than the limit of {self.max_values:,} values")


class Loader:
    """Parses one file. The files within it, as in a ConfigMap, go through the same loader and share its limits.

    `verbatim` leaves numbers as the text that was written: the USB ID 0403 is then neither 259 nor 403.
    """

    def __init__(self, max_values: int = limits.SPEC_FILE_VALUES, *, verbatim: bool = False) -> None:
        self._budget = Budget(max_values)
        self._verbatim = verbatim

    def parse_documents(self, text: str, where: str) -> list[Json]:
        """Returns every object in the text. A List is replaced by its items."""
        try:
            values = self._parse_json(text, where)
        except ValueError:
            # It is either YAML or faulty JSON, and YAML's parser tells where a fault is.
            values = self._parse_yaml(text, where)
        return list(flatten_objects(values, where))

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
                self._budget.count_values(1, where)
                position = _skip_whitespace(text, end)
        except RecursionError:
            raise make_depth_error(where) from None
        except _RepeatedKeyError as error:
            # YAML's parser raises the same error with its line, but is too slow for a large file.
            if text.count(",") < self._budget.max_values:
                earlier_lines = "\n" * text.count("\n", 0, position)
                self._parse_yaml(earlier_lines + text[position:], where)
            raise make_repeated_key_error(where, error.key) from None
        self._measure_built_values(values, where)
        return values

    def _measure_built_values(self, values: list[object], where: str) -> None:
        """Counts the members of the values, one level of nesting at a time."""
        level = values
        for _ in range(limits.FILE_DEPTH):
            self._budget.count_values(sum(len(_get_members(value)) for value in level), where)
            next_level: list[object] = []
            for value in level:
                for member in _get_members(value):
                    if isinstance(member, dict | list):
                        next_level.append(member)
            if not next_level:
                return
            level = next_level
        raise make_depth_error(where)

    def _parse_yaml(self, text: str, where: str) -> list[object]:
        with explain_yaml_errors(where, lambda line: _get_nearby_text(text, line)):
            meter = YamlMeter(self._budget, where)
            for event in yaml.parse(text, Loader=KubernetesLoader):
                meter.measure(event)
            return list(yaml.load_all(text, Loader=_VerbatimLoader if self._verbatim else KubernetesLoader))


@contextmanager
def explain_yaml_errors(where: str, read_nearby_text: Callable[[int], str]) -> Iterator[None]:
    """Turns the library's errors into InputErrors. `read_nearby_text` returns the `NEARBY_LINES` up to a line."""
    try:
        yield
    except UnicodeDecodeError:
        raise  # `open_text` reports it.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            line = error.problem_mark.line + 1
            raise ParseError(where, line, str(error.problem), read_nearby_text(line)) from None
        # The library raises built-in errors too, as for a value that does not fit its tag.
        first_line = str(error).splitlines()[0]
        raise InputError(f"{where}: not valid YAML or JSON: {first_line[:200]}") from None


class YamlMeter:
    """Checks the limits, and that no key is repeated, on the events of one YAML text."""

    def __init__(self, budget: Budget, where: str) -> None:
        self._budget = budget
        self._where = where
        # The lists and mappings around the current event, outermost first. The first entry stands for the file.
        self._enclosing = [_YamlValue()]
        self._anchors: dict[str | None, _YamlValue] = {}

    def measure(self, event: yaml.Event) -> None:
        """Takes the next event. It must be called before the event's value is built."""
        enclosing = self._enclosing
        if isinstance(event, yaml.CollectionEndEvent):
            value = enclosing.pop()
            value.is_complete = True
            enclosing[-1].add_member(value)
        elif isinstance(event, yaml.NodeEvent):
            self._budget.count_values(1, self._where)
            value = self._begin_value(event)
            is_repeated_key = enclosing[-1].note_key(value)
            if is_repeated_key:
                raise make_repeated_key_error(self._locate(event), value.text or "")
            if len(enclosing) - 1 + value.depth > limits.FILE_DEPTH:
                raise make_depth_error(self._locate(event))
            if value.is_complete:
                enclosing[-1].add_member(value)
            else:
                enclosing.append(value)
        elif isinstance(event, yaml.DocumentStartEvent):
            self._budget.count_values(1, self._where)

    def _begin_value(self, event: yaml.NodeEvent) -> _YamlValue:
        if isinstance(event, yaml.AliasEvent):
            return self._expand_alias(event)
        if isinstance(event, yaml.ScalarEvent):
            value = _YamlValue(_VALUE_OVERHEAD_BYTES + len(event.value), depth=0, is_complete=True, text=event.value)
        elif isinstance(event, yaml.MappingStartEvent):
            value = _YamlValue(keys=set())
        else:
            value = _YamlValue()
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _expand_alias(self, event: yaml.AliasEvent) -> _YamlValue:
        # An alias without an anchor passes here. The library reports it when it builds the values.
        value = self._anchors.get(event.anchor) or _YamlValue(is_complete=True)
        if not value.is_complete:
            raise LimitError(f"{self._locate(event)}: the alias *{event.anchor!s:.40} is inside its own anchor")
        self._budget.alias_bytes += value.size
        if self._budget.alias_bytes > limits.ALIAS_BYTES:
            limit_mib = limits.ALIAS_BYTES // 2**20
            raise LimitError(f"{self._locate(event)}: its aliases expand to more than the limit of {limit_mib} MiB")
        return value

    def _locate(self, event: yaml.Event) -> str:
        return f"{self._where}: line {event.start_mark.line + 1}" if event.start_mark else self._where


def make_depth_error(where: str) -> LimitError:
    return LimitError(f"{where}: nested more deeply than the limit of {limits.FILE_DEPTH} levels")


def make_repeated_key_error(where: str, key: str) -> InputError:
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


def _get_nearby_text(text: str, line: int) -> str:
    lines = text.split("\n", line)
    return "\n".join(lines[max(0, line - NEARBY_LINES) : line])


def _find_pasting_mistake(text: str) -> str | None:
    """What pasting leaves in a file is often invisible, and the parser's own message does not name it."""
    for pattern, advice in _ADVICE_BY_PASTING_MISTAKE.items():
        if re.search(pattern, text, re.MULTILINE):
            return advice
    return None


class KubernetesLoader(yaml.CSafeLoader):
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


class _VerbatimLoader(KubernetesLoader):
    """Also leaves all numbers and booleans as text."""


KubernetesLoader.add_constructor("tag:yaml.org,2002:timestamp", KubernetesLoader.construct_text)
KubernetesLoader.add_constructor("tag:yaml.org,2002:value", KubernetesLoader.construct_text)
KubernetesLoader.add_constructor("tag:yaml.org,2002:int", KubernetesLoader.construct_number)
KubernetesLoader.add_constructor("tag:yaml.org,2002:float", KubernetesLoader.construct_number)
# These must come last, because a subclass copies its parent's constructors when it gets its first own one.
_VerbatimLoader.add_constructor("tag:yaml.org,2002:int", KubernetesLoader.construct_text)
_VerbatimLoader.add_constructor("tag:yaml.org,2002:float", KubernetesLoader.construct_text)
_VerbatimLoader.add_constructor("tag:yaml.org,2002:bool", KubernetesLoader.construct_text)


def flatten_objects(values: list[object], where: str) -> Iterator[Json]:
    """Yields the objects among the values, including those within arrays and Kubernetes Lists."""
    for value in values:
        if isinstance(value, list):
            yield from flatten_objects(value, where)
        elif isinstance(value, dict) and str(value.get("kind", "")).endswith("List") and "items" in value:
            # The items of a typed list, as the API server sends it, do not repeat their kind.
            kind = str(value["kind"]).removesuffix("List")
            for item in flatten_objects([value["items"]], where):
                yield {"kind": kind, **item} if kind else item
        elif isinstance(value, dict):
            yield value
        elif value is not None:
            raise InputError(f"{where}: expected YAML or JSON objects, but found {str(value)[:40]!r}")
