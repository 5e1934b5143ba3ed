"""kubectl's connection flags, and the connection to the cluster that they describe.

Typer derives a command's flags from its function's signature. So that no command has to repeat kubectl's flags, the
decorator `add_connection_flags` adds them to the signature, and passes their values on as one `Connection`.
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
    """The values of kubectl's flags. Nothing connects until `ask` or `run` is called."""

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    all_namespaces: bool = False

    @classmethod
    def pop_from(cls, arguments: dict[str, Any]) -> "Connection":
        """Removes the connection's flags from a command's arguments, and builds a `Connection` from them."""
        values = {}
        for name in cls.__annotations__:
            if name in arguments:
                values[name] = arguments.pop(name)
        return cls(**values)

    @property
    def scope(self) -> "Scope":
        from devledger.queries.census import Scope

        return Scope(self.namespace, self.all_namespaces)

    def ask(self, query: "Query[T]") -> "Answer[T]":
        return self.run(query.answer)

    def run(self, work: Callable[["Reader"], Awaitable[T]]) -> T:
        """Connects to the cluster, runs `work` in a new event loop and returns its result."""
        startup.import_aiohttp_without_roots()
        import asyncio

        from devledger.cluster.client import connect
        from devledger.queries.reader import Reader

        async def connect_and_work() -> T:
            async with connect(self.kubeconfig, self.context) as client:
                return await work(Reader(client))

        return asyncio.run(connect_and_work())


def add_connection_flags(
    namespace_help: str | None = None, all_namespaces_help: str | None = None
) -> Callable[[Command], Command]:
    """Returns a decorator that replaces a command's first parameter, a `Connection`, with kubectl's flags.

    -n and -A are hidden unless they have a help text. As in kubectl, a command with no use for them still accepts them.
    """
    options = {
        "namespace": typer.Option("--namespace", "-n", metavar="NAME", help=namespace_help, hidden=not namespace_help),
        "all_namespaces": typer.Option(
            "--all-namespaces", "-A", help=all_namespaces_help, hidden=not all_namespaces_help
        ),
        "kubeconfig": typer.Option(
            metavar="FILE", help="The kubeconfig to use instead of $KUBECONFIG or ~/.kube/config."
        ),
        "context": typer.Option(metavar="NAME", help="The kubeconfig's context to use."),
    }
    connection_flags = []
    for name, parameter in inspect.signature(Connection).parameters.items():
        connection_flags.append(parameter.replace(annotation=Annotated[parameter.annotation, options[name]]))

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run_with_connection(**arguments: Any) -> None:
            connection = Connection.pop_from(arguments)
            command(connection, **arguments)

        _connection, *command_flags = inspect.signature(command).parameters.values()
        all_flags = [*command_flags, *connection_flags]
        run_with_connection.__signature__ = inspect.Signature(all_flags)  # type: ignore[attr-defined]
        run_with_connection.__annotations__ = {flag.name: flag.annotation for flag in all_flags}
        return run_with_connection

    return decorate


# The decorator for commands that list pods, where -n and -A choose which pods.
add_pod_scope_flags = add_connection_flags("Only this namespace's pods.", "Pods of all namespaces.")
