"""Free capacity for any user, including a tenant.

A tenant may not read inventories, because they name the pods of every namespace. If the archive is installed, it
computes the same answer for them.
"""

from dataclasses import dataclass

from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.devices.selector import Selector
from devledger.queries.archive import ArchiveClient, ArchiveDownError, is_archive_installed
from devledger.queries.free import Capacity, Free
from devledger.queries.query import Answer, Gap, GapReason
from devledger.queries.reader import Reader


@dataclass(frozen=True)
class FreeInNamespace:
    selector: Selector
    namespace: str | None = None
    """The namespace in which the user has permissions. The default is the kubeconfig's."""

    async def answer(self, cluster: Reader) -> Answer[Capacity]:
        try:
            return await Free(self.selector).answer(cluster)
        except ForbiddenError as refusal:
            try:
                if not await is_archive_installed(cluster):
                    raise
                return await self._ask_archive(cluster)
            except ArchiveDownError as error:
                raise ForbiddenError(
                    f"{refusal}; the archive could answer instead, but is unavailable: {error}"
                ) from None

    async def _ask_archive(self, cluster: Reader) -> Answer[Capacity]:
        namespace = self.namespace or cluster.client.namespace
        pages = ArchiveClient(cluster).read_pages(kinds.CAPACITIES, namespace, {"select": str(self.selector)})
        (page,) = [page async for page in pages]
        gaps = [Gap(GapReason(gap["reason"]), gap["message"], gap["node"]) for gap in page["gaps"]]
        return Answer([Capacity.model_validate(item) for item in page["items"]], gaps, why_empty=page["whyEmpty"])
