"""Reads a large file, such as the output of `kubectl get -o json`, one object at a time.

A cursor steps into the file's Lists and builds each item by itself, so the memory that is needed depends on the largest
object and not on the file. The file is read as JSON first, because that is many times faster, and otherwise as YAML.
"""

import pickle
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from devledger.api import limits
from devledger.api.cursors import MERGE_KEY, Cursor, JsonCursor, YamlCursor
from devledger.api.documents import (
    NEARBY_LINES,
    Budget,
    ParseError,
    describe_path,
    explain_yaml_errors,
    flatten_objects,
    open_text,
)
from devledger.api.errors import InputError
from devledger.api.model import Json

_CHUNK_CHARACTERS = 2**20


class Dump:
    """The objects of one file. A List is replaced by its items. Iterating raises InputError for any fault."""

    def __init__(self, path: Path | str, max_values: int = limits.DUMP_FILE_VALUES) -> None:
        self._path = path
        self._max_values = max_values
        self.name = describe_path(path)
        self.list_count = 0
        """How many Lists have begun so far. For a cluster without any such objects, kubectl prints an empty one."""

    def __iter__(self) -> Iterator[Json]:
        with open_text(self._path, limits.DUMP_FILE_BYTES) as text:
            json_cursor = JsonCursor(text, Budget(self._max_values), self.name)
            object_count = 0
            try:
                for document in self._read_documents(json_cursor):
                    yield document
                    object_count += 1
            except ParseError as json_error:
                # YAML can look like JSON at first, but no file that a person wrote does so for this long.
                if json_cursor.characters_read > limits.SPEC_FILE_BYTES:
                    raise
                yield from islice(self._read_as_yaml(text, json_error), object_count, None)

    def _read_as_yaml(self, text: TextIO, json_error: ParseError) -> Iterator[Json]:
        """Starts again. If the text is no YAML either, the parser that came further knows where the fault is."""
        text.seek(0)
        try:
            with explain_yaml_errors(self.name, lambda line: _read_nearby_text(text, line)):
                yield from self._read_documents(YamlCursor(text, Budget(self._max_values), self.name))
        except ParseError as yaml_error:
            if json_error.line > yaml_error.line:
                raise json_error from None
            raise

    def _read_documents(self, cursor: Cursor) -> Iterator[Json]:
        self.list_count = 0
        for _ in cursor.iter_documents():
            yield from self._read_objects(cursor)

    def _read_objects(self, cursor: Cursor) -> Iterator[Json]:
        if cursor.is_at_list():
            for _ in cursor.iter_elements():
                yield from self._read_objects(cursor)
        elif cursor.is_at_mapping():
            yield from self._read_object_or_list(cursor)
        else:
            yield from flatten_objects([cursor.read_value()], self.name)

    def _read_object_or_list(self, cursor: Cursor) -> Iterator[Json]:
        """kubectl prints a List's `items` before its `kind`, so a mapping with `items` is taken for a List at first."""
        fields: dict[Any, Any] = {}
        is_list = False
        # The items of a typed list do not repeat their kind. If the list's comes later, they wait for it in a compact
        # form, and so do the items after them, to keep the order.
        waiting: list[bytes] = []
        for key in cursor.iter_keys():
            if key is MERGE_KEY:
                fields = self._merge_mappings(cursor.read_value()) | fields
            elif key == "items" and _may_be_list(fields):
                is_list = True
                self.list_count += 1
                for item in self._read_objects(cursor):
                    if waiting or ("kind" not in item and "kind" not in fields):
                        waiting.append(pickle.dumps(item))
                    else:
                        yield _add_kind_of_list(item, fields)
            else:
                fields[key] = cursor.read_value()

        if is_list and _may_be_list(fields):
            for pickled_item in waiting:
                yield _add_kind_of_list(pickle.loads(pickled_item), fields)
        else:
            yield from flatten_objects([fields], self.name)

    def _merge_mappings(self, value: object) -> Json:
        """Returns the fields that YAML's `<<` supplies. Of several mappings, the first wins."""
        merged: Json = {}
        for mapping in value if isinstance(value, list) else [value]:
            if not isinstance(mapping, dict):
                raise InputError(f"{self.name}: not valid YAML or JSON: `<<` needs a mapping or a list of mappings")
            merged = mapping | merged
        return merged


def _may_be_list(fields: Json) -> bool:
    return str(fields.get("kind", "List")).endswith("List")


def _add_kind_of_list(item: Json, list_fields: Json) -> Json:
    kind = str(list_fields.get("kind", "")).removesuffix("List")
    return {"kind": kind, **item} if kind else item


def _read_nearby_text(text: TextIO, line: int) -> str:
    text.seek(0)
    return "".join(deque(islice(text, line), maxlen=NEARBY_LINES))


def contains_any(path: Path, words: Sequence[str]) -> bool:
    """Returns whether the file's text has one of the words, without parsing it or holding all of it in memory."""
    overlap = max(len(word) for word in words)
    window = ""
    with open_text(path, limits.DUMP_FILE_BYTES) as text:
        while chunk := text.read(_CHUNK_CHARACTERS):
            window = window[-overlap:] + chunk
            if any(word in window for word in words):
                return True
    return False
