"""`devledger ui`: the fleet and its past as a page."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api.errors import InputError
from devledger.cli.connection import Connection, about_pods
from devledger.cli.output import say
from devledger.cli.past import Asking

if TYPE_CHECKING:
    from devledger.queries.reader import Reader
    from devledger.web.main import Page

_Text = str | None


def _announce(address: str) -> None:
    print(address, flush=True)
    say("Open this address in a browser. Whoever has it sees what you may see. Ctrl-C ends the page.")


def _write(path: Path, html: str) -> None:
    try:
        path.write_text(html, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--export: {path}: {error.strerror}") from None
    say(f"Wrote {path}. It names every pod that you may see, and opens without a cluster or a network.")


@about_pods
def ui(
    connection: Connection,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="On 127.0.0.1; 0 takes a free one.")] = 0,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write one file in place of serving.")
    ] = None,
    since: Annotated[_Text, typer.Option(metavar="WHEN", help="Export from 7d ago, a date or a time.")] = None,
    until: Annotated[_Text, typer.Option(metavar="WHEN", help="Export up to then.")] = None,
    histories: Annotated[
        _Text, typer.Option(metavar="FILE", help="In place of a cluster, `kubectl get dhist,dinv -o json`; or -.")
    ] = None,
) -> None:
    """Serve a read-only page of the fleet, its timeline, usage and suspects, and print its address."""
    import asyncio

    from devledger.web import main

    wanted = Asking(connection, since=since, until=until, histories=histories).filter()
    period = {end: time.isoformat() for end, time in (("since", wanted.since), ("until", wanted.until)) if time}
    if period and not export:
        raise InputError("--since and --until are for --export; the served page has a menu of periods")
    if export and histories and export.resolve() == Path(histories).resolve():
        raise InputError(f"--export: {export} is the file of --histories; name another")

    async def show(page: "Page") -> None:
        if export:
            _write(export, await page.export(period))
        else:
            await page.serve(port, _announce)

    async def show_cluster(cluster: "Reader") -> None:
        if export:
            return await show(main.of_cluster(cluster.client, connection.scope))
        async with main.following(cluster.client, connection.scope) as page:
            return await show(page)

    if histories:
        asyncio.run(show(main.of_file(histories, connection.scope)))
    else:
        connection.run(show_cluster)
