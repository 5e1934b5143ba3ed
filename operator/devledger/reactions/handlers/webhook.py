"""The channel that posts a change to an HTTP receiver.

The URL may come from a Secret, and then must appear in no log or status. Libraries put the URL into their exceptions,
and a receiver may echo it in its response. So this module describes each failure in its own words, raises its errors
`from None`, and shows a response's body only where that is safe.
"""

import asyncio
import base64
import os
import re
import socket
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import cached_property
from http import HTTPStatus
from http.client import responses as status_phrases

import aiohttp
import orjson
from yarl import URL

from devledger.api import durations
from devledger.api.errors import InputError
from devledger.api.handler import URL_PATTERN, ValueSource, WebhookSpec
from devledger.cluster import proxies, tls
from devledger.cluster.client import Client
from devledger.cluster.kinds import SECRETS
from devledger.reactions.handlers.channel import Channel, DeliveryError, Refusal, read_referenced_object
from devledger.reactions.handlers.formats import BODY_FORMATS, sign_request
from devledger.reactions.handlers.message import Message

_REFUSAL_BY_STATUS: dict[int, Refusal] = {
    HTTPStatus.BAD_REQUEST: Refusal.MESSAGE_REJECTED,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: Refusal.MESSAGE_REJECTED,
    HTTPStatus.UNPROCESSABLE_ENTITY: Refusal.MESSAGE_REJECTED,
    HTTPStatus.GONE: Refusal.RECEIVER_GONE,
}
_MAX_RETRY_AFTER_SECONDS = 3600
_MAX_RESPONSE_BODY_BYTES = 200
_RESPONSE_BODY_TIMEOUT_SECONDS = 0.5
_BASE64_KEY_PREFIX = b"whsec_"  # Standard Webhooks marks a signing key in base64 with this.
_ERROR_CODE_PATTERN = "[a-z_]{1,40}"  # Like Slack's `invalid_token`.
_LEAK_LENGTH = 4  # A response that shares this many consecutive characters with a secret URL is not shown.


