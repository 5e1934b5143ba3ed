"""`devledger ui`: serves the web UI, or exports it as one HTML file."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api.errors import InputError
from devledger.cli.connection import Connection, add_pod_scope_flags
from devledger.cli.name_check import report_unknown_name
from devledger.cli.output import say
from devledger.cli.past import HistoriesFlag, PastFlags, list_history_files
from devledger.cli.why import add_source_flags

if TYPE_CHECKING:
    from devledger.queries.reader import Reader
    from devledger.web.main import Page


def _print_address(address: str) -> None:
    print(address, flush=True)
    say("Open this address in a browser. Anyone who has it gets your read access. Press Ctrl-C to stop.")


def _write_export(path: Path, pieces: Iterable[str], namespace: str | None) -> None:
    try:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(pieces)
    except OSError as error:
        raise InputError(f"--export: {path}: {error.strerror}") from None
    content = f"has only what a tenant of {namespace} may see" if namespace else "names every pod that you may see"
    say(f"Wrote {path}. It {content}, and opens without a cluster or a network.")


def _refuse_overwriting(export: Path, flag: str, files: Iterable[str]) -> None:
    if any(export.resolve() == Path(file).resolve() for file in files):
        raise InputError(f"--export: {export} would overwrite the file of {flag}; choose another name")


@add_pod_scope_flags
def ui(
    connection: Connection,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port to serve on 127.0.0.1. 0 picks a free one.")
    ] = 0,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write the page to this file instead of serving it.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Start of the export: an age such as 7d, a date or a time.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="End of the export, in the same forms as --since.")
    ] = None,
    prices: Annotated[
        str | None, typer.Option(metavar="FILE", help="Add costs to the usage, from this file of prices per hour.")
    ] = None,
    histories: HistoriesFlag = None,
) -> None:
    """Serve a read-only page of the fleet, its timeline, usage and suspects, and print its address."""
    import asyncio

    from devledger.cli.price_file import read_price_flag
    from devledger.queries.unknown_names import find_unknown_name
    from devledger.web import main

    hold_filter = PastFlags(connection, since=since, until=until).build_filter()
    period = {}
    if hold_filter.since:
        period["since"] = hold_filter.since.isoformat()
    if hold_filter.until:
        period["until"] = hold_filter.until.isoformat()
    if period and not export:
        raise InputError("--since and --until are for --export; the served page has a menu of periods")
    history_files = list_history_files(histories or [])
    if export:
        _refuse_overwriting(export, "--histories", history_files)
        _refuse_overwriting(export, "--prices", [prices] if prices else [])
    price_list = read_price_flag(prices, history_files)

    async def export_or_serve(page: "Page") -> None:
        if export:
            _write_export(export, await page.export(period, price_list), connection.scope.only_namespace)
        else:
            point_at_source = partial(add_source_flags, connection=connection, histories=histories or [])
            await page.serve(port, _print_address, price_list, point_at_source)

    async def present_cluster(cluster: "Reader") -> None:
        if export:
            await export_or_serve(main.build_cluster_page(cluster.client, connection.scope))
        else:
            async with main.open_live_page(cluster.client, connection.scope) as page:
                await export_or_serve(page)

    async def present_files() -> None:
        page = main.build_file_page(history_files, connection.scope, for_export=bool(export), until=hold_filter.until)
        unknown = page.saved_tier and find_unknown_name(hold_filter, await page.saved_tier.names(None))
        if unknown:
            say(f"devledger: {unknown.message}")
        await export_or_serve(page)

    if history_files:
        asyncio.run(present_files())
    else:
        report_unknown_name(connection)
        connection.run(present_cluster)
