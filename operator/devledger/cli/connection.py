"""kubectl's flags, and the cluster that they lead to."""

from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from devledger.cli.cluster_access import Cluster

Kubeconfig = Annotated[
    str | None, typer.Option(metavar="FILE", help="The kubeconfig, in place of $KUBECONFIG or ~/.kube/config.")
]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="The kubeconfig's context to use.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Only this namespace's pods.")]
AllNamespaces = Annotated[bool, typer.Option("--all-namespaces", "-A", help="Pods of all namespaces.")]
UnusedNamespace = Annotated[str | None, typer.Option("--namespace", "-n", hidden=True)]
UnusedAllNamespaces = Annotated[bool, typer.Option("--all-namespaces", "-A", hidden=True)]
"""As kubectl does, a command about the whole cluster accepts both flags and has no use for them."""


@contextmanager
def open_cluster(kubeconfig: str | None, context: str | None) -> Iterator["Cluster"]:
    # Slow to load, and commands that read only files need none of it.
    import asyncio

    from devledger.cli.cluster_access import Cluster
    from devledger.cluster.client import connect

    stack = AsyncExitStack()
    with asyncio.Runner() as runner:
        try:
            yield Cluster(runner, runner.run(stack.enter_async_context(connect(kubeconfig, context))))
        finally:
            runner.run(stack.aclose())
