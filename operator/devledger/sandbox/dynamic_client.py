"""The `kubernetes` package's dynamic client, set up for a sandbox.

Importing the package takes a noticeable time, so `api.py` imports this module only for its first request.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson
import urllib3
from kubernetes.client import ApiClient, ApiException, Configuration
from kubernetes.dynamic import DynamicClient, Resource

from devledger.api.model import Json
from devledger.sandbox.errors import RefusedError

_CONNECT_SECONDS = 5
_READ_SECONDS = 90
_AGGREGATED_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


def _message_of(error: ApiException) -> str:
    """Returns the message of the Status object in the response, or else whatever the response says."""
    try:
        return str(orjson.loads(error.body)["message"])
    except (ValueError, KeyError, TypeError):
        return str(error.body or error.reason)


@contextmanager
def _translated_errors(server: str) -> Iterator[None]:
    """Raises RefusedError where the server answered with an error, and ConnectionError where it did not answer."""
    try:
        yield
    except urllib3.exceptions.HTTPError as error:
        raise ConnectionError(f"{server} does not answer: {error}") from error
    except ApiException as error:
        if not error.status:  # The package reports a failed TLS handshake with the status 0.
            raise ConnectionError(f"{server} does not answer: {error.reason}") from error
        raise RefusedError(error.status, _message_of(error)) from None


class AggregatedDiscoverer:
    """Finds resources in the API server's aggregated discovery documents, as kubectl does.

    The package's own discoverers ask each API group in turn, so they would wait for an archive that a test has
    stopped. They also cache in the system's temporary folder by URL, and sandboxes reuse their ports.
    """

    def __init__(self, client: "SandboxClient", _cache_file: None) -> None:
        self._client = client
        self._resources: dict[str, Resource] = {}

    def list_groups(self, prefix: str) -> list[Json]:
        """Lists the API groups below `api` or `apis`."""
        document = self._client.request("GET", prefix, header_params={"Accept": _AGGREGATED_DISCOVERY})
        return list(document["items"])

    def find(self, name: str) -> Resource | None:
        """Looks a resource up by its plural, its kind or a short name. An unknown name makes it ask the server."""
        name = name.lower()
        if name not in self._resources:
            for prefix in ("api", "apis"):
                for group in self.list_groups(prefix):
                    self._add_group(prefix, group)
        return self._resources.get(name)

    def _add_group(self, prefix: str, group: Json) -> None:
        for version in group["versions"]:
            for entry in version.get("resources", []):
                resource = Resource(
                    prefix=prefix,
                    group=group["metadata"].get("name"),
                    api_version=version["version"],
                    kind=entry["responseKind"]["kind"],
                    name=entry["resource"],
                    namespaced=entry["scope"] == "Namespaced",
                    client=self._client,
                )
                for name in (resource.name, resource.kind, *entry.get("shortNames", [])):
                    # The server lists groups and versions in order of preference, so the first one keeps a name.
                    self._resources.setdefault(name.lower(), resource)


class SandboxClient(DynamicClient):  # type: ignore[misc]
    """A dynamic client that returns plain JSON, has time limits, and raises the sandbox's errors."""

    def __init__(self, server: str, authority: Path, token: str) -> None:
        configuration = Configuration(
            host=server,
            api_key={"BearerToken": f"Bearer {token}"},
            ssl_ca_cert=str(authority),
            retries=False,
            connection_pool_maxsize=16,
        )
        configuration.proxy = None  # The server is on this host, whatever HTTPS_PROXY says.
        super().__init__(ApiClient(configuration), discoverer=AggregatedDiscoverer)

    def request(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        """Sends a request. The package's `get`, `create`, `patch` and `watch` all come through here."""
        options.setdefault("serializer", lambda _client, answer: answer)
        options.setdefault("_request_timeout", (_CONNECT_SECONDS, _READ_SECONDS))
        with _translated_errors(self.configuration.host):
            return super().request(method, path, body, **options)

    def read_text(self, path: str) -> str:
        with _translated_errors(self.configuration.host):
            return str(self.request("GET", path, serialize=False).data.decode())

    def watch_as_json(self, resource: Resource, **options: Any) -> Iterator[Json]:
        with _translated_errors(self.configuration.host):
            for event in self.watch(resource, **options):
                yield {"type": event["type"], "object": event["raw_object"]}
