"""When the agent asks the API server about a token. tests/cluster/test_security.py has the real server's answers."""

import asyncio

from devledger.agent.metrics_access import MetricsAccess
from devledger.cluster import kinds
from devledger.cluster.errors import NoAnswerError
from devledger.runtime.probes import Access
from tests.support.clock import ManualClock


class Reviewer:
    """Answers reviews. A token is its user's name."""

    def __init__(self):
        self.allowed_by_user = {"prometheus": True, "tenant": False}
        self.reviewed_tokens = []
        self.is_down = False
        self.in_flight = 0
        self.most_in_flight = 0

    async def create(self, kind, body):
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await asyncio.sleep(0)
        self.in_flight -= 1
        if self.is_down:
            raise NoAnswerError("cannot reach the API server")
        if kind == kinds.ACCESS_REVIEWS:
            return {"status": {"allowed": self.allowed_by_user[body["spec"]["user"]]}}
        token = body["spec"]["token"]
        self.reviewed_tokens.append(token)
        if token not in self.allowed_by_user:
            return {"status": {"user": {}, "error": "invalid bearer token"}}
        return {"status": {"authenticated": True, "user": {"username": token}}}


def start():
    server, clock = Reviewer(), ManualClock()
    return server, clock, MetricsAccess(server, clock).check_token


async def test_a_revoked_permission_lasts_five_minutes_and_a_granted_one_takes_ten_seconds():
    server, clock, check = start()
    assert (await check("prometheus"), await check("tenant")) == (Access.ALLOWED, Access.FORBIDDEN)
    server.allowed_by_user = {"prometheus": False, "tenant": True}
    assert (await check("prometheus"), await check("tenant")) == (Access.ALLOWED, Access.FORBIDDEN)
    clock.advance(10)
    assert (await check("prometheus"), await check("tenant")) == (Access.ALLOWED, Access.ALLOWED)
    clock.advance(290)
    assert await check("prometheus") is Access.FORBIDDEN


async def test_while_the_api_server_is_down_a_token_keeps_its_verdict_and_a_new_one_gets_none():
    server, clock, check = start()
    await check("prometheus")
    server.is_down = True
    clock.advance(3600)
    assert (await check("prometheus"), await check("tenant")) == (Access.ALLOWED, Access.UNKNOWN)


async def test_many_wrong_tokens_are_reviewed_in_turn_and_displace_no_allowed_one():
    server, _, check = start()
    await check("prometheus")
    verdicts = await asyncio.gather(*(check(f"wrong-{number}") for number in range(200)))
    assert (set(verdicts), server.most_in_flight) == ({Access.UNAUTHENTICATED}, 1)
    assert (await check("prometheus"), server.reviewed_tokens.count("prometheus")) == (Access.ALLOWED, 1)


async def test_a_header_that_is_no_text_is_refused_without_a_review():
    server, _, check = start()
    assert (await check("\udcff"), server.reviewed_tokens) == (Access.UNAUTHENTICATED, [])
