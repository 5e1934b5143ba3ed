"""A small blocking client for a sandbox's API server. A kind is named as for kubectl: `pods`, `Pod` or `dbind`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import urlencode

import orjson
import urllib3

from devledger.api.model import Json
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.waiting import wait_for

_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
    "apply": "application/apply-patch+yaml",
}


class RefusedError(SandboxError):
    """The API server answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _message(body: bytes) -> str:
    try:
        return str(orjson.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body.decode(errors="replace")


class Api:
    def __init__(self, server: str, authority: Path, token: str) -> None:
        self.server = server
        self.token = token
        self._pool = urllib3.PoolManager(ca_certs=str(authority), maxsize=16, retries=False)
        self._kinds: dict[str, tuple[str, str, bool]] = {}

    def _send(
        self, method: str, path: str, body: object, headers: Mapping[str, str], *, stream: bool = False
    ) -> urllib3.BaseHTTPResponse:
        try:
            response = self._pool.request(
                method,
                self.server + path,
                body=None if body is None else orjson.dumps(body),
                headers={"Authorization": f"Bearer {self.token}", "Content-Type": "application/json", **headers},
                timeout=urllib3.Timeout(connect=5, read=90),
                preload_content=not stream,
            )
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(f"{self.server} does not answer: {error}") from error
        if response.status >= 400:
            raise RefusedError(response.status, _message(response.data))
        return response

    def request(self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Json:
        answer: Json = orjson.loads(self._send(method, path, body, headers or {}).data)
        return answer

    def text(self, path: str) -> str:
        return self._send("GET", path, None, {}).data.decode()

    def ready(self) -> bool:
        try:
            return self.text("/readyz") == "ok"
        except (ConnectionError, RefusedError):
            return False

    def _discover(self, kind: str) -> tuple[str, str, bool] | None:
        for root in ("/api", "/apis"):
            for group in self.request("GET", root, headers={"Accept": _DISCOVERY})["items"]:
                for version in group["versions"]:
                    prefix = "/".join(filter(None, [root, group["metadata"].get("name"), version["version"]]))
                    for entry in version.get("resources", []):
                        where = (prefix, entry["resource"], entry["scope"] == "Namespaced")
                        for name in (entry["resource"], entry["responseKind"]["kind"], *entry.get("shortNames", [])):
                            self._kinds.setdefault(name.lower(), where)
        return self._kinds.get(kind)

    def offers(self, group: str) -> bool:
        """Whether kubectl would find this group's kinds."""
        groups = self.request("GET", "/apis", headers={"Accept": _DISCOVERY})["items"]
        return any(it["metadata"]["name"] == group and it["versions"][0]["freshness"] == "Current" for it in groups)

    def path(self, kind: str, name: str | None = None, namespace: str | None = None, subresource: str = "") -> str:
        """The URL's path. The namespace is ignored for a kind that has none."""
        key = kind.lower()
        found = self._kinds.get(key) or self._discover(key)
        # A new CRD takes a moment to be served.
        prefix, plural, namespaced = found or wait_for(f"the kind {kind} to exist", lambda: self._discover(key), 15)
        scope = f"namespaces/{namespace}" if namespaced and namespace else ""
        return "/".join(filter(None, [prefix, scope, plural, name, subresource]))

    def get(self, kind: str, name: str, namespace: str | None = None) -> Json | None:
        try:
            return self.request("GET", self.path(kind, name, namespace))
        except RefusedError as error:
            if error.status == 404:
                return None
            raise

    def items(self, kind: str, namespace: str | None = None, *, labels: str = "", fields: str = "") -> list[Json]:
        query = urlencode({"labelSelector": labels, "fieldSelector": fields})
        return list(self.request("GET", f"{self.path(kind, None, namespace)}?{query}")["items"])

    def watch(self, kind: str, namespace: str | None = None, *, fields: str = "", since: str = "") -> Iterator[Json]:
        """Events for up to a minute. Without `since`, what exists comes first."""
        query = urlencode({"watch": 1, "fieldSelector": fields, "resourceVersion": since, "timeoutSeconds": 60})
        response = self._send("GET", f"{self.path(kind, None, namespace)}?{query}", None, {}, stream=True)
        try:
            yield from map(orjson.loads, response)
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(f"the watch of {kind} broke: {error}") from error
        finally:
            response.close()

    def create(self, body: Json, namespace: str | None = None) -> Json:
        path = self.path(body["kind"], None, body["metadata"].get("namespace", namespace))
        return self.request("POST", f"{path}?fieldValidation=Strict", body)

    def apply(self, body: Json, namespace: str | None = None, *, manager: str = "sandbox", force: bool = True) -> Json:
        path = self.path(body["kind"], body["metadata"]["name"], body["metadata"].get("namespace", namespace))
        query = urlencode({"fieldManager": manager, "force": str(force).lower(), "fieldValidation": "Strict"})
        return self.request("PATCH", f"{path}?{query}", body, {"Content-Type": _PATCH_TYPES["apply"]})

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
        """`how` is `merge`, `strategic` or `json`."""
        path = self.path(kind, name, namespace, subresource)
        return self.request("PATCH", f"{path}?fieldManager=sandbox", body, {"Content-Type": _PATCH_TYPES[how]})

    def delete(self, kind: str, name: str | None, namespace: str | None = None, *, grace: int | None = None) -> None:
        """Deletes one object if it exists, or without a name all of them."""
        options = {"propagationPolicy": "Background", "gracePeriodSeconds": grace}
        try:
            self.request("DELETE", self.path(kind, name, namespace), options)
        except RefusedError as error:
            if error.status != 404:
                raise

    def issue_token(self, namespace: str, account: str, node: str | None = None) -> str:
        """A ServiceAccount's token. One bound to a node names that node to admission policies, as a pod's does."""
        spec: Json = {"expirationSeconds": 365 * 24 * 3600}
        if node:
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Node", "name": node}
        path = self.path("serviceaccounts", account, namespace, "token")
        return str(self.request("POST", path, {"spec": spec})["status"]["token"])
