"""Reads objects from the API server for one answer.

The user may lack the permission for some objects, and others may not parse. Neither has to fail the query: the reader
collects a gap for each, and the query adds those to its answer.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from pydantic import ValidationError

from devledger.api import names
from devledger.api.errors import describe_validation_error
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Json, Model
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError, NotFoundError
from devledger.queries.query import Gap, GapReason

if TYPE_CHECKING:
    from devledger.cluster.client import Client

M = TypeVar("M", bound=Model)


class Reader:
    """Use a new reader for each answer, because it collects that answer's gaps."""

    def __init__(self, client: "Client") -> None:
        self.client = client
        self.gaps: list[Gap] = []
        """What could not be read so far."""

    async def get(self, model: type[M], kind: kinds.Kind, name: str, namespace: str | None = None) -> M | None:
        """Returns the parsed object, or None if it does not exist or does not parse."""
        with _explain_missing_crd(kind):
            item = await self.client.get(kind, name, namespace)
        return self.parse(model, kind, item) if item else None

    async def items(
        self, kind: kinds.Kind, namespace: str | None = None, fields: str | None = None
    ) -> AsyncIterator[Json]:
        """Yields the objects of a kind without parsing them. `fields` is a field selector."""
        with _explain_missing_crd(kind):
            async for item in self.client.items(kind, namespace, fields):
                yield item

    async def read(
        self, model: type[M], kind: kinds.Kind, namespace: str | None = None, fields: str | None = None
    ) -> AsyncIterator[M]:
        """Yields the parsed objects of a kind, and skips those that do not parse."""
        async for item in self.items(kind, namespace, fields):
            if parsed := self.parse(model, kind, item):
                yield parsed

    def parse(self, model: type[M], kind: kinds.Kind, item: Json) -> M | None:
        """Returns the parsed object. If it does not parse, this notes a gap and returns None."""
        if model is DeviceInventory:
            # The status has the configuration that is in force, and an invalid spec must not hide it.
            item = item | {"spec": {}}
        try:
            return model.model_validate(item)
        except ValidationError as error:
            cause = describe_validation_error(error)
            message = f"{kind.kind}/{item['metadata']['name']} cannot be read, and is left out: {cause}"
            self.gaps.append(Gap(GapReason.UNREADABLE, message))
            return None

    @contextmanager
    def gap_if_forbidden(self, message: str) -> Iterator[None]:
        """Abandons the block if the user lacks a permission for it, and notes a gap with this message."""
        try:
            yield
        except ForbiddenError:
            self.gaps.append(Gap(GapReason.FORBIDDEN, message))


@contextmanager
def _explain_missing_crd(kind: kinds.Kind) -> Iterator[None]:
    """Turns the 404 for one of devledger's own kinds into an error that tells the user to install devledger."""
    try:
        yield
    except NotFoundError:
        if kind.api_version == names.API_VERSION:
            message = f"the cluster has no {kind.plural}.{names.GROUP}; install devledger first"
            raise NotFoundError(message) from None
        raise
