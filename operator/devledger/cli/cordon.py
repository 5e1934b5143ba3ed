"""`devledger cordon` and `uncordon`: take one device out of service, and put it back.

`cordon` writes a DeviceCordon, of which each user has their own for a device. The agent and the operator act on it,
and the command watches its status to report their progress.
"""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api import durations
from devledger.api.errors import InputError
from devledger.cli.connection import Connection, add_connection_flags
from devledger.cli.device_argument import DeviceArgument, exit_with_unknown_device, parse_device_argument
from devledger.cli.output import exit_with_failure, make_printable, say, warn_about_gaps

if TYPE_CHECKING:
    from devledger.api.cordon import CordonStatus, DeviceCordon
    from devledger.cluster.client import Client
    from devledger.queries.cordons import CordonTarget
    from devledger.queries.reader import Reader

_MAX_REASON_LENGTH = 1024
_WATCH_IDLE_TIMEOUT_SECONDS = 60
_DEFAULT_TIMEOUT_SECONDS = 30
_DEFAULT_DRAIN_TIMEOUT_SECONDS = 600
_DEFAULT_TEST_TIMEOUT_SECONDS = 2 * 3600
_CRON_JOB_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,50}[a-z0-9])?")


def _print_progress(line: str) -> None:
    print(make_printable(line), flush=True)


def _parse_reason(text: str) -> str:
    reason = text.strip()
    if not 0 < len(reason) <= _MAX_REASON_LENGTH:
        raise InputError(f"--reason: must have 1 to {_MAX_REASON_LENGTH} characters")
    if not reason.isprintable():  # Other people's terminals will show it.
        raise InputError("--reason: must be one line of plain text")
    return reason


