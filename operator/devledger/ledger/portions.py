"""Which devices the variables of a claim's containers name.

A runtime sets a variable from each CDI device of a container in turn, and the last one wins. A claim has one such
part for each request, and a last one for the containers that take all of it. So each part names every device that
all of its containers have, of whichever request or claim.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from devledger.kubelet.claim import Claim, ClaimUse, Share
from devledger.ledger.offers import Offer

WHOLE_CLAIM = "whole_claim"
"""No request can have this name."""


class Part(NamedTuple):
    claim_uid: str
    name: str


def parts_of(claim: Claim) -> dict[str, list[Share]]:
    parts = {name: [share for share in claim.shares if share.request == name] for name in claim.requests}
    return parts | ({WHOLE_CLAIM: list(claim.shares)} if len(parts) > 1 else {})


class Portions:
    def __init__(self, uses: Iterable[ClaimUse], offers: Mapping[str, Offer]) -> None:
        """`offers` has, by name, every device of `uses`."""
        self._offers = offers
        self._shares: dict[Part, list[Share]] = {}
        self._taken: dict[tuple[str, str], list[Part]] = defaultdict(list)
        for use in uses:
            parts = parts_of(use.claim)
            self._shares |= {Part(use.claim.uid, name): shares for name, shares in parts.items()}
            for container, only in use.users:
                if (name := only or next(reversed(parts))) in parts:
                    self._taken[use.pod_uid, container].append(Part(use.claim.uid, name))

    def _resource(self, share: Share) -> str:
        return self._offers[share.device].resource.name

    def _all_of(self, parts: Iterable[Part]) -> set[Share]:
        return {share for part in parts for share in self._shares[part]}

    def named_by(self, part: Part, own: Iterable[Share]) -> set[Share]:
        """`own` are the part's shares. It says nothing of other resources than theirs."""
        portions = [self._all_of(parts) for parts in self._taken.values() if part in parts] or [set(own)]
        resources = set(map(self._resource, own))
        return {share for share in portions[0].intersection(*portions) if self._resource(share) in resources}

    def incomplete(self) -> Iterator[tuple[str, str]]:
        """The pod's UID and the name of each container whose variables may lack a device. Claims come in any order."""
        for container, parts in self._taken.items():
            last = {(part.claim_uid, self._resource(share)): part for part in parts for share in self._shares[part]}
            if any(
                self._resource(share) == resource and share not in self.named_by(part, self._shares[part])
                for (_, resource), part in last.items()
                for share in self._all_of(parts)
            ):
                yield container
