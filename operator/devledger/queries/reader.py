"""The API server for one answer. The user may lack the right to some of it, and some objects may be unreadable."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from pydantic import ValidationError

from devledger.api import names
from devledger.api.errors import describe
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Json, Model
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError, NotFoundError
from devledger.queries.query import Gap, Lack

if TYPE_CHECKING:
    from devledger.cluster.client import Client

M = TypeVar("M", bound=Model)


class Reader:
    def __init__(self, client: "Client") -> None:
        self.client = client
        self.gaps: list[Gap] = []
        """What could not be read so far."""

    async def get(self, model: type[M], kind: kinds.Kind, name: str, namespace: str | None = None) -> M | None:
        with _explained(kind):
            found = await self.client.get(kind, name, namespace)
        return self.parse(model, kind, found) if found else None

    async def items(
        self, kind: kinds.Kind, namespace: str | None = None, fields: str | None = None
    ) -> AsyncIterator[Json]:
        with _explained(kind):
            async for item in self.client.items(kind, namespace, fields):
                yield item

    async def read(
        self, model: type[M], kind: kinds.Kind, namespace: str | None = None, fields: str | None = None
    ) -> AsyncIterator[M]:
        async for item in self.items(kind, namespace, fields):
            if parsed := self.parse(model, kind, item):
                yield parsed

    def parse(self, model: type[M], kind: kinds.Kind, item: Json) -> M | None:
        """An inventory comes without its spec: the status has what is in force, and a wrong spec must not hide it."""
        try:
            return model.model_validate(item | {"spec": {}} if model is DeviceInventory else item)
        except ValidationError as error:
            message = f"{kind.kind}/{item['metadata']['name']} cannot be read, and is left out: {describe(error)}"
            self.gaps.append(Gap(Lack.UNREADABLE, message))
            return None

    @contextmanager
    def optional(self, without: str) -> Iterator[None]:
        """Goes on after the block where the user lacks a right for it, and notes what the answer is then `without`."""
        try:
            yield
        except ForbiddenError:
            self.gaps.append(Gap(Lack.FORBIDDEN, without))


@contextmanager
def _explained(kind: kinds.Kind) -> Iterator[None]:
    try:
        yield
    except NotFoundError:
        if kind.api_version == names.API_VERSION:
            message = f"the cluster has no {kind.plural}.{names.GROUP}; install devledger first"
            raise NotFoundError(message) from None
        raise