def _parse_timeout(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        return durations.parse_duration(text)
    except ValueError as error:
        raise InputError(f"--timeout: {error}") from None


async def _find_target(cluster: "Reader", device: str, *, cordoned: bool) -> "CordonTarget | None":
    """Finds the one device that the user means.

    If several match and `cordoned` is set, only those with a cordon count, and the result is None if none has one.
    """
    from devledger.queries.cordons import FindCordonTarget

    device = parse_device_argument(device)
    answer = await FindCordonTarget(device, cordoned).answer(cluster)
    if not answer.found:
        exit_with_unknown_device(device, answer.gaps)
    warn_about_gaps(answer.gaps)
    return answer.rows[0] if answer.rows else None


async def _apply_cordon(client: "Client", target: "CordonTarget", reason: str, drain: bool | None) -> "DeviceCordon":
    """Creates or updates the user's own cordon of the device. If `drain` is None, a cordon keeps its setting."""
    from devledger.api.cordon import CordonSpec, DeviceCordon, build_cordon_name, describe_cordon_note
    from devledger.cluster.errors import ConflictError
    from devledger.cluster.kinds import CORDONS, SELF_REVIEWS

    self_review = await client.create(SELF_REVIEWS, {"metadata": {}})
    username = self_review["status"]["userInfo"]["username"]
    name = build_cordon_name(target.node, target.row.id, username)

    own_cordon = None
    for existing in target.cordons:
        first_spec = existing.spec
        own_names = (
            build_cordon_name(first_spec.node, first_spec.device, username),
            build_cordon_name(first_spec.node, first_spec.device, username, first_spec.hardware_id),
        )
        is_of_device_itself = first_spec.device == target.row.id or (
            first_spec.hardware_id is not None and first_spec.hardware_id == target.row.hardware_id
        )
        if existing.metadata.name in own_names and is_of_device_itself:
            own_cordon = existing
        else:
            say(f"{existing.spec.device} is also {describe_cordon_note(existing.note)}.")
    if drain is None:
        drain = bool(own_cordon and own_cordon.spec.drain)
    spec = CordonSpec(
        node=target.node,
        device=target.row.id,
        hardware_id=target.row.hardware_id,
        reason=reason,
        by=username,
        drain=drain,
    )

    if own_cordon is None:
        try:
            written = await client.create(CORDONS, {"metadata": {"name": name}, "spec": spec.to_json()})
        except ConflictError:  # The user has cordoned an earlier device of this ID.
            name = build_cordon_name(target.node, target.row.id, username, spec.hardware_id)
            written = await client.create(CORDONS, {"metadata": {"name": name}, "spec": spec.to_json()})
        _print_progress(f"devicecordon/{name} created")
        return DeviceCordon.model_validate(written)

    # The device may have been renamed or moved, but a cordon keeps the node and the ID that it was made with.
    name = own_cordon.metadata.name
    spec = spec.replace(node=own_cordon.spec.node, device=own_cordon.spec.device)
    if own_cordon.spec != spec:
        # The patch includes the fields that have their default value, so that it also resets those.
        written = await client.patch(CORDONS, name, {"spec": spec.model_dump()})
        _print_progress(f"devicecordon/{name} configured")
    else:
        _print_progress(f"devicecordon/{name} unchanged")
        return own_cordon
    return DeviceCordon.model_validate(written)


def _print_drain_progress(previous: "CordonStatus | None", current: "CordonStatus") -> None:
    """Prints what has happened to the device's holders between two statuses."""
    from devledger.api.cordon import HolderState

    previous_holders = previous.holders if previous else []
    current_pod_uids = {holder.pod_uid for holder in current.holders}
    for holder in previous_holders:
        if holder.pod_uid not in current_pod_uids:
            _print_progress(f"pod {holder.namespace}/{holder.pod} has ended")
    for holder in current.holders:
        if holder in previous_holders:
            continue
        if holder.message:
            _print_progress(f"pod {holder.namespace}/{holder.pod} is not evicted: {holder.message}")
        elif holder.state is HolderState.EVICTED:
            _print_progress(f"pod {holder.namespace}/{holder.pod} is evicted and terminating")


def _print_wait_for_holder(previous: "CordonStatus | None", current: "CordonStatus") -> None:
    """Says why the command waits, since a blocker pod cannot take a device until its holder has ended."""
    from devledger.api.cordon import WaitingFor

    was_waiting = previous is not None and previous.waiting_for is WaitingFor.HOLDER
    if current.waiting_for is WaitingFor.HOLDER and not was_waiting:
        _print_progress(f"waiting: {current.message}")


async def _wait_until_settled(client: "Client", name: str, timeout_seconds: float) -> "CordonStatus | None":
    """Watches a cordon until it is settled or the time is up.

    Returns the latest status, or None if the operator has written none for the cordon's present spec.
    """
    import asyncio

    from devledger.api.cordon import DeviceCordon
    from devledger.cluster.kinds import CORDONS
    from devledger.cluster.watch import Cache, Watch

    updates = asyncio.Queue[DeviceCordon | None]()  # None means that the cordon was deleted.
    cache = Cache(DeviceCordon.model_validate, lambda _key, _old, new: updates.put_nowait(new))
    watch = Watch(client, CORDONS, cache, idle_timeout=_WATCH_IDLE_TIMEOUT_SECONDS, fields=f"metadata.name={name}")
    latest_status = None
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds), asyncio.TaskGroup() as tasks:
            watch_task = tasks.create_task(watch.run())
            while True:
                update = await updates.get()
                if update is None:
                    break
                if update.status.observed_generation != update.metadata.generation:
                    continue
                if update.spec.drain:
                    _print_drain_progress(latest_status, update.status)
                _print_wait_for_holder(latest_status, update.status)
                latest_status = update.status
                if latest_status.settled:
                    break
            watch_task.cancel()
        # This is outside the TaskGroup, which would wrap the exit in an ExceptionGroup.
        if update is None:
            exit_with_failure("the cordon was deleted while this command was waiting for it")
    return latest_status


@add_connection_flags()
def cordon(
    connection: Connection,
    device: DeviceArgument,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="Why, such as a ticket number. It is shown to the device's holders.")
    ],
    drain: Annotated[
        bool | None,
        typer.Option(help="Evict the device's holders and wait until they are gone. --no-drain stops a drain."),
    ] = None,
    timeout: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="How long to wait. By default 30s, or 10m for a drain. 0s returns at once."
        ),
    ] = None,
) -> None:
    """Take one device out of service. Its node and the other devices keep working."""
    reason = _parse_reason(reason)
    timeout_seconds = _parse_timeout(timeout)

    async def cordon_and_wait(cluster: "Reader") -> None:
        from devledger.api.cordon import CordonPhase

        target = await _find_target(cluster, device, cordoned=False)
        assert target is not None
        applied = await _apply_cordon(cluster.client, target, reason, drain)
        if timeout_seconds == 0:
            return

        default_seconds = _DEFAULT_DRAIN_TIMEOUT_SECONDS if applied.spec.drain else _DEFAULT_TIMEOUT_SECONDS
        status = await _wait_until_settled(cluster.client, applied.metadata.name, timeout_seconds or default_seconds)
        if status is None:
            exit_with_failure("timed out waiting for the operator; the cordon remains; run `devledger doctor`")
        outcome = f"{target} is {status.phase}: {status.message}"
        if status.phase in (CordonPhase.CORDONED, CordonPhase.TESTING):
            _print_progress(outcome)
        elif status.phase is CordonPhase.PENDING and status.settled:
            exit_with_failure(f"{outcome}; the cordon remains")
        elif status.settled:
            exit_with_failure(outcome)
        else:
            exit_with_failure(f"timed out, but the operator continues; {outcome}")

    connection.run(cordon_and_wait)


