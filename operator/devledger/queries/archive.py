"""The client of the archive.

The archive is an aggregated API, so requests go to the API server with the user's own credentials, and the API server
forwards them. A failure on the archive's side raises `ArchiveDownError`, so that callers can fall back to the nodes'
histories.
"""

import asyncio
import copy
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from http import HTTPStatus

from pydantic import ValidationError

from devledger.api import archive
from devledger.api.errors import InputError
from devledger.api.model import Json, format_time
from devledger.api.packed import PackedSequence, pack_each
from devledger.cluster import kinds
from devledger.cluster.errors import ApiError, BadRequestError, ForbiddenError
from devledger.history.filters import Filter
from devledger.history.known_names import KnownNames
from devledger.history.records import HoldRecord, NodeChange
from devledger.history.tier import Coverage, Ranking
from devledger.history.usage import UsageOptions, UsageReport
from devledger.queries.reader import Reader

_DISCOVERY = kinds.Kind(archive.API_VERSION, "APIResourceList", "")
_DISCOVERY_SECONDS = 5
_PAGE_SIZE = 1000
_MOST_UNPACKED_HOLDS = 2000


class ArchiveDownError(Exception):
    """The archive is installed, but it or its database does not answer."""


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Tells a failure of the archive, and a mistake in the user's filter, from the API server's own errors."""
    try:
        yield
    except TimeoutError:
        raise ArchiveDownError(f"it did not respond within {_DISCOVERY_SECONDS} s") from None
    except ValidationError:
        raise ArchiveDownError(
            "its response cannot be parsed; use the same version for the archive and this command"
        ) from None
    except BadRequestError as error:
        raise InputError(str(error)) from None
    except ApiError as error:
        # No error type stands for "any 5xx": 500 has no subclass, and ServerUnavailableError includes NoAnswerError,
        # which means that the API server itself cannot be reached.
        if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise ArchiveDownError(error) from None
        raise


async def is_archive_installed(cluster: Reader) -> bool:
    """Asks API discovery, which every user may read. Raises ArchiveDownError if the archive is installed but down."""
    with _translate_errors():
        async with asyncio.timeout(_DISCOVERY_SECONDS):
            if await cluster.client.get(_DISCOVERY, "") is not None:
                return True
    # An archive that is down loses its APIService, but keeps its role. Whoever may not read the role has no access to
    # the nodes' histories either, and so is told anyway that the answer is incomplete.
    with suppress(ForbiddenError):
        if await cluster.client.get(kinds.CLUSTER_ROLES, archive.NAME):
            raise ArchiveDownError("its API is not registered; `devledger doctor` says why")
    return False


class ArchiveClient:
    """The `Tier` that asks the archive."""

    def __init__(self, cluster: Reader) -> None:
        self._client = cluster.client
        self._coverage_parameters: dict[str, str] = {}

    def with_brief_coverage(self) -> "ArchiveClient":
        """Returns a client whose `coverage` is quick in a large fleet. It is not for a query that needs labels."""
        brief = copy.copy(self)
        brief._coverage_parameters = {"brief": "true"}
        return brief

    async def holds(self, wanted: Filter, limit: int | None = None) -> Sequence[HoldRecord]:
        """A long list stays packed, because a hold of eight cards takes over 10 KiB as a model."""
        holds: list[HoldRecord] = []
        packed_holds: list[bytes] = []
        with _translate_errors():
            async for item in self._read_items(kinds.HOLDS, wanted, limit):
                holds.append(HoldRecord.model_validate(item))
                if len(holds) > _MOST_UNPACKED_HOLDS:
                    packed_holds += pack_each(holds)
                    holds = []
        return PackedSequence(HoldRecord, packed_holds + pack_each(holds)) if packed_holds else holds

    async def usage(self, wanted: Filter, options: UsageOptions, now: datetime) -> UsageReport:
        options.check_filter(wanted)
        parameters = {"by": ",".join(options.by), "select": str(options.selector), "now": format_time(now)}
        if options.unheld:
            parameters["unheld"] = "true"
        if options.split_by is not None:
            parameters["splitBy"] = ",".join(options.split_by)
        (page,) = [page async for page in self._read_filtered_pages(kinds.USAGES, wanted, parameters)]
        with _translate_errors():
            return UsageReport.model_validate(page | {"totals": page["items"]})

    async def changes(self, wanted: Filter, limit: int | None = None) -> list[NodeChange]:
        with _translate_errors():
            return [NodeChange.model_validate(item) async for item in self._read_items(kinds.CHANGES, wanted, limit)]

    async def suspects(self, wanted: Filter) -> Ranking:
        (page,) = [page async for page in self._read_filtered_pages(kinds.SUSPECTS, wanted, {})]
        with _translate_errors():
            return Ranking.model_validate(page | {"devices": page["items"]})

    async def coverage(self, wanted: Filter) -> Coverage:
        pages = self._read_filtered_pages(kinds.ARCHIVE_GAPS, wanted, self._coverage_parameters)
        (page,) = [page async for page in pages]
        return Coverage.model_validate(page | {"lapses": page["items"]})

    async def names(self, namespace: str | None) -> KnownNames:
        pages = self._read_filtered_pages(kinds.ARCHIVE_GAPS, Filter(namespace=namespace), {"names": "true"})
        (page,) = [page async for page in pages]
        with _translate_errors():
            return KnownNames.model_validate(page.get("names"))

    async def read_status(self) -> archive.ArchiveStatus:
        (page,) = [page async for page in self.read_pages(kinds.ARCHIVE_STATUSES, None, {})]
        return archive.ArchiveStatus.model_validate(page["items"][0])

    async def read_pages(
        self, kind: kinds.Kind, namespace: str | None, parameters: Mapping[str, str]
    ) -> AsyncIterator[Json]:
        with _translate_errors():
            async for page in self._client.pages(kind, namespace, parameters=parameters, slow=True):
                yield page

    async def _read_filtered_pages(
        self, kind: kinds.Kind, wanted: Filter, parameters: Mapping[str, str]
    ) -> AsyncIterator[Json]:
        """Lists across all namespaces if the user may, and otherwise in the filter's namespace.

        The cluster-wide list is tried first because only it has the past of namespaces that were deleted.
        """
        parameters = {**parameters, "warnings": "false", "filter": wanted.model_dump_json(exclude_defaults=True)}
        pages = self.read_pages(kind, None, parameters)
        try:
            first_page = await anext(pages)
        except ForbiddenError:
            if not wanted.namespace or kind is kinds.CHANGES:  # Hardware changes belong to no namespace.
                raise
            pages = self.read_pages(kind, wanted.namespace, parameters)
            first_page = await anext(pages)
        yield first_page
        async for page in pages:
            yield page

    async def _read_items(self, kind: kinds.Kind, wanted: Filter, limit: int | None) -> AsyncIterator[Json]:
        page_size = min(limit or _PAGE_SIZE, _PAGE_SIZE)
        count = 0
        async for page in self._read_filtered_pages(kind, wanted, {"limit": str(page_size)}):
            for item in page["items"]:
                yield item
                count += 1
                if count == limit:
                    return
