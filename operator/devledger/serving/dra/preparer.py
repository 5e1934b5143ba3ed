"""Prepares claims, and keeps their CDI specs up to date with their devices.

The kubelet asks for a claim to be prepared only once in a pod's life, but the runtime reads the CDI spec at every start
of a container. So only the spec can keep a restarting container away from a path that now belongs to another device.
The spec is rewritten when a device moves or a directory's nodes change, and removed while a device is gone.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from devledger.api.reasons import DegradedReason
from devledger.kubelet import cdi
from devledger.kubelet.claim import Claim, ClaimUse, PreparedDevice, Share
from devledger.kubelet.plugin import RefusalError
from devledger.ledger import claims
from devledger.ledger.offers import Offer
from devledger.ledger.portions import WHOLE_CLAIM, Part, Portions, split_into_parts
from devledger.ledger.snapshot import NodeSnapshot
from devledger.serving import prepare_check
from devledger.serving.allocator import Allocator

log = logging.getLogger(__name__)

# A prepared claim without a live pod is an orphan. A kubelet that still knows the claim unprepares it within a minute
# of the pod's end. After this long the kubelet is taken to have forgotten it.
_ORPHAN_SECONDS = 180


class _SpecInputs(NamedTuple):
    """What a claim's CDI spec is made from. While these stay the same, the spec need not be written again."""

    named_shares_by_part: Mapping[str, set[Share]]
    offers: Sequence[Offer]