def open_session() -> aiohttp.ClientSession:
    """Opens the session for all webhooks. It is apart from the API server's, whose credentials it must not carry."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"User-Agent": "devledger", "Accept-Encoding": "identity"},
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        timeout=aiohttp.ClientTimeout(),  # Each request has the timeout of its handler.
    )


def parse_retry_after(header: str) -> float:
    """Returns the seconds that a Retry-After header asks for, as a number or as a date. An invalid one asks for 0."""
    seconds: float
    try:
        if header.isdigit():
            seconds = int(header)
        else:
            retry_time = parsedate_to_datetime(header)
            seconds = retry_time.timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
    return min(max(seconds, 0), _MAX_RETRY_AFTER_SECONDS)


@dataclass(frozen=True)
class WebhookChannel(Channel):
    reports_lost_changes = True
    spec: WebhookSpec
    namespace: str | None
    """The handler's namespace, which has the Secrets."""
    session: aiohttp.ClientSession
    _secret_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Allows one read at a time. A fault on many nodes would otherwise open a connection to the API server for each."""

    async def check_references(self, client: Client) -> None:
        await self._read_url(client)
        await self._read_signing_key(client)
        if self.spec.ca:
            _ = self._tls_context  # Building it checks the certificates.

    async def deliver(self, client: Client, message: Message) -> str:
        # The Secrets are read for each message, so a rotated URL or key takes effect without a watch on Secrets.
        url = await self._read_url(client)
        signing_key = await self._read_signing_key(client)

        body_format = BODY_FORMATS[self.spec.format]
        body = orjson.dumps(body_format.render(message))
        timestamp = int(time.time())
        headers = {
            "Content-Type": body_format.content_type,
            "webhook-id": message.id,
            "webhook-timestamp": str(timestamp),
        }
        if signing_key:
            headers["webhook-signature"] = sign_request(signing_key, message.id, timestamp, body)

        response = await self._post(url, headers, body)
        response_body = await _read_start_of_body(response)
        answer = self._describe_response(response.status, response_body, url)
        if 200 <= response.status < 300:
            return answer
        if 300 <= response.status < 400:
            answer += "; redirects are not followed"
        raise DeliveryError(
            f"the receiver answered {answer}",
            retry_after=parse_retry_after(response.headers.get("Retry-After", "")),
            refusal=_REFUSAL_BY_STATUS.get(response.status),
        )

    async def _post(self, url: URL, headers: dict[str, str], body: bytes) -> aiohttp.ClientResponse:
        # True is aiohttp's default. A plain HTTP receiver does not cost a context with the system's certificates.
        tls_context = self._tls_context if url.scheme == "https" else True
        try:
            proxy = proxies.choose(str(url), None, os.environ)
            async with asyncio.timeout(durations.parse_duration(self.spec.timeout)):
                return await self.session.post(
                    url, data=body, headers=headers, allow_redirects=False, ssl=tls_context, proxy=proxy
                )
        except TimeoutError:
            raise DeliveryError(f"the receiver did not answer within {self.spec.timeout}") from None
        except InputError as error:
            raise DeliveryError(str(error)) from None
        except Exception as error:  # An error of any type may contain the URL, so none may escape.
            raise DeliveryError(f"cannot post to the receiver: {_describe_failure(error)}") from None

    def _describe_response(self, status: int, body: bytes, url: URL) -> str:
        """Returns text like `403 Forbidden: invalid_token`. The phrase is the standard one, never the receiver's."""
        description = f"{status} {status_phrases.get(status, '')}".strip()
        body_text = " ".join(body.decode(errors="replace").split())
        if not body_text:
            return description
        if self.spec.url_from and _may_reveal_url(body_text, url):
            return description
        return f"{description}: {body_text}"

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        """Trusts the certificates in the spec's `ca`, or without any, those of the system."""
        try:
            return tls.build_context((self.spec.ca or "").encode())
        except InputError as error:
            raise DeliveryError(f"ca: {error}") from None

    async def _read_url(self, client: Client) -> URL:
        if source := self.spec.url_from:
            secret_value = await self._read_secret_value(client, source)
            text = secret_value.decode("utf-8-sig", "replace")  # Some editors save a byte order mark.
            origin = _describe_source(source)
        else:
            text = self.spec.url or ""
            origin = "url"
        with suppress(ValueError):
            url = URL(text, encoded=True)  # Used exactly as written, because normalising would break a signed URL.
            if re.fullmatch(URL_PATTERN, text) and url.host and url.port:
                return url
        raise DeliveryError(f"{origin} is not a URL like https://HOST/PATH")

    async def _read_signing_key(self, client: Client) -> bytes | None:
        source = self.spec.signing_key_from
        if not source:
            return None
        key = await self._read_secret_value(client, source)
        with suppress(ValueError):
            if key.startswith(_BASE64_KEY_PREFIX):
                key = base64.b64decode(key.removeprefix(_BASE64_KEY_PREFIX), validate=True)
            if key:
                return key
        raise DeliveryError(f"{_describe_source(source)} is empty, or is not in base64 after whsec_")

    async def _read_secret_value(self, client: Client, source: ValueSource) -> bytes:
        reference = source.secret_key_ref
        async with self._secret_lock:
            secret = await read_referenced_object(client, SECRETS, reference.name, self.namespace)
        data = secret.get("data", {})
        if reference.key not in data:
            raise DeliveryError(f"the Secret {reference.name} has no key {reference.key}")
        return base64.b64decode(data[reference.key] or "").strip()


async def _read_start_of_body(response: aiohttp.ClientResponse) -> bytes:
    """Reads what arrives quickly, and releases the response. The status alone decides, so this never fails."""
    body = b""
    with suppress(Exception):
        async with response, asyncio.timeout(_RESPONSE_BODY_TIMEOUT_SECONDS):
            body = await response.content.read(_MAX_RESPONSE_BODY_BYTES)
    return body


def _may_reveal_url(body_text: str, url: URL) -> bool:
    """Only a bare error code that has nothing in common with the URL, encoded or decoded, is safe to show."""
    if not re.fullmatch(_ERROR_CODE_PATTERN, body_text):
        return True
    url_text = url.human_repr().lower() + str(url).lower()
    last_start = max(0, len(body_text) - _LEAK_LENGTH)
    return any(body_text[start : start + _LEAK_LENGTH] in url_text for start in range(last_start + 1))


def _describe_failure(error: Exception) -> str:
    """Says why a request failed, from the error's type alone. The error's own text may contain the URL."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return "its certificate is expired, is for another name, or is from an authority that webhook.ca must name"
        case aiohttp.ClientSSLError() | ssl.SSLError():
            return "the TLS handshake failed"
        case aiohttp.ClientProxyConnectionError() | aiohttp.ClientHttpProxyError():
            return "the proxy is unreachable, or refused to connect to it"
        case aiohttp.ClientConnectorError(os_error=socket.gaierror()):
            return "its host name cannot be resolved"
        case OSError(errno=int(error_number)):
            return os.strerror(error_number).lower()
        case aiohttp.ServerDisconnectedError():
            return "it closed the connection without an answer"
        case aiohttp.ClientResponseError():
            return "its answer is not HTTP"
    return type(error).__name__


def _describe_source(source: ValueSource) -> str:
    return f"the key {source.secret_key_ref.key} of the Secret {source.secret_key_ref.name}"
