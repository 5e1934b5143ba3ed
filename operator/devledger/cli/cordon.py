"""`devledger cordon` and `uncordon`: take one device out of service, and put it back."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from devledger.api import durations
from devledger.api.errors import InputError
from devledger.cli.connection import Connection, connected
from devledger.cli.output import printable, say, tell
from devledger.cli.past import no_such_device
from devledger.cli.who import DeviceArgument

if TYPE_CHECKING:
    from devledger.api.cordon import CordonStatus, DeviceCordon
    from devledger.cluster.client import Client
    from devledger.queries.cordons import Target
    from devledger.queries.reader import Reader

_REASON_LENGTH = 1024
_SILENCE_SECONDS = 60


def _report(line: str) -> None:
    print(printable(line), flush=True)


def _fail(message: str) -> NoReturn:
    say(f"devledger: {message}")
    raise typer.Exit(1)


async def _target(cluster: "Reader", device: str, *, cordoned: bool) -> "Target | None":
    from devledger.queries.cordons import Cordonable

    if not (query := device.strip()):
        raise InputError("ID: is empty; `devledger devices` lists the IDs")
    answer = await Cordonable(query, cordoned).answer(cluster)
    if not answer.found:
        no_such_device(query, answer.gaps)
    tell(answer.gaps)
    return next(iter(answer.rows), None)


async def _ensure(client: "Client", target: "Target", reason: str, drain: bool | None) -> "DeviceCordon":
    """Makes the caller's own cordon of the device, or brings it up to date."""
    from devledger.api.cordon import CordonSpec, DeviceCordon, cordon_name, in_words
    from devledger.cluster.kinds import CORDONS, SELF_REVIEWS

    by = (await client.create(SELF_REVIEWS, {"metadata": {}}))["status"]["userInfo"]["username"]
    name = cordon_name(target.node, target.row.id, by)
    own = next((one for one in target.cordons if one.metadata.name == name), None)
    for other in target.cordons:
        if other is not own:
            say(f"{other.spec.device} is also {in_words(other.note)}.")
    drain = bool(own and own.spec.drain) if drain is None else drain
    spec = CordonSpec(
        node=target.node, device=target.row.id, hardware_id=target.row.hardware_id, reason=reason, by=by, drain=drain
    )
    if own and own.spec == spec:
        _report(f"devicecordon/{name} unchanged")
        return own
    if own:
        written = await client.patch(CORDONS, name, {"spec": spec.model_dump()})
    else:
        written = await client.create(CORDONS, {"metadata": {"name": name}, "spec": spec.to_json()})
    _report(f"devicecordon/{name} {'configured' if own else 'created'}")
    return DeviceCordon.model_validate(written)


def _show_progress(before: "CordonStatus | None", now: "CordonStatus") -> None:
    from devledger.api.cordon import HolderState

    earlier = before.holders if before else []
    for holder in earlier:
        if all(holder.pod_uid != other.pod_uid for other in now.holders):
            _report(f"pod {holder.namespace}/{holder.pod} has ended")
    for holder in now.holders:
        if holder not in earlier and (holder.message or holder.state is HolderState.EVICTED):
            news = f"is not evicted: {holder.message}" if holder.message else "is evicted, and ending"
            _report(f"pod {holder.namespace}/{holder.pod} {news}")


async def _follow(client: "Client", written: "DeviceCordon", seconds: float) -> "CordonStatus | None":
    """The operator's last word on the cordon, once it is settled or the time is up."""
    import asyncio

    from devledger.api.cordon import DeviceCordon
    from devledger.cluster.kinds import CORDONS
    from devledger.cluster.watch import Cache, Watch

    news = asyncio.Queue[DeviceCordon | None]()
    cache = Cache(DeviceCordon.model_validate, lambda _key, _old, new: news.put_nowait(new))
    watch = Watch(client, CORDONS, cache, silence=_SILENCE_SECONDS, fields=f"metadata.name={written.metadata.name}")
    last = None
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(watch.run())
            while seen := await news.get():
                if seen.status.observed_generation == seen.metadata.generation:
                    if seen.spec.drain:
                        _show_progress(last, seen.status)
                    if (last := seen.status).settled:
                        break
            watching.cancel()
        if seen is None:
            _fail("somebody has deleted the cordon")
    return last


@connected()
def cordon(
    connection: Connection,
    device: DeviceArgument,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why, such as a ticket's number. Holders see it.")],
    drain: Annotated[
        bool | None, typer.Option(help="Evict its holders, and wait until they are gone; or stop doing so.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How long to wait: 30s, or 10m for a drain. 0s does not.")
    ] = None,
) -> None:
    """Take one device out of service. Its node and the other devices keep working."""
    if not 0 < len(reason := reason.strip()) <= _REASON_LENGTH:
        raise InputError(f"--reason: must have 1 to {_REASON_LENGTH} characters")
    if not reason.isprintable():  # Other people's terminals will show it.
        raise InputError("--reason: must be one line of plain text")
    try:
        seconds = None if timeout is None else durations.seconds(timeout)
    except ValueError as error:
        raise InputError(f"--timeout: {error}") from None

    async def work(cluster: "Reader") -> None:
        from devledger.api.cordon import CordonPhase

        target = await _target(cluster, device, cordoned=False)
        assert target is not None
        written = await _ensure(cluster.client, target, reason, drain)
        if seconds == 0:
            return
        status = await _follow(cluster.client, written, seconds or (600 if written.spec.drain else 30))
        if status is None:
            _fail("timed out, and the cordon stays; `devledger doctor` tells whether the operator runs")
        outcome = f"{target} is {status.phase}: {status.message}"
        if status.phase is not CordonPhase.CORDONED:
            _fail(outcome if status.settled else f"timed out, and the operator goes on; {outcome}")
        _report(outcome)

    connection.run(work)


@connected()
def uncordon(connection: Connection, device: DeviceArgument) -> None:
    """Put a device back into service: delete all its cordons, whoever made them."""
    from devledger.api.cordon import in_words
    from devledger.cluster.kinds import CORDONS

    async def work(cluster: "Reader") -> None:
        target = await _target(cluster, device, cordoned=True)
        cordons = target.cordons if target else []
        for one in cordons:
            await cluster.client.delete(CORDONS, one.metadata.name)
            _report(f"{one.spec.node}/{one.spec.device} is no longer {in_words(one.note)}")
        if target and target.whole:
            _fail(f"{target} stays out of service with its card; run `devledger uncordon {target.whole}`")
        if not cordons:
            _report(f"{target or device} is not cordoned")

    connection.run(work)
