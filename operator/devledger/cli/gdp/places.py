"""Walks every mapping in a file, including those in embedded files, and remembers where each one is."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from devledger.api.documents import LimitError, Loader
from devledger.api.errors import InputError
from devledger.api.model import Json

_MENTIONS_DEVICES = re.compile(r"""\bdevices?["']?\s*:|--device\b""", re.IGNORECASE)
_MAX_EMBEDDING_DEPTH = 3
_SKIPPED_KEYS = ("metadata", "status")  # An annotation may repeat the entire object.
_ARGUMENT_KEYS = ("command", "args", "value")  # A text here is a container's argument or variable, and not a file.


@dataclass(frozen=True, eq=False)
class Place:
    """A mapping, and the way to it from the top of its document. The way may lead through embedded files."""

    mapping: Json
    parent: "Place | None" = None
    key: str = ""
    """The key under which the parent has this mapping, or the list or the embedded file that contains it."""

    def walk_outwards(self) -> Iterator["Place"]:
        """Yields this place, and then each one around it."""
        place: Place | None = self
        while place:
            yield place
            place = place.parent

    def is_within(self, other: "Place") -> bool:
        return other in self.walk_outwards()

    @property
    def document(self) -> Json:
        """The outermost mapping."""
        return list(self.walk_outwards())[-1].mapping

    @property
    def keys(self) -> set[str]:
        """The keys on the way from the document to this mapping."""
        return {place.key for place in self.walk_outwards()}


def get_object_name(document: Json) -> str:
    """Returns the name of a Kubernetes object, and "" for any other document."""
    metadata = document.get("metadata")
    if not isinstance(metadata, dict):
        return ""
    return str(metadata.get("name") or "")


def walk_mappings(value: object) -> Iterator[Json]:
    """Yields every mapping within the value, except those in metadata, in a status and in embedded files."""
    if isinstance(value, dict):
        yield value
        for key, member in value.items():
            if key not in _SKIPPED_KEYS:
                yield from walk_mappings(member)
    elif isinstance(value, list):
        for member in value:
            yield from walk_mappings(member)


def walk_places(
    value: object, where: str, loader: Loader, parent: Place | None = None, key: str = "", embedding_depth: int = 0
) -> Iterator[Place]:
    """Yields the place of every mapping within the value. Unlike `walk_mappings`, it also parses embedded files."""
    if isinstance(value, list):
        for member in value:
            yield from walk_places(member, where, loader, parent, key, embedding_depth)
    elif isinstance(value, dict):
        place = Place(value, parent, key)
        yield place
        for name, member in value.items():
            if isinstance(member, str) and name not in _ARGUMENT_KEYS and embedding_depth < _MAX_EMBEDDING_DEPTH:
                documents = _parse_embedded_file(member, f"{where}: {name}", loader)
                yield from walk_places(documents, where, loader, place, str(name), embedding_depth + 1)
            elif name not in _SKIPPED_KEYS:
                yield from walk_places(member, where, loader, place, str(name), embedding_depth)


def _parse_embedded_file(text: str, where: str, loader: Loader) -> list[Json]:
    """Parses a text that may be a file within the file, as in a ConfigMap or an Argo CD Application's values."""
    if not _MENTIONS_DEVICES.search(text):
        return []
    try:
        return loader.parse_documents(text, where)
    except LimitError:
        raise
    except InputError:
        # A dump of a namespace has other programs' files too, and those need not be YAML.
        looks_like_plugin_config = re.search(r"^ *devices:", text, re.MULTILINE) and "groups" in text
        if looks_like_plugin_config:
            raise
        return []
