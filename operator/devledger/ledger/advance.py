"""The one step by which a node's snapshot moves on."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from devledger.api.core import Pod
from devledger.api.reasons import DegradedReason
from devledger.ledger import arrivals, crowding, findings, offers, pool
from devledger.ledger.conflicts import Conflicts
from devledger.ledger.device_index import index_devices
from devledger.ledger.holds import Hold
from devledger.ledger.inquiry import Inquiry
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import Adopted, Moment, Observations, PodDeleted, Published, Recorded, Restarted
from devledger.ledger.plugin_ids.resolve import Resolver
from devledger.ledger.snapshot import NodeSnapshot


class HoldEvent(NamedTuple):
    what: Literal["bind", "release"]
    hold: Hold


def advance(before: NodeSnapshot, seen: Observations, now: Moment) -> tuple[NodeSnapshot, list[HoldEvent]]:
    pods = {news.last.uid: news.last for news in seen.news if isinstance(news, PodDeleted)} | dict(seen.pods.by_uid)
    resolver = Resolver(seen.survey.devices, inquiry := Inquiry(seen.answers), seen.survey.detected)

    known = _informed(_refiled(before.ledger, before.seen.pods.by_uid, pods), seen, now)
    arriving, ledger = arrivals.admit(before.arrivals, known, before.index.offers, seen, pods, now)
    after = replace(before, ledger=ledger, arrivals=arriving)
    judged = partial(_judged, seen=seen, pods=pods, resolver=resolver, now=now, last_order=known.last_order)
    if any(hold.order > known.last_order for hold in ledger.over(seen.pods)):
        after = judged(after)  # A pod that came and went unseen has to learn what it had.
    after = judged(
        replace(after, ledger=after.ledger.end(seen.pods, pods, now.time).with_job_failures(seen.job_failures))
    )

    ledger = after.ledger.tidy(seen.pods.by_uid) if seen.pods.listed else after.ledger
    events = _events(known, after.ledger)
    return replace(_offered(after), ledger=ledger, questions=inquiry.questions()), events


def _refiled(ledger: Ledger, then: Mapping[str, Pod], now: Mapping[str, Pod]) -> Ledger:
    """Under DRA the kubelet tells of no restart, by which a container gets the present files of a moved device."""

    def runs(hold: Hold, pods: Mapping[str, Pod]) -> list[str | None]:
        statuses = pods[hold.key[0]].all_statuses if hold.key[0] in pods else ()
        return [status.container_id for status in statuses if status.name == hold.assignment.container]

    moved = (it for it in ledger.live.values() if it.via_dra and DegradedReason.DEVICE_MOVED in it.assignment.reasons)
    restarted = (hold for hold in moved if runs(hold, then) and runs(hold, now) != runs(hold, then))
    return ledger.update(replace(hold, files={}, resolved=()) for hold in restarted)


def _informed(ledger: Ledger, seen: Observations, now: Moment) -> Ledger:
    if ledger.complete_since is None:
        ledger = replace(ledger, complete_since=now.time)
    for news in seen.news:
        match news:
            case Adopted(assignments):
                ledger = ledger.adopt(assignments)
            case Recorded(written):
                ledger = ledger.recorded(written)
            case Published():
                ledger = ledger.forget_deleted()
            case Restarted(order):
                restarted = (hold for hold in ledger.live.values() if hold.order == order)
                ledger = ledger.update(replace(hold, files={}, resolved=()) for hold in restarted)
    return ledger


def _judged(
    before: NodeSnapshot, seen: Observations, pods: Mapping[str, Pod], resolver: Resolver, now: Moment, last_order: int
) -> NodeSnapshot:
    """With the devices as they are now, and each live hold described by them. Those after `last_order` are new."""
    index = index_devices(before.index, before.seen, seen, before.ledger, before.arrivals, resolver, now)
    described = [
        findings.describe(hold, pods.get(key[0]), index, seen, resolver) for key, hold in before.ledger.live.items()
    ]
    on_record = {arrivals.as_known(allocation, seen.pods).key for allocation in seen.kubelet.current}
    on_record.update(hold.key for hold in described if hold.via_dra)  # A claim is freed only after its pods' end.
    conflicts = Conflicts(described, on_record, seen.pods.by_uid, now.time if seen.pods.current else None)
    overfilling = crowding.overfilling(seen, index.offers)

    def concluded(hold: Hold) -> Hold:
        uid, _, _, claim = hold.key
        late = findings.after_cordon(hold, pods.get(uid), index, new=hold.order > last_order)
        full = overfilling.get((uid, claim)) if claim else None
        return conflicts.concluded(hold, index.offers.resources, (*late, full) if full else late)

    ledger = before.ledger.update(map(concluded, described))
    return replace(before, seen=seen, ledger=ledger, index=index, conflicts=conflicts)


def _offered(node: NodeSnapshot) -> NodeSnapshot:
    """With what the kubelet and the scheduler are to see."""
    served, closed, due = node.index.offers, node.index.rows.closed, node.due_reservations()
    alone = [hold.assignment for hold in node.ledger.live.values() if hold.assignment.exclusive and not hold.breach]
    exclusive = {(assignment.resource, device) for assignment in alone for device in assignment.replicas}
    entries = pool.entries(served, due, closed=closed, exclusive=exclusive) if served.via_dra else ()
    exclusive.update((one.resource, each) for one in due if one.exclusive and one.container for each in one.ids)
    return replace(node, listings=offers.listings(served, closed=closed, exclusive=exclusive), pool=entries)


def _events(before: Ledger, after: Ledger) -> list[HoldEvent]:
    were_over = {hold.order for hold in before.ended}
    ended = [hold for hold in after.ended if hold.order not in were_over]
    events = [HoldEvent("bind", hold) for hold in (*ended, *after.live.values()) if hold.order > before.last_order]
    events += (HoldEvent("release", hold) for hold in ended)
    return sorted((each for each in events if each.hold.has_devices), key=lambda each: each.hold.order)
