"""The archive, as the commands ask it through the API server."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from http import HTTPStatus
from typing import TypeVar

from pydantic import ValidationError

from devledger.api import archive
from devledger.api.errors import InputError
from devledger.api.model import Json, Model, format_time
from devledger.cluster import kinds
from devledger.cluster.errors import ApiError, BadRequestError, ForbiddenError
from devledger.history.filters import Filter
from devledger.history.records import HoldRecord, NodeChange
from devledger.history.tier import Coverage, Ranking
from devledger.history.usage import Total
from devledger.queries.reader import Reader

M = TypeVar("M", bound=Model)

_DISCOVERY = kinds.Kind(archive.API_VERSION, "APIResourceList", "")
_DISCOVERY_SECONDS = 5
_PAGE_SIZE = 1000


class ArchiveDownError(Exception):
    """The archive is installed, but it or its database does not answer."""


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise ArchiveDownError(f"it gave no answer in {_DISCOVERY_SECONDS} s") from None
    except ValidationError:
        raise ArchiveDownError("its answer cannot be read; give it the same version as this command") from None
    except BadRequestError as error:
        raise InputError(str(error)) from None
    except ApiError as error:
        if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise ArchiveDownError(error) from None
        raise


async def installed(cluster: Reader) -> bool:
    """Every user may ask this."""
    with _explained():
        async with asyncio.timeout(_DISCOVERY_SECONDS):
            return await cluster.client.get(_DISCOVERY, "") is not None


class Archive:
    """A `Tier`."""

    def __init__(self, cluster: Reader) -> None:
        self._client = cluster.client

    async def holds(self, wanted: Filter, limit: int | None = None) -> list[HoldRecord]:
        return await self._rows(HoldRecord, kinds.HOLDS, wanted, limit)

    async def usage(self, wanted: Filter, by: str, now: datetime) -> list[Total]:
        return await self._rows(Total, kinds.USAGES, wanted, None, by=by, now=format_time(now))

    async def changes(self, wanted: Filter, limit: int | None = None) -> list[NodeChange]:
        return await self._rows(NodeChange, kinds.CHANGES, wanted, limit)

    async def suspects(self, wanted: Filter) -> Ranking:
        (page,) = [page async for page in self._about(kinds.SUSPECTS, wanted, {})]
        with _explained():
            return Ranking.model_validate(page | {"devices": page["items"]})

    async def coverage(self, wanted: Filter) -> Coverage:
        (page,) = [page async for page in self._about(kinds.ARCHIVE_GAPS, wanted, {})]
        return Coverage.model_validate(page | {"lapses": page["items"]})

    async def status(self) -> archive.ArchiveStatus:
        (page,) = [page async for page in self.pages(kinds.ARCHIVE_STATUSES, None, {})]
        return archive.ArchiveStatus.model_validate(page["items"][0])

    async def pages(self, kind: kinds.Kind, namespace: str | None, asked: Mapping[str, str]) -> AsyncIterator[Json]:
        with _explained():
            async for page in self._client.pages(kind, namespace, parameters=asked, slow=True):
                yield page

    async def _about(self, kind: kinds.Kind, wanted: Filter, asked: Mapping[str, str]) -> AsyncIterator[Json]:
        """Only the list across namespaces has the past of deleted ones, so whoever may read it gets that."""
        asked = {**asked, "filter": wanted.model_dump_json(exclude_defaults=True)}
        pages = self.pages(kind, None, asked)
        try:
            first = await anext(pages)
        except ForbiddenError:
            if not wanted.namespace or kind is kinds.CHANGES:
                raise
            first = await anext(pages := self.pages(kind, wanted.namespace, asked))
        yield first
        async for page in pages:
            yield page

    async def _rows(self, model: type[M], kind: kinds.Kind, wanted: Filter, limit: int | None, **asked: str) -> list[M]:
        rows: list[M] = []
        async for page in self._about(kind, wanted, asked | {"limit": str(min(limit or _PAGE_SIZE, _PAGE_SIZE))}):
            with _explained():
                rows += map(model.model_validate, page["items"])
            if limit is not None and len(rows) >= limit:
                break
        return rows[:limit]
