"""A webhook against a receiver on the loopback, and what follows from each kind of failure."""

import base64
import socket
import traceback
from datetime import timedelta
from email.utils import format_datetime

import pytest

from devledger.api.handler import HandlerSpec, WebhookSpec
from devledger.api.model import now
from devledger.api.status import ChangeType
from devledger.cluster.kinds import SECRETS
from devledger.devices.selector import MATCH_ALL
from devledger.reactions.handlers import delivery, webhook
from devledger.reactions.handlers.channel import Channel, DeliveryError, Refusal
from devledger.reactions.handlers.message import Message
from devledger.reactions.handlers.selection import ActionStart, ChangeFilter
from devledger.reactions.reaction import RetryLaterError
from tests.support import certificates
from tests.support.clock import START, ManualClock
from tests.support.memory_client import MemoryClient
from tests.support.receiver import HANG, HANG_UP, Receiver

SAMPLE = Message.sample("id", ChangeType.REMOVED)
TOKEN = "hush_hush"
SOURCE = {"secretKeyRef": {"name": "hook", "key": "url"}}


@pytest.fixture
def receiver():
    with Receiver() as started:
        yield started


@pytest.fixture
def post():
    """Posts the sample to a URL that stands in a Secret."""

    async def post(url, **fields):
        client = MemoryClient()
        data = {"url": base64.b64encode(url.encode(errors="surrogateescape")).decode()}
        client.put(SECRETS, {"metadata": {"name": "hook", "namespace": "home"}, "data": data})
        async with webhook.open_session() as session:
            spec = WebhookSpec.model_validate({"urlFrom": SOURCE, **fields})
            return await webhook.WebhookChannel(spec, "home", session).deliver(client, SAMPLE)

    return post


async def failure(attempt):
    with pytest.raises(DeliveryError) as raised:
        await attempt
    told = "".join(traceback.format_exception(raised.value, limit=0))
    assert TOKEN not in told
    assert "127.0.0.1" not in told
    return str(raised.value)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((500, {}, f"cannot POST /{TOKEN}"), "answered 500 Internal Server Error"),
        ((404, {}, f"no_{TOKEN}"), "answered 404 Not Found"),
        ((403, {}, "invalid_token"), "answered 403 Forbidden: invalid_token"),
        ((302, {"Location": f"/{TOKEN}/new"}, ""), "answered 302 Found; redirects are not followed"),
        (f"HTTP/1.1 599 {TOKEN}\r\nContent-Length: 0\r\n\r\n".encode(), "answered 599"),
        (f"{TOKEN} is no HTTP\r\n\r\n".encode(), "its answer is not HTTP"),
        (HANG_UP, "it closed the connection without an answer"),
        (HANG, "did not answer within 300ms"),
    ],
)
async def test_no_answer_brings_the_url_into_an_error(post, receiver, answer, words):
    receiver.answer = lambda request: answer
    limit = {"timeout": "300ms"} if answer == HANG else {}
    assert (await failure(post(f"{receiver.url}/{TOKEN}", **limit))).endswith(words)
    assert len(receiver.requests) <= 1


@pytest.mark.parametrize(
    "url", ["{}", "ftp://{}", "http://[{}", "http://127.0.0.1:{}", "http:///{}", "http://{} b", "http://{}\udcff"]
)
async def test_a_secret_that_is_no_url_is_not_quoted(post, url):
    assert "the key url of the Secret hook is not a URL" in await failure(post(url.format(TOKEN)))


@pytest.mark.parametrize(
    ("status", "refusal"), [(400, Refusal.MESSAGE_REJECTED), (410, Refusal.RECEIVER_GONE), (404, None), (503, None)]
)
async def test_the_status_says_how_final_a_failure_is(post, receiver, status, refusal):
    receiver.answer = lambda request: status
    with pytest.raises(DeliveryError) as raised:
        await post(receiver.url)
    assert raised.value.refusal is refusal


async def test_a_port_where_nobody_listens_is_not_named(post):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        assert "connection refused" in await failure(post(f"http://127.0.0.1:{own.getsockname()[1]}/{TOKEN}"))


