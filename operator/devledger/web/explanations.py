"""The answers about one thing: the verdict of `devledger why` on a run, and all that is known of one device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.devices.identity import display_name, infer_hardware_id, is_unique
from devledger.history.filters import Filter
from devledger.history.life import DeviceLife, Place
from devledger.history.records import UNKNOWN, HoldRecord
from devledger.history.why.case import Diagnosis, NextStep, Verdict
from devledger.history.why.subject import parse_subject_name
from devledger.queries.census import Census, Scope
from devledger.queries.describe import Describe
from devledger.queries.device_users import DeviceUser
from devledger.queries.past import HistorySource
from devledger.queries.query import Answer
from devledger.queries.reader import Reader
from devledger.queries.who import Who
from devledger.queries.why import Why
from devledger.web.answers import Params, answer_to_json

_HOLDS_SHOWN = 10
_HOLDS_SEARCHED = 5_000
"""The devices of a verdict are looked for in this many of the latest holds."""
_DEVICES_SHOWN = 32


@dataclass(frozen=True)
class Explainer:
    """Answers from a source of the past that has all time in it, and adds what is known of the present."""

    scope: Scope
    create_reader: Callable[[], Reader] | None = None
    read_saved_census: Callable[[str], Census] | None = None
    """The present comes from one of these two: from a cluster, or from a node's saved inventory."""
    add_source_flags: Callable[[NextStep], NextStep] | None = None
    """Points a suggested command at the cluster or the files that the page shows."""

    async def answer_why(self, past: HistorySource, wanted: Filter, params: Params) -> Json:
        """Returns the verdict as the only row, with the latest pods of that name and the devices that it is about."""
        name = parse_subject_name(params.get("name", ""))
        question = Why(name, wanted.namespace, wanted.until, self.scope.all_namespaces)
        answer = await question.answer_from_source(past, self._open_reader())
        if not answer.found:
            return answer_to_json(answer) | {"whyEmpty": answer.why_empty}

        (diagnosis,) = answer.rows
        if self.add_source_flags:
            diagnosis = diagnosis.replace(next_steps=[self.add_source_flags(step) for step in diagnosis.next_steps])
        subject = Filter(namespace=diagnosis.namespace, until=wanted.until)
        if diagnosis.name.startswith("Pod/"):
            subject = subject.replace(pod=name.rpartition("/")[2])
        else:
            subject = subject.replace(owners=(diagnosis.name,))
        holds = await past.tier.holds(subject, _HOLDS_SEARCHED)
        return answer_to_json(replace(answer, rows=[diagnosis])) | {
            "devices": _locate_devices(diagnosis, holds),
            "holds": [hold.to_json() for hold in holds[:_HOLDS_SHOWN]],
            "holdCount": len(holds),
        }

    async def answer_device(self, past: HistorySource, wanted: Filter, params: Params) -> Json:
        """Returns the device's life as the only row, with who has it now, and its latest holds in the period."""
        name = params.get("name", "").strip()
        if not name:
            raise InputError("name: is empty; give a device's ID, NODE/ID, its serial number or its path")
        answer = await Describe(name, self.scope).answer_from_source(past)
        if not answer.found:
            return answer_to_json(answer)

        (life,) = answer.rows
        place = life.places[-1]
        timeline = build_timeline_params(place.node, place.id, life.hardware_id, has_partitions=bool(life.partitions))
        users = await self._find_users(life)
        details: Json = {
            "hardwareID": life.hardware_id,
            "name": display_name(place.node, place.id) if place.present else life.hardware_id,
            "users": [user.to_json() for user in users.rows],
            "holds": await _read_latest_holds(past, wanted, timeline),
            "timeline": timeline,
        }
        if life.parent:
            of_parent = build_timeline_params(place.node, life.parent, life.parent, has_partitions=True)
            details["parent"] = {"timeline": of_parent, "holds": await _read_latest_holds(past, wanted, of_parent)}
        return answer_to_json(replace(answer, gaps=answer.gaps + users.gaps)) | details

    def _open_reader(self) -> Reader | None:
        return self.create_reader() if self.create_reader else None

    async def _find_users(self, life: DeviceLife) -> Answer[DeviceUser]:
        """Asks `who` on each node that has the device, or else on its last one, where a pod may still hold it."""
        present_places = [place for place in life.places if place.present]
        users: list[DeviceUser] = []
        gaps = []
        for place in present_places or life.places[-1:]:
            answer = await self._ask_who(place)
            gaps += answer.gaps
            for user in answer.rows:
                # Another card may have taken the name of one that has left.
                if place.present or user.hardware_id in (life.hardware_id, *life.partitions):
                    users.append(user)
        return Answer(users, gaps)

    async def _ask_who(self, place: Place) -> Answer[DeviceUser]:
        question = Who(f"{place.node}/{place.id}", scope=self.scope, node=place.node)
        if cluster := self._open_reader():
            return await question.answer(cluster)
        return question.answer_from_census(self.read_saved_census(place.node) if self.read_saved_census else Census())


def build_timeline_params(node: str, device_id: str, hardware_id: str, *, has_partitions: bool = False) -> Json:
    """Returns the parameters of the timeline that has the holds of one physical device.

    The hardware ID leaves out other cards that have had the same name. But the hold of a partition knows its card only
    by that name.
    """
    is_known_by_name = has_partitions or hardware_id == infer_hardware_id(node, None, device_id)
    if is_known_by_name and not is_unique(device_id):
        return {"device": device_id, "node": node}
    return {"device": hardware_id}


async def _read_latest_holds(past: HistorySource, wanted: Filter, timeline: Json) -> list[Json]:
    of_device = wanted.replace(
        devices=(timeline["device"],), node=timeline.get("node"), namespace=wanted.namespace or past.namespace
    )
    return [hold.to_json() for hold in await past.tier.holds(of_device, _HOLDS_SHOWN)]


def _locate_devices(diagnosis: Diagnosis, holds: Sequence[HoldRecord]) -> list[Json]:
    """Returns the node and the hardware ID of each device of the verdict, since an ID may recur on every node."""
    first_failed_uid = diagnosis.first_failure.pod_uid if diagnosis.first_failure else None
    blames_hardware = diagnosis.verdict is Verdict.HARDWARE

    best_by_id: dict[str, tuple[tuple[bool, ...], Json]] = {}
    for hold in holds:
        troubled_ids = {error.device for error in hold.errors} | {change.device for change in hold.health_changes}
        for use in hold.uses:
            rank = blames_hardware and use.id in troubled_ids, hold.pod_uid == first_failed_uid, hold.failed
            if use.id not in best_by_id or rank > best_by_id[use.id][0]:
                best_by_id[use.id] = rank, {"id": use.id, "node": hold.node, "hardwareID": use.hardware_id}

    known_ids = [device_id for device_id in diagnosis.devices if device_id in best_by_id and device_id != UNKNOWN]
    return [best_by_id[device_id][1] for device_id in known_ids[:_DEVICES_SHOWN]]
