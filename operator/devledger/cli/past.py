"""The flags that `history`, `usage` and `suspects` share, and how they ask their question."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar

import typer

from devledger.api.errors import InputError
from devledger.cli.connection import Command, Connection, about_pods
from devledger.cli.output import marks, moment, say, tell

if TYPE_CHECKING:
    from devledger.history.filters import Filter
    from devledger.queries.past import Question
    from devledger.queries.query import Answer, Gap

T = TypeVar("T")

Failed = Annotated[bool, typer.Option("--failed", help="Only pods that failed. A deleted or evicted one did not.")]
_Text = str | None


def parsed(flag: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def parsed_time(flag: str, text: str | None) -> datetime | None:
    from devledger.api.model import now
    from devledger.history import parsing

    return None if text is None else parsed(flag, functools.partial(parsing.moment, now=now()), text)


def no_such_device(text: str, gaps: Iterable["Gap"]) -> NoReturn:
    tell(gaps)
    say(f'devledger: no device matches "{text}"; `devledger devices` lists them')
    raise typer.Exit(1)


def caveats(gaps: list["Gap"]) -> dict[str, object]:
    """What each row of JSON says of an answer that is not whole."""
    from devledger.queries.query import lacks, whole_from

    start = moment(whole_from(gaps))
    return marks(lacks(gaps)) | ({"completeSince": start} if start else {})


@dataclass(frozen=True)
class Asking:
    connection: Connection
    device: Annotated[_Text, typer.Option(metavar="ID", help="An ID, its start, NODE/ID, a serial or a path.")] = None
    node: Annotated[_Text, typer.Option(metavar="NAME", help="Only this node's devices.")] = None
    resource: Annotated[_Text, typer.Option(metavar="NAME", help="Only this resource's devices.")] = None
    model: Annotated[_Text, typer.Option(metavar="NAME", help="Only devices of this model.")] = None
    pod: Annotated[_Text, typer.Option(metavar="NAME", help="Only pods with this name or UID.")] = None
    owner: Annotated[_Text, typer.Option(metavar="KIND/NAME", help="Only its pods, like Job/train.")] = None
    selector: Annotated[
        _Text, typer.Option("--selector", "-l", metavar="KEY=VALUE,...", help="Only pods with these labels.")
    ] = None
    since: Annotated[_Text, typer.Option(metavar="WHEN", help="From 7d ago, a date or a time; UTC by default.")] = None
    until: Annotated[_Text, typer.Option(metavar="WHEN", help="Up to, and not including, then.")] = None
    histories: Annotated[
        _Text, typer.Option(metavar="FILE", help="In place of a cluster, `kubectl get dhist,dinv -o json`; or -.")
    ] = None

    def filter(self, *, failed: bool = False) -> "Filter":
        from devledger.history import owners, parsing
        from devledger.history.filters import Filter

        for flag, text in vars(self).items():
            if isinstance(text, str) and not text.strip() and flag != "selector":
                raise InputError(f"--{flag}: is empty")
        since, until = parsed_time("--since", self.since), parsed_time("--until", self.until)
        if since and until and since >= until:
            raise InputError(f"--since: {moment(since)} is not before --until, {moment(until)}")
        return Filter(
            devices=(self.device.strip(),) if self.device else (),
            resource=self.resource,
            model=self.model,
            node=self.node,
            namespace=self.connection.scope.only or None,
            pod=self.pod and self.pod.removeprefix("pod/"),
            owners=owners.spellings(self.owner) if self.owner else (),
            labels=parsed("--selector", parsing.label_terms, self.selector or ""),
            failed=failed,
            since=since,
            until=until,
        )

    def ask(self, question: "Question[T]") -> "Answer[T]":
        """Says which tier answered."""
        import asyncio
        from dataclasses import replace

        from devledger.queries.saved import read_past

        if self.histories:
            answer = asyncio.run(question.of(read_past(self.histories, question.wanted)))
        else:
            answer = self.connection.ask(replace(question, everywhere=self.connection.all_namespaces))
        say(f"From {answer.source}.")
        if not answer.found:
            no_such_device(self.device or "", answer.gaps)
        if answer.why_empty:
            say(answer.why_empty)
        return answer


def about_the_past(command: Command) -> Command:
    """Gives a command these flags and kubectl's in place of its first parameter, an `Asking`."""
    connection, *flags = inspect.signature(Asking).parameters.values()
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def with_flags(connection: Connection, **arguments: Any) -> None:
        command(Asking(connection, **{flag.name: arguments.pop(flag.name) for flag in flags}), **arguments)

    with_flags.__signature__ = inspect.Signature([connection, *own, *flags])  # type: ignore[attr-defined]
    return about_pods(with_flags)