async def test_a_url_is_used_as_it_was_saved(post, receiver):
    url = receiver.url.replace("//", "//me:p%40ss@") + "/a%2Fb?sig=%2B%3d"
    assert await post(f"\ufeff{url}\r\n") == "200 OK"
    [request] = receiver.requests
    assert (request.path, request.headers["Authorization"]) == ("/a%2Fb?sig=%2B%3d", "Basic bWU6cEBzcw==")


async def test_a_body_that_never_ends_does_not_undo_a_success(post, receiver):
    receiver.answer = lambda request: b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n"
    assert await post(receiver.url) == "200 OK"


async def test_https_trusts_the_certificates_of_the_system_and_no_others(post, tmp_path, monkeypatch):
    authority = certificates.issue("authority", authority=True)
    with Receiver(certificates.issue("receiver", authority).save(tmp_path / "tls")) as receiver:
        assert "its certificate" in await failure(post(f"{receiver.url}/{TOKEN}"))
        assert "not a certificate in PEM form" in await failure(post(receiver.url, ca="nonsense"))
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.save(tmp_path / "ca")[0]))
        assert await post(receiver.url) == "200 OK"


@pytest.mark.parametrize(
    ("header", "seconds"), [("7", 7), ("", 0), ("-1", 0), ("²", 0), ("9" * 400, 3600), (-60, 0), (60, 60)]
)
def test_retry_after(header, seconds):
    if isinstance(header, int):
        header = format_datetime(now() + timedelta(seconds=header), usegmt=True)
    assert webhook.parse_retry_after(header) == pytest.approx(seconds, abs=5 if seconds == 60 else 0)


class Failing(Channel):
    def __init__(self, error):
        self.error, self.attempts = error, 0

    async def deliver(self, client, message):
        self.attempts += 1
        raise self.error


def delivering(error, leads=True):
    change_filter = ChangeFilter(HandlerSpec(), MATCH_ALL, ActionStart(START))
    outcomes = delivery.UnreportedOutcomes(lambda: None)
    return delivery.Delivery("it", "webhook", Failing(error), change_filter, outcomes, lambda: leads, ManualClock())


@pytest.mark.parametrize(
    ("refusal", "hours", "attempts", "dropped"),
    [(None, 23, 12, 0), (None, 25, 5, 1), (Refusal.MESSAGE_REJECTED, 0, 5, 1), (Refusal.RECEIVER_GONE, 0, 1, 1)],
)
async def test_pauses_grow_and_only_what_is_refused_or_expired_is_given_up(refusal, hours, attempts, dropped):
    it, pauses = delivering(DeliveryError("no", refusal=refusal)), []
    while len(pauses) < 12:
        try:
            assert await it.attempt(None, SAMPLE.replace(time=START - timedelta(hours=hours)), None)
            break
        except RetryLaterError as error:
            pauses.append(error.seconds)
            it.clock.advance(error.seconds * 1.01)
    assert (it.channel.attempts, it.outcomes.counts["failed"], it.outcomes.counts["dropped"]) == (
        attempts,
        attempts,
        dropped,
    )
    assert all(0.25 <= pause <= min(30, 0.5 * 2**turn) for turn, pause in enumerate(pauses))
    assert it.collect_errors({SAMPLE.node}) == ({} if dropped else {SAMPLE.node: "webhook: no"})


@pytest.mark.parametrize(("retry_after", "leads", "attempts"), [(0, True, 2), (60, True, 1), (0, False, 0)])
async def test_who_waits_after_a_failure(retry_after, leads, attempts):
    it = delivering(DeliveryError("no", retry_after=retry_after), leads)
    for node in "aba":
        with pytest.raises(RetryLaterError):
            await it.attempt(None, SAMPLE.replace(node=node), None)
    assert it.channel.attempts == attempts


async def test_lost_changes_are_counted_as_dropped():
    it = delivering(DeliveryError("a Job has no use for it"))
    assert await it.attempt(None, SAMPLE.replace(lost=40, device=""), None)
    assert (it.outcomes.counts, it.channel.attempts) == ({"dropped": 40}, 0)
