"""Keeps models as JSON, mostly compressed, for the commands that read large files.

A model takes several times the memory of the text that it was parsed from, and compressed JSON a small part of it.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar, overload

from pydantic_core import to_json

from devledger.api.model import Model

M = TypeVar("M", bound=Model)

_BATCH_SIZE = 500
_FASTEST_COMPRESSION = 1


def pack(model: Model) -> bytes:
    return model.model_dump_json(exclude_defaults=True).encode()


class Packed(Generic[M]):
    """Some models of one type. They are compressed together, because they have much text in common."""

    def __init__(self, model_type: type[M], models: list[M]) -> None:
        self._model_type = model_type
        lines = b"\n".join(pack(model) for model in models)
        self._data = zlib.compress(lines, _FASTEST_COMPRESSION)

    def __iter__(self) -> Iterator[M]:
        """Builds the models anew."""
        for line in zlib.decompress(self._data).splitlines():
            yield self._model_type.model_validate_json(line)

    def iter_mentioning(self, needles: Sequence[bytes]) -> Iterator[M]:
        """Builds only the models whose JSON contains one of the needles."""
        lines = zlib.decompress(self._data)
        present_needles = [needle for needle in needles if needle in lines]
        if not present_needles:
            return
        for line in lines.splitlines():
            if any(needle in line for needle in present_needles):
                yield self._model_type.model_validate_json(line)


class PackedList(Generic[M]):
    """A list of small models that can only be appended to and iterated over."""

    def __init__(self, model_type: type[M]) -> None:
        self._model_type = model_type
        self._batches: list[Packed[M]] = []
        self._unpacked: list[M] = []

    def append(self, model: M) -> None:
        self._unpacked.append(model)
        if len(self._unpacked) == _BATCH_SIZE:
            self._batches.append(Packed(self._model_type, self._unpacked))
            self._unpacked = []

    def __iter__(self) -> Iterator[M]:
        for batch in self._batches:
            yield from batch
        yield from self._unpacked

    def iter_candidates(self, texts: Sequence[str]) -> Iterator[M]:
        """Yields every model that has one of the texts as a value, and perhaps others. It builds few of the rest."""
        needles = [to_json(text) for text in texts]
        for batch in self._batches:
            yield from batch.iter_mentioning(needles)
        yield from self._unpacked


class PackedSequence(Sequence[M]):
    """A sequence of what `pack` returns, which builds a model anew each time that it is asked for."""

    def __init__(self, model_type: type[M], packed_models: list[bytes]) -> None:
        self._model_type = model_type
        self.packed_models = packed_models

    def __len__(self) -> int:
        return len(self.packed_models)

    @overload
    def __getitem__(self, index: int) -> M: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[M]: ...

    def __getitem__(self, index: int | slice) -> M | Sequence[M]:
        if isinstance(index, slice):
            return PackedSequence(self._model_type, self.packed_models[index])
        return self._model_type.model_validate_json(self.packed_models[index])


def pack_each(models: Sequence[Model]) -> list[bytes]:
    """Returns each model as JSON. Models that are packed already are neither built nor copied."""
    if isinstance(models, PackedSequence):
        return models.packed_models
    return [pack(model) for model in models]
