"""`devledger describe`: tells the whole life of one device."""

from typing import TYPE_CHECKING

from devledger.cli.connection import Connection, add_pod_scope_flags
from devledger.cli.device_argument import DeviceArgument, exit_with_unknown_device, parse_device_argument
from devledger.cli.output import (
    Format,
    TextFormat,
    TextOutputFlag,
    format_table,
    format_time_cell,
    make_printable,
    print_document,
    say,
    warn_about_gaps,
)
from devledger.cli.past import HistoriesFlag, build_completeness_fields, list_history_files

if TYPE_CHECKING:
    from devledger.history.life import DeviceLife, HoldTotals


def _describe_present_state(life: "DeviceLife") -> str:
    nodes = sorted({place.node for place in life.places if place.present})
    if not nodes:
        return "not known to be in any node"
    state = f"{life.health or 'Held'} in {' and '.join(nodes)}"
    return f"{state}: {life.message}" if life.message else state


def _describe_holds(totals: "HoldTotals") -> str:
    from devledger.api.wording import format_short_list

    if not totals.count:
        return "none"
    outcomes = f"{totals.running:,} running, {totals.failed:,} failed, {totals.interrupted:,} interrupted"
    return f"{totals.count:,} ({outcomes}), for {totals.hours:,.1f} hours, in {format_short_list(totals.namespaces)}"


def _shorten_message(message: str, life: "DeviceLife") -> str:
    """Leaves out the device's ID at the start, unless the device has had several."""
    device_ids = {place.id for place in life.places}
    first_word, _, rest = message.partition(" ")
    return rest if device_ids == {first_word.removesuffix(":")} else message


def _print_life(life: "DeviceLife") -> None:
    from devledger.api.cordon import describe_cordon_note

    facts = {
        "Hardware ID": life.hardware_id,
        "Vendor": life.vendor,
        "Model": life.model,
        "Serial": life.serial,
        "Part of": life.parent,
        "State": _describe_present_state(life),
        "Cordon": describe_cordon_note(life.cordon) if life.cordon else None,
        "Holds": _describe_holds(life.holds),
    }
    for label, value in facts.items():
        if value:
            print(make_printable(f"{label + ':':<13}{value}"))

    places = []
    for place in life.places:
        until = "now" if place.present else format_time_cell(place.last_seen)
        places.append((place.node, place.id, place.slot, format_time_cell(place.first_seen), until))
    print()
    print(format_table(("NODE", "DEVICE", "SLOT", "FIRST-SEEN", "LAST-SEEN"), places))

    print()
    events = []
    for event in life.events:
        events.append((format_time_cell(event.time), event.type, event.node, _shorten_message(event.message, life)))
    if events:
        print(format_table(("TIME", "EVENT", "NODE", "MESSAGE"), events))
    else:
        print("No error, change or cordon is recorded.")


@add_pod_scope_flags
def describe(
    connection: Connection,
    device: DeviceArgument,
    histories: HistoriesFlag = None,
    output: TextOutputFlag = TextFormat.TEXT,
) -> None:
    """Tell one device's whole life: its nodes, errors, cordons, tests and holds."""
    import asyncio

    from devledger.history.filters import Filter
    from devledger.queries.describe import Describe
    from devledger.queries.saved import read_saved_histories

    question = Describe(parse_device_argument(device), connection.scope)
    if histories:
        saved_past = read_saved_histories(list_history_files(histories), Filter())
        answer = asyncio.run(question.answer_from_source(saved_past))
    else:
        answer = connection.ask(question)
    say(f"From {answer.source}.")
    if not answer.found:
        exit_with_unknown_device(question.device, answer.gaps)

    (life,) = answer.rows
    if output is TextFormat.TEXT:
        _print_life(life)
    else:
        print_document(Format(output), life.to_json() | build_completeness_fields(answer.gaps))
    warn_about_gaps(answer.gaps)
