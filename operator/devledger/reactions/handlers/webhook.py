"""Posts a change to a receiver.

Libraries put the URL into their exceptions, and a receiver may echo it, so failures are put into words here.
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
from http.client import responses

import aiohttp
import orjson
from yarl import URL

from devledger.api import durations
from devledger.api.errors import InputError
from devledger.api.handler import URL_PATTERN, ValueSource, WebhookSpec
from devledger.cluster import proxies, tls
from devledger.cluster.client import Client
from devledger.cluster.kinds import SECRETS
from devledger.reactions.handlers.channel import Channel, DeliveryError, referred
from devledger.reactions.handlers.formats import FORMATS, signature
from devledger.reactions.handlers.message import Message

_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_LONGEST_RETRY_AFTER = 3600
_BODY_BYTES = 200
_BODY_SECONDS = 0.5
_KEY_PREFIX = b"whsec_"


def open_session() -> aiohttp.ClientSession:
    """Apart from the API server's, whose credentials it must not carry."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"User-Agent": "devledger", "Accept-Encoding": "identity"},
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        timeout=aiohttp.ClientTimeout(),
    )


def retry_after(header: str) -> float:
    try:
        seconds = int(header) if header.isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
    return min(max(seconds, 0), _LONGEST_RETRY_AFTER)


def _cause(error: Exception) -> str:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return "its certificate is expired, is for another name, or is from an authority that webhook.ca must name"
        case aiohttp.ClientSSLError() | ssl.SSLError():
            return "the TLS handshake failed"
        case aiohttp.ClientProxyConnectionError() | aiohttp.ClientHttpProxyError():
            return "the proxy does not lead there"
        case aiohttp.ClientConnectorError(os_error=socket.gaierror()):
            return "its name is not known"
        case OSError(errno=int(number)):
            return os.strerror(number).lower()
        case aiohttp.ServerDisconnectedError():
            return "it closed the connection without an answer"
        case aiohttp.ClientResponseError():
            return "its answer is not HTTP"
    return type(error).__name__


@dataclass(frozen=True)
class Webhook(Channel):
    tells_of_losses = True
    spec: WebhookSpec
    namespace: str | None
    session: aiohttp.ClientSession
    _reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    """One Secret at a time, or a fault on many nodes would open a connection to the API server for each."""

    async def check(self, client: Client) -> None:
        await self._url(client)
        await self._key(client)
        if self.spec.ca:
            _ = self._trust

    async def deliver(self, client: Client, message: Message) -> str:
        url, key, sent = await self._url(client), await self._key(client), int(time.time())
        content_type, render = FORMATS[self.spec.format]
        body = orjson.dumps(render(message))
        headers = {"Content-Type": content_type, "webhook-id": message.id, "webhook-timestamp": str(sent)}
        if key:
            headers["webhook-signature"] = signature(key, message.id, sent, body)
        response, said = await self._post(url, headers, body)
        status = response.status
        answer = ": ".join(filter(None, (f"{status} {responses.get(status, '')}".strip(), self._shown(said, url))))
        if status // 100 == 2:
            return answer
        raise DeliveryError(
            f"the receiver answered {answer}{'; redirects are not followed' if status // 100 == 3 else ''}",
            retry_after=retry_after(response.headers.get("Retry-After", "")),
            refused=status in _REFUSALS,
        )

    async def _post(self, url: URL, headers: dict[str, str], body: bytes) -> tuple[aiohttp.ClientResponse, bytes]:
        trust, said = self._trust if url.scheme == "https" else True, b""
        try:
            proxy = proxies.choose(str(url), None, os.environ)
            async with asyncio.timeout(durations.seconds(self.spec.timeout)):
                response = await self.session.post(
                    url, data=body, headers=headers, allow_redirects=False, ssl=trust, proxy=proxy
                )
        except TimeoutError:
            raise DeliveryError(f"the receiver did not answer within {self.spec.timeout}") from None
        except InputError as error:
            raise DeliveryError(str(error)) from None
        except Exception as error:  # Of whatever type, it may name the URL.
            raise DeliveryError(f"cannot post to the receiver: {_cause(error)}") from None
        with suppress(Exception):  # The status is the answer, whatever becomes of the body.
            async with response, asyncio.timeout(_BODY_SECONDS):
                said = await response.content.read(_BODY_BYTES)
        return response, said

    def _shown(self, body: bytes, url: URL) -> str:
        """Under a secret URL, only a code like Slack's `invalid_token` that shares no four characters with it."""
        said = " ".join(body.decode(errors="replace").split())
        if not self.spec.url_from:
            return said
        pieces = (said[start : start + 4] for start in range(max(1, len(said) - 3)))
        secret = url.human_repr().lower() + str(url).lower()
        return said if re.fullmatch("[a-z_]{1,40}", said) and not any(piece in secret for piece in pieces) else ""

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        try:
            return tls.context((self.spec.ca or "").encode())
        except InputError as error:
            raise DeliveryError(f"ca: {error}") from None

    async def _url(self, client: Client) -> URL:
        source = self.spec.url_from
        text = (await self._secret(client, source)).decode("utf-8-sig", "replace") if source else self.spec.url or ""
        with suppress(ValueError):
            url = URL(text, encoded=True)  # As it is: a signed URL would not survive being tidied.
            if re.fullmatch(URL_PATTERN, text) and url.host and url.port:
                return url
        raise DeliveryError(f"{_in_words(source) if source else 'url'} is not a URL like https://HOST/PATH")

    async def _key(self, client: Client) -> bytes | None:
        if not (source := self.spec.signing_key_from):
            return None
        key = await self._secret(client, source)
        with suppress(ValueError):
            if key := base64.b64decode(key[len(_KEY_PREFIX) :], validate=True) if key.startswith(_KEY_PREFIX) else key:
                return key
        raise DeliveryError(f"{_in_words(source)} is empty, or is not in base64 after whsec_")

    async def _secret(self, client: Client, source: ValueSource) -> bytes:
        wanted = source.secret_key_ref
        async with self._reading:
            data = (await referred(client, SECRETS, wanted.name, self.namespace)).get("data", {})
        if wanted.key not in data:
            raise DeliveryError(f"the Secret {wanted.name} has no key {wanted.key}")
        return base64.b64decode(data[wanted.key] or "").strip()


def _in_words(source: ValueSource) -> str:
    return f"the key {source.secret_key_ref.key} of the Secret {source.secret_key_ref.name}"
