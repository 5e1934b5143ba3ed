"""Cursors, which move through a JSON or YAML text and build only the values that they are asked for.

The libraries parse, and report events such as "a mapping begins". Both cursors enforce the limits of `limits.py`.
"""

from collections.abc import Iterator
from typing import Any, Protocol, TextIO

import ijson
import yaml
from yaml.composer import Composer

from devledger.api import limits
from devledger.api.documents import (
    Budget,
    KubernetesLoader,
    ParseError,
    YamlMeter,
    make_depth_error,
    make_repeated_key_error,
)
from devledger.api.model import Json

_CHUNK_CHARACTERS = 2**16

MERGE_KEY = object()
"""Stands for YAML's key `<<`, whose value is one mapping or several that supply the keys which are missing."""


class Cursor(Protocol):
    """Points at one value. After each step of an `iter_` method, the caller must read or iterate over that value."""

    def iter_documents(self) -> Iterator[None]:
        """Moves to each of the text's outermost values."""

    def is_at_list(self) -> bool: ...

    def is_at_mapping(self) -> bool: ...

    def iter_elements(self) -> Iterator[None]:
        """Moves to each element of the list."""

    def iter_keys(self) -> Iterator[object]:
        """Moves to each value of the mapping, and yields its key."""

    def read_value(self) -> object:
        """Builds the value with all that it contains."""


class JsonCursor:
    """A `Cursor` for one JSON value, or for several in a row as `jq` prints them."""

    def __init__(self, text: TextIO, budget: Budget, where: str) -> None:
        self._text = text
        self._budget = budget
        self._where = where
        self._events = self._parse_events()
        self._event = ""
        self._scalar: object = None
        self._depth = 0
        self._line = 1
        self.characters_read = 0

    def _parse_events(self) -> Iterator[tuple[str, Any]]:
        """Feeds the parser one line at a time, because it does not tell the line of an event or of a fault."""
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True, use_float=True)
        previous_chunk = ""
        chunk_size = _CHUNK_CHARACTERS
        while True:
            chunk = self._text.readline(chunk_size)
            self.characters_read += len(chunk)
            try:
                if chunk:
                    parser.send(chunk.encode())
                else:
                    parser.close()
            except (ijson.JSONError, ValueError) as error:
                problem = _describe_json_error(error) if chunk else "it ends too early; save it again"
                raise ParseError(self._where, self._line, problem, previous_chunk + chunk) from None
            yield from events
            if not chunk:
                return
            # The parser scans an unfinished string again with each chunk. Growing chunks keep that time linear.
            chunk_size = _CHUNK_CHARACTERS if events else _CHUNK_CHARACTERS + 2 * len(chunk)
            events.clear()
            if chunk[-1] == "\n":
                self._line += 1
            previous_chunk = chunk

    def iter_documents(self) -> Iterator[None]:
        for event, scalar in self._events:
            self._event, self._scalar = event, scalar
            if self._scalar is not None:  # It may be the first key of a YAML mapping.
                raise ParseError(self._where, self._line, "expected an object or a list", "")
            self._budget.count_values(1, self._where)
            yield

    def is_at_list(self) -> bool:
        return self._event == "start_array"

    def is_at_mapping(self) -> bool:
        return self._event == "start_map"

    def iter_elements(self) -> Iterator[None]:
        self._descend()
        for event, scalar in self._events:
            self._event, self._scalar = event, scalar
            if self._event == "end_array":
                break
            self._budget.count_values(1, self._where)
            yield
        self._depth -= 1

    def iter_keys(self) -> Iterator[str]:
        self._descend()
        keys = set()
        for event, key in self._events:
            if event == "end_map":
                break
            if key in keys:
                raise make_repeated_key_error(f"{self._where}: line {self._line}", key)
            keys.add(key)
            self._event, self._scalar = next(self._events)
            yield key
        self._budget.count_values(len(keys), self._where)
        self._depth -= 1

    def read_value(self) -> object:
        if self._event == "start_map":
            mapping: Json = {key: self.read_value() for key in self.iter_keys()}
            return mapping
        if self._event == "start_array":
            return [self.read_value() for _ in self.iter_elements()]
        return self._scalar

    def _descend(self) -> None:
        self._depth += 1
        if self._depth > limits.FILE_DEPTH:
            raise make_depth_error(f"{self._where}: line {self._line}")


def _describe_json_error(error: Exception) -> str:
    """Returns the first line of the parser's message. The others quote the text."""
    message = error.args[0]
    if isinstance(message, bytes):  # The quotation began or ended within a character.
        message = message.decode(errors="replace")
    return str(message).partition("\n")[0].removesuffix(".")


class _MeasuringComposer(Composer):
    """PyYAML's composer in Python, which unlike the one in C can build a part of a document, on the parser in C."""

    def __init__(self, loader: KubernetesLoader, meter: YamlMeter) -> None:
        super().__init__()
        self._loader = loader
        self._meter = meter
        self.check_event = loader.check_event
        self.peek_event = loader.peek_event
        self.resolve = loader.resolve
        self.descend_resolver = loader.descend_resolver
        self.ascend_resolver = loader.ascend_resolver

    def is_next(self, event_type: type[yaml.Event]) -> bool:
        return isinstance(self._loader.peek_event(), event_type)

    def get_event(self) -> yaml.Event:
        event = self._loader.get_event()
        assert event is not None
        self._meter.measure(event)
        return event


class YamlCursor:
    """A `Cursor` for YAML. It raises the library's errors, for `explain_yaml_errors`."""

    def __init__(self, text: TextIO, budget: Budget, where: str) -> None:
        self._loader = KubernetesLoader(text)
        self._composer = _MeasuringComposer(self._loader, YamlMeter(budget, where))

    def iter_documents(self) -> Iterator[None]:
        self._composer.get_event()  # The start of the stream.
        while not self._composer.is_next(yaml.StreamEndEvent):
            self._composer.get_event()  # The start of the document.
            yield
            self._composer.get_event()  # Its end.
            self._composer.anchors.clear()

    def is_at_list(self) -> bool:
        return self._is_at_plain(yaml.SequenceStartEvent)

    def is_at_mapping(self) -> bool:
        return self._is_at_plain(yaml.MappingStartEvent)

    def _is_at_plain(self, event_type: type[yaml.CollectionStartEvent]) -> bool:
        """A value with an anchor or a tag must be built as a whole, so it cannot be iterated over."""
        event = self._loader.peek_event()
        return isinstance(event, event_type) and event.anchor is None and event.tag is None

    def iter_elements(self) -> Iterator[None]:
        self._composer.get_event()
        while not self._composer.is_next(yaml.CollectionEndEvent):
            yield
        self._composer.get_event()

    def iter_keys(self) -> Iterator[object]:
        for _ in self.iter_elements():
            key = self._compose_node()
            if key.tag == "tag:yaml.org,2002:merge":
                yield MERGE_KEY
            elif isinstance(key, yaml.ScalarNode):
                yield self._loader.construct_document(key)
            else:
                raise yaml.MarkedYAMLError(problem="found unhashable key", problem_mark=key.start_mark)

    def read_value(self) -> object:
        node = self._compose_node()
        # A fault may have cut the value short. Looking ahead reports that fault, and not the strange value.
        self._loader.peek_event()
        return self._loader.construct_document(node)

    def _compose_node(self) -> yaml.Node:
        node = self._composer.compose_node(None, 0)
        assert node is not None
        return node
