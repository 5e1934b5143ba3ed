"""The API server for a command, which makes one call after another and may lack the right to some."""

import asyncio
from collections.abc import Iterator
from http import HTTPStatus
from typing import TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_random

from devledger.api import names
from devledger.api.core import Node
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Json, Model
from devledger.cli.documents import parse
from devledger.cluster import kinds
from devledger.cluster.client import ApiError, Client

M = TypeVar("M", bound=Model)


class ForbiddenError(ApiError):
    """The user may not read this. A command can often do with less."""


class Cluster:
    Forbidden = ForbiddenError

    def __init__(self, runner: asyncio.Runner, client: Client) -> None:
        self._runner, self._client = runner, client
        self.namespace = client.namespace

    def get(self, kind: kinds.Kind, name: str, namespace: str | None = None) -> Json | None:
        try:
            return self._runner.run(self._client.get(kind, name, namespace))
        except ApiError as error:
            raise _explained(error, kind) from None

    def items(self, kind: kinds.Kind, namespace: str | None = None, fields: str | None = None) -> Iterator[Json]:
        pages = self._client.pages(kind, namespace, fields)

        async def next_page() -> Json | None:
            return await anext(pages, None)

        try:
            while page := self._runner.run(next_page()):
                yield from page["items"]
        except ApiError as error:
            raise _explained(error, kind) from None

    def read(
        self, model: type[M], kind: kinds.Kind, namespace: str | None = None, fields: str | None = None
    ) -> Iterator[M]:
        for item in self.items(kind, namespace, fields):
            yield parse(model, item, f"{kind.kind}/{item['metadata']['name']}")

    def inventories(self) -> Iterator[DeviceInventory]:
        """Without their specs: the status has what is in force, and a wrong spec must not hide it."""
        for item in self.items(kinds.INVENTORIES):
            yield parse(DeviceInventory, item | {"spec": {}}, f"DeviceInventory/{item['metadata']['name']}")

    def nodes(self) -> dict[str, Node]:
        """The nodes by name, or none for a user who may not list them."""
        try:
            return {node.name: node for node in self.read(Node, kinds.NODES)}
        except ForbiddenError:
            return {}

    def remove_taint(self, node: str, key: str) -> None:
        """Taints are one list that others write too, so the patch holds only for the version that was read."""
        conflict = retry_if_exception(lambda error: isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT)
        for attempt in Retrying(retry=conflict, stop=stop_after_attempt(8), wait=wait_random(0, 0.2), reraise=True):
            with attempt:
                if found := self.get(kinds.NODES, node):
                    kept = [taint for taint in found["spec"].get("taints", ()) if taint["key"] != key]
                    version = {"resourceVersion": found["metadata"]["resourceVersion"]}
                    patch = {"metadata": version, "spec": {"taints": kept or None}}
                    self._runner.run(self._client.patch(kinds.NODES, node, patch))


def _explained(error: ApiError, kind: kinds.Kind) -> ApiError:
    if error.status == HTTPStatus.FORBIDDEN:
        return ForbiddenError(error.status, str(error))
    if error.status == HTTPStatus.NOT_FOUND and kind.api_version == names.API_VERSION:
        return ApiError(error.status, f"the cluster has no {kind.plural}.{names.GROUP}; install devledger first")
    return error
