"""The one place that reads users' files: YAML or JSON, however it was saved, within the limits of limits.py."""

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
from devledger.api.errors import InputError, describe
from devledger.api.model import Json

M = TypeVar("M", bound=BaseModel)
_VALUE_BYTES = 16
"""What a value counts beside its text, so that a million empty ones are not free."""
_LONGEST_NUMBER = 64
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{]")
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes: a level down, or a level up.
_WORDS = bytes(set(range(256)).difference(b'[{]}",'))
_SLIPS = {
    r"^```": "remove the Markdown fence around it",
    "\N{NO-BREAK SPACE}": "it has a no-break space; type a plain one",
    r"^ *//": "a comment starts with #, and JSON has none",
    r"^ *\t+ *[-\w]": "it is indented with a tab; use spaces",
}


class LimitError(InputError):
    """The file is past a limit, whatever else it may be."""


def label(path: Path | str) -> str:
    return "standard input" if str(path) == "-" else str(path)


def read_text(path: Path | str, limit: int = limits.SPEC_FILE_BYTES) -> str:
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, "rb", closefd=str(path) != "-") as file:
            data = None if os.fstat(file.fileno()).st_size > limit else file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{label(path)}: {error.strerror}") from None
    if data is None or len(data) > limit:
        raise LimitError(f"{label(path)}: larger than the limit of {limit // 2**20} MiB")
    encoding = json.detect_encoding(data)
    if len(data) > limits.SPEC_FILE_BYTES and encoding.startswith("utf-8") and _JSON_START.match(data):
        _measure_json(data, label(path))
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{label(path)}: line {line}: not UTF-8; save the file as UTF-8") from None


