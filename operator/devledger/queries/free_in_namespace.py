"""Free capacity for whoever may not read inventories, which name every namespace's pods. The archive tells them."""

from dataclasses import dataclass

from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.devices.selector import Selector
from devledger.queries.archive import Archive, ArchiveDownError, installed
from devledger.queries.free import Capacity, Free
from devledger.queries.query import Answer, Gap, Lack
from devledger.queries.reader import Reader


@dataclass(frozen=True)
class FreeInNamespace:
    selector: Selector
    namespace: str | None = None
    """The one in which the user has rights. By default the kubeconfig's."""

    async def answer(self, cluster: Reader) -> Answer[Capacity]:
        try:
            return await Free(self.selector).answer(cluster)
        except ForbiddenError as refusal:
            try:
                if not await installed(cluster):
                    raise
                return await self._from_archive(cluster)
            except ArchiveDownError as error:
                raise ForbiddenError(f"{refusal}; the archive could tell you, but is unavailable: {error}") from None

    async def _from_archive(self, cluster: Reader) -> Answer[Capacity]:
        pages = Archive(cluster).pages(
            kinds.CAPACITIES, self.namespace or cluster.client.namespace, {"select": str(self.selector)}
        )
        (page,) = [page async for page in pages]
        gaps = [Gap(Lack(gap["reason"]), gap["message"], gap["node"]) for gap in page["gaps"]]
        return Answer([Capacity.model_validate(item) for item in page["items"]], gaps, why_empty=page["whyEmpty"])
