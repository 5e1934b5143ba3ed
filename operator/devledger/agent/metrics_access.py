"""Decides whether a bearer token may read the metrics that name pods.

The API server says whose token it is (a TokenReview), and whether that user may get `devicebindings/metrics` in all
namespaces (a SubjectAccessReview). That subresource does not exist, so the permission is good for nothing else.

Answers are cached. Any pod can send made-up tokens, so unknown tokens are reviewed one at a time, and cannot push an
allowed token out of the cache.
"""

import asyncio
import hashlib
import logging
from typing import NamedTuple

from devledger.api import names
from devledger.cluster import kinds
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.runtime.clock import SYSTEM_CLOCK, Clock
from devledger.runtime.probes import Access

log = logging.getLogger(__name__)

_PERMISSION = {"verb": "get", "group": names.GROUP, "resource": kinds.BINDINGS.plural, "subresource": "metrics"}
_ALLOWED_SECONDS = 300
_REFUSED_SECONDS = 10
_REVIEW_SECONDS = 3  # Well within Prometheus's default timeout of 10 seconds.
_CACHE_SIZE = 64


class _Verdict(NamedTuple):
    access: Access
    expires_at: float


class MetricsAccess:
    def __init__(self, client: Client, clock: Clock = SYSTEM_CLOCK) -> None:
        self._client = client
        self._clock = clock
        # Both caches are keyed by the token's digest, and have their oldest entry first.
        self._allowed: dict[bytes, _Verdict] = {}
        self._refused: dict[bytes, _Verdict] = {}
        self._unknown_token_turn = asyncio.Lock()

    async def check_token(self, token: str) -> Access:
        """While the API server gives no answer, a token keeps its last verdict, so that an outage hides no metrics."""
        if not token.isascii():
            return Access.UNAUTHENTICATED
        digest = hashlib.sha256(token.encode()).digest()
        cached = self._allowed.get(digest) or self._refused.get(digest)
        if cached and self._clock.monotonic() < cached.expires_at:
            return cached.access
        try:
            async with asyncio.timeout(_REVIEW_SECONDS):
                if digest in self._allowed:
                    access = await self._review(token)
                else:
                    async with self._unknown_token_turn:
                        access = await self._review(token)
        except (ApiError, TimeoutError) as error:
            log.debug("cannot review the token of a request for metrics: %r", error)
            return cached.access if cached else Access.UNKNOWN
        self._remember(digest, access)
        return access

    async def _review(self, token: str) -> Access:
        token_review = await self._client.create(kinds.TOKEN_REVIEWS, {"metadata": {}, "spec": {"token": token}})
        if not token_review["status"].get("authenticated"):
            return Access.UNAUTHENTICATED
        user = token_review["status"]["user"]
        question = {
            "user": user.get("username"),
            "uid": user.get("uid"),
            "groups": user.get("groups"),
            "extra": user.get("extra"),
            "resourceAttributes": _PERMISSION,
        }
        access_review = await self._client.create(kinds.ACCESS_REVIEWS, {"metadata": {}, "spec": question})
        return Access.ALLOWED if access_review["status"]["allowed"] else Access.FORBIDDEN

    def _remember(self, digest: bytes, access: Access) -> None:
        self._allowed.pop(digest, None)
        self._refused.pop(digest, None)
        if access is Access.ALLOWED:
            cache, lifetime = self._allowed, _ALLOWED_SECONDS
        else:
            cache, lifetime = self._refused, _REFUSED_SECONDS
        cache[digest] = _Verdict(access, self._clock.monotonic() + lifetime)
        if len(cache) > _CACHE_SIZE:
            oldest_digest = next(iter(cache))
            del cache[oldest_digest]
