"""Blocking access to a sandbox's API server, with objects as plain JSON.

The requests are made by the `kubernetes` package, so a test sees the cluster through a client that shares no code with
devledger's own. A kind is named as for kubectl: `pods`, `Pod` or `dbind`. Each method raises RefusedError if the server
answers with an error, and ConnectionError if it does not answer.
"""

from collections.abc import Iterator
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from devledger.api.model import Json
from devledger.sandbox.errors import RefusedError
from devledger.sandbox.waiting import wait_for

if TYPE_CHECKING:
    from devledger.sandbox.dynamic_client import SandboxClient

__all__ = ["Api", "RefusedError"]

_FIELD_MANAGER = "sandbox"
_NEW_KIND_SECONDS = 15
_WATCH_SECONDS = 60
_TOKEN_SECONDS = 365 * 24 * 3600
_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
}


class Api:
    def __init__(self, server: str, authority: Path, token: str) -> None:
        self.server = server
        self.token = token
        self._authority = authority

    @cached_property
    def _client(self) -> "SandboxClient":
        # Commands such as `sandbox env` send no request, and start faster without the `kubernetes` package.
        from devledger.sandbox.dynamic_client import SandboxClient

        return SandboxClient(self.server, self._authority, self.token)

    def _find_resource(self, kind: str) -> Any:
        """Returns the package's description of a kind. It waits, since a new CRD takes a moment to be served."""
        discoverer = self._client.resources
        resource = discoverer.find(kind)
        return resource or wait_for(f"the kind {kind} to exist", lambda: discoverer.find(kind), _NEW_KIND_SECONDS)

    def request(self, method: str, path: str, body: object = None, **options: object) -> Json:
        """Sends any request. The path may have a query, and `options` are those of `DynamicClient.request`."""
        answer: Json = self._client.request(method, path, body, **options)
        return answer

    def text(self, path: str) -> str:
        return self._client.read_text(path)

    def ready(self) -> bool:
        try:
            return self.text("/readyz") == "ok"
        except (ConnectionError, RefusedError):
            return False

    def offers(self, group: str) -> bool:
        """Tells whether kubectl would find the kinds of this API group."""
        for served in self._client.resources.list_groups("apis"):
            if served["metadata"]["name"] == group:
                return bool(served["versions"][0]["freshness"] == "Current")
        return False

    def path(self, kind: str, name: str | None = None, namespace: str | None = None, subresource: str = "") -> str:
        """Returns the path of an object or a collection. The namespace is ignored for a cluster-scoped kind."""
        path: str = self._find_resource(kind).path(name, namespace)
        return f"{path}/{subresource}" if subresource else path

    def get(self, kind: str, name: str, namespace: str | None = None) -> Json | None:
        try:
            return self.request("GET", self.path(kind, name, namespace))
        except RefusedError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def items(self, kind: str, namespace: str | None = None, *, labels: str = "", fields: str = "") -> list[Json]:
        listing = self.request("GET", self.path(kind, None, namespace), label_selector=labels, field_selector=fields)
        return list(listing["items"])

    def watch(self, kind: str, namespace: str | None = None, *, fields: str = "", since: str = "") -> Iterator[Json]:
        """Yields events for up to a minute. Without the resourceVersion `since`, the existing objects come first."""
        return self._client.watch_as_json(
            self._find_resource(kind),
            namespace=namespace,
            field_selector=fields,
            resource_version=since,
            timeout=_WATCH_SECONDS,
        )

    def create(self, body: Json, namespace: str | None = None) -> Json:
        path = self.path(body["kind"], None, body["metadata"].get("namespace", namespace))
        return self.request("POST", path, body, query_params=[("fieldValidation", "Strict")])

    def apply(
        self, body: Json, namespace: str | None = None, *, manager: str = _FIELD_MANAGER, force: bool = True
    ) -> Json:
        """Applies an object on the server's side."""
        metadata = body["metadata"]
        return self.request(
            "PATCH",
            self.path(body["kind"], metadata["name"], metadata.get("namespace", namespace)),
            # The package would escape a character such as an emoji in a way that JSON allows and YAML does not.
            orjson.dumps(body),
            content_type="application/apply-patch+yaml",
            field_manager=manager,
            force_conflicts=force,
            query_params=[("fieldValidation", "Strict")],
        )

    def patch(
        self,
        kind: str,
        name: str,
        body: object,
        namespace: str | None = None,
        *,
        subresource: str = "",
        how: str = "merge",
    ) -> Json:
        """Patches an object. `how` is the type of the patch: `merge`, `strategic` or `json`."""
        path = self.path(kind, name, namespace, subresource)
        return self.request("PATCH", path, body, content_type=_PATCH_TYPES[how], field_manager=_FIELD_MANAGER)

    def delete(self, kind: str, name: str | None, namespace: str | None = None, *, grace: int | None = None) -> None:
        """Deletes one object if it exists, or without a name all of them."""
        options = {"propagationPolicy": "Background", "gracePeriodSeconds": grace}
        try:
            self.request("DELETE", self.path(kind, name, namespace), options)
        except RefusedError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def issue_token(self, namespace: str, account: str, node: str | None = None) -> str:
        """Issues a ServiceAccount's token. One that is bound to a node names it to admission policies, like a pod's."""
        spec: Json = {"expirationSeconds": _TOKEN_SECONDS}
        if node:
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Node", "name": node}
        path = self.path("serviceaccounts", account, namespace, "token")
        return str(self.request("POST", path, {"spec": spec})["status"]["token"])
