"""Answers the kubelet for the served resources. `run` owns one task for each, and ends when it is cancelled."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from devledger.agent import steering
from devledger.agent.gatekeeper import Gatekeeper
from devledger.agent.offers import Offer
from devledger.agent.picture import Picture
from devledger.api import names
from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.status import Source, SourceState
from devledger.discovery.control import control_attachments
from devledger.kubelet.channel import KubeletError
from devledger.kubelet.plugin import Grant, Plugin, RefusalError
from devledger.placement.pins import Pin, read_pin
from devledger.runtime.process import wait

_WATCH_LAG_SECONDS = 2  # The kubelet may hear of a pod before the agent does.
_FAILURE_SECONDS = 10
_MISMATCH_SECONDS = 3


def _pin_of(pod: Pod) -> Pin | None:
    try:
        return read_pin(pod.annotations)
    except InputError:
        return None  # No device would do, and its container is refused whichever it gets.


class Serving:
    def __init__(self, picture: Picture, directory: Path) -> None:
        self.gatekeeper = Gatekeeper(picture)
        self.failure: Source | None = None
        self._picture = picture
        self._directory = directory
        self._plugins: dict[str, Plugin] = {}
        self._wrong_since: dict[str, float] = {}
        picture.records.on_sockets_changed = self._check_sockets

    async def run(self) -> None:
        changed = self._picture.subscribe()
        self._picture.on_listings = changed.set
        running: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                await wait(changed, 1 if self._wrong_since else None)
                for resource in self._plugins.keys() - self._picture.listings.keys():
                    self._plugins.pop(resource).retire()
                    await running.pop(resource)  # Its socket must be gone before the resource may come back.
                for resource, listings in self._picture.listings.items():
                    if resource not in self._plugins:
                        self._plugins[resource] = Plugin(resource, self._directory, self)
                        running[resource] = tasks.create_task(self._plugins[resource].run())
                    self._plugins[resource].offer(listings)
                self._audit()

    def _check_sockets(self) -> None:
        for plugin in self._plugins.values():
            plugin.check()

    def _audit(self) -> None:
        """The kubelet calls a whole resource unhealthy when any plugin of that name leaves, as in a switch-over."""
        now, picture, failure = time.monotonic(), self._picture, None
        wrong = (
            resource
            for resource, plugin in self._plugins.items()
            if plugin.failure
            or (
                not picture.records.answer.get(resource)
                and any(one.ids and one.healthy for one in picture.listings.get(resource, ()))
            )
        )
        self._wrong_since = {resource: self._wrong_since.get(resource, now) for resource in wrong}
        for resource, since in self._wrong_since.items():
            plugin = self._plugins[resource]
            if plugin.failure and now - since > _FAILURE_SECONDS:
                failure = Source(name="devicePlugin", state=SourceState.FAILED, message=f"{resource}: {plugin.failure}")
            elif not plugin.failure and now - since > _MISMATCH_SECONDS and picture.records.answered_since(since + 1):
                self._wrong_since[resource] = now
                plugin.register_again()
            elif not plugin.failure:
                picture.records.probe()
        if failure != self.failure:
            self.failure = failure
            picture.touch()

    async def prefer(self, resource: str, available: list[str], required: list[str], size: int) -> list[str]:
        pod = await self._pinned_pod_being_admitted(resource)
        picture = self._picture
        pin = _pin_of(pod) if pod else None
        uid = pod.uid if pod else None
        container = next((name for name, each, _ in picture.unallocated(pod) if each == resource), "") if pod else ""
        due = [one for one in picture.due_reservations() if one.resource == resource]
        held = [
            device
            for hold in picture.ledger.live()
            if hold.assignment.resource == resource and hold.assignment.pod_uid != uid
            for device in hold.assignment.devices
        ]
        rows = {each: offer.device.row for each in (*available, *required) if (offer := self._offer(resource, each))}
        request = steering.Request(
            available=available,
            required=required,
            size=size,
            rows=rows,
            topology=next((each.topology for each in picture.hardware.survey.resources if each.name == resource), None),
            held={device.kubelet_id for device in held},
            holders=Counter(device.id for device in held if device.kubelet_id not in rows),
            reserved=Counter(each for one in due if one.pod_uid != uid for each in one.ids),
            own=next((one.ids for one in due if (one.pod_uid, one.container) == (uid, container)), ()),
            allowed=picture.devices.allowed(pin, pod, resource) if pin and pod else None,
            exclusive=bool(pin and pin.exclusive),
        )
        return steering.prefer(request)

    async def _pinned_pod_being_admitted(self, resource: str) -> Pod | None:
        """The kubelet admits one pod at a time, and lists none that it has not come to yet."""
        picture = self._picture
        if picture.pod_watch:  # The kubelet has heard of this pod, so an outage may just have ended.
            await picture.pod_watch.reconnect(_WATCH_LAG_SECONDS)
        picture.records.read_checkpoint()
        picture.refresh()
        await picture.until(lambda: bool(picture.awaiting(resource)) or not picture.pods_current, _WATCH_LAG_SECONDS)
        due = any(one.resource == resource for one in picture.due_reservations())
        if not due and not any(map(_pin_of, picture.awaiting(resource))):
            return None
        listed = None
        with suppress(KubeletError):
            listed = {(each.namespace, each.name): each for each in await picture.records.pod_resources.list_pods()}

        def candidates() -> list[Pod]:
            pods = picture.awaiting(resource)
            if listed is not None:
                pods = [pod for pod in pods if (pod.namespace, pod.name) in listed]
                bare = (pod for pod in pods if all(each != resource for _, each in listed[pod.namespace, pod.name].ids))
                pods = list(bare) or pods
            return sorted(pods, key=lambda pod: (pod.started_at is not None, pod.created_at))

        await picture.until(lambda: bool(candidates()) or not picture.pods_current, _WATCH_LAG_SECONDS)
        return next(iter(candidates()), None)

    def _offer(self, resource: str, kubelet_id: str) -> Offer | None:
        return self._picture.catalog.served.get((resource, kubelet_id))

    def allocate(self, resource: str, ids: list[str]) -> Grant:
        for each in ids:
            if not self._offer(resource, each):
                self._picture.catalog.reinstate((resource, each), self._picture.held())
        offers = [self._offer(resource, each) for each in ids]
        if None in offers:
            raise RefusalError(f"devledger no longer offers {ids[offers.index(None)]} as {resource}")
        devices = sorted(
            {offer.device.key: offer.device for offer in filter(None, offers)}.values(),
            key=lambda device: (device.row.index or 0, device.row.id),
        )
        try:
            control = control_attachments(self._picture.hardware.host, devices)
        except OSError as error:
            raise RefusalError(f"devledger cannot give {resource} to the container: {error}") from None
        self._picture.hand_out(resource, ids)
        self._picture.touch()
        joined = ",".join(device.row.id for device in devices)
        variables = {names.ids_variable(resource): joined}
        variables |= {offer.resource.env: joined for offer in filter(None, offers) if offer.resource.env}
        if gpus := [device.row.id for device in devices if device.row.source == "nvml"]:
            variables["NVIDIA_VISIBLE_DEVICES"] = ",".join(gpus)
        files = dict.fromkeys((*(each for device in devices for each in device.attachments), *control))
        return Grant(
            variables,
            [(each.host_path, each.container_path, each.permissions) for each in files if each.type == "Device"],
            [(each.host_path, each.container_path, each.read_only) for each in files if each.type == "Mount"],
        )

    async def admit(self, resource: str, ids: list[str]) -> None:
        await self.gatekeeper.admit(resource, ids)