def _measure_json(data: bytes, where: str, step: int = 2**16) -> None:
    """Refuses a dump by its punctuation alone. To build its values first would take a minute and gigabytes."""
    depth = commas = brackets = 0
    escape = quote = b""  # What the last piece has left open.
    for start in range(0, len(data), step):
        piece = (escape + data[start : start + step]).replace(b"\\\\", b"").replace(b'\\"', b"")
        parts = (quote + piece.translate(_STEPS, _WORDS)).replace(b'""', b"").split(b'"')
        escape, quote = b"\\" * piece.endswith(b"\\"), b'"' * (len(parts) % 2 == 0)
        outside = b"".join(parts[::2])
        steps = array("b", outside.translate(None, b","))
        commas, brackets = commas + len(outside) - len(steps), brackets + len(steps)
        if max(commas, brackets // 2) > limits.DUMP_FILE_VALUES:
            raise _too_many(where, limits.DUMP_FILE_VALUES)
        if max(accumulate(steps, initial=depth)) > limits.FILE_DEPTH:
            raise _too_deep(where)
        depth += 2 * outside.count(1) - len(steps)


def read_documents(path: Path | str) -> list[Json]:
    """Every object in the file, with the items of a List in its place."""
    return Loader().documents(read_text(path), label(path))


def parse(model: type[M], document: object, where: str) -> M:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{where}: {describe(error)}") from None


class Loader:
    """Parses one file. The files within it, as in a ConfigMap, go through the same loader and share its limits.

    `verbatim` leaves numbers as they were written: the USB ID 0403 is then neither 259 nor 403.
    """

    def __init__(self, most_values: int = limits.SPEC_FILE_VALUES, *, verbatim: bool = False) -> None:
        self._most_values, self._verbatim = most_values, verbatim
        self._values = self._repeated = 0

    def documents(self, text: str, where: str) -> list[Json]:
        try:
            values = self._json(text, where)
        except ValueError:
            values = self._yaml(text, where)  # Whatever is wrong with it, YAML's parser tells where.
        return list(_objects(values, where))

    def _json(self, text: str, where: str) -> list[object]:
        """One value, or several in a row as `jq` prints them."""
        number = str if self._verbatim else None
        decoder = json.JSONDecoder(object_pairs_hook=_mapping, parse_int=number, parse_float=number)
        values, position = [], 0
        try:
            while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
                value, position = decoder.raw_decode(text, position)
                values.append(value)
                self._count(1, where)
        except RecursionError:
            raise _too_deep(where) from None
        except KeyError as twice:
            if text.count(",") < self._most_values:  # YAML's parser knows the line, but is slow.
                self._yaml("\n" * text.count("\n", 0, position) + text[position:], where)
            raise _repeated_key(where, twice.args[0]) from None
        level = values
        for _ in range(limits.FILE_DEPTH):
            self._count(sum(len(_members(value)) for value in level), where)
            if not (level := [inner for value in level for inner in _members(value) if isinstance(inner, dict | list)]):
                return values
        raise _too_deep(where)

    def _yaml(self, text: str, where: str) -> list[object]:
        try:
            self._check(text, where)
            return list(yaml.load_all(text, Loader=_Verbatim if self._verbatim else _AsKubernetes))
        except yaml.MarkedYAMLError as error:
            line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
            raise InputError(f"{where}: {line}not valid YAML or JSON: {_cause(error, text)}") from None
        except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
            raise InputError(f"{where}: not valid YAML or JSON: {str(error).splitlines()[0][:200]}") from None

    def _count(self, values: int, where: str) -> None:
        self._values += values
        if self._values > self._most_values:
            raise _too_many(where, self._most_values)

    def _check(self, text: str, where: str) -> None:
        """Measures the values as they stream by, before any is built: the library's parser has no limits."""
        opened = [_Extent()]
        anchored: dict[str | None, _Extent] = {}
        for event in yaml.parse(text, Loader=_AsKubernetes):
            if isinstance(event, yaml.CollectionEndEvent):
                value = opened.pop()
                value.closed = True
            elif isinstance(event, yaml.NodeEvent):
                self._count(1, where)
                value = self._begin(event, anchored, where)
                if opened[-1].repeats(value):
                    raise _repeated_key(_at(where, event), value.text or "")
                if len(opened) - 1 + value.depth > limits.FILE_DEPTH:
                    raise _too_deep(_at(where, event))
                if not value.closed:
                    opened.append(value)
                    continue
            else:
                self._count(isinstance(event, yaml.DocumentStartEvent), where)
                continue
            opened[-1].add(value)

    def _begin(self, event: yaml.NodeEvent, anchored: dict[str | None, "_Extent"], where: str) -> "_Extent":
        if isinstance(event, yaml.AliasEvent):
            value = anchored.get(event.anchor) or _Extent(closed=True)
            if not value.closed:
                raise LimitError(f"{_at(where, event)}: the alias *{event.anchor!s:.40} is inside its own anchor")
            self._repeated += value.size
            if self._repeated > limits.ALIAS_BYTES:
                most = limits.ALIAS_BYTES // 2**20
                raise LimitError(f"{_at(where, event)}: its aliases expand to more than the limit of {most} MiB")
            return value
        if isinstance(event, yaml.ScalarEvent):
            value = _Extent(_VALUE_BYTES + len(event.value), 0, True, event.value)
        else:
            value = _Extent(keys=set() if isinstance(event, yaml.MappingStartEvent) else None)
        if event.anchor:
            anchored[event.anchor] = value
        return value


@dataclass(slots=True)
class _Extent:
    """How large and how deep a YAML value is with its aliases written out."""

    size: int = _VALUE_BYTES
    depth: int = 1
    closed: bool = False
    text: str | None = None
    keys: set[str | None] | None = None
    members: int = 0

    def repeats(self, member: "_Extent") -> bool:
        """Whether the next member is a key that this mapping has already. It may merge several others."""
        if self.keys is None or self.members % 2 or member.text in (None, "<<"):
            return False
        known = member.text in self.keys
        self.keys.add(member.text)
        return known

    def add(self, member: "_Extent") -> None:
        self.members += 1
        self.size += member.size
        if member.depth >= self.depth:
            self.depth = member.depth + 1


def _at(where: str, event: yaml.Event) -> str:
    return f"{where}: line {event.start_mark.line + 1}" if event.start_mark else where


def _too_deep(where: str) -> LimitError:
    return LimitError(f"{where}: nested more deeply than the limit of {limits.FILE_DEPTH} levels")


def _too_many(where: str, most: int) -> LimitError:
    return LimitError(f"{where}: has more than the limit of {most:,} values")


def _repeated_key(where: str, key: str) -> InputError:
    return InputError(f"{where}: the key {key[:80]!r} is there twice; join the two, or remove one")


def _mapping(pairs: list[tuple[str, object]]) -> Json:
    mapping: Json = {}
    for key, value in pairs:
        if key in mapping:
            raise KeyError(key)
        mapping[key] = value
    return mapping


def _members(value: object) -> Collection[object]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _cause(error: yaml.MarkedYAMLError, text: str) -> str:
    """What pasting leaves in a file is often invisible, and the parser's own words do not name it."""
    line = error.problem_mark.line if error.problem_mark else 0
    near = "\n".join(text.split("\n", line + 1)[max(0, line - 1) : line + 1])
    return next(
        (cause for pattern, cause in _SLIPS.items() if re.search(pattern, near, re.MULTILINE)), str(error.problem)
    )


class _AsKubernetes(yaml.CSafeLoader):
    """Leaves as text what only YAML 1.1 takes for more: dates, and numbers in base 60 such as 0000:01:00.0."""

    def resolve(self, kind: type[yaml.Node], value: str | None, implicit: object) -> object:
        if value and len(value) > _LONGEST_NUMBER:
            return self.DEFAULT_SCALAR_TAG  # The pattern for base 60 would take 70 times its size in memory.
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def text(self, node: yaml.ScalarNode) -> object:
        return self.construct_scalar(node)

    def number(self, node: yaml.ScalarNode) -> object:
        if ":" in node.value or len(node.value) > _LONGEST_NUMBER:
            return self.text(node)
        return yaml.CSafeLoader.yaml_constructors[node.tag](self, node)


class _Verbatim(_AsKubernetes):
    pass


for _loader, _constructor, _tags in (
    (_AsKubernetes, _AsKubernetes.text, ("timestamp", "value")),
    (_AsKubernetes, _AsKubernetes.number, ("int", "float")),
    (_Verbatim, _AsKubernetes.text, ("int", "float", "bool")),
):
    for _tag in _tags:
        _loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _constructor)


def _objects(values: list[object], where: str) -> Iterator[Json]:
    for value in values:
        if isinstance(value, list):
            yield from _objects(value, where)
        elif isinstance(value, dict) and str(value.get("kind", "")).endswith("List") and "items" in value:
            # The items of a typed list, as the API server sends it, do not repeat their kind.
            kind = str(value["kind"]).removesuffix("List")
            for item in _objects([value["items"]], where):
                yield {"kind": kind, **item} if kind else item
        elif isinstance(value, dict):
            yield value
        elif value is not None:
            raise InputError(f"{where}: expected YAML or JSON objects, but found {str(value)[:40]!r}")