class Preparer:
    def __init__(self, directory: cdi.CdiDirectory, on_change: Callable[[], object]) -> None:
        """`on_change` is called whenever `prepared` or `asked` has changed."""
        self.prepared: Mapping[str, Claim] = directory.read_records()
        """The claims that are prepared, by UID. Snapshots refer to this mapping, so it is replaced, never modified."""
        self.asked = frozenset(self.prepared)
        """The UIDs of the claims that have ever been prepared, for as long as they are prepared or have a live pod."""
        self.failure: str | None = None
        self._directory = directory
        self._on_change = on_change
        self._inputs_of_written_specs: dict[str, _SpecInputs] = {}
        self._listed_directories_by_claim: dict[str, set[Path]] = {}
        self._orphaned_at: dict[str, float] = {}

    @property
    def listed_directories(self) -> set[Path]:
        """The directories whose nodes the specs list. A change in one of them calls for a thorough `reconcile`."""
        return set().union(*self._listed_directories_by_claim.values())

    async def prepare(self, allocator: Allocator, uid: str) -> Sequence[PreparedDevice]:
        """Writes the claim's CDI spec and its record, and returns the CDI names that its containers are to get."""
        node, claim = await allocator.check_claim(uid)
        try:
            self._write_spec(allocator, node, claim, _compute_portions(node), force=True)
            self._record_as_prepared(claim)
        except OSError as error:
            raise RefusalError(f"devledger cannot write to {self._directory.path}: {error.strerror}") from None

        devices = []
        for share in claim.shares:
            vendor_name = node.index.offers.by_name[share.device].device.cdi_name
            own_name = cdi.make_device_name(uid, share.request)
            # The vendor's name comes first, so that the variables of devledger's own spec win.
            cdi_names = (vendor_name, own_name) if vendor_name else (own_name,)
            devices.append(PreparedDevice(share, share.request, cdi_names))
        if WHOLE_CLAIM in split_into_parts(claim):
            devices.append(PreparedDevice(claim.shares[-1], WHOLE_CLAIM, (cdi.make_device_name(uid, WHOLE_CLAIM),)))
        return devices

    def _record_as_prepared(self, claim: Claim) -> None:
        self._directory.write_record(claim)
        self.prepared = {**self.prepared, claim.uid: claim}
        self.asked = self.asked | {claim.uid}
        self._on_change()

    def unprepare(self, uid: str) -> None:
        """Drops the claim's record. The next call of `follow` removes its spec."""
        self.prepared = {other_uid: claim for other_uid, claim in self.prepared.items() if other_uid != uid}
        self._on_change()
        try:
            self._directory.remove_record(uid)
        except OSError as error:  # Failing would keep the pod from ending.
            log.warning("%s: %s", self._directory.path, error.strerror)

    def restart_orphan_timers(self) -> None:
        """Gives a kubelet that has just registered the driver the full time to unprepare the claims without a pod."""
        self._orphaned_at = {}

    def reconcile(self, allocator: Allocator, node: NodeSnapshot, clock: float, *, thoroughly: bool) -> None:
        """Brings the CDI directory in line with the snapshot. `clock` is a reading of the monotonic clock.

        With `thoroughly`, it does not rely on what it remembers having written, and looks at the files and the host.
        """
        live_uses = claims.list_live_uses(node.seen)
        if node.seen.pods.current:
            self._forget_claims_without_pods(live_uses, clock)
        # A pod that runs without a record has lost it together with the directory, and the kubelet will not ask again.
        claims_needing_specs = {use.claim.uid: use.claim for use in live_uses if use.pod_started_first}
        claims_needing_specs.update(self.prepared)
        try:
            self._replace_reallocated_claims(node, live_uses, claims_needing_specs)
            self._reconcile_files(allocator, node, claims_needing_specs, thoroughly=thoroughly)
            self.failure = None
        except OSError as error:
            self.failure = f"cannot write to {self._directory.path}: {error.strerror}"

    def _forget_claims_without_pods(self, live_uses: Sequence[ClaimUse], clock: float) -> None:
        live_uids = {use.claim.uid for use in live_uses}
        orphans = self.prepared.keys() - live_uids
        self._orphaned_at = {uid: self._orphaned_at.get(uid, clock) for uid in orphans}
        for uid, orphaned_at in self._orphaned_at.items():
            if clock - orphaned_at > _ORPHAN_SECONDS:
                self.unprepare(uid)
        still_relevant = self.asked & live_uids.union(self.prepared)
        if still_relevant != self.asked:
            self.asked = still_relevant
            self._on_change()

    def _replace_reallocated_claims(
        self, node: NodeSnapshot, live_uses: Sequence[ClaimUse], claims_needing_specs: dict[str, Claim]
    ) -> None:
        """Updates `claims_needing_specs` for claims that have kept their UID but have other devices now.

        If a claim is freed and allocated again before the kubelet has unprepared it, the kubelet still takes it for
        prepared and does not ask. So it is checked here, and has no spec for as long as there is an objection.
        """
        reallocated = set()
        for use in live_uses:
            previous = claims_needing_specs.get(use.claim.uid)
            if previous is not None and previous != use.claim:
                reallocated.add(use.claim)
        for claim in reallocated:
            del claims_needing_specs[claim.uid]
            if not prepare_check.find_objection(node, claim.uid):
                claims_needing_specs[claim.uid] = claim
                self._record_as_prepared(claim)

    def _reconcile_files(
        self, allocator: Allocator, node: NodeSnapshot, claims_needing_specs: Mapping[str, Claim], *, thoroughly: bool
    ) -> None:
        existing_specs = self._directory.list_specs() if thoroughly else set(self._inputs_of_written_specs)
        for uid in existing_specs - claims_needing_specs.keys():
            self._directory.remove_spec(uid)
            self._inputs_of_written_specs.pop(uid, None)
        for uid in self._listed_directories_by_claim.keys() - claims_needing_specs.keys():
            del self._listed_directories_by_claim[uid]

        portions = _compute_portions(node)
        used_uids = {use.claim.uid for use in node.seen.uses}
        for claim in claims_needing_specs.values():
            if thoroughly and claim.uid in self.prepared:
                self._directory.write_record(claim)
            if claim.uid in used_uids and claims.is_served(claim, node.index.offers):
                try:
                    self._write_spec(allocator, node, claim, portions, force=thoroughly)
                except RefusalError:
                    # Without a spec the runtime refuses to start the container, and the kubelet tries again later.
                    self._directory.remove_spec(claim.uid)

    def _write_spec(
        self, allocator: Allocator, node: NodeSnapshot, claim: Claim, portions: Portions, *, force: bool
    ) -> None:
        """Writes the claim's spec if its inputs have changed, or with `force`. Raises RefusalError if it cannot be."""
        offers = node.index.offers.by_name
        parts = split_into_parts(claim)
        named_shares = {
            part: portions.find_named_shares(Part(claim.uid, part), shares) for part, shares in parts.items()
        }
        inputs = _SpecInputs(named_shares, [offers[share.device] for share in claim.shares])
        if not force and self._inputs_of_written_specs.get(claim.uid) == inputs:
            return

        self._inputs_of_written_specs.pop(claim.uid, None)
        for offer in inputs.offers:
            row = offer.device.row
            if row.reason == DegradedReason.DEVICE_REMOVED:
                raise RefusalError(f"devledger: {row.reason}: {row.id} is no longer present")
        grants = {part: allocator.prepare_shares(offers, shares, named_shares[part]) for part, shares in parts.items()}
        self._directory.write_spec(claim.uid, grants)
        self._inputs_of_written_specs[claim.uid] = inputs
        directories: set[Path] = set()
        for grant in grants.values():
            directories.update(Path(directory) for directory in grant.listed_directories)
        self._listed_directories_by_claim[claim.uid] = directories


def _compute_portions(node: NodeSnapshot) -> Portions:
    offers = node.index.offers
    served_uses = [use for use in claims.list_live_uses(node.seen) if claims.is_served(use.claim, offers)]
    return Portions(served_uses, offers.by_name)