async def _wait_for_test(
    cluster: "Reader", target: "CordonTarget", cron_job: str, passes: int, timeout_seconds: float | None
) -> None:
    """Asks for a test, and returns once the target's cordons are gone. With a timeout of 0 it returns at once."""
    import asyncio

    from devledger.cli import retest

    request = await retest.request_test(cluster.client, target.cordons, cron_job, passes)
    _print_progress(f"{target} returns to service once {cron_job} has passed")
    if timeout_seconds == 0:
        return
    try:
        async with asyncio.timeout(timeout_seconds or _DEFAULT_TEST_TIMEOUT_SECONDS):
            for existing in sorted(target.cordons, key=lambda existing: existing.metadata.name):
                await retest.wait_until_lifted(cluster.client, existing, request, _print_progress)
    except retest.CordonRemainsError as error:
        exit_with_failure(f"{target} stays cordoned: {error}")
    except TimeoutError:
        exit_with_failure(f"timed out, but the operator continues; {target} is still cordoned")


async def _uncordon_after_test(
    cluster: "Reader", device: str, cron_job: str, passes: int, timeout_seconds: float | None
) -> None:
    from devledger.api.cordon import describe_cordon_note

    target = await _find_target(cluster, device, cordoned=True)
    if target and target.cordoned_parent:
        exit_with_failure(f"{target} is out of service with its card; test {target.cordoned_parent} instead")
    if not (target and target.cordons):
        exit_with_failure(f"{target or device} is not cordoned, so it was not tested; run `devledger cordon` first")
    await _wait_for_test(cluster, target, cron_job, passes, timeout_seconds)
    if timeout_seconds == 0:
        return

    target = await _find_target(cluster, str(target), cordoned=True) or target._replace(cordons=[])
    if target.cordons:
        exit_with_failure(f"{target} is still {describe_cordon_note(target.cordons[0].note)}")
    if target.cordoned_parent:
        exit_with_failure(f"{target} stays out of service with its card, {target.cordoned_parent}")
    _print_progress(f"{target} is back in service")


@add_connection_flags()
def uncordon(
    connection: Connection,
    device: DeviceArgument,
    after_test: Annotated[
        str | None,
        typer.Option(
            metavar="CRONJOB",
            help="First run this suspended CronJob of devledger's namespace on the device. It must pass.",
        ),
    ] = None,
    passes: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=10, help="How many runs must pass. By default 1.")
    ] = None,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="How long to wait for the test. By default 2h. 0s returns at once."),
    ] = None,
) -> None:
    """Put a device back into service: delete all its cordons, whoever made them."""
    from devledger.api.cordon import describe_cordon_note
    from devledger.cluster.kinds import CORDONS

    timeout_seconds = _parse_timeout(timeout)
    if after_test is not None:
        if not _CRON_JOB_NAME.fullmatch(after_test):
            raise InputError("--after-test: must be the name of a CronJob, without its namespace")
        connection.run(lambda cluster: _uncordon_after_test(cluster, device, after_test, passes or 1, timeout_seconds))
        return
    if passes is not None or timeout is not None:
        raise InputError("--passes and --timeout need --after-test")

    async def delete_cordons(cluster: "Reader") -> None:
        target = await _find_target(cluster, device, cordoned=True)
        cordons = target.cordons if target else []
        for existing in cordons:
            await cluster.client.delete(CORDONS, existing.metadata.name)
            has_moved = target and existing.spec.node != target.node
            name = target if has_moved else f"{existing.spec.node}/{existing.spec.device}"
            _print_progress(f"{name} is no longer {describe_cordon_note(existing.note)}")
        if target and target.cordoned_parent:
            exit_with_failure(
                f"{target} stays out of service with its card; run `devledger uncordon {target.cordoned_parent}`"
            )
        if not cordons:
            _print_progress(f"{target or device} is not cordoned")

    connection.run(delete_cordons)
