"""The flags that `history`, `usage` and `suspects` share, and how these commands run their query."""

import functools
import glob
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from devledger.api.errors import InputError
from devledger.cli.connection import Command, Connection, add_pod_scope_flags
from devledger.cli.device_argument import DEVICE_HELP, exit_with_unknown_device
from devledger.cli.output import build_incomplete_field, exit_with_failure, format_time_cell, say, warn_about_gaps

if TYPE_CHECKING:
    from devledger.history.filters import Filter
    from devledger.queries.past import HistoryQuery
    from devledger.queries.query import Answer, Gap

T = TypeVar("T")

NodeFlag = Annotated[str | None, typer.Option(metavar="NAME", help="Only this node's devices.")]
ResourceFlag = Annotated[str | None, typer.Option(metavar="NAME", help="Only this resource's devices.")]
ModelFlag = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only devices of this model, or of a pattern like '*H100*'.")
]
PodFlag = Annotated[str | None, typer.Option(metavar="NAME", help="Only pods with this name or UID.")]
OwnerFlag = Annotated[
    str | None, typer.Option(metavar="KIND/NAME", help="Only the pods of this owner, such as Job/train.")
]
LabelSelectorFlag = Annotated[
    str | None, typer.Option("--selector", "-l", metavar="KEY=VALUE,...", help="Only pods with these labels.")
]
FailedFlag = Annotated[bool, typer.Option("--failed", help="Only pods that failed, not deleted or evicted ones.")]
HistoriesFlag = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE",
        help="Read the saved output of `kubectl get dhist,dinv -o json` instead of a cluster. "
        "Repeat it, or quote a pattern such as 'saved/*.json', for several files. `-` is standard input.",
    ),
]


def parse_flag(flag: str, parse: Callable[[str], T], text: str) -> T:
    """Parses a flag's value, and puts the flag's name in front of any error."""
    try:
        return parse(text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def list_history_files(values: Sequence[str]) -> list[str]:
    """Returns the files that the values of `--histories` name, each once. A value that is no file may be a pattern."""
    paths = []
    for value in values:
        if not value.strip():
            raise InputError("--histories: is empty")
        is_file = value == "-" or os.path.exists(value)
        matches = [] if is_file else sorted(glob.glob(os.path.expanduser(value)))
        paths += matches or [value]
    return list(dict.fromkeys(paths))


def parse_time_flag(flag: str, text: str | None, zone: tzinfo = UTC) -> datetime | None:
    from devledger.api.model import now
    from devledger.history import parsing

    if text is None:
        return None
    return parse_flag(flag, functools.partial(parsing.parse_moment, now=now(), zone=zone), text)


def build_completeness_fields(gaps: list["Gap"]) -> dict[str, object]:
    """Returns the fields that each JSON row gets if the answer is incomplete."""
    from devledger.queries.query import find_complete_since, list_gap_reasons

    fields: dict[str, object] = {**build_incomplete_field(list_gap_reasons(gaps))}
    complete_since = format_time_cell(find_complete_since(gaps))
    if complete_since:
        fields["completeSince"] = complete_since
    return fields


@dataclass(frozen=True)
class PastFlags:
    """The values of the shared flags. Each field after `connection` declares one flag."""

    connection: Connection
    device: Annotated[str | None, typer.Option(metavar="ID", help=DEVICE_HELP)] = None
    node: NodeFlag = None
    resource: ResourceFlag = None
    model: ModelFlag = None
    pod: PodFlag = None
    owner: OwnerFlag = None
    selector: LabelSelectorFlag = None
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Start of the period: an age such as 7d, a month, a date or a time."),
    ] = None
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="End of the period (exclusive), in the same forms as --since.")
    ] = None
    timezone: Annotated[
        str | None,
        typer.Option(metavar="ZONE", help="The zone of --since and --until, like Europe/Berlin. The default is UTC."),
    ] = None
    histories: HistoriesFlag = None

    def parse_zone(self) -> tzinfo:
        from devledger.history import parsing

        return parse_flag("--timezone", parsing.parse_zone, self.timezone) if self.timezone else UTC

    def build_filter(self, *, failed: bool = False) -> "Filter":
        from devledger.history import owners, parsing
        from devledger.history.filters import Filter

        # An empty value, as from an unset shell variable, must not match everything. An empty -l does, as in kubectl.
        for flag, text in vars(self).items():
            if isinstance(text, str) and not text.strip() and flag != "selector":
                raise InputError(f"--{flag}: is empty")
        zone = self.parse_zone()
        since = parse_time_flag("--since", self.since, zone)
        until = parse_time_flag("--until", self.until, zone)
        if since and until and since >= until:
            raise InputError(f"--since: {format_time_cell(since)} is not before --until, {format_time_cell(until)}")
        return Filter(
            devices=(self.device.strip(),) if self.device else (),
            resource=self.resource,
            model=self.model,
            node=self.node,
            namespace=self.connection.scope.only_namespace or None,
            pod=self.pod and self.pod.removeprefix("pod/"),
            owners=owners.expand_owner(self.owner) if self.owner else (),
            labels=parse_flag("--selector", parsing.parse_label_selector, self.selector or ""),
            failed=failed,
            since=since,
            until=until,
        )

    def ask(self, question: "HistoryQuery[T]") -> "Answer[T]":
        """Answers from the files of `--histories`, or else from the cluster, and prints where the answer came from."""
        import asyncio
        from dataclasses import replace

        from devledger.queries.saved import read_saved_histories
        from devledger.queries.unknown_names import WithNameCheck

        if self.histories:
            saved_past = read_saved_histories(list_history_files(self.histories), question.wanted)
            answer = asyncio.run(WithNameCheck(question).answer_from_source(saved_past))
        else:
            answer = self.connection.ask(WithNameCheck(replace(question, everywhere=self.connection.all_namespaces)))
        say(f"From {answer.source}.")
        if not answer.found and answer.why_empty:
            warn_about_gaps(answer.gaps)
            exit_with_failure(answer.why_empty)
        if not answer.found:
            exit_with_unknown_device(self.device or "", answer.gaps)
        if answer.why_empty:
            say(f"devledger: {answer.why_empty}")
        return answer


def add_past_flags(command: Command) -> Command:
    """Replaces a command's first parameter, a `PastFlags`, with the shared flags and kubectl's."""
    connection_parameter, *shared_flags = inspect.signature(PastFlags).parameters.values()
    _past_flags, *command_flags = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run_with_past_flags(connection: Connection, **arguments: Any) -> None:
        shared_values = {}
        for flag in shared_flags:
            shared_values[flag.name] = arguments.pop(flag.name)
        command(PastFlags(connection, **shared_values), **arguments)

    signature = inspect.Signature([connection_parameter, *command_flags, *shared_flags])
    run_with_past_flags.__signature__ = signature  # type: ignore[attr-defined]
    return add_pod_scope_flags(run_with_past_flags)
