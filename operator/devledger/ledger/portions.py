"""Works out which devices the environment variables of a DRA container name.

A claim is prepared as several CDI devices, called parts here: one for each request, and a last one for the containers
that take the whole claim. The runtime applies a container's parts in turn, and the last one to set a variable wins. A
part therefore cannot name only its own devices. It names every device that all of its containers have, whichever
request or claim that device comes from.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from devledger.kubelet.claim import Claim, ClaimUse, Share
from devledger.ledger.offers import Offer

WHOLE_CLAIM = "whole_claim"
"""The name of the part for a whole claim. No request can have this name, because of the underscore."""


class Part(NamedTuple):
    claim_uid: str
    name: str
    """The name of a request, or `WHOLE_CLAIM`."""


def split_into_parts(claim: Claim) -> dict[str, list[Share]]:
    """Returns the shares of each part, by its name. The last part always covers the whole claim."""
    parts = {}
    for request in claim.requests:
        parts[request] = [share for share in claim.shares if share.request == request]
    if len(parts) > 1:
        parts[WHOLE_CLAIM] = list(claim.shares)
    return parts


class Portions:
    """Knows which parts each container takes."""

    def __init__(self, uses: Iterable[ClaimUse], offers: Mapping[str, Offer]) -> None:
        """`offers` must have every device of `uses`, by name."""
        self._offers = offers
        self._shares_by_part: dict[Part, list[Share]] = {}
        self._parts_by_container: dict[tuple[str, str], list[Part]] = defaultdict(list)
        for use in uses:
            parts = split_into_parts(use.claim)
            for name, shares in parts.items():
                self._shares_by_part[Part(use.claim.uid, name)] = shares
            for container, request in use.users:
                name = request or list(parts)[-1]
                if name in parts:
                    self._parts_by_container[use.pod_uid, container].append(Part(use.claim.uid, name))

    def find_named_shares(self, part: Part, own_shares: Iterable[Share]) -> set[Share]:
        """Returns the shares that the part's variables name. They are all of the resources of its `own_shares`."""
        shares_of_containers = []
        for parts in self._parts_by_container.values():
            if part in parts:
                shares_of_containers.append(self._collect_shares(parts))
        common_shares = set.intersection(*shares_of_containers) if shares_of_containers else set(own_shares)
        resources = {self._get_resource(share) for share in own_shares}
        return {share for share in common_shares if self._get_resource(share) in resources}

    def list_containers_with_incomplete_variables(self) -> Iterator[tuple[str, str]]:
        """Yields the pod's UID and the name of each container whose variables may lack one of its devices."""
        for container, parts in self._parts_by_container.items():
            if self._may_lack_a_device(parts):
                yield container

    def _may_lack_a_device(self, parts: Sequence[Part]) -> bool:
        """Claims are applied in any order, so each claim's last part for a resource may be the one that wins."""
        last_parts = {}
        for part in parts:
            for share in self._shares_by_part[part]:
                last_parts[part.claim_uid, self._get_resource(share)] = part

        all_shares = self._collect_shares(parts)
        for (_claim_uid, resource), part in last_parts.items():
            unnamed_shares = all_shares - self.find_named_shares(part, self._shares_by_part[part])
            if any(self._get_resource(share) == resource for share in unnamed_shares):
                return True
        return False

    def _get_resource(self, share: Share) -> str:
        return self._offers[share.device].resource.name

    def _collect_shares(self, parts: Iterable[Part]) -> set[Share]:
        shares: set[Share] = set()
        for part in parts:
            shares.update(self._shares_by_part[part])
        return shares
