"""kubectl's flags, and the cluster that they lead to.

`--help` and completion load every command's module. So each loads its query, and this one the client, when it runs.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from devledger.runtime import startup

if TYPE_CHECKING:
    from devledger.queries.census import Scope
    from devledger.queries.query import Answer, Query
    from devledger.queries.reader import Reader

T = TypeVar("T")
Command = Callable[..., None]


@dataclass(frozen=True)
class Connection:
    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    all_namespaces: bool = False

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> "Connection":
        """Takes its own out of a command's arguments."""
        return cls(**{name: arguments.pop(name) for name in cls.__annotations__ if name in arguments})

    @property
    def scope(self) -> "Scope":
        from devledger.queries.census import Scope

        return Scope(self.namespace, self.all_namespaces)

    def ask(self, query: "Query[T]") -> "Answer[T]":
        return self.run(query.answer)

    def run(self, work: Callable[["Reader"], Awaitable[T]]) -> T:
        startup.import_aiohttp_without_roots()
        import asyncio

        from devledger.cluster.client import connect
        from devledger.queries.reader import Reader

        async def session() -> T:
            async with connect(self.kubeconfig, self.context) as client:
                return await work(Reader(client))

        return asyncio.run(session())


def connected(namespace: str | None = None, all_namespaces: str | None = None) -> Callable[[Command], Command]:
    """Gives a command kubectl's flags in place of its first parameter, a `Connection`.

    The arguments are the help for -n and -A. As kubectl does, a command with no use for one accepts it all the same.
    """
    file = "The kubeconfig, in place of $KUBECONFIG or ~/.kube/config."
    options = {
        "namespace": typer.Option("--namespace", "-n", metavar="NAME", help=namespace, hidden=not namespace),
        "all_namespaces": typer.Option("--all-namespaces", "-A", help=all_namespaces, hidden=not all_namespaces),
        "kubeconfig": typer.Option(metavar="FILE", help=file),
        "context": typer.Option(metavar="NAME", help="The kubeconfig's context to use."),
    }
    flags = [
        flag.replace(annotation=Annotated[flag.annotation, options[name]])
        for name, flag in inspect.signature(Connection).parameters.items()
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            command(Connection.among(arguments), **arguments)

        _, *own = inspect.signature(command).parameters.values()
        with_flags.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
        return with_flags

    return decorate


about_pods = connected("Only this namespace's pods.", "Pods of all namespaces.")
