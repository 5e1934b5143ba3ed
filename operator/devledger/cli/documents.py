"""The one place that reads users' files: YAML or JSON, however it was saved."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from devledger.api import limits
from devledger.api.errors import InputError, describe
from devledger.api.model import Json

M = TypeVar("M", bound=BaseModel)
_MAX_DEPTH = 100


def label(path: Path | str) -> str:
    return "standard input" if str(path) == "-" else str(path)


def read_text(path: Path | str, limit: int = limits.SPEC_FILE_BYTES) -> str:
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, "rb", closefd=str(path) != "-") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{label(path)}: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"{label(path)}: larger than the limit of {limit // 2**20} MiB")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{label(path)}: line {line}: not UTF-8; save the file as UTF-8") from None


def read_documents(path: Path | str, limit: int = limits.SPEC_FILE_BYTES) -> list[Json]:
    """Every object in the file, with the items of a List in its place."""
    return parse_documents(read_text(path, limit), label(path))


def parse_documents(text: str, where: str) -> list[Json]:
    try:
        return list(_objects(_load(text, where), where))
    except RecursionError:
        raise InputError(f"{where}: nested too deeply") from None


def parse(model: type[M], document: object, where: str) -> M:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{where}: {describe(error)}") from None


def _load(text: str, where: str) -> list[object]:
    try:
        return _json_values(text)
    except ValueError:
        pass  # Not JSON. Whatever is wrong with it, YAML's parser tells where.
    try:
        _check_shape(text, where)
        return list(yaml.load_all(text, Loader=_Loader))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(f"{where}: {line}not valid YAML or JSON: {error.problem}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise InputError(f"{where}: not valid YAML or JSON: {str(error).splitlines()[0]}") from None


def _json_values(text: str) -> list[object]:
    """One value, or several in a row as `jq` prints them."""
    decoder, values, position = json.JSONDecoder(), [], 0
    while (position := _skip_space(text, position)) < len(text):
        value, position = decoder.raw_decode(text, position)
        values.append(value)
    return values


def _skip_space(text: str, position: int) -> int:
    while position < len(text) and text[position].isspace():
        position += 1
    return position


def _check_shape(text: str, where: str) -> None:
    """Refuses what would overflow the C parser's stack, and aliases that multiply into more than any file holds."""
    total, opened = 0, []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, Loader=_Loader):
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        if len(opened) > _MAX_DEPTH:
            raise InputError(f"{where}: nested too deeply")
        if total > len(text) + 1_000_000:
            raise InputError(f"{where}: its aliases expand to more than a million values")


class _Loader(yaml.CSafeLoader):
    """Leaves dates as text, as Kubernetes does."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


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
